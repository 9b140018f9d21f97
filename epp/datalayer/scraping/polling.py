"""The loop that every built-in HTTP source runs: read, count and log failures, and wait as the CPU budget requires."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import aiohttp

from epp.api.context import Context
from epp.api.diagnostics import SparseLog, describe_error
from epp.api.endpoint import Endpoint
from epp.api.errors import SetupError
from epp.api.plugin import Plugin
from epp.api.slot import Slot
from epp.datalayer.scraping.backoff import INTERVAL_SECONDS, STALE_SECONDS, IdleBackoff, IdleEndpoints, idle_interval
from epp.datalayer.scraping.client import Link, Proxy
from epp.datalayer.scraping.errors import Absent, ScrapeError, Unavailable, Unreachable, Unreadable
from epp.datalayer.scraping.pacing import Allowance, CpuMeter, on_a_tick, tick_for
from epp.datalayer.scraping.reachability import Reachability
from epp.datalayer.watching import poll_errors
from epp.state.pool import Pool

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 0.25
RETRY_SECONDS = 2.0
"""The longest wait after a failure, for a page that has worked or a pod that may still be starting."""
PROBE_SECONDS = 60.0
"""The longest wait for a page that has never been there."""
STAGGER_SECONDS = 0.002
"""For each endpoint of the pool: the time over which first reads are spread, so that they do not hold up requests."""
PROXY_SECONDS = 1.0
PROXY_ENDPOINTS_PER_SECOND = 20

_ALLOWANCE = Slot(lambda _: Allowance())

Read = Callable[[], Coroutine[Any, Any, float]]
"""Reads once, and returns the seconds until it would like to read again."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The scraping flags. The last four override the metrics source's parameters, where they are set."""

    interval: float = INTERVAL_SECONDS
    steady: bool = False
    """Whether the user chose the interval, so that it holds for idle endpoints too."""
    staleness: float = STALE_SECONDS
    cpu_budget: float = 0.1
    scheme: str | None = None
    path: str | None = None
    port: int | None = None
    insecure_skip_verify: bool | None = None


class Poller:
    """What one config's HTTP sources share: the connections, the CPU budget and the tick on which reads start."""

    session: aiohttp.ClientSession
    """Open while the scraper runs."""

    def __init__(
        self, pool: Pool, context: Context, plugins: Sequence[Plugin], settings: Settings, proxy: Proxy | None
    ) -> None:
        if not settings.cpu_budget > 0:
            raise SetupError("--scrape-cpu-budget must be above 0; 0.1 is a tenth of a core")
        self.pool, self.settings, self.proxy, self.now = pool, settings, proxy, context.now
        self.tick = tick_for(settings.interval)
        self.idle_interval = 0.0 if settings.steady else idle_interval(settings.staleness, plugins)
        self.idle = IdleEndpoints(self.tick, context.now)
        self.reachability = Reachability(pool, context.now)
        self.has_openai_source = any(plugin.type_name == "models-data-source" for plugin in plugins)
        self.poll_errors = poll_errors(context)
        self.extract_errors = context.metrics.counter(
            "llm_d_epp_datalayer_extract_errors_total",
            "Pages from a model server that made no sense.",
            ["source_type", "extractor_type"],
        )
        self._random = Random()  # Not the context's: when scrapes happen must not change what a seed picks.
        self._log = SparseLog(log)

    def keep_pace(self, interval: float) -> None:
        """Turns the idle back-off off, for an interval that the config chose."""
        self.tick, self.idle_interval = tick_for(interval), 0.0

    async def stagger(self, endpoint: Endpoint) -> None:
        """Waits for the endpoint's first turn. After a reload, that comes before its metrics go stale."""
        spread = len(self.pool.endpoints) * STAGGER_SECONDS
        if endpoint.metrics is not None and endpoint.scraped_at is not None:
            spread = min(spread, (endpoint.scraped_at + self.settings.staleness - self.now()) / 2)
        await asyncio.sleep(self._random.uniform(0, spread))

    async def repeat(
        self, read: Read, link: Link, source: str, extractor: str, backoff: IdleBackoff | None = None
    ) -> None:
        """Calls `read` for ever. `source` and `extractor` label its failures. A read of metrics has a `backoff`."""
        endpoint, meter = link.endpoint, CpuMeter()
        about = {"endpoint": endpoint.address, "source": source}
        retry, has_worked, engine = 0.0, False, endpoint.engine
        while True:
            try:
                wait = await meter.run(read())
            except Exception as error:
                if isinstance(error, Unreadable):
                    self.extract_errors[source, extractor].add()
                elif has_worked or not isinstance(error, Absent):  # A server that simply lacks the page is no fault.
                    self.poll_errors[source,].add()
                if not retry:
                    cause = {"error": str(error)} if isinstance(error, ScrapeError) else describe_error(error)
                    level = logging.WARNING if has_worked else logging.INFO
                    log.log(level, "cannot read from a model server; routing goes on without", extra=about | cause)
                hopeful = has_worked or isinstance(error, Unreachable | Unavailable) or engine != endpoint.engine
                wait = retry = min(2 * retry or FIRST_RETRY_SECONDS, RETRY_SECONDS if hopeful else PROBE_SECONDS)
            else:
                if retry and has_worked:
                    log.info("a model server can be read again", extra=about)
                retry, has_worked = 0.0, True
            engine = endpoint.engine
            await self._wait(max(wait, self._shortest_wait(link, meter.cost)), endpoint, None if retry else backoff)

    def _shortest_wait(self, link: Link, cost: float) -> float:
        """What the endpoint's share of the CPU budget allows, and the API server if reads go through it."""
        count = max(1, len(self.pool.endpoints))
        wait = _ALLOWANCE[link.endpoint].spend(cost, self.settings.cpu_budget / count, self.now())
        return max(wait, PROXY_SECONDS, count / PROXY_ENDPOINTS_PER_SECOND) if link.proxied else wait

    async def _wait(self, seconds: float, endpoint: Endpoint, backoff: IdleBackoff | None) -> None:
        now = self.now()
        if backoff and endpoint.metrics and seconds > self.settings.staleness:
            self._log.warn_once(
                "metrics go stale between scrapes; raise --scrape-cpu-budget or --metrics-staleness-threshold",
                seconds_between_scrapes=round(seconds, 1),
            )
        if backoff and backoff.is_idle(now + seconds):
            await self.idle.wait(backoff, now + seconds)
        else:
            await asyncio.sleep(on_a_tick(seconds * self._random.uniform(1, 1.05), now, self.tick))
