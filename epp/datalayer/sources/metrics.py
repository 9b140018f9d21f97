"""The source that reads model servers' metrics pages, and their own model lists."""

import asyncio
import itertools
from dataclasses import replace
from typing import Any

from pydantic import Field, ValidationError

from epp.api.endpoint import Endpoint, ServerMetrics
from epp.api.errors import SetupError
from epp.api.units import Duration
from epp.datalayer.scraping import polling
from epp.datalayer.scraping.backoff import IdleBackoff
from epp.datalayer.scraping.engines import METRICS_PATH
from epp.datalayer.scraping.errors import Absent, ScrapeError
from epp.datalayer.scraping.model_lists import ModelList
from epp.datalayer.scraping.params import HttpParams, UrlPath
from epp.datalayer.scraping.server import ModelServer
from epp.datalayer.sources.extractor import MetricsExtractor
from epp.datalayer.sources.http import HttpSource
from epp.datalayer.sources.models import ModelsExtractor, ModelsSource

NO_LIST_SECONDS = 2.0
"""How often to look whether an engine with no model list has given way to one that has one."""
OPENAI_LIST_SECONDS = 5.0

_NO_PAGE = ServerMetrics()


class MetricsParams(HttpParams):
    port: int = Field(default=0, ge=0, le=65535)
    """0 tries the endpoint's own port, then the engine's usual one. A pod's `inference-epp/metrics-port` label wins."""
    path: UrlPath = METRICS_PATH
    interval: Duration = 0.0
    """The time between scrapes of one endpoint, even a quiet one; 0 leaves it to --refresh-metrics-interval."""
    model_list_interval: Duration = 2.0
    """How often to read the engines' model lists, and TorchServe's queue. 0 is never. If unset, vLLM gets 5s."""


class MetricsSource(HttpSource):
    """Scrapes each endpoint's Prometheus page. It runs unless `dataLayer.injectDefaults` is false."""

    type_name = "metrics-data-source"
    Params = MetricsParams
    params: MetricsParams

    def setup(self) -> None:
        self.extractor = self.context.require(MetricsExtractor)
        self._numbers = itertools.count()

    def connect(self, poller: polling.Poller) -> None:
        flags = poller.settings
        self.params = self._overridden(
            scheme=flags.scheme,
            path=flags.path or None,
            port=flags.port or None,
            insecure_skip_verify=flags.insecure_skip_verify,
        )
        if self.params.interval:
            poller.keep_pace(self.params.interval)
        super().connect(poller)

    async def watch_endpoint(self, endpoint: Endpoint) -> None:
        await _Follower(self, endpoint, next(self._numbers)).run()

    def _overridden(self, **flags: Any) -> MetricsParams:
        """The parameters, with those of `flags` that are not None in their place."""
        given = {name: value for name, value in flags.items() if value is not None}
        try:
            checked = MetricsParams.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
            raise SetupError(f"--model-server-metrics-{fault['loc'][0]}: {fault['msg'].lower()}") from None
        return self.params.model_copy(update={name: getattr(checked, name) for name in given})


class _Follower:
    """Keeps one endpoint's metrics and model list fresh, each in a task of its own."""

    def __init__(self, source: MetricsSource, endpoint: Endpoint, number: int) -> None:
        poller, params = source.poller, source.params
        self._poller, self._params, self._endpoint = poller, params, endpoint
        self._server = ModelServer(source.link(endpoint), source.extractor, params.port, params.path, poller.now)
        self._backoff = IdleBackoff(endpoint, number, poller.idle_interval, poller.tick)
        self._models = ModelList(poller.pool, endpoint, MetricsSource.type_name)
        self._page = _NO_PAGE
        self._engine_name = ""
        self._page_tried = asyncio.Event()

    async def run(self) -> None:
        poller, link = self._poller, self._server.link
        await poller.stagger(self._endpoint)
        async with asyncio.TaskGroup() as group:
            labels = (MetricsSource.type_name, MetricsExtractor.type_name)
            group.create_task(poller.repeat(self._read_page, link, *labels, self._backoff))
            # The page usually names the engine, and so spares it a request for a list that it lacks.
            await asyncio.wait([group.create_task(self._page_tried.wait())], timeout=polling.FIRST_RETRY_SECONDS)
            await poller.repeat(self._read_models, link, ModelsSource.type_name, ModelsExtractor.type_name)

    async def _read_page(self) -> float:
        try:
            page = await self._server.read_metrics()
        except ScrapeError as error:
            self._note_result(error)
            raise
        self._note_result(None)
        self._page = page or _NO_PAGE
        if page is not None and not self._queue_comes_with_models:
            self._record(page)
            self._backoff.saw_page(self._poller.now())
        return self._page_interval()

    async def _read_models(self) -> float:
        interval = self._list_interval()
        if not (interval and self._server.may_list_models):
            self._models.withdraw()
            return NO_LIST_SECONDS
        try:
            found = await self._models.update(self._server.read_models())
        finally:
            self._note_engine()
            if self._models.keeps_failing:
                self._server.doubt_engine()
        if not self._queue_comes_with_models:
            return interval
        self._record(replace(self._page, waiting=found.waiting))
        return min(interval, self._page_interval())

    def _list_interval(self) -> float:
        engine, params = self._server.engine, self._params
        if engine is None or engine.model_list != "openai":
            return params.model_list_interval
        if self._poller.has_openai_source:  # That may have the key, or another path.
            return 0.0
        return params.model_list_interval if "model_list_interval" in params.model_fields_set else OPENAI_LIST_SECONDS

    def _note_engine(self) -> None:
        if self._engine_name != self._endpoint.engine:
            self._engine_name = self._endpoint.engine
            self._poller.pool.note_engine_changed()

    @property
    def _queue_comes_with_models(self) -> bool:
        engine = self._server.engine
        listed = engine is not None and engine.model_list == "management" and engine.waiting is None
        return listed and bool(self._params.model_list_interval) and not self._models.keeps_failing

    def _note_result(self, error: ScrapeError | None) -> None:
        endpoint = self._endpoint
        has_no_page = isinstance(error, Absent) and endpoint.scraped_at is None
        endpoint.scrape_error = "" if error is None or has_no_page else str(error)
        self._poller.reachability.note(endpoint, error)
        self._note_engine()
        self._page_tried.set()

    def _page_interval(self) -> float:
        engine = self._server.engine
        return self._params.interval or max(self._poller.settings.interval, engine.min_interval if engine else 0)

    def _record(self, metrics: ServerMetrics) -> None:
        self._poller.pool.record_metrics(self._endpoint, metrics, self._poller.now())
