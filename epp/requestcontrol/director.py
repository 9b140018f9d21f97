"""The life of a request, from its headers to its endpoint.

parse -> resolve model and priority -> validate -> shed? -> await prepare -> queue -> commit
commit:  candidates -> admitters -> profiles (filter, score, pick) -> book load -> PreRequest plugins
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from uuid import uuid4

from epp.api.context import Context
from epp.api.endpoint import Endpoint
from epp.api.errors import Reject, busy, no_endpoints
from epp.api.experimental_roles import Parser, Preparer, Screener
from epp.api.request import Request
from epp.api.response import Response
from epp.requestcontrol.admission import Admission, Queue
from epp.requestcontrol.exchange import Exchange, Observer
from epp.requestcontrol.headers import ROUTING
from epp.requestcontrol.resolution import Resolver
from epp.requestcontrol.responses import Responses
from epp.requestcontrol.roster import Roster
from epp.scheduling.hooks import Hooks
from epp.scheduling.profile import among
from epp.scheduling.record import Narrowing, Record
from epp.scheduling.scheduler import Scheduler
from epp.state.load import Booking
from epp.state.pool import Pool


@dataclass(eq=False, kw_only=True)
class Director:
    """Call `open`, then `route` when the body is in, then `responses` as the answer passes, and always `close`."""

    pool: Pool
    context: Context
    plugins: Roster
    hooks: Hooks
    resolver: Resolver
    admission: Admission
    queue: Queue | None
    scheduler: Scheduler
    observers: list[Observer] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.responses = Responses(self.pool, self.hooks, self.context.now)
        for plugin in self.plugins.pool_observers:
            self.pool.on_removed.append(
                partial(self.hooks.optional, "PoolObserver", plugin, plugin.on_endpoint_removed)
            )

    def open(self, headers: dict[str, str], *, dry_run: bool = False) -> Exchange:
        """`headers` have lower-case names, and include `:method` and `:path`."""
        request = Request(
            id=headers.get("x-request-id", ""),
            method=headers.get(":method", "POST"),
            path=headers.get(":path", "/").partition("?")[0],
            headers=headers,
            received_at=self.context.now(),
            dry_run=dry_run,
        )
        if not request.id:
            request.id = str(uuid4())
            request.set_header("x-request-id", request.id)
        for name in ROUTING.intersection(headers):
            request.remove_header(name)
        return Exchange(request, self._parser_for(request), self.plugins.for_protocol(""))

    def route(self, exchange: Exchange, body: bytes | None) -> asyncio.Task[None] | None:
        """`read`, then `dispatch`."""
        self.read(exchange, body)
        return self.dispatch(exchange)

    def read(self, exchange: Exchange, body: bytes | None) -> None:
        """Parses and validates, or raises `Reject`. It books nothing, and so may be paused or abandoned.

        `body` is None where the proxy wants a destination before it shows the body.
        """
        request = exchange.request
        if body is None:
            self.resolver.resolve(request)
        else:
            exchange.request_size = len(body)
            self._understand(request, exchange.parser, body)
            exchange.plugins = self.plugins.for_protocol(request.protocol)

    def dispatch(self, exchange: Exchange) -> asyncio.Task[None] | None:
        """Picks an endpoint or raises `Reject`. If the request has to wait, returns a task that does the same."""
        request = exchange.request
        if self.queue is None:
            self.admission.shed(request)
        preparers = [p for p in exchange.plugins.preparers if self.hooks.optional("DataProducer", p, p.wants, request)]
        if not preparers and (self.queue is None or request.dry_run or self.queue.lets_through(request)):
            self.commit(exchange)
            return None
        exchange.waiting = asyncio.create_task(self._wait_then_commit(exchange, preparers))
        return exchange.waiting

    def commit(self, exchange: Exchange) -> None:
        """Picks and books in one step, with no await between, so that a burst cannot herd."""
        request, plugins, hooks = exchange.request, exchange.plugins, self.hooks
        candidates = self._candidates(exchange, exchange.record)
        for admitter in plugins.admitters:
            if not hooks.required("Admission", admitter, admitter.admit, request, candidates):
                raise busy(f"request not admitted by {admitter.name!r}")
        started = perf_counter()
        try:
            result = self.scheduler.schedule(request, candidates, exchange.record)
        finally:
            exchange.scheduling_seconds = perf_counter() - started
        exchange.response = Response(result=result, endpoint=result.endpoint, routed_at=self.context.now())
        if not request.dry_run:
            exchange.booking = Booking(self.pool, result)
            for keeper in plugins.booked:
                hooks.optional("Booked", keeper, keeper.on_booked, request, result)
        for plugin in plugins.pre_request:
            hooks.required("PreRequest", plugin, plugin.pre_request, request, result)
        if not request.dry_run:
            for observer in self.observers:
                observer.on_routed(exchange)

    def check_late_body(self, exchange: Exchange, body: bytes) -> bytes:
        """Validates a body that comes after the pick, such as a gRPC stream's next message, and returns it mended."""
        first = exchange.request
        request = Request(id=first.id, method=first.method, path=first.path, headers=dict(first.headers))
        self._understand(request, exchange.parser, body, first)
        return request.body

    def close(self, exchange: Exchange, *, aborted: bool = False) -> None:
        """Ends the exchange, wherever it stands. Calling it again does nothing."""
        if exchange.closed:
            return
        exchange.closed = True
        if exchange.waiting is not None:
            exchange.waiting.cancel()
            exchange.waiting = None
        self.responses.complete(exchange, aborted)
        if not exchange.request.dry_run:
            for observer in self.observers:
                observer.on_closed(exchange)

    def _parser_for(self, request: Request) -> Parser | None:
        best, best_claim = None, 0
        for parser in self.plugins.parsers:
            try:
                claim = parser.claim(request)
            except Exception as error:
                self.hooks.failed("RequestParsing", parser, error)
                continue
            if claim > best_claim:
                best, best_claim = parser, claim
        return best

    def _understand(self, request: Request, parser: Parser | None, body: bytes, first: Request | None = None) -> None:
        hooks = self.hooks
        request.body = body
        if parser is not None:
            hooks.required("RequestParsing", parser, parser.parse, request)
        if first is not None and first.model and first.model == request.model:
            request.target_model = first.target_model  # One stream keeps one draw of a weighted rewrite.
        else:
            self.resolver.resolve(request)
        if parser is not None and request.target_model != request.model:
            hooks.required("RequestParsing", parser, parser.rewrite_model, request, request.target_model)
            request.remove_header("accept-encoding")  # The name cannot be put back in a compressed answer.
        plugins = self.plugins.for_protocol(request.protocol)
        for plugin in plugins.request_headers:
            hooks.required("RequestHeader", plugin, plugin.on_request, request)
        for validator in plugins.validators:
            hooks.required("Validation", validator, validator.validate, request)

    async def _wait_then_commit(self, exchange: Exchange, preparers: Sequence[Preparer]) -> None:
        request = exchange.request
        for preparer in preparers:
            try:
                async with asyncio.timeout(preparer.deadline):
                    await preparer.prepare(request)
            except Reject:
                raise
            except Exception as error:
                self.hooks.failed("DataProducer", preparer, error)
        if self.queue is None or request.dry_run:
            self.commit(exchange)
            return
        if self.pool.endpoints:
            self._candidates(exchange, Record())  # What no endpoint could serve is refused before it waits.
        await self.queue.wait(request, partial(self.commit, exchange))

    def _candidates(self, exchange: Exchange, record: Record) -> Sequence[Endpoint]:
        endpoints = self.pool.endpoints
        if not endpoints:
            raise no_endpoints("the pool has no ready endpoints")
        if (subset := exchange.subset) is not None:
            allowed = [e for e in endpoints if e.address in subset or e.host in subset]
            record.narrowings.append(Narrowing("subset hint", endpoints, allowed))
            if not allowed:
                raise no_endpoints("no ready endpoint is in the gateway's subset hint")
            endpoints = allowed
        for screener in exchange.plugins.screeners:
            kept = self.hooks.required("Screener", screener, _screen, screener, exchange.request, endpoints)
            if kept is not endpoints:
                record.narrowings.append(Narrowing(screener.name, endpoints, kept))
            if not kept:
                raise no_endpoints(f"no endpoint can serve this request, according to {screener.name!r}")
            endpoints = kept
        return endpoints


def _screen(screener: Screener, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
    return among(screener.screen(request, endpoints), endpoints)
