"""Lets an endpoint go unread while its pages tell nothing that the picker's own counts do not."""

import asyncio
import math
from collections.abc import Callable, Collection

from epp.api.endpoint import Endpoint, ServerMetrics
from epp.api.plugin import Plugin

INTERVAL_SECONDS = 0.05
STALE_SECONDS = 2.0
CALM_PAGES = 3
"""In a row. A request that was sent a moment ago may not be on the first."""
BURST = 3
"""A rise in requests in flight. Saturation counts these as queued until a page says otherwise."""
ROOMY_CACHE = 0.25
CACHE_STEP = 0.1
LONGEST_LULL = 0.5
LULLS_TO_STALE = 4
ENDPOINTS_A_BEAT = 8
"""Quiet endpoints are read a few together: enough to share a wake-up, and too few to hold up a request for long."""


def lull_seconds(staleness: float, plugins: Collection[Plugin]) -> float:
    """How long a quiet endpoint may go unread. A saturation detector may have thresholds of its own."""
    if any(getattr(plugin.params, "queue_depth_threshold", None) in range(BURST) for plugin in plugins):
        return 0.0  # It would read as full before a burst could end the rest.
    thresholds = (getattr(plugin.params, "metrics_staleness_threshold", None) for plugin in plugins)
    shortest = min([staleness, *(each for each in thresholds if isinstance(each, float) and each > 0)])
    return min(LONGEST_LULL, shortest / LULLS_TO_STALE)


class Cadence:
    """One endpoint's, which is the `number`th of its pool. The simulator uses it too."""

    def __init__(self, endpoint: Endpoint, number: int, lull: float, tick: float) -> None:
        self._endpoint, self._tick = endpoint, tick
        self._lull_ticks = math.floor(lull / tick + 1e-9) if tick else 0
        self._phase = number // ENDPOINTS_A_BEAT
        self._previous: ServerMetrics | None = None
        self._calm_pages = self._burst_at = 0
        self._rests_until = -math.inf

    def saw_page(self, now: float) -> None:
        """Call it once the page is recorded on the endpoint."""
        endpoint = self._endpoint
        self._calm_pages = self._calm_pages + 1 if self._is_calm() else 0
        self._previous, self._burst_at = endpoint.metrics, endpoint.in_flight + BURST
        self._rests_until = -math.inf
        if self._calm_pages >= CALM_PAGES and self._lull_ticks > 1:
            tick = round(now / self._tick)
            beat = tick + self._lull_ticks - (tick - self._phase) % self._lull_ticks
            self._rests_until = (beat - 0.5) * self._tick

    def rests(self, now: float) -> bool:
        return now < self._rests_until and self._endpoint.in_flight < self._burst_at

    def _is_calm(self) -> bool:
        endpoint, page, previous = self._endpoint, self._endpoint.metrics, self._previous
        if page is None or previous is None or page.waiting != 0:
            return False
        usage = page.kv_cache_usage or 0
        return (
            endpoint.load == endpoint.in_flight < self._burst_at
            and usage < ROOMY_CACHE
            and abs(usage - (previous.kv_cache_usage or 0)) < CACHE_STEP
            and (page.running_adapters, page.waiting_adapters) == (previous.running_adapters, previous.waiting_adapters)
        )


class Lulls:
    """One timer looks over every resting endpoint on each tick, so a booking pays nothing to end a rest."""

    def __init__(self, tick: float, now: Callable[[], float]) -> None:
        self._tick, self._now = tick, now
        self._resting: list[tuple[Cadence, float, asyncio.Future[None]]] = []

    def wait(self, cadence: Cadence, not_before: float) -> asyncio.Future[None]:
        if not self._resting:
            self._plan_look()
        over = asyncio.get_running_loop().create_future()
        self._resting.append((cadence, not_before - self._tick / 2, over))
        return over

    def _plan_look(self) -> None:
        now, tick = self._now(), self._tick
        asyncio.get_running_loop().call_later((round(now / tick) + 1) * tick - now, self._look)

    def _look(self) -> None:
        now, resting, self._resting = self._now(), self._resting, []
        for entry in resting:
            cadence, not_before, over = entry
            if over.cancelled():
                continue
            if now < not_before or cadence.rests(now):
                self._resting.append(entry)
            else:
                over.set_result(None)
        if self._resting:
            self._plan_look()
