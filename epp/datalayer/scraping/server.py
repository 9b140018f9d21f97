"""Finds out what kind of server an endpoint is, and where its metrics page and model list are."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from epp.api.diagnostics import drop_frames
from epp.api.endpoint import ServerMetrics
from epp.datalayer.scraping import catalog
from epp.datalayer.scraping.catalog import Catalog
from epp.datalayer.scraping.client import Link
from epp.datalayer.scraping.engines import METRICS_PATH, EngineMapping, Ports
from epp.datalayer.scraping.errors import Absent, ScrapeError, Unreachable, Unreadable
from epp.datalayer.scraping.ports import HTTP_PORT_LABEL, MANAGEMENT_PORT_LABEL, METRICS_PORT_LABEL, labelled_port
from epp.datalayer.sources.extractor import MetricsExtractor


class ModelServer:
    """One endpoint's server. `port` and `path` are where the config puts the metrics page; the port may be 0."""

    def __init__(self, link: Link, extractor: MetricsExtractor, port: int, path: str, now: Callable[[], float]) -> None:
        self.link, self.endpoint = link, link.endpoint
        self._extractor, self._port, self._path = extractor, port, path
        self._repository = catalog.Repository(link, now)
        self.engine: EngineMapping | None = None
        self._recognised = extractor.engines.get(self.endpoint.engine)  # Known from before a reload.
        self._page_at: tuple[int, str] | None = None
        self._in_doubt = False
        self._read_label()

    async def read_metrics(self) -> ServerMetrics | None:
        """None for an engine that keeps its load elsewhere."""
        self._read_label()
        if self.engine is None or self.engine.series:
            return await self._read_page()
        if self._in_doubt and not self._labelled:
            self._in_doubt, self._page_at = False, None
            with contextlib.suppress(ScrapeError):
                return await self._read_page()
        return None

    def doubt_engine(self) -> None:
        """Has the page read again, since another kind of server may have taken the address."""
        self._in_doubt = True

    async def _read_page(self) -> ServerMetrics | None:
        places, self._page_at = [self._page_at] if self._page_at else self._places(), None
        errors = []
        for port, path in places:
            try:
                page = await self.link.fetch(port, path)
                engine = self._engine_of(page, port)
                self._recognise(engine)
                metrics = engine.read(page) if engine.series else None
            except ScrapeError as error:
                drop_frames(error)
                errors.append(error)
                if isinstance(error, Unreachable):
                    break
            else:
                self._page_at = (port, path)
                return metrics
        errors.sort(key=lambda error: isinstance(error, Absent))
        raise errors.pop(0)  # Left in the list, it would hold this frame and its page in a cycle.

    @property
    def may_list_models(self) -> bool:
        return self.engine is None or self.engine.model_list is not None

    async def read_models(self) -> Catalog:
        engine = self.engine
        if engine is not None and engine.model_list == "openai":
            return await self._read_openai()
        readers: list[Callable[[], Awaitable[Catalog]]] = []
        if engine is None or engine.model_list == "repository":
            readers.append(self._read_repository)
        if (engine is None or engine.model_list == "management") and (port := self._management_port()):
            readers.append(partial(self._read_management, port))
        if not readers:
            raise Absent(f"the management port is unknown; set the label {MANAGEMENT_PORT_LABEL}")
        for read in readers[:-1]:
            try:
                return await read()
            except Unreachable:
                raise
            except ScrapeError:
                continue
        return await readers[-1]()

    def _http_port(self) -> int:
        """The pool's target port, unless that is the gRPC one."""
        defaults = self.engine.default_ports(self.endpoint.port) if self.engine else None
        return labelled_port(self.endpoint, HTTP_PORT_LABEL) or (defaults.http if defaults else self.endpoint.port)

    def _read_label(self) -> None:
        """It may change while the pod lives."""
        self._labelled = self._extractor.labelled(self.endpoint)
        self._recognise(None)

    def _recognise(self, engine: EngineMapping | None) -> None:
        self._recognised = engine or self._recognised
        self.engine = self._labelled or self._recognised
        self.endpoint.engine = self.engine.name if self.engine else ""

    def _candidates(self) -> Iterator[EngineMapping]:
        yield from [self.engine] if self.engine else self._extractor.engines.values()

    def _default_ports(self) -> list[Ports]:
        return [ports for engine in self._candidates() if (ports := engine.default_ports(self.endpoint.port))]

    def _stated_metrics_port(self) -> int:
        return labelled_port(self.endpoint, METRICS_PORT_LABEL) or self._port

    def _places(self) -> list[tuple[int, str]]:
        """Where the page may be, likeliest first."""
        stated, path = self._stated_metrics_port(), self._path
        paths = [engine.path for engine in self._candidates()] if path == METRICS_PATH else [path]
        places = [(stated or self._own_port(), each) for each in sorted(paths, key=lambda each: each != path)]
        if not stated:
            places += [(ports.metrics, path) for ports in self._default_ports()]
        return list(dict.fromkeys(places))

    def _own_port(self) -> int:
        return labelled_port(self.endpoint, HTTP_PORT_LABEL) or self.endpoint.port

    def _engine_of(self, page: bytes, port: int) -> EngineMapping:
        guessed = port not in (self._stated_metrics_port(), self._own_port())
        # On a port that was a guess, another kind of page is a neighbour's: vLLM's ranks take 8000, 8001, 8002...
        engines = self._extractor.engines.values()
        fitting = (e for e in engines if not guessed or e.default_ports(self.endpoint.port))
        engine = self._labelled or next((e for e in fitting if e.wrote(page, wrote_the_last=e is self.engine)), None)
        if engine is None:
            raise Unreadable(f"the page on port {port} is of no known engine")
        return engine

    async def _read_repository(self) -> Catalog:
        port = self._http_port()
        found = await self._repository.read(port)
        if self.engine is None:
            named = self._extractor.engines.get(await self._repository.server_name(port))
            self._recognise(named if named and named.model_list in ("repository", "management") else None)
        return found

    async def _read_openai(self) -> Catalog:
        try:
            return await catalog.read_openai(self.link, self._http_port(), "/v1/models")
        except Unreachable:
            raise
        except ScrapeError as error:  # The list may need a key that the page does not, which is no fault.
            raise Absent(str(error)) from None

    def _management_port(self) -> int:
        defaults = (ports.management for ports in self._default_ports())
        return labelled_port(self.endpoint, MANAGEMENT_PORT_LABEL) or max(defaults, default=0)

    async def _read_management(self, port: int) -> Catalog:
        found = await catalog.read_torchserve(self.link, port)
        self._recognise(self._extractor.engines["torchserve"])
        return found
