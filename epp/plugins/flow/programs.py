"""Fairness by the tokens that each tenant has been served."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

import epp
from epp.experimental import FairnessPolicy, FlowHead, Outcome
from epp.plugins.scaling import min_max

_OUTPUT_TOKEN_WEIGHT = 2
_MOST_PROGRAMS = 20_000
_MOST_COMPARED = 1000
_LONGEST_ID = 200


@dataclass(slots=True)
class _Program:
    used_at: float
    service: float = 0.0
    """In weighted tokens, as of `used_at`."""
    in_flight: int = 0
    dispatched: int = 0
    mean_wait: float = 0.0


class ProgramAwareFairness(FairnessPolicy, epp.PreRequest, epp.ResponseComplete):
    """Serves next the tenant that has lately had the fewest tokens, with some credit for a long wait.

    When a request ends, its tenant is charged its prompt tokens and twice its output tokens. With `agent-identity`,
    each agent's session is a tenant.
    """

    type_name = "program-aware-fairness"
    needs_usage = True

    class Params(epp.Params):
        strategy: Literal["las"] = "las"
        """Least attained service."""
        las_weight_service: float = Field(0.8, ge=0)
        """The weight of having had few tokens, scaled from 0 to 1 over the waiting tenants."""
        las_weight_head_wait: float = Field(0.2, ge=0)
        """The weight of how long the tenant's first request has waited, scaled likewise."""
        las_half_life_seconds: float = Field(60, ge=0)
        """Charges halve in this time; 0 keeps them."""
        eviction_ttl_seconds: float = Field(3600, ge=0)
        """A tenant that has been idle for this long is forgotten; 0 is only when there are too many."""
        eviction_sweep_seconds: float = Field(300, gt=0)
        """Unused: idle tenants go as requests come."""

    params: Params

    def setup(self) -> None:
        self._programs: OrderedDict[str, _Program] = self.context.keep((self.type_name, self.name), OrderedDict)
        """Least recently used first."""
        self._program_of: epp.Slot[_Program] = epp.Slot()
        gauge, name = self.context.metrics.gauge, "llm_d_epp_program_aware_"
        gauge(f"{name}jains_fairness_index", "1 when all tenants wait alike.", lambda: [((), self._jains_index())])
        gauge(
            f"{name}avg_wait_time_milliseconds",
            "Each tenant's mean wait in the picker.",
            lambda: [((tenant,), 1000 * program.mean_wait) for tenant, program in self._published()],
            ("program_id",),
        )
        gauge(
            f"{name}attained_service_tokens",
            "What each tenant has been charged, after decay.",
            lambda: [((tenant,), self._service(program, self.context.now())) for tenant, program in self._published()],
            ("program_id",),
        )

    def next_flow(self, heads: Mapping[str, FlowHead]) -> str:
        now, params = self.context.now(), self.params
        services = min_max([self._service(self._programs.get(tenant[:_LONGEST_ID]), now) for tenant in heads])
        waits = min_max([now - head.enqueued_at for head in heads.values()])
        scores = [
            params.las_weight_service * (1 - service) + params.las_weight_head_wait * wait
            for service, wait in zip(services, waits, strict=True)
        ]
        return list(heads)[scores.index(max(scores))]

    def pre_request(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        if request.dry_run or not request.does_inference:
            return
        now = self.context.now()
        self._forget_idle(now)
        program = self._program_of[request] = self._use(request, now)
        program.in_flight += 1
        program.dispatched += 1
        program.mean_wait += (now - request.received_at - program.mean_wait) / program.dispatched

    def on_complete(self, request: epp.Request, response: epp.Response) -> None:
        if (program := self._program_of.pop(request)) is None:
            return
        program.in_flight -= 1
        usage = response.usage
        if usage is None and response.outcome in (Outcome.SUCCEEDED, Outcome.ABORTED):
            # A client that leaves before the last event must not get its tokens for nothing.
            usage = epp.Usage(prompt_tokens=request.prompt_tokens, output_tokens=response.chunks)
        if usage is not None:
            tokens = (usage.prompt_tokens or 0) + _OUTPUT_TOKEN_WEIGHT * (usage.output_tokens or 0)
            self._use(request, self.context.now()).service += tokens

    def _use(self, request: epp.Request, now: float) -> _Program:
        tenant = request.fairness_id[:_LONGEST_ID]
        program = self._programs.setdefault(tenant, _Program(now))
        self._programs.move_to_end(tenant)
        program.service, program.used_at = self._service(program, now), now
        return program

    def _service(self, program: _Program | None, now: float) -> float:
        if program is None:
            return 0.0
        half_life = self.params.las_half_life_seconds
        return program.service * 0.5 ** ((now - program.used_at) / half_life) if half_life else program.service

    def _forget_idle(self, now: float) -> None:
        """Looks at the two oldest. A request adds at most one, so that keeps up."""
        programs, ttl = self._programs, self.params.eviction_ttl_seconds
        for tenant, program in list(itertools.islice(programs.items(), 2)):
            if program.in_flight:
                programs.move_to_end(tenant)
            elif len(programs) >= _MOST_PROGRAMS or 0 < ttl < now - program.used_at:
                del programs[tenant]

    def _published(self) -> Iterator[tuple[str, _Program]]:
        """The latest, as many as `--fairness-id-metric-label-limit` lets the metrics name."""
        return itertools.islice(reversed(self._programs.items()), self.context.metrics.limit_of("tenant"))

    def _jains_index(self) -> float:
        waits = [program.mean_wait for program in itertools.islice(reversed(self._programs.values()), _MOST_COMPARED)]
        squares = sum(wait * wait for wait in waits)
        return sum(waits) ** 2 / (len(waits) * squares) if squares else 1.0
