"""Holds scraping to a share of a core. Each endpoint has an equal part, so a costly one slows only itself."""

import math
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from statistics import median_low
from time import thread_time
from typing import Any, TypeVar

T = TypeVar("T")

OVERHEAD = 1.35
"""Reading sockets, parsing HTTP and waking the event loop happen outside the steps that a `CpuMeter` times."""
TICK_SECONDS = 0.05


def tick_for(interval: float) -> float:
    """The grid on which scrapes start: the coarsest, up to `TICK_SECONDS`, that fits `interval` exactly."""
    return interval / max(1, math.ceil(interval / TICK_SECONDS - 1e-9))


def on_a_tick(seconds: float, now: float, tick: float) -> float:
    """Rounds a wait so that scrapes wake together. One that wakes alone, to cold CPU caches, costs twice as much."""
    if not tick or seconds < tick:
        return seconds
    return round((now + seconds) / tick) * tick - now


class CpuMeter:
    """The usual CPU cost of one job. A median, so that a garbage collection or a TLS handshake does not stall it."""

    def __init__(self) -> None:
        self._costs = deque([0.0], maxlen=5)

    @property
    def cost(self) -> float:
        return median_low(self._costs) * OVERHEAD

    @types.coroutine
    def run(self, job: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
        """Awaits `job`, timing its own steps and none of the requests that are served between them."""
        spent = 0.0
        resume: Callable[[Any], Any] = job.send
        value = None
        try:
            while True:
                started = thread_time()
                try:
                    awaited = resume(value)
                except StopIteration as done:
                    result: T = done.value
                    return result
                finally:
                    spent += thread_time() - started
                try:
                    resume, value = job.send, (yield awaited)
                except BaseException as error:
                    resume, value = job.throw, error
        finally:
            self._costs.append(spent)
            del value  # An error that was thrown in holds this frame.


class Allowance:
    """One endpoint's part of the budget, which its jobs share."""

    def __init__(self) -> None:
        self._paid_at = 0.0

    def spend(self, cost: float, share: float, now: float) -> float:
        """Returns the seconds until everything spent so far has been earned back, at `share` of a core."""
        self._paid_at = max(self._paid_at, now) + cost / share
        return self._paid_at - now
