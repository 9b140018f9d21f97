"""Lets the profile handler run profiles, and gathers their picks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from epp.api.endpoint import Endpoint
from epp.api.errors import BadResult, Reject
from epp.api.experimental_roles import Steerer
from epp.api.request import Request
from epp.api.response import SchedulingResult
from epp.api.roles import ProfileHandler
from epp.scheduling.hooks import Hooks
from epp.scheduling.profile import Profile
from epp.scheduling.record import Narrowing, ProfileRecord, Record

_EJECTED = "ejected"


@dataclass(frozen=True, slots=True)
class Scheduler:
    handler: ProfileHandler
    profiles: Mapping[str, Profile]
    steerers: Sequence[Steerer]
    hooks: Hooks

    def schedule(self, request: Request, candidates: Sequence[Endpoint], record: Record) -> SchedulingResult:
        steering = self._steer(request, candidates)
        refusals: dict[str, Reject] = {}

        def run(name: str) -> Sequence[Endpoint]:
            if name not in self.profiles:
                raise BadResult("it asked for a profile that the config does not have")
            for steps in _from_strict_to_loose(steering):
                outcome = record.profiles[name] = ProfileRecord(list(steps))
                refusal = self.profiles[name].run(
                    request, steps[-1].after if steps else candidates, self.hooks, outcome
                )
                # Being told to retry is better than an endpoint that is known to fail.
                if not refusal or (refusal.status == 429 and len(steps) == 1 and steps[0].by == _EJECTED):
                    break
            if refusal:
                refusals[name] = refusal
            elif len(outcome.picks) == 1 and _in_doubt(outcome.picks[0]) and steering:
                outcome.picks = (*outcome.picks, *self._fallbacks(name, request, steering[-1].before))
            return outcome.picks

        primary = self.hooks.required("ProfilePicker", self.handler, self.handler.schedule, request, run)
        if not isinstance(primary, str) or primary not in record.profiles:
            raise self.hooks.failed("ProfilePicker", self.handler, BadResult("it named a profile that it did not run"))
        picks = {name: outcome.picks for name, outcome in record.profiles.items() if outcome.picks}
        if primary not in picks:
            raise refusals.pop(primary)
        return SchedulingResult(primary, picks)

    def _fallbacks(self, name: str, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """For a request that was sent to test a doubtful endpoint, and so needs its fallback list most."""
        spare = ProfileRecord()
        if sound := [endpoint for endpoint in endpoints if not _in_doubt(endpoint)]:
            self.profiles[name].run(request, sound, self.hooks, spare)
        return spare.picks[:-1]  # The doubtful one takes a place, so a picker that gives no fallbacks still gives none.

    def _steer(self, request: Request, endpoints: Sequence[Endpoint]) -> list[Narrowing]:
        steps = []
        for steerer in self.steerers:
            avoided = self.hooks.optional("Steerer", steerer, steerer.avoid, request, endpoints)
            if avoided and (preferred := [endpoint for endpoint in endpoints if endpoint not in avoided]):
                steps.append(Narrowing(steerer.name, endpoints, preferred))
                endpoints = preferred
        return steps


def _in_doubt(endpoint: Endpoint) -> bool:
    return endpoint.suspect or endpoint.ejected


def _from_strict_to_loose(steering: list[Narrowing]) -> Iterator[list[Narrowing]]:
    """An avoided endpoint is better than none, so steering is given up step by step, and ejection last."""
    yield steering
    for count in reversed(range(len(steering))):
        offered = steering[count].before
        if working := [endpoint for endpoint in offered if not endpoint.ejected]:
            yield [*steering[:count], Narrowing(_EJECTED, offered, working)]
    if steering:
        yield []
