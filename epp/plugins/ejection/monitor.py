"""Turns the outcomes of requests into each endpoint's health."""

import logging
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import epp
from epp.experimental import Health, Stage
from epp.plugins.ejection.assignment import Assigner, Assignment
from epp.plugins.ejection.record import HealthRecord
from epp.plugins.ejection.trial import Trial

log = logging.getLogger(__name__)

_STALLED_SECONDS = 60.0


@dataclass(slots=True)
class Attempt:
    """One request. Its prefill and encode pods share its outcome, since a sidecar passes their errors on."""

    endpoints: dict[epp.Endpoint, Stage]
    stages: Collection[Stage]
    """All that it needed, even where no endpoint was found."""
    booked_at: float
    assignment: Assignment | None
    answered: bool = False
    judged: bool = False
    failed: bool = False


class Monitor:
    """All that ejection knows. It outlives reloads."""

    def __init__(self) -> None:
        self.records = epp.Slot(lambda _: HealthRecord())
        self.assigner = Assigner(self.records)
        self.watched: dict[epp.Endpoint, HealthRecord] = {}
        """Suspect, ejected, or on their way back."""
        self.stream_seconds = 0.0
        """A moving average of how long event streams last."""
        self.unanswered: deque[Attempt] = deque()
        self.probes: deque[Attempt] = deque()
        self.slowest_answer = 0.0
        self.is_closed = False
        """A reload has turned ejection off. Requests that are still open must not start a trial that none would end."""


@dataclass(frozen=True, slots=True)
class Judge:
    """Applies one config's settings to the monitor."""

    monitor: Monitor
    pool: Callable[[], Sequence[epp.Endpoint]]
    report: Callable[[epp.Endpoint, Health], None]
    probe_interval: float
    silence_timeout: float

    def begin(self, attempt: Attempt) -> None:
        monitor, assignment = self.monitor, attempt.assignment
        self._notice_silence(attempt.booked_at)
        monitor.unanswered.append(attempt)
        monitor.assigner.saw_request()
        if assignment is None:
            return
        was_sent = assignment.endpoint in attempt.endpoints
        if not assignment.trials:
            monitor.assigner.saw_probe(monitor.records[assignment.endpoint], was_sent, attempt.booked_at)
            monitor.probes.extend([attempt] * was_sent)
        if not was_sent:
            attempt.assignment = None

    def note_answer(self, attempt: Attempt, now: float) -> None:
        monitor, attempt.answered = self.monitor, True
        for endpoint in attempt.endpoints:
            monitor.records[endpoint].answered_at = now
        monitor.slowest_answer = max(now - attempt.booked_at, 0.99 * monitor.slowest_answer)

    def judge_silence(self, attempt: Attempt, now: float) -> None:
        """A refused connection and a client that gave up look alike, but a working endpoint has answered others."""
        records = self.monitor.records
        attempt.endpoints = {e: s for e, s in attempt.endpoints.items() if records[e].answered_at < attempt.booked_at}
        self.judge(attempt, True, now)

    def judge(self, attempt: Attempt, failed: bool | None, now: float) -> None:
        """`failed` is None when the attempt showed nothing. A success may later turn out to be a failure."""
        is_revision = attempt.judged
        if is_revision and (attempt.failed or not failed):
            return
        attempt.judged, attempt.failed = True, failed is not False
        assignment, records = attempt.assignment, self.monitor.records
        if assignment is not None and not assignment.trials and not is_revision:
            records[assignment.endpoint].probing = False
        if failed is None or self.monitor.is_closed:
            return
        for endpoint, stage in attempt.endpoints.items():
            record = records[endpoint]
            is_tested = assignment is not None and assignment.endpoint is endpoint
            if record.probe_interval:
                if is_tested:
                    self._judge_probe(endpoint, record, failed, now)
                continue
            record.add(failed, stage, now)
            if assignment is not None and is_tested:
                self._add_evidence(attempt, assignment, failed, is_revision, now)
            if failed and record.needs_trial(now):
                self._open_trial(endpoint, record, now)

    def _notice_silence(self, now: float) -> None:
        monitor = self.monitor
        overdue = now - max(self.silence_timeout, 3 * monitor.slowest_answer)
        waiting = monitor.unanswered
        while waiting and (waiting[0].answered or waiting[0].judged or waiting[0].booked_at < overdue):
            attempt = waiting.popleft()
            if not (attempt.answered or attempt.judged) and self._has_silent_endpoint(attempt):
                self.judge_silence(attempt, now)
        while monitor.probes and monitor.probes[0].booked_at < overdue:
            probe = monitor.probes.popleft()  # A gRPC stream may stay open for hours, and holds up the next probe.
            self.judge(probe, False if probe.answered else None, now)

    def _has_silent_endpoint(self, attempt: Attempt) -> bool:
        return any(self.monitor.records[each].answered_at < attempt.booked_at for each in attempt.endpoints)

    def _judge_probe(self, endpoint: epp.Endpoint, record: HealthRecord, failed: bool, now: float) -> None:
        record.add_probe(failed, now)
        if not failed:
            self.monitor.assigner.saw_good_probe()
        if not record.health:
            self.report(endpoint, Health.HEALTHY)
            log.info("an endpoint has healed", extra={"endpoint": endpoint.name})

    def _add_evidence(self, attempt: Attempt, assignment: Assignment, failed: bool, again: bool, now: float) -> None:
        served = assignment.endpoint
        for suspect, trial in assignment.trials.items():
            record = self.monitor.records[suspect]
            if record.trial is not trial or trial.stage not in attempt.stages:
                continue
            if served is suspect:
                arm = trial.suspect
            elif suspect in attempt.endpoints:  # It had another stage of the request, for want of anything better.
                continue
            else:
                arm = trial.other_suspects if served in assignment.trials else trial.peers
            arm.total += not again
            arm.failed = min(arm.total, arm.failed + failed)
            if sick := trial.verdict():
                record.eject(now, self.probe_interval)
                log.warning("ejecting an endpoint that fails where its peers do not", extra={"endpoint": suspect.name})
            elif sick is not None:
                record.clear(now)
            self.report(suspect, record.health)

    def _open_trial(self, endpoint: epp.Endpoint, record: HealthRecord, now: float) -> None:
        watched, pool = self.monitor.watched, self.pool()
        for other, its in watched.items():
            trial = its.trial
            # One with no peer for its requests gets no verdict, and must not stay a suspect for ever.
            if trial and not (trial.peers.total or trial.other_suspects.total) and now - trial.began > _STALLED_SECONDS:
                its.clear(now)
                self.report(other, Health.HEALTHY)
        if endpoint in pool and sum(bool(its.health) for its in watched.values()) + 1 < len(pool):
            record.trial, watched[endpoint] = Trial(now, record.failed_stage), record
            self.report(endpoint, Health.SUSPECT)
