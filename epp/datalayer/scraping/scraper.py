"""Runs all of one config's data sources, and drops metrics that have gone stale."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial

from epp.api.context import Context
from epp.api.metrics import LabelValues
from epp.api.plugin import Plugin
from epp.api.sources import DataSource
from epp.datalayer.scraping import model_lists
from epp.datalayer.scraping.client import Proxy, open_session
from epp.datalayer.scraping.polling import Poller, Settings
from epp.datalayer.scraping.restarts import notice_restart_or_sleep
from epp.datalayer.sources.http import HttpSource
from epp.datalayer.sources.metrics import MetricsSource
from epp.datalayer.watching import watch_pool
from epp.state.pool import Pool

__all__ = ["Scraper", "Settings"]


class Scraper:
    """To reload, make the new one, cancel the old one's `run`, and run the new. What was read stays meanwhile."""

    def __init__(
        self, pool: Pool, context: Context, plugins: Sequence[Plugin], settings: Settings, *, proxy: Proxy | None = None
    ) -> None:
        self.pool, self.context = pool, context
        self.poller = Poller(pool, context, plugins, settings, proxy)
        self._sources = [plugin for plugin in plugins if isinstance(plugin, DataSource)]
        for source in self._sources:
            if isinstance(source, HttpSource):
                source.connect(self.poller)
        gauge = context.metrics.gauge
        gauge("epp_scrape_age_seconds", "Time since an endpoint's metrics were read.", self._ages, ["endpoint"])
        gauge("epp_stale_endpoints", "Endpoints whose metrics are too old to use.", self._stale)

    async def run(self) -> None:
        """Runs until it is cancelled, and then leaves no task, connection or listener behind."""
        pool, poller = self.pool, self.poller
        self._withdraw_what_no_source_renews()
        on_scraped = partial(notice_restart_or_sleep, pool)
        pool.on_scraped.insert(0, on_scraped)  # Plugins hear of a restart before they see its first page.
        pool.on_pressure.append(poller.idle.note_pressure)
        try:
            async with open_session() as poller.session, asyncio.TaskGroup() as group:
                group.create_task(self._expire_stale_metrics())
                await watch_pool(pool, self._sources)
        finally:
            pool.on_scraped.remove(on_scraped)
            pool.on_pressure.remove(poller.idle.note_pressure)

    def _withdraw_what_no_source_renews(self) -> None:
        model_lists.withdraw_all_but(self.pool, {source.type_name for source in self._sources})
        if not any(isinstance(source, MetricsSource) for source in self._sources):
            for endpoint in self.pool.endpoints:
                endpoint.scrape_error = ""
                self.poller.reachability.clear(endpoint)

    async def _expire_stale_metrics(self) -> None:
        """Wakes when the oldest reading would go stale, so that a scrape need not set a timer."""
        staleness = self.poller.settings.staleness
        while True:
            oldest = now = self.context.now()
            for endpoint in self.pool.endpoints:
                if endpoint.metrics is None or endpoint.scraped_at is None:
                    continue
                if now - endpoint.scraped_at >= staleness:
                    self.pool.expire_metrics(endpoint)
                else:
                    oldest = min(oldest, endpoint.scraped_at)
            await asyncio.sleep(max(oldest + staleness - now, 0.01))

    def _ages(self) -> Iterable[tuple[LabelValues, float]]:
        now = self.context.now()
        return [((e.address,), now - e.scraped_at) for e in self.pool.endpoints if e.scraped_at is not None]

    def _stale(self) -> Iterable[tuple[LabelValues, float]]:
        return [((), sum(e.scraped_at is not None and e.metrics is None for e in self.pool.endpoints))]
