"""Chooses the requests that test doubtful endpoints. They are real requests, so their share is bounded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random

import epp
from epp.plugins.ejection.record import LONGEST_WAIT_SECONDS, HealthRecord
from epp.plugins.ejection.trial import Trial

_REQUESTS_BETWEEN_PROBES = 40
_REFUSED_PROBE_SECONDS = 0.1


@dataclass(slots=True)
class Assignment:
    """The endpoint that one request is to test, and the trials for which that is evidence. A probe has none."""

    endpoint: epp.Endpoint
    trials: Mapping[epp.Endpoint, Trial] = field(default_factory=dict)


class Assigner:
    def __init__(self, records: epp.Slot[HealthRecord]) -> None:
        self._records = records
        self._requests_since_probe = 0
        self._probed_at = -math.inf

    def assign(
        self, watched: Sequence[epp.Endpoint], candidates: Sequence[epp.Endpoint], random: Random, now: float
    ) -> Assignment | None:
        """`watched` are the candidates with a record that is not clean. It changes nothing."""
        records = self._records
        trials = {each: trial for each in watched if (trial := records[each].trial) and each.suspect}
        if trials and (drawn := self._draw(trials, candidates, random)) is not None:
            return Assignment(drawn, trials)
        # However many endpoints are ejected, they share one allowance of probes that may fail.
        may_fail = (
            self._requests_since_probe >= _REQUESTS_BETWEEN_PROBES or now >= self._probed_at + LONGEST_WAIT_SECONDS
        )
        due = [
            each
            for each in watched
            if (record := records[each]).probe_interval
            and not record.probing
            and now >= record.probe_at
            and (may_fail or record.good_probes)
        ]
        return Assignment(min(due, key=lambda each: records[each].probe_at)) if due else None

    def saw_request(self) -> None:
        self._requests_since_probe += 1

    def saw_probe(self, record: HealthRecord, was_sent: bool, now: float) -> None:
        if not was_sent:  # No profile of this request could use the endpoint.
            record.probe_at = now + _REFUSED_PROBE_SECONDS
            return
        record.probing = True
        if not record.good_probes:
            self._requests_since_probe, self._probed_at = 0, now

    def saw_good_probe(self) -> None:
        self._requests_since_probe = _REQUESTS_BETWEEN_PROBES

    def _draw(
        self, trials: Mapping[epp.Endpoint, Trial], candidates: Sequence[epp.Endpoint], random: Random
    ) -> epp.Endpoint | None:
        """Each suspect gets about what round robin would give it: it draws no traffic, and its capacity is not lost."""
        share = min(0.15, max(0.02, 1 / len(candidates)), 1 / (len(trials) + 2))
        ticket = int(random.random() / share)
        if ticket < len(trials):
            fewest = min(trial.suspect.total for trial in trials.values())
            return random.choice([each for each, trial in trials.items() if trial.suspect.total <= fewest + 1])
        if ticket >= len(trials) + max(2, len(trials) // 2):
            return None
        peers = [each for each in candidates if not each.health]
        peers = [each for each in peers if not self._records[each].fails_often] or peers
        # When many fail at once, only a recent success shows that a peer is not one of them.
        since = min(trial.began for trial in trials.values())
        proven = [each for each in peers if self._records[each].succeeded_at >= since]
        return random.choice(proven or peers) if peers else None
