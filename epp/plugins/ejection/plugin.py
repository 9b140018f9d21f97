"""Keeps traffic away from endpoints that fail, or never answer, when their peers do not."""

from collections.abc import Collection, Sequence
from functools import partial

from pydantic import Field

import epp
from epp.experimental import (
    Bookkeeper,
    Duration,
    Health,
    Outcome,
    Placement,
    PoolObserver,
    Prober,
    ResponseStart,
    Stage,
    Steerer,
)
from epp.plugins.ejection.assignment import Assignment
from epp.plugins.ejection.monitor import Attempt, Judge, Monitor
from epp.plugins.ejection.record import HISTORY_LENGTH

_FIRST_SHARE = 0.1
_SUSPICIOUSLY_SHORT = 0.1
"""Of a usual stream's length."""


class OutlierEjection(Prober, Steerer, Bookkeeper, ResponseStart, epp.ResponseComplete, PoolObserver):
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
        context, params = self.context, self.params
        self._report = report = partial(context.report_health, reporter=self.name)
        self._monitor = context.keep((self.name, "monitor", params.enabled), Monitor, self._withdraw_reports)
        self._judge = Judge(
            self._monitor, lambda: context.endpoints, report, params.probe_interval, params.silence_timeout
        )
        self._assignments: epp.Slot[Assignment | None] = epp.Slot()
        self._attempts: epp.Slot[Attempt] = epp.Slot()
        context.metrics.gauge(
            "epp_endpoint_ejected",
            "1 while an endpoint is ejected.",
            lambda: [((e.name, e.namespace), e.ejected) for e in context.endpoints],
            ("endpoint_name", "namespace"),
        )

    def probe(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> epp.Endpoint | None:
        monitor, context = self._monitor, self.context
        if not monitor.watched or len(endpoints) < 2:
            return None
        is_whole_pool = endpoints is context.endpoints
        watched = list(monitor.watched) if is_whole_pool else [each for each in endpoints if each in monitor.watched]
        assignment = monitor.assigner.assign(watched, endpoints, context.random, context.now())
        self._assignments[request] = assignment
        return assignment.endpoint if assignment else None

    def avoid(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Collection[epp.Endpoint]:
        """A healed endpoint looks idle and has a cold cache, so it is let in by degrees."""
        if not self._monitor.watched or request.dry_run:
            return ()
        now, chance, recovery = self.context.now(), self.context.random.random, self.params.recovery_time
        return [
            endpoint
            for endpoint, record in self._monitor.watched.items()
            if (seconds_back := now - record.returned_at) < recovery
            and not record.health
            and chance() >= max(_FIRST_SHARE, seconds_back / recovery)
        ]

    def describe(self, endpoint: epp.Endpoint) -> str:
        record = self._monitor.watched.get(endpoint)
        if record is None or record.health:
            return record.health.name.lower() if record else ""
        return "returning" if self.context.now() - record.returned_at < self.params.recovery_time else ""

    def on_placed(self, request: epp.Request, placement: Placement) -> None:
        if placement.stage is not Stage.SERVE or not (self.params.enabled and request.does_inference):
            return
        result = request.result
        if result is None or placement.endpoint is not result.endpoint:
            return  # A fallback. The attempt has been judged already.
        stages, assignment = result.stages, self._assignments.pop(request)
        endpoints = {picks[0]: stages[name] for name, picks in result.picks.items() if stages[name] is not Stage.NONE}
        if assignment is not None and assignment.endpoint is not request.pinned:
            assignment = None
        attempt = self._attempts[request] = Attempt(endpoints, stages.values(), placement.placed_at, assignment)
        self._judge.begin(attempt)
        if self._monitor.watched:
            self._forget_the_recovered(placement)
        if not request.stream:
            return
        record = self._monitor.records[placement.endpoint]
        if record.streams_to_read or attempt.assignment:
            request.needs_response_body = True
            record.streams_to_read = max(0, record.streams_to_read - 1)

    def on_released(self, request: epp.Request, placement: Placement, why: Outcome) -> None:
        if why is Outcome.FELL_BACK and (attempt := self._attempts.pop(request)) is not None:
            attempt.endpoints = {placement.endpoint: placement.stage}
            self._judge.judge(attempt, True, self.context.now())

    def on_start(self, request: epp.Request, response: epp.Response) -> None:
        if (attempt := self._attempts.get(request)) is not None:
            now = self.context.now()
            self._judge.note_answer(attempt, now)
            if not request.is_grpc:  # Its status comes last.
                self._judge.judge(attempt, response.outcome is Outcome.SERVER_ERROR, now)

    def on_complete(self, request: epp.Request, response: epp.Response) -> None:
        if (attempt := self._attempts.pop(request)) is None:
            return
        judge, now, outcome = self._judge, self.context.now(), response.outcome
        if response.is_event_stream:
            self._note_stream(response, now)
        if outcome is Outcome.REFUSED:
            judge.judge(attempt, None, now)
        elif attempt.answered:
            judge.judge(attempt, outcome is Outcome.SERVER_ERROR, now)
        elif outcome is not Outcome.ABORTED:
            judge.note_answer(attempt, now)
            judge.judge(attempt, outcome is Outcome.SERVER_ERROR, now)
        else:
            judge.judge_silence(attempt, now)

    def on_endpoint_removed(self, endpoint: epp.Endpoint) -> None:
        self._monitor.watched.pop(endpoint, None)

    def _note_stream(self, response: epp.Response, now: float) -> None:
        """With bodies off, all that shows of an error event is a stream that ends far sooner than others."""
        monitor, seconds = self._monitor, now - (response.headers_at or now)
        record = monitor.records[response.endpoint]
        if response.error_event:
            record.streams_to_read = HISTORY_LENGTH
        elif not response.chunks and seconds < _SUSPICIOUSLY_SHORT * monitor.stream_seconds:
            record.streams_to_read = max(1, record.streams_to_read)
        monitor.stream_seconds += 0.05 * (seconds - monitor.stream_seconds)

    def _forget_the_recovered(self, placement: Placement) -> None:
        record = self._monitor.watched.get(placement.endpoint)
        if record and not record.health and placement.placed_at - record.returned_at >= self.params.recovery_time:
            del self._monitor.watched[placement.endpoint]

    def _withdraw_reports(self, monitor: Monitor) -> None:
        monitor.is_closed = True
        for endpoint in monitor.watched:
            self._report(endpoint, Health.HEALTHY)
        monitor.watched.clear()
