"""Keeps traffic away from endpoints that fail, or never answer, when their peers do not."""

import logging
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from pydantic import Field

import epp
from epp.experimental import Booked, Duration, PoolObserver, ResponseStart, Steerer
from epp.plugins.ejection.standing import Standing
from epp.plugins.ejection.trial import Trial

log = logging.getLogger(__name__)

_GRPC_SERVER_ERRORS = (2, 4, 13, 14, 15)
_FIRST_SHARE = 0.1
_STALLED_SECONDS = 60.0
_MOST_TRIALS = 3
"""A suspect loses its traffic while on trial, and a bad client can make suspects."""


@dataclass(slots=True)
class _Lot:
    """How one request was steered."""

    sent_to: epp.Endpoint | None = None
    trials: dict[epp.Endpoint, Trial] = field(default_factory=dict)


@dataclass(slots=True)
class _Attempt:
    endpoint: epp.Endpoint
    booked_at: float
    lot: _Lot | None
    is_probe: bool = False
    answered: bool = False
    judged: bool = False


class OutlierEjection(Steerer, Booked, ResponseStart, epp.ResponseComplete, PoolObserver):
    """Ejects an endpoint that fails requests which its peers serve, probes it, and brings it back gradually."""

    type_name = "outlier-ejection"
    implicit = True

    class Params(epp.Params):
        enabled: bool = True
        """False turns ejection off."""
        probe_interval: Duration = Field(default=1.0, gt=0)
        """The first wait before a probe. It doubles with each failure, up to 30 s."""
        recovery_time: Duration = 10.0
        """How long a healed endpoint takes to get its full share back."""
        silence_timeout: Duration = Field(default=10.0, gt=0)
        """An endpoint that has answered nothing for this long, and for thrice the slowest recent answer, has failed."""

    params: Params

    def setup(self) -> None:
        self._standings = epp.Slot(lambda _: Standing())
        self._lots: epp.Slot[_Lot] = epp.Slot()
        self._attempts: epp.Slot[_Attempt] = epp.Slot()
        self._unanswered: deque[_Attempt] = deque()
        self._probes: deque[_Attempt] = deque()
        self._watched: dict[epp.Endpoint, Standing] = {}
        self._slowest_answer = 0.0
        self.context.metrics.gauge(
            "epp_endpoint_ejected",
            "1 while an endpoint is ejected.",
            lambda: [((e.name, e.namespace), e.ejected) for e in self.context.endpoints],
            ("endpoint_name", "namespace"),
        )

    def avoid(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Collection[epp.Endpoint]:
        if request.dry_run:
            return [endpoint for endpoint in endpoints if endpoint.ejected]
        now = self.context.now()
        self._notice_silence(now)
        if not self._watched or len(endpoints) < 2:
            return ()
        lot, avoided = _Lot(), set()
        for endpoint in filter(self._watched.__contains__, endpoints):
            standing = self._watched[endpoint]
            if standing.trial is not None:
                lot.trials[endpoint] = standing.trial
            elif endpoint.ejected:
                standing.passed_over += 1
                if lot.sent_to is None and standing.probe_is_due(now):
                    lot.sent_to = endpoint
            elif self._lets_in(endpoint, now - standing.returned_at):
                continue
            avoided.add(endpoint)
        if lot.trials and lot.sent_to is None:
            lot.sent_to = self._draw(list(lot.trials), [e for e in endpoints if e not in avoided])
        if lot.sent_to is None:
            return avoided
        self._lots[request] = lot
        return set(endpoints) - {lot.sent_to}

    def describe(self, endpoint: epp.Endpoint) -> str:
        standing = self._watched.get(endpoint)
        return (
            "" if standing is None else "ejected" if endpoint.ejected else "suspect" if standing.trial else "returning"
        )

    def on_booked(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        if not self.params.enabled:
            return
        attempt = self._attempts[request] = _Attempt(result.endpoint, self.context.now(), self._lots.pop(request))
        self._unanswered.append(attempt)
        if result.endpoint.ejected:
            attempt.is_probe = self._standings[result.endpoint].probing = True
            self._probes.append(attempt)
        elif attempt.lot is not None and (passed := attempt.lot.sent_to) is not None and passed.ejected:
            self._standings[passed].put_off_probe(attempt.booked_at)  # A filter refused it.

    def on_start(self, request: epp.Request, response: epp.Response) -> None:
        if (attempt := self._attempts.get(request)) is not None:
            self._note_answer(attempt, response)
            if not request.is_grpc:  # Its status comes last.
                self._judge(attempt, _failed(response))

    def on_complete(self, request: epp.Request, response: epp.Response) -> None:
        attempt = self._attempts.pop(request)
        if attempt is None or attempt.judged:
            return
        if response.refused:
            self._judge(attempt, None)
        elif response.status and (attempt.answered or not response.aborted or _failed(response)):
            self._note_answer(attempt, response)
            self._judge(attempt, _failed(response))
        else:
            # A refused connection and a client that gave up look alike; a working endpoint has answered others.
            self._judge(attempt, True if self._has_been_silent(attempt) else None)

    def on_endpoint_removed(self, endpoint: epp.Endpoint) -> None:
        self._watched.pop(endpoint, None)

    def _lets_in(self, endpoint: epp.Endpoint, seconds_back: float) -> bool:
        if seconds_back >= self.params.recovery_time:
            del self._watched[endpoint]
            return True
        return self.context.random.random() < max(_FIRST_SHARE, seconds_back / self.params.recovery_time)

    def _draw(self, suspects: list[epp.Endpoint], peers: list[epp.Endpoint]) -> epp.Endpoint | None:
        """One share of the requests goes to each suspect, and two to their soundest peers. The rest are left alone."""
        random = self.context.random
        share = min(0.15, max(0.02, 1 / (len(suspects) + len(peers))))
        ticket = int(random.random() / share)
        if ticket < len(suspects):
            return suspects[ticket]
        if ticket >= len(suspects) + 2 or not peers:
            return None
        return random.choice([peer for peer in peers if not self._standings[peer].is_in_doubt] or peers)

    def _note_answer(self, attempt: _Attempt, response: epp.Response) -> None:
        attempt.answered = True
        now = self._standings[response.endpoint].answered_at = self.context.now()
        self._slowest_answer = max(now - attempt.booked_at, 0.99 * self._slowest_answer)

    def _has_been_silent(self, attempt: _Attempt) -> bool:
        return self._standings[attempt.endpoint].answered_at < attempt.booked_at

    def _notice_silence(self, now: float) -> None:
        overdue = now - max(self.params.silence_timeout, 3 * self._slowest_answer)
        waiting = self._unanswered
        while waiting and (waiting[0].answered or waiting[0].judged or waiting[0].booked_at < overdue):
            attempt = waiting.popleft()
            if not attempt.answered and self._has_been_silent(attempt):
                self._judge(attempt, True)
        while self._probes and self._probes[0].booked_at < overdue:
            probe = self._probes.popleft()  # A gRPC stream may stay open for hours, and holds up the next probe.
            self._judge(probe, False if probe.answered else None)

    def _judge(self, attempt: _Attempt, failed: bool | None) -> None:
        """`failed` is None when the attempt showed nothing."""
        if attempt.judged:
            return
        attempt.judged = True
        endpoint, now = attempt.endpoint, self.context.now()
        standing = self._standings[endpoint]
        if attempt.is_probe:
            standing.probing = False
        if failed is None:
            return
        if attempt.is_probe and endpoint.ejected:
            standing.judge_probe(failed, now)
            if not standing.wait:
                endpoint.ejected = False
                log.info("an endpoint has healed", extra={"endpoint": endpoint.name})
            return
        standing.record(failed)
        if attempt.lot is not None and attempt.lot.sent_to is endpoint:  # Or else a filter overruled the lot.
            self._give_evidence(attempt.lot, endpoint, failed, now)
        if failed and standing.is_suspicious(now):
            self._drop_stalled_trials(now)
            if self._can_spare(endpoint):
                standing.trial, endpoint.suspect = Trial(now), True
                self._watched[endpoint] = standing

    def _drop_stalled_trials(self, now: float) -> None:
        """A suspect with no peer for its requests gets no verdict, and must not keep others from a trial."""
        for endpoint, standing in self._watched.items():
            trial = standing.trial
            if trial and not (trial.peers.total or trial.fellows.total) and now - trial.began > _STALLED_SECONDS:
                standing.acquit(now)
                endpoint.suspect = False

    def _give_evidence(self, lot: _Lot, served: epp.Endpoint, failed: bool, now: float) -> None:
        for suspect, trial in lot.trials.items():
            standing = self._standings[suspect]
            if standing.trial is not trial:
                continue
            (trial.suspect if served is suspect else trial.fellows if served in lot.trials else trial.peers).add(failed)
            sick = trial.verdict()
            suspect.suspect = sick is None
            if sick:
                standing.eject(now, self.params.probe_interval)
                suspect.ejected = True
                log.warning("ejecting an endpoint that fails where its peers do not", extra={"endpoint": suspect.name})
            elif sick is not None:
                standing.acquit(now)

    def _can_spare(self, endpoint: epp.Endpoint) -> bool:
        pool = self.context.endpoints
        trials = sum(standing.trial is not None for standing in self._watched.values())
        ejected = sum(other.ejected for other in self._watched)
        return trials < _MOST_TRIALS and trials + ejected + 1 < len(pool) and endpoint in pool


def _failed(response: epp.Response) -> bool:
    fell_back = response.endpoint is not response.result.endpoint
    return fell_back or response.status >= 500 or response.grpc_status in _GRPC_SERVER_ERRORS
