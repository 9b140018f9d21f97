"""Scores each endpoint by the time that a request would add there, for itself and for everyone else."""

from collections.abc import Sequence
from dataclasses import dataclass

import epp
from epp.experimental import Booked, PoolObserver, ResponseStart
from epp.plugins.policy.costs import prefill_costs, serving_costs
from epp.plugins.policy.ledger import Entry, Ledger, context_weight
from epp.plugins.policy.pace import StepModel, Work
from epp.plugins.policy.service_times import ServiceTimes
from epp.plugins.policy.traffic import Traffic
from epp.plugins.prefix.reader import ReadsPrefixes


@dataclass(slots=True)
class _Stay:
    entry: Entry
    helpers: list[Entry]
    context_at_start: int


class MarginalCostScorer(ReadsPrefixes, epp.Scorer, Booked, ResponseStart, epp.ResponseComplete, PoolObserver):
    """Prefers the endpoint where the request adds the least time: its wait, its prefill, and what it costs the others.

    It has no weights, and learns each endpoint's speed and capacity as it goes. The best endpoint scores 1, and one
    that costs twice as much scores 0.5. For a request with no prompt, the cost is the expected wait.
    """

    type_name = "marginal-cost-scorer"

    def setup(self) -> None:
        super().setup()
        self._speed, self._traffic, self._service_times = StepModel(), Traffic(), ServiceTimes()
        self._ledgers = epp.Slot(lambda endpoint: Ledger(endpoint, self._speed, self._traffic))
        self._candidates: Sequence[epp.Endpoint] = ()
        self._candidate_ledgers: list[Ledger] = []
        self._stays: epp.Slot[_Stay] = epp.Slot()
        self._loads_at_start: epp.Slot[float] = epp.Slot()
        # A guess, until a result shows which profiles only prepare a request for another.
        self._helper_profiles = {"prefill", "encode"}

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        costs = self._costs(request, endpoints, self.context.now())
        least = min(costs)
        return [least / cost for cost in costs]

    def _costs(self, request: epp.Request, endpoints: Sequence[epp.Endpoint], now: float) -> list[float]:
        if not request.prompt_tokens:
            return self._service_times.waits(request, endpoints, now)
        speed, traffic = self._speed, self._traffic
        if endpoints is not self._candidates:  # Most requests are offered the same tuple: the whole pool.
            self._candidates = tuple(endpoints)
            self._candidate_ledgers = list(map(self._ledgers.__getitem__, endpoints))
        ledgers = self._candidate_ledgers
        for ledger in ledgers:
            if ledger.metrics is not ledger.endpoint.metrics:
                ledger.refresh()
        speed.review(now)
        uncached = self._uncached_tokens(request, endpoints)
        if request.profile in self._helper_profiles:
            return prefill_costs(ledgers, uncached, speed, traffic, now)
        output = traffic.expected_output(request)
        return serving_costs(ledgers, uncached, request.prompt_tokens, output, speed, traffic, now)

    def _uncached_tokens(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[int]:
        """Never 0: a server computes the last token even of a prompt that it holds."""
        match, prompt, prices = self.prefixes.match(request), request.prompt_tokens, self._speed.prices
        held, size = match.held, match.block_tokens
        if not held:
            return [prompt] * len(endpoints)
        # A hit that saves less than a step is not worth any crowding.
        blocks_a_step = prices.steps / prices.prefill_tokens / size
        left = {blocks: max(1, prompt - blocks * size) for blocks in set(held.values()) if blocks > blocks_a_step}
        return [left.get(held.get(endpoint, 0), prompt) for endpoint in endpoints]

    def _uncached_on(self, request: epp.Request, endpoint: epp.Endpoint) -> int:
        return max(1, request.prompt_tokens - self.prefixes.match(request).cached_tokens(endpoint))

    def on_booked(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        if not request.prompt_tokens:
            self._loads_at_start[request] = result.endpoint.load
            return
        now, helpers = self.context.now(), []
        self._helper_profiles.discard(result.primary)
        for profile, picks in result.picks.items():
            if profile != result.primary:
                self._helper_profiles.add(profile)
                if not (request.has_media and "encode" in profile):
                    tokens = self._uncached_on(request, picks[0])
                    helpers.append(self._ledgers[picks[0]].book(now, tokens, 0, tokens))
        ledger = self._ledgers[result.endpoint]
        tokens = self._uncached_on(request, result.endpoint)
        output = self._traffic.expected_output(request)
        self._traffic.saw_prompt(request.prompt_tokens, tokens, bool(helpers))
        context = context_weight(request.prompt_tokens, output)
        entry = ledger.book(now, 0 if helpers else tokens, context, tokens + int(output))
        self._stays[request] = _Stay(entry, helpers, ledger.context_tokens)

    def on_start(self, request: epp.Request, response: epp.Response) -> None:
        if (stay := self._stays.get(request)) is None:
            return
        now = self.context.now()
        while stay.helpers:
            helper = stay.helpers.pop()
            helper.ledger.release(helper, now)
        if response.endpoint is not (entry := stay.entry).ledger.endpoint:  # A fallback served it.
            entry.ledger.release(entry, now)
            ledger = self._ledgers[response.endpoint]
            stay.entry = ledger.book(now, entry.prefill_tokens, entry.context_tokens, entry.kv_tokens)
        if _first_token_at(request, response) is not None and _succeeded(response):
            stay.entry.ledger.saw_first_token(stay.entry, now)

    def on_complete(self, request: epp.Request, response: epp.Response) -> None:
        now = self.context.now()
        # A failure or a disconnect ends early, and a fallback starts late: neither says how fast the endpoint is.
        telling = _succeeded(response) and response.endpoint is response.result.endpoint
        if (stay := self._stays.pop(request)) is not None:
            if telling and not stay.entry.ledger.is_metered and self._speed.wants(response.endpoint, now):
                self._learn_from_response(request, response, stay, now)
            for entry in (stay.entry, *stay.helpers):
                entry.ledger.release(entry, now)
        elif (load := self._loads_at_start.pop(request)) is not None and telling and request.method == "POST":
            self._service_times.observe(request, response.endpoint, load, now - response.routed_at, now)

    def on_endpoint_removed(self, endpoint: epp.Endpoint) -> None:
        self._ledgers.pop(endpoint)  # Each holds the other, and would wait for a full garbage collection.

    def _learn_from_response(self, request: epp.Request, response: epp.Response, stay: _Stay, now: float) -> None:
        """For servers with no counters to read. It needs usage, or at least a stream whose events can be counted."""
        entry, endpoint, usage = stay.entry, response.endpoint, response.usage or epp.Usage()
        ledger, first_token_at = entry.ledger, _first_token_at(request, response) if response.chunks > 1 else None
        output = usage.output_tokens or (response.chunks if first_token_at is not None else 0)
        if not output:
            return
        self._traffic.saw_answers(output)
        if len(response.result.picks) > 1:
            return
        prefill = entry.prefill_tokens
        if usage.prompt_tokens is not None and usage.cached_tokens is not None:
            prefill = max(1, usage.prompt_tokens - usage.cached_tokens)
        scale = max(1.0, endpoint.load / ledger.requests)  # Requests that we cannot see are taken to be like ours.
        others_prefill = (ledger.prefill_booked - entry.position) * scale
        context = (stay.context_at_start + ledger.context_tokens) / 2 * scale
        if first_token_at is None:
            if entry.went_straight_in:
                work = Work(output, prefill + others_prefill, output * context)
                self._speed.observe(endpoint, work, now - response.routed_at, now)
            return
        if entry.went_straight_in:
            work = Work(1.5, prefill, 1.5 * stay.context_at_start * scale)
            self._speed.observe(endpoint, work, first_token_at - response.routed_at, now)
        if output > 1:
            work = Work(output - 1, others_prefill, (output - 1) * context)
            self._speed.observe(endpoint, work, now - first_token_at, now)


def _succeeded(response: epp.Response) -> bool:
    return 200 <= response.status < 300 and not response.grpc_status and not response.aborted


def _first_token_at(request: epp.Request, response: epp.Response) -> float | None:
    """The Responses API opens its stream with events that come before any work."""
    return response.first_chunk_at if response.is_event_stream and request.operation != "response" else None
