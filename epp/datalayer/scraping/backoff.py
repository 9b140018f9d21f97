"""Idle back-off: an endpoint is scraped less often while its pages tell nothing that the picker's own counts do not."""

import asyncio
import math
from collections.abc import Callable, Collection

from epp.api.endpoint import Endpoint, ServerMetrics
from epp.api.plugin import Plugin
from epp.api.sources import ReadsMetrics

INTERVAL_SECONDS = 0.05
STALE_SECONDS = 2.0
QUIET_PAGES = 3
"""Quiet pages in a row before the back-off starts. A request that was sent a moment ago may not be on the first."""
BURST = 3
"""The rise in requests in flight that ends the back-off. Saturation counts them as queued until a page is read."""
QUIET_CACHE_USAGE = 0.25
QUIET_CACHE_CHANGE = 0.1
LONGEST_IDLE_SECONDS = 0.5
SCRAPES_BEFORE_STALE = 4
ENDPOINTS_PER_TICK = 8
"""Idle endpoints are read a few together: enough to share a wake-up, and too few to hold up a request for long."""


def idle_interval(staleness: float, plugins: Collection[Plugin]) -> float:
    """The seconds between scrapes of an idle endpoint, or 0 if these plugins cannot do with a back-off."""
    readers = [plugin for plugin in plugins if isinstance(plugin, ReadsMetrics)]
    if any(reader.full_at_queue < BURST for reader in readers):
        return 0.0  # An endpoint would read as full before a burst could end the back-off.
    shortest = min([staleness, *(reader.stale_after for reader in readers)])
    return min(LONGEST_IDLE_SECONDS, shortest / SCRAPES_BEFORE_STALE)


class IdleBackoff:
    """Decides when the `number`th endpoint of a pool may go unread. The simulator uses it too."""

    def __init__(self, endpoint: Endpoint, number: int, interval: float, tick: float) -> None:
        self._endpoint, self._tick = endpoint, tick
        self._idle_ticks = math.floor(interval / tick + 1e-9) if tick else 0
        self._phase = number // ENDPOINTS_PER_TICK
        self._previous: ServerMetrics | None = None
        self._quiet_pages = self._burst_at = 0
        self._idle_until = -math.inf

    def saw_page(self, now: float) -> None:
        """Call it once the page is recorded on the endpoint."""
        endpoint = self._endpoint
        self._quiet_pages = self._quiet_pages + 1 if self._is_quiet() else 0
        self._previous, self._burst_at = endpoint.metrics, endpoint.in_flight + BURST
        self._idle_until = -math.inf
        if self._quiet_pages >= QUIET_PAGES and self._idle_ticks > 1:
            tick = round(now / self._tick)
            next_turn = tick + self._idle_ticks - (tick - self._phase) % self._idle_ticks
            self._idle_until = (next_turn - 0.5) * self._tick

    def is_idle(self, now: float) -> bool:
        return now < self._idle_until and self._endpoint.in_flight < self._burst_at

    def reset(self) -> None:
        """Ends the back-off, until the pages have been quiet again."""
        self._quiet_pages, self._idle_until = 0, -math.inf

    def _is_quiet(self) -> bool:
        endpoint, page, previous = self._endpoint, self._endpoint.metrics, self._previous
        if page is None or previous is None or page.waiting != 0:
            return False
        usage = page.kv_cache_usage or 0
        return (
            endpoint.load == endpoint.in_flight < self._burst_at
            and usage < QUIET_CACHE_USAGE
            and abs(usage - (previous.kv_cache_usage or 0)) < QUIET_CACHE_CHANGE
            and (page.running_adapters, page.waiting_adapters) == (previous.running_adapters, previous.waiting_adapters)
        )


class IdleEndpoints:
    """The endpoints that are backing off. One timer checks them all on each tick, so requests pay nothing for it."""

    def __init__(self, tick: float, now: Callable[[], float]) -> None:
        self._tick, self._now = tick, now
        self._waiting: list[tuple[IdleBackoff, float, asyncio.Future[None]]] = []
        self._under_pressure = False

    def wait(self, backoff: IdleBackoff, not_before: float) -> asyncio.Future[None]:
        """A future that is done when the endpoint should be read."""
        if not self._waiting:
            self._check_at_next_tick()
        due = asyncio.get_running_loop().create_future()
        self._waiting.append((backoff, not_before - self._tick / 2, due))
        return due

    def note_pressure(self) -> None:
        """Ends every back-off at the next tick."""
        self._under_pressure = bool(self._waiting)

    def _check_at_next_tick(self) -> None:
        now, tick = self._now(), self._tick
        asyncio.get_running_loop().call_later((round(now / tick) + 1) * tick - now, self._check)

    def _check(self) -> None:
        now, waiting, self._waiting = self._now(), self._waiting, []
        for entry in waiting:
            backoff, not_before, due = entry
            if self._under_pressure:
                backoff.reset()
            if due.cancelled():
                continue
            if now < not_before or backoff.is_idle(now):
                self._waiting.append(entry)
            else:
                due.set_result(None)
        self._under_pressure = False
        if self._waiting:
            self._check_at_next_tick()
