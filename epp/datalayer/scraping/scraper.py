"""Keeps every endpoint's metrics and model list fresh. Each endpoint has its own tasks, so none waits for another."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, TypeVar

from epp.api.context import Context
from epp.api.diagnostics import describe_error
from epp.api.endpoint import Endpoint, ServerMetrics
from epp.api.errors import SetupError
from epp.api.metrics import LabelValues
from epp.api.plugin import Plugin
from epp.api.sources import DataSource
from epp.datalayer.scraping import catalog
from epp.datalayer.scraping.cadence import INTERVAL_SECONDS, STALE_SECONDS, Cadence, Lulls, lull_seconds
from epp.datalayer.scraping.client import Access, Link, Proxy, open_session
from epp.datalayer.scraping.errors import Absent, ScrapeError, Unavailable, Unreachable, Unreadable
from epp.datalayer.scraping.pacing import Allowance, Meter, on_a_tick, tick_for
from epp.datalayer.scraping.server import ModelServer
from epp.datalayer.sources.metrics import MetricsExtractor, MetricsSource
from epp.datalayer.sources.models import ModelsExtractor, ModelsSource
from epp.datalayer.watching import watch_pool
from epp.state.pool import Pool

log = logging.getLogger(__name__)
P = TypeVar("P", bound=Plugin)

FIRST_RETRY_SECONDS = 0.25
RETRY_SECONDS = 2.0
"""The longest wait after a failure, for a page that has worked or a pod that may still be starting."""
PROBE_SECONDS = 60.0
"""The longest wait for a page that has never been there."""
IDLE_SECONDS = 2.0
FAILURES_TO_FORGET_MODELS = 3
PROXY_SECONDS = 1.0
PROXY_ENDPOINTS_PER_SECOND = 20


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The scraping flags. The last four override the metrics source's parameters, where they are set."""

    interval: float = INTERVAL_SECONDS
    steady: bool = False
    """Whether the user chose the interval, so that it holds for quiet endpoints too."""
    staleness: float = STALE_SECONDS
    cpu_budget: float = 0.1
    scheme: str | None = None
    path: str | None = None
    port: int | None = None
    insecure_skip_verify: bool | None = None


class Scraper:
    """With `inject_defaults` false, only the sources among `plugins` are read."""

    def __init__(
        self,
        pool: Pool,
        context: Context,
        plugins: Sequence[Plugin],
        settings: Settings,
        *,
        inject_defaults: bool = True,
        proxy: Proxy | None = None,
    ) -> None:
        def declared(kind: type[P]) -> P | None:
            return next((plugin for plugin in plugins if isinstance(plugin, kind)), None)

        def default(kind: type[P]) -> P:
            return kind(kind.type_name, kind.Params(), context)

        if not settings.cpu_budget > 0:
            raise SetupError("--scrape-cpu-budget must be above 0; 0.1 is a tenth of a core")
        self.pool, self.context, self.settings, self.proxy = pool, context, settings, proxy
        self.reads_metrics = inject_defaults or declared(MetricsSource) is not None
        self.params = (declared(MetricsSource) or default(MetricsSource)).overridden(
            scheme=settings.scheme,
            path=settings.path or None,
            port=settings.port or None,
            insecure_skip_verify=settings.insecure_skip_verify,
        )
        self.extractor = declared(MetricsExtractor) or default(MetricsExtractor)
        self.access = Access(self.params)
        source = declared(ModelsSource)
        self.listing = (source.params, Access(source.params)) if source else None
        self.random = Random()  # Not the context's: when scrapes happen must not change what a seed picks.
        self.tick = tick_for(self.params.interval or settings.interval)
        self.lull = 0.0 if settings.steady or self.params.interval else lull_seconds(settings.staleness, plugins)
        self.lulls = Lulls(self.tick, context.now)
        self._warned_of_pace = False
        self._sources = [plugin for plugin in plugins if isinstance(plugin, DataSource)]

        metrics = context.metrics
        self.poll_errors = metrics.counter(
            "llm_d_epp_datalayer_poll_errors_total", "Reads of a model server that failed.", ["source_type"]
        )
        self.extract_errors = metrics.counter(
            "llm_d_epp_datalayer_extract_errors_total",
            "Pages from a model server that made no sense.",
            ["source_type", "extractor_type"],
        )
        metrics.gauge("epp_scrape_age_seconds", "Time since an endpoint's metrics were read.", self._ages, ["endpoint"])
        metrics.gauge("epp_stale_endpoints", "Endpoints whose metrics are too old to use.", self._stale)

    async def run(self) -> None:
        tasks: dict[Endpoint, asyncio.Task[None]] = {}
        limit, numbers = self.context.limits.metrics_page_bytes, itertools.count()

        def start(endpoint: Endpoint) -> None:
            link = Link(endpoint, session, self.access, limit, self.proxy)
            listing = Link(endpoint, session, self.listing[1], limit, self.proxy) if self.listing else None
            tasks[endpoint] = group.create_task(_Follower(self, next(numbers), link, listing).run())

        def stop(endpoint: Endpoint) -> None:
            tasks.pop(endpoint).cancel()

        async with open_session() as session, asyncio.TaskGroup() as group:
            for endpoint in self.pool.endpoints:
                start(endpoint)
            self.pool.on_added.append(start)
            self.pool.on_removed.append(stop)
            try:
                await watch_pool(self.pool, self._sources)
            finally:
                self.pool.on_added.remove(start)
                self.pool.on_removed.remove(stop)

    def share(self) -> float:
        """Of a core, for one endpoint."""
        return self.settings.cpu_budget / max(1, len(self.pool.endpoints))

    def note_pace(self, seconds: float) -> None:
        if seconds > self.settings.staleness and not self._warned_of_pace:
            self._warned_of_pace = True
            log.warning(
                "metrics go stale between scrapes; raise --scrape-cpu-budget or --metrics-staleness-threshold",
                extra={"seconds_between_scrapes": round(seconds, 1)},
            )

    def _ages(self) -> Iterable[tuple[LabelValues, float]]:
        now = self.context.now()
        return [((e.address,), now - e.scraped_at) for e in self.pool.endpoints if e.scraped_at is not None]

    def _stale(self) -> Iterable[tuple[LabelValues, float]]:
        return [((), sum(e.scraped_at is not None and e.metrics is None for e in self.pool.endpoints))]


class _Follower:
    """One endpoint's two jobs. Each returns the seconds that it would like to rest."""

    def __init__(self, scraper: Scraper, number: int, link: Link, listing: Link | None) -> None:
        self._scraper, self._endpoint, self._listing = scraper, link.endpoint, listing
        self._server = ModelServer(link, scraper.params, scraper.extractor, scraper.context.now)
        self._allowance = Allowance(scraper.share, scraper.context.now)
        self._cadence = Cadence(link.endpoint, number, scraper.lull, scraper.tick)
        self._expiry: asyncio.TimerHandle | None = None
        self._model_failures = 0
        self._page_tried = asyncio.Event()

    async def run(self) -> None:
        scraper = self._scraper
        try:
            # A large pool's first scrapes are spread out, so that they do not hold up requests.
            await asyncio.sleep(scraper.random.uniform(0, len(scraper.pool.endpoints) * 0.002))
            async with asyncio.TaskGroup() as group:
                if scraper.reads_metrics:
                    group.create_task(self._repeat(self._read_metrics, MetricsSource, MetricsExtractor))
                    # The page usually names the engine, and so spares it a request for a list that it lacks.
                    await asyncio.wait([group.create_task(self._page_tried.wait())], timeout=FIRST_RETRY_SECONDS)
                await self._repeat(self._read_models, ModelsSource, ModelsExtractor)
        finally:
            if self._expiry is not None:
                self._expiry.cancel()
                scraper.pool.expire_metrics(self._endpoint)

    async def _repeat(
        self, job: Callable[[], Coroutine[Any, Any, float]], source: type[Plugin], extractor: type[Plugin]
    ) -> None:
        scraper, meter = self._scraper, Meter()
        about = {"endpoint": self._endpoint.address, "source": source.type_name}
        retry, has_worked, engine = 0.0, False, self._endpoint.engine
        while True:
            try:
                rest = await meter.run(job())
            except Exception as error:
                # A server that simply lacks the page is no fault.
                if has_worked or not isinstance(error, Absent):
                    self._count(error, source, extractor)
                if not retry:
                    cause = {"error": str(error)} if isinstance(error, ScrapeError) else describe_error(error)
                    level = logging.WARNING if has_worked else logging.INFO
                    log.log(level, "cannot read from a model server; routing goes on without", extra=about | cause)
                hopeful = has_worked or isinstance(error, Unreachable | Unavailable) or engine != self._endpoint.engine
                rest = retry = min(2 * retry or FIRST_RETRY_SECONDS, RETRY_SECONDS if hopeful else PROBE_SECONDS)
            else:
                if retry and has_worked:
                    log.info("a model server can be read again", extra=about)
                retry, has_worked = 0.0, True
            engine = self._endpoint.engine
            rest = max(rest, self._allowance.spend(meter.cost))
            if self._server.link.proxied or (self._listing and self._listing.proxied):
                rest = max(rest, PROXY_SECONDS, len(scraper.pool.endpoints) / PROXY_ENDPOINTS_PER_SECOND)
            await self._rest(rest, after_a_page=source is MetricsSource and not retry)

    async def _rest(self, seconds: float, *, after_a_page: bool) -> None:
        scraper, now = self._scraper, self._scraper.context.now()
        if after_a_page and self._endpoint.metrics is not None:
            scraper.note_pace(seconds)
        if after_a_page and self._cadence.rests(now + seconds):
            await scraper.lulls.wait(self._cadence, now + seconds)
        else:
            await asyncio.sleep(on_a_tick(seconds * scraper.random.uniform(1, 1.05), now, scraper.tick))

    def _count(self, error: Exception, source: type[Plugin], extractor: type[Plugin]) -> None:
        if isinstance(error, Unreadable):
            self._scraper.extract_errors[source.type_name, extractor.type_name].add()
        else:
            self._scraper.poll_errors[source.type_name,].add()

    async def _read_metrics(self) -> float:
        try:
            metrics = await self._server.read_metrics()
        finally:
            self._page_tried.set()
        if metrics is not None:
            self._record(metrics)
            self._cadence.saw_page(self._scraper.context.now())
        return self._metrics_interval()

    def _metrics_interval(self) -> float:
        engine = self._server.engine
        return self._scraper.params.interval or max(
            self._scraper.settings.interval, engine.min_interval if engine else 0
        )

    def _record(self, metrics: ServerMetrics) -> None:
        scraper = self._scraper
        if self._expiry is not None:
            self._expiry.cancel()
        loop = asyncio.get_running_loop()
        self._expiry = loop.call_later(scraper.settings.staleness, scraper.pool.expire_metrics, self._endpoint)
        scraper.pool.record_metrics(self._endpoint, metrics, scraper.context.now())

    async def _read_models(self) -> float:
        try:
            found, rest = await self._fetch_models()
        except Exception:
            self._model_failures += 1
            if self._model_failures >= FAILURES_TO_FORGET_MODELS:
                self._publish(None)
                self._server.doubt_engine()
            raise
        self._model_failures = 0
        self._publish(found)
        engine = self._server.engine
        if found is not None and found.waiting is not None and not (engine and engine.series):
            self._record(ServerMetrics(waiting=found.waiting))
            return min(rest, self._metrics_interval())
        return rest

    async def _fetch_models(self) -> tuple[catalog.Catalog | None, float]:
        scraper, server = self._scraper, self._server
        interval = scraper.params.model_list_interval if scraper.reads_metrics else 0
        if interval and server.may_list_models:
            try:
                return await server.read_models(), interval
            except ScrapeError:
                if self._listing is None or server.engine is not None:
                    raise
        if self._listing is None or scraper.listing is None:
            return None, IDLE_SECONDS
        params = scraper.listing[0]
        return await catalog.read_openai(self._listing, params.port or server.http_port(), params.path), params.interval

    def _publish(self, found: catalog.Catalog | None) -> None:
        endpoint = self._endpoint
        models, loading = (found.ready, found.loading) if found else (None, frozenset[str]())
        if (models, loading) != (endpoint.models, endpoint.loading_models):
            endpoint.models, endpoint.loading_models = models, loading
            self._scraper.pool.changed()
