"""Keeps the picker useful when requests come faster than one core can route them.

Reading a request off the wire is cheap, and parsing and picking are not. So those get a slice of each round of the
event loop, and the rest of the round belongs to open streams, health probes and cancellations. What does not fit the
slice waits in a backlog, where the wait can be seen: a burst is served whole, but a backlog that stands is cut short,
lowest priority first.
"""

import asyncio
import math
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from epp.api.context import Context
from epp.api.errors import Reject, busy
from epp.extproc.turns import Turns

SLICE_SECONDS = 0.01
BURST_SECONDS = 2.0
"""How long a backlog may stand before anything is refused."""
_SHEDDING_SECONDS = 1.0
"""How long after a refusal the backlog is still kept short, even if it empties."""
_SMALL_BYTES = 8192
_ACCEPT_SECONDS, _ACCEPT_ROUNDS = 0.001, 8
"""grpcio accepts a call on a thread of its own, and then over several rounds of the loop, however long those take."""
_LONGEST_REST_SECONDS = 0.04
_BUSY_WINDOW_SECONDS = 10.0


class Waiter(Protocol):
    """Either call makes it leave the backlog, and neither raises."""

    def take_slice(self) -> None: ...
    def refuse(self, refusal: Reject) -> None: ...


class _Reading(NamedTuple):
    at: float
    cpu_seconds: float
    routing_seconds: float


class Overload:
    """Large bodies have a backlog of their own, whose slices take turns with the paused readings that they become."""

    def __init__(self, max_delay: float, turns: Turns, context: Context, *, slow_to_accept: bool) -> None:
        self.now, metrics = context.now, context.metrics
        self.max_delay = max_delay
        self.slow_to_accept = slow_to_accept
        """grpcio accepts one call in several rounds of the loop, and would hide a backlog behind our slices."""
        self.last_arrival = -math.inf
        self._small = Backlog(self, lambda serve: asyncio.get_running_loop().call_soon(serve))
        self._large = Backlog(self, turns.wait)
        self.sheds_until = -math.inf
        self._highest_refused = (-math.inf, -math.inf)
        """A priority, and until when it counts."""
        self._readings = deque([self._reading()])
        about = "Requests refused because the picker itself could not keep up."
        self._refusals = metrics.counter("epp_overload_refusals_total", about)[()]
        about = "The share of the time that the picker has been busy lately; 1 while it is refusing for want of time."
        metrics.gauge("epp_busy_ratio", about, lambda: [((), self.busy_ratio())])

    def backlog_for(self, body_size: int) -> "Backlog":
        return self._small if body_size <= _SMALL_BYTES else self._large

    def outranked(self, priority: int, now: float) -> bool:
        """Whether a more important request has just been refused, from either backlog."""
        highest, until = self._highest_refused
        return now < until and priority < highest

    def refusal(self, priority: int, now: float) -> Reject:
        self._refusals.value += 1
        self.sheds_until = now + _SHEDDING_SECONDS
        if not self.outranked(priority, now):
            self._highest_refused = priority, now + self.max_delay
        return busy("the endpoint picker is overloaded")

    def busy_ratio(self) -> float:
        """Since the latest reading that is at least ten seconds old."""
        latest, readings = self._reading(), self._readings
        while len(readings) > 1 and readings[1].at <= latest.at - _BUSY_WINDOW_SECONDS:
            readings.popleft()
        first = readings[0]
        if latest.at - readings[-1].at >= 1:
            readings.append(latest)
        # A CPU limit, a busy node or a plugin that blocks can leave the picker short of time at any share of a core.
        seconds = max(latest.cpu_seconds - first.cpu_seconds, latest.routing_seconds - first.routing_seconds)
        return 1.0 if latest.at < self.sheds_until else min(1.0, seconds / max(latest.at - first.at, 1e-3))

    def _reading(self) -> _Reading:
        return _Reading(self.now(), time.process_time(), self._small.seconds_worked + self._large.seconds_worked)


class Backlog:
    """Requests that are whole and not yet parsed, by priority and then in order of arrival."""

    def __init__(self, overload: Overload, schedule: Callable[[Callable[[], None]], object]) -> None:
        self._overload = overload
        self._now = overload.now
        self._schedule = schedule
        self._bands: dict[int, OrderedDict[Waiter, float]] = {}
        self._served_at: deque[float] = deque()
        self._standing_since = self._slice_ended_at = self._spent = 0.0
        self.seconds_worked = 0.0
        self._is_due = False
        self._rested_at, self._quiet_rounds = 0.0, 0

    def run_at_once(self, work: Callable[[], None]) -> bool:
        """Does a request's work if the slice has time left, and returns whether it did."""
        if self._is_due:
            return False
        started = self._now()
        try:
            work()
        finally:
            seconds = self._now() - started
            self._spent += seconds
            self.seconds_worked += seconds
            if self._spent >= SLICE_SECONDS and self._overload.max_delay:
                self._end_slice()
        return True

    def is_shedding(self, now: float) -> bool:
        return now < self._overload.sheds_until or (bool(self._bands) and now - self._standing_since > BURST_SECONDS)

    def check(self, priority: int, now: float) -> None:
        """Refuses a request that would wait too long: more are ahead of it than were served in that time."""
        ahead = sum(len(band) for rank, band in self._bands.items() if rank >= priority)
        # Until the backlog has stood that long, the number served shows the demand and not what could be served.
        is_too_long = ahead > self._served_lately(now) and now - self._standing_since >= self._overload.max_delay
        if is_too_long or self._overload.outranked(priority, now):
            raise self._overload.refusal(priority, now)

    def join(self, waiter: Waiter, priority: int) -> None:
        now = self._now()
        if self.is_shedding(now):
            self.check(priority, now)
        if not self._bands:
            self._standing_since = now
        self._bands.setdefault(priority, OrderedDict())[waiter] = now

    def leave(self, waiter: Waiter, priority: int) -> None:
        band = self._bands[priority]
        del band[waiter]
        if not band:
            del self._bands[priority]

    def _served_lately(self, now: float) -> int:
        served_at = self._served_at
        while served_at and served_at[0] < now - self._overload.max_delay:
            served_at.popleft()
        return len(served_at)

    def _end_slice(self) -> None:
        self._spent, self._is_due, self._slice_ended_at, self._quiet_rounds = 0.0, True, self._now(), 0
        self._schedule(self._serve)

    def _serve(self) -> None:
        now = started = self._now()
        if self._overload.slow_to_accept and self._lets_calls_in(now):
            return
        while self._bands:
            if now - started >= SLICE_SECONDS:
                self._served_lately(now)
                self._end_slice()
                return
            if not (self.is_shedding(now) and self._refuse_one_overdue(now)):
                self._served_at.append(now)
                next(iter(self._bands[max(self._bands)])).take_slice()
            before, now = now, self._now()
            self.seconds_worked += now - before
        self._served_lately(now)
        self._spent, self._is_due = now - started, False

    def _lets_calls_in(self, now: float) -> bool:
        """Puts the next slice off while calls are still arriving, and returns whether it did."""
        if self._quiet_rounds and self._overload.last_arrival >= self._rested_at:
            self._quiet_rounds = 1
        if self._quiet_rounds > _ACCEPT_ROUNDS or now - self._slice_ended_at >= _LONGEST_REST_SECONDS:
            return False
        self._rested_at, self._quiet_rounds = now, self._quiet_rounds + 1
        pause = _ACCEPT_SECONDS if self._quiet_rounds == _ACCEPT_ROUNDS // 2 else 0
        asyncio.get_running_loop().call_later(pause, self._serve)
        return True

    def _refuse_one_overdue(self, now: float) -> bool:
        """Such a request was let in during a burst, or has been overtaken by more important ones."""
        for priority in sorted(self._bands):
            waiter, since = next(iter(self._bands[priority].items()))
            if now - since > 2 * self._overload.max_delay:
                waiter.refuse(self._overload.refusal(priority, now))
                return True
        return False
