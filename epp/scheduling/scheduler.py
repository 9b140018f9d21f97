"""Lets the profile handler run profiles, and gathers their picks."""

import contextlib
from collections.abc import Mapping, Sequence

from epp.api.endpoint import Endpoint, Health
from epp.api.errors import BadResult, NotNow, Reject, no_endpoints
from epp.api.later_hooks import later_hook
from epp.api.placement import Stage
from epp.api.request import Request
from epp.api.response import SchedulingResult
from epp.api.roles import ProfileHandler
from epp.scheduling.hooks import Hooks
from epp.scheduling.profile import Profile
from epp.scheduling.record import Narrowing, ProfileRecord, Record
from epp.scheduling.tiers import Tiers

PROBE = "probe"


class Scheduler:
    def __init__(self, handler: ProfileHandler, profiles: Mapping[str, Profile], hooks: Hooks) -> None:
        self.handler = handler
        self.profiles = profiles
        self._hooks = hooks
        stated = {name: later_hook(handler, ProfileHandler.stage_of)(name) for name in profiles}
        self._stated = {name: Stage(stage) for name, stage in stated.items() if stage is not None}
        self._helping = {name: Stage.ENCODE if "encode" in name else Stage.PREFILL for name in profiles}
        """Each profile's stage when another is the primary one."""
        self._helping |= {name: Stage.NONE if stage is Stage.SERVE else stage for name, stage in self._stated.items()}
        self._expected = {
            name: self._helping[name] if name in ("prefill", "encode") else Stage.SERVE for name in profiles
        }
        """Each profile's stage while it runs, which is before the handler says which is primary."""
        self._expected |= self._stated if len(profiles) > 1 else dict.fromkeys(profiles, Stage.SERVE)

    def schedule(self, request: Request, tiers: Tiers, record: Record, may_wait: bool) -> SchedulingResult:
        """`may_wait` holds the request, rather than send it to an endpoint that is at capacity."""
        picks: dict[str, Sequence[Endpoint]] = {}
        refusals: dict[str, Reject] = {}
        request.picks = picks

        def run(name: str) -> Sequence[Endpoint]:
            if name not in self.profiles:
                raise BadResult("it asked for a profile that the config does not have")
            request.profile, request.stage = name, self._expected[name]
            picks.pop(name, None)
            refusals.pop(name, None)
            refusal = self._run(name, request, tiers, record, may_wait)
            if request.pinned is not None and self._run_on_pin(name, request, request.pinned, tiers, record):
                refusal = None
            if refusal is not None:
                refusals[name] = refusal
            if found := record.profiles[name].picks:
                picks[name] = found
            return found

        primary = self._hooks.required("ProfilePicker", self.handler, self.handler.schedule, request, run)
        if not isinstance(primary, str) or primary not in record.profiles:
            raise self._hooks.failed("ProfilePicker", self.handler, BadResult("it named a profile that it did not run"))
        if primary in refusals:
            raise refusals.pop(primary)
        stages = {name: Stage.SERVE if name == primary else self._helping[name] for name in record.profiles}
        return SchedulingResult(primary, picks, stages)

    def learn_stages(self, result: SchedulingResult) -> None:
        """Where the handler does not say, a profile is expected to do what it did last."""
        for name, stage in result.stages.items():
            if name not in self._stated:
                self._expected[name] = stage

    def _run(self, name: str, request: Request, tiers: Tiers, record: Record, may_wait: bool) -> Reject | None:
        refusal: Reject | None = None
        for offer in tiers.offers():
            if offer.worst_health and self._stated.get(name) in (Stage.PREFILL, Stage.ENCODE):
                break  # The serving endpoint can do a helper's work, so no helper is better than one that fails.
            if refusal is not None and refusal.status == 429 and offer.worst_health is Health.EJECTED:
                break  # Being told to retry is better than an endpoint that is known to fail.
            outcome = record.profiles[name] = ProfileRecord(list(offer.narrowings))
            refusal = self.profiles[name].run(request, offer.endpoints, self._hooks, outcome)
            if refusal is None:
                return NotNow() if offer.over_capacity and may_wait else None
        if refusal is not None:
            return refusal
        record.profiles[name] = ProfileRecord()
        return no_endpoints(f"no endpoint is healthy enough for the profile {name!r}")

    def _run_on_pin(self, name: str, request: Request, pinned: Endpoint, tiers: Tiers, record: Record) -> bool:
        """If the filters allow the pinned endpoint, makes it the pick, with the usual picks as its fallbacks."""
        if any(picks[0] is pinned for picks in request.picks.values()):
            return False
        outcome = ProfileRecord([Narrowing(PROBE, tiers.candidates, (pinned,))])
        with contextlib.suppress(NotNow):
            self.profiles[name].run(request, (pinned,), self._hooks, outcome)
        if not outcome.picks:
            return False
        usual = record.profiles[name].picks
        outcome.picks = (pinned, *(each for each in usual if each is not pinned))[: max(1, len(usual))]
        record.profiles[name] = outcome
        return True
