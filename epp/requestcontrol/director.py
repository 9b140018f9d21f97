"""The life of a request, from its headers to its endpoint.

read:      parse -> resolve model and priority -> validate
dispatch:  shed? -> await prepare -> queue -> commit
commit:    plan (candidates, admitters, tiers, profiles) -> book -> PreRequest plugins
"""

import asyncio
from collections.abc import Sequence
from functools import partial
from uuid import uuid4

from epp.api.context import Context
from epp.api.endpoint import Endpoint
from epp.api.errors import NotNow, Reject, busy
from epp.api.experimental_roles import Parser, Preparer
from epp.api.later_hooks import later_hook
from epp.api.request import Request
from epp.api.response import Response, SchedulingResult
from epp.requestcontrol.admission import Admission
from epp.requestcontrol.bookings import Bookings
from epp.requestcontrol.exchange import Exchange, Observer
from epp.requestcontrol.flowcontrol.controller import FlowController
from epp.requestcontrol.headers import ROUTING
from epp.requestcontrol.labels import LabelKeeper
from epp.requestcontrol.pipeline import Pipeline
from epp.requestcontrol.plugin_set import PluginSet
from epp.requestcontrol.resolution import Resolver, may_do_inference
from epp.requestcontrol.responses import Responses
from epp.requestcontrol.shadow import Shadow
from epp.requestcontrol.trust import HeaderTrust
from epp.scheduling.hooks import CRASHES, Hooks
from epp.scheduling.record import Record
from epp.scheduling.scheduler import Scheduler
from epp.state.objectives import Objectives
from epp.state.pool import Pool


class Director:
    """Routes requests through the current pipeline. It, its queue and its bookings outlive every reload.

    Call `open`, then `route` when the body is in, then `responses` as the answer passes, and always `close`.
    """

    def __init__(self, pool: Pool, context: Context, objectives: Objectives, pipeline: Pipeline) -> None:
        self.pool = pool
        self.context = context
        self.resolver = Resolver(objectives, context)
        self.observers: list[Observer] = []
        self.queue: FlowController | None = None
        self.shadow: Shadow | None = None
        self.trust = HeaderTrust()
        self._labels = LabelKeeper(context.metrics)
        self._bookings = Bookings(pool, context.now)
        self.responses = Responses(pool, self._bookings, context.now)
        pool.on_removed.append(self._forget)
        self._start(pipeline)

    @property
    def plugins(self) -> PluginSet:
        return self.pipeline.plugins

    @property
    def hooks(self) -> Hooks:
        return self.pipeline.hooks

    @property
    def scheduler(self) -> Scheduler:
        return self.pipeline.scheduler

    @property
    def admission(self) -> Admission:
        return self.pipeline.admission

    def swap(self, pipeline: Pipeline) -> None:
        """New requests use this pipeline from now on, and queued ones its limits. Open ones finish on the old."""
        former, current = ({plugin.name for plugin in each.plugins.all} for each in (self.pipeline, pipeline))
        self.pipeline.retire(pipeline)
        self.pool.replace_reporters(former, current)
        self._start(pipeline)

    def swap_shadow(self, shadow: Shadow) -> None:
        if self.shadow is not None:
            self.shadow.pipeline.retire(shadow.pipeline)
        self.shadow = shadow
        shadow.pipeline.start()

    def open(self, headers: dict[str, str], *, dry_run: bool = False) -> Exchange:
        """`headers` have lower-case names, and include `:method` and `:path`."""
        method, pipeline = headers.get(":method", "POST"), self.pipeline
        request = Request(
            id=headers.get("x-request-id", ""),
            method=method,
            path=headers.get(":path", "/").partition("?")[0],
            headers=headers,
            received_at=self.context.now(),
            does_inference=may_do_inference(method, headers),
            dry_run=dry_run,
        )
        if not request.id:
            request.id = str(uuid4())
            request.set_header("x-request-id", request.id)
        for name in ROUTING.intersection(headers):
            request.remove_header(name)
        self.trust.apply(request)
        exchange = Exchange(request, pipeline.parser_for(request), pipeline, pipeline.plugins.for_protocol(""))
        pipeline.hold()
        pipeline.hooks.count_request()
        return exchange

    def route(self, exchange: Exchange, body: bytes | None) -> asyncio.Task[None] | None:
        """`read`, then `dispatch`."""
        self.read(exchange, body)
        return self.dispatch(exchange)

    def read(self, exchange: Exchange, body: bytes | None) -> None:
        """Parses and validates, or raises `Reject`. It books nothing, and so may be paused or abandoned.

        `body` is None where the proxy wants a destination before it shows the body.
        """
        request, parser = exchange.request, exchange.parser
        request.subset = exchange.subset
        if body is None:
            self.resolver.resolve(request)
            return
        exchange.request_size = len(body)
        exchange.plugins = self._parse_and_validate(exchange, request, body)
        if exchange.plugins.needs_usage and parser is not None and request.does_inference:
            hooks, ask_for_usage = exchange.pipeline.hooks, later_hook(parser, Parser.ask_for_usage)
            exchange.usage_filter = hooks.required("RequestParsing", parser, ask_for_usage, request)
            exchange.pipeline.apply_edits(parser, request)
            request.remove_header("accept-encoding")  # Usage cannot be read in a compressed answer.

    def dispatch(self, exchange: Exchange) -> asyncio.Task[None] | None:
        """Picks an endpoint or raises `Reject`. If the request has to wait, returns a task that does the same."""
        request, hooks, queue = exchange.request, exchange.pipeline.hooks, self._queue_for(exchange.request)
        if not request.dry_run:
            self._labels.hold(request)
        if self.queue is None and request.does_inference:
            self.pipeline.admission.shed(request)
        preparers = [p for p in exchange.plugins.preparers if hooks.optional("DataProducer", p, p.wants, request)]
        if not preparers and queue is None:
            self.commit(exchange)
        elif preparers or not (queue and queue.dispatch_at_once(request, partial(self.commit, exchange))):
            exchange.waiting = asyncio.create_task(self._wait_then_commit(exchange, preparers))
        return exchange.waiting

    def plan(self, exchange: Exchange) -> SchedulingResult:
        """Where the request would go now. It raises `Reject` or `NotNow`, and changes only the exchange."""
        return exchange.pipeline.plan(exchange, self.admission if self.queue else None)

    def commit(self, exchange: Exchange) -> None:
        """Plans and books in one step, with no await between, so that a burst cannot herd."""
        request, pipeline = exchange.request, exchange.pipeline
        try:
            result = self.plan(exchange)
        except Reject as refusal:
            if refusal.status == 429:
                self.pool.note_pressure()
            if self.shadow is not None and not (isinstance(refusal, NotNow) and self._queue_for(request)):
                self.shadow.follow(exchange, None)
            raise
        if self.shadow is not None:
            self.shadow.follow(exchange, result)
        exchange.response = Response(result=result, endpoint=result.endpoint, routed_at=self.context.now())
        if not request.dry_run:
            self._book(exchange, result)
        try:
            for plugin in exchange.plugins.pre_request:
                pipeline.hooks.required("PreRequest", plugin, plugin.pre_request, request, result)
                pipeline.apply_edits(plugin, request)
        except NotNow as too_late:  # The queue would book it a second time.
            raise busy(too_late.message) from None
        if not request.dry_run:
            for observer in self.observers:
                observer.on_routed(exchange)

    def check_late_body(self, exchange: Exchange, body: bytes) -> bytes:
        """Validates a body that comes after the pick, such as a gRPC stream's next message, and returns it repaired."""
        first = exchange.request
        request = Request(id=first.id, method=first.method, path=first.path, headers=dict(first.headers))
        self._parse_and_validate(exchange, request, body)
        return request.body

    def close(self, exchange: Exchange, *, aborted: bool = False) -> None:
        """Ends the exchange, wherever it stands. Calling it again does nothing."""
        if exchange.closed:
            return
        exchange.closed = True
        if self.queue is not None and exchange.interrupt is not None:
            self.queue.evictor.discard(exchange.interrupt)
        exchange.interrupt = None  # It and its owner hold each other.
        if exchange.waiting is not None:
            exchange.waiting.cancel()
            exchange.waiting = None
        self.responses.complete(exchange, aborted)
        exchange.pipeline.let_go()
        if exchange.shadow is not None:
            exchange.shadow.pipeline.let_go()
        if not exchange.request.dry_run:
            for observer in self.observers:
                observer.on_closed(exchange)
            self._labels.settle(exchange.request, exchange.response)

    def _start(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.context._plugins = pipeline.context._plugins
        pipeline.start()
        if self.queue is None:
            self.queue = FlowController(pipeline.flow, self.pool, self.context) if pipeline.flow else None
        elif pipeline.flow is not None:
            self.queue.reconfigure(pipeline.flow)
        else:
            queue, self.queue = self.queue, None
            queue.dissolve()

    def _queue_for(self, request: Request) -> FlowController | None:
        return self.queue if request.does_inference and not request.dry_run else None

    def _parse_and_validate(self, exchange: Exchange, request: Request, body: bytes) -> PluginSet:
        """`request` is the exchange's own, or a later message of it. Returns the plugins that it concerns."""
        pipeline, parser, first = exchange.pipeline, exchange.parser, exchange.request
        request.body = body
        if parser is not None:
            pipeline.hooks.required("RequestParsing", parser, request._parse, parser)
        if request is not first and first.model and first.model == request.model:
            request.target_model = first.versioned_target  # One stream keeps one draw of a weighted rewrite.
        else:
            self.resolver.resolve(request)
        if parser is not None:
            pipeline.apply_edits(parser, request)
        plugins = pipeline.plugins.for_protocol(request.protocol)
        pipeline.validate(request, plugins)
        return plugins

    def _book(self, exchange: Exchange, result: SchedulingResult) -> None:
        request, pipeline = exchange.request, exchange.pipeline
        request.result = result
        pipeline.scheduler.learn_stages(result)
        self._bookings.book(exchange, result)
        if request.priority < 0 and exchange.interrupt is not None and (queue := self._queue_for(request)):
            queue.evictor.add(request.priority, exchange.interrupt)
        for keeper in exchange.plugins.booked:
            pipeline.hooks.optional("Booked", keeper, keeper.on_booked, request, result)
        if exchange.shadow is not None:
            exchange.shadow.request._release_body()

    async def _wait_then_commit(self, exchange: Exchange, preparers: Sequence[Preparer]) -> None:
        for preparer in preparers:
            await _prepare(exchange, preparer)
        if (queue := self._queue_for(exchange.request)) is None:
            self.commit(exchange)
            return
        if self.pool.endpoints:
            self._refuse_the_hopeless(exchange)
        await queue.wait(exchange.request, partial(self.commit, exchange))

    def _refuse_the_hopeless(self, exchange: Exchange) -> None:
        """What no endpoint could serve is refused before it waits."""
        try:
            exchange.pipeline.candidates(exchange, Record())
        except NotNow:
            return

    def _forget(self, endpoint: Endpoint) -> None:
        if self.shadow is not None:
            self.shadow.forget(endpoint)


async def _prepare(exchange: Exchange, preparer: Preparer) -> None:
    try:
        async with asyncio.timeout(preparer.deadline):
            await preparer.prepare(exchange.request)
    except Reject:
        raise
    except CRASHES as error:
        task = asyncio.current_task()
        if task is None or task.cancelling():  # The client has left, which is no fault of the plugin's.
            raise
        exchange.pipeline.hooks.failed("DataProducer", preparer, error)
    exchange.pipeline.apply_edits(preparer, exchange.request)
