"""Ends running requests with a priority below 0, to make room for a queued request that outranks them."""

import asyncio
import itertools
import math
from collections.abc import Callable

from epp.api.errors import Reject
from epp.api.metrics import MetricSet
from epp.requestcontrol.labels import pool_label
from epp.state.pool import Pool

Interrupt = Callable[[Reject], None]
"""Answers a request in its server's place, and closes its exchange."""

MOST_AT_ONCE = 2
"""What a request frees is only a guess, so a few go, and then the pool is looked at again."""
_CONFIRMATION_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class Evictor:
    """`look_again` is called when the pool has had time to show what the last evictions freed."""

    def __init__(self, pool: Pool, metrics: MetricSet, now: Callable[[], float], look_again: Callable[[], None]):
        self._pool, self._now, self._look_again = pool, now, look_again
        self._running: dict[int, dict[Interrupt, None]] = {}
        """By priority, oldest first."""
        self._excess = self._expected_relief = 0.0
        name, by_pool = "llm_d_epp_flow_control_", ("inference_pool",)
        about = "Running requests that were evicted, by the priority that needed their room."
        self._issued = metrics.counter(f"{name}revocations_issued_total", about, ("priority", *by_pool))
        self._ended = metrics.counter(f"{name}revocations_total", "Evictions that have ended.", ("outcome", *by_pool))
        about = "The time to end an evicted request's stream."
        self._delays = metrics.histogram(
            f"{name}revocation_confirmation_seconds", about, _CONFIRMATION_SECONDS, by_pool
        )
        about = "How far saturation was above the ceiling at the last eviction."
        metrics.gauge(f"{name}reclaim_target", about, lambda: [((pool_label(pool),), self._excess)], by_pool)
        about = "The saturation that the last evictions should free, until the pool has had time to show it."
        metrics.gauge(f"{name}pending_reclaim", about, lambda: [((pool_label(pool),), self._expected_relief)], by_pool)

    def add(self, priority: int, interrupt: Interrupt) -> None:
        self._running.setdefault(priority, {})[interrupt] = None

    def discard(self, interrupt: Interrupt) -> None:
        for running in self._running.values():
            running.pop(interrupt, None)

    def make_room(self, priority: int, saturation: float, ceiling: float, grace: float) -> None:
        """For a band that its ceiling holds up. The lowest priority goes first, and within it the newest request."""
        victims = [
            interrupt
            for lower in sorted(self._running)
            if lower < priority
            for interrupt in itertools.islice(reversed(self._running[lower]), MOST_AT_ONCE)
        ]
        if not victims or self._expected_relief or ceiling <= 0:  # Nothing would get a band past a ceiling of 0.
            return
        each_frees = saturation / max(1, sum(endpoint.in_flight for endpoint in self._pool.endpoints))
        self._excess, pool = saturation - ceiling, pool_label(self._pool)
        for interrupt in victims[: min(MOST_AT_ONCE, max(1, math.ceil(self._excess / each_frees)))]:
            started = self._now()
            self.discard(interrupt)
            self._expected_relief += each_frees
            self._issued[str(priority), pool].add()
            interrupt(
                Reject("the request was evicted for one with a higher priority", 429, reason="evicted", retry_after=1)
            )
            self._ended["confirmed", pool].add()
            self._delays[pool,].observe(self._now() - started)
        asyncio.get_running_loop().call_later(grace, self._end_grace)

    def _end_grace(self) -> None:
        self._expected_relief = 0.0
        self._look_again()
