"""All that one config builds: its plugins, and the steps of a request that they decide."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

from epp.api.context import Context
from epp.api.endpoint import Endpoint
from epp.api.errors import BadResult, busy, no_endpoints
from epp.api.experimental_roles import Parser, PoolObserver, Prober, Screener, Steerer
from epp.api.later_hooks import later_hook
from epp.api.metrics import MetricScope
from epp.api.plugin import Plugin
from epp.api.request import Request
from epp.api.response import SchedulingResult
from epp.requestcontrol.admission import Admission
from epp.requestcontrol.exchange import Exchange
from epp.requestcontrol.flowcontrol.settings import FlowSettings
from epp.requestcontrol.plugin_set import PluginSet
from epp.scheduling.hooks import CRASHES, Hooks
from epp.scheduling.profile import among
from epp.scheduling.record import Narrowing, Record
from epp.scheduling.scheduler import Scheduler
from epp.scheduling.tiers import Tiers
from epp.state.pool import Pool

_Listener = Callable[[Endpoint], object]


@dataclass(eq=False, kw_only=True)
class Pipeline:
    """Building one changes nothing outside it. It hears of the pool and shows gauges from `start` until `retire`."""

    pool: Pool
    context: Context
    metrics: MetricScope
    plugins: PluginSet
    hooks: Hooks
    scheduler: Scheduler
    admission: Admission
    flow: FlowSettings | None
    _subscriptions: list[tuple[list[_Listener], _Listener]] = field(default_factory=list)
    _users: int = 0
    """Its open exchanges, and one more until it is retired."""

    def start(self) -> None:
        self.hold()
        self.metrics.publish()
        for plugin in self.plugins.pool_observers:
            self._subscribe(self.pool.on_removed, plugin, plugin.on_endpoint_removed)
            self._subscribe(self.pool.on_scraped, plugin, later_hook(plugin, PoolObserver.on_scraped))
            self._subscribe(self.pool.on_cache_emptied, plugin, later_hook(plugin, PoolObserver.on_cache_emptied))

    def retire(self, successor: "Pipeline | None" = None) -> None:
        """Open exchanges still finish on it, and the last of them clears up."""
        self.metrics.withdraw()
        for listeners, listener in self._subscriptions:
            listeners.remove(listener)
        self._subscriptions.clear()
        self.context._holdings.hand_over(successor.context._holdings if successor else None)
        self.let_go()

    def hold(self) -> None:
        self._users += 1

    def let_go(self) -> None:
        self._users -= 1
        if not self._users:
            self.context._holdings.empty_slots(self.pool.endpoints)

    def parser_for(self, request: Request) -> Parser | None:
        best, best_claim = None, 0
        for parser in self.plugins.parsers:
            try:
                claim = parser.claim(request)
                if claim > best_claim:
                    best, best_claim = parser, claim
            except CRASHES as error:
                self.hooks.failed("RequestParsing", parser, error)
        return best

    def validate(self, request: Request, plugins: PluginSet) -> None:
        for plugin in plugins.request_headers:
            self.hooks.required("RequestHeader", plugin, plugin.on_request, request)
            self.apply_edits(plugin, request)
        for validator in plugins.validators:
            self.hooks.required("Validation", validator, validator.validate, request)
            self.apply_edits(validator, request)

    def apply_edits(self, editor: Plugin, request: Request) -> None:
        """If a hook has replaced the body or set the target model, later plugins and the server must see that."""
        if request.body is not request._parsed_body or request.target_model != request._written_model:
            self.hooks.required("RequestParsing", editor, request._apply_edits)

    def plan(self, exchange: Exchange, guard: Admission | None) -> SchedulingResult:
        """Decides where a request would go, or raises `Reject` or `NotNow`. It changes only the exchange.

        `guard` is the queue's, if there is one: it says which endpoints are at capacity.
        """
        request, hooks = exchange.request, self.hooks
        record = exchange.record = Record()
        candidates = self.candidates(exchange, record)
        for admitter in exchange.plugins.admitters if request.does_inference else ():
            if not hooks.required("Admission", admitter, admitter.admit, request, candidates):
                raise busy(f"request not admitted by {admitter.name!r}")
        started = perf_counter()
        try:
            tiers = self._tiers(exchange, candidates, guard)
            request.pinned = None
            for prober in exchange.plugins.probers if request.does_inference and not request.dry_run else ():
                request.pinned = request.pinned or hooks.optional("Prober", prober, _probe, prober, request, tiers)
            return self.scheduler.schedule(request, tiers, record, may_wait=not request.dry_run)
        finally:
            exchange.scheduling_seconds = perf_counter() - started

    def candidates(self, exchange: Exchange, record: Record) -> Sequence[Endpoint]:
        """The endpoints that could ever serve the request."""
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
            if kept is endpoints:
                continue
            record.narrowings.append(Narrowing(screener.name, endpoints, kept))
            if not kept:
                raise no_endpoints(f"no endpoint can serve this request, according to {screener.name!r}")
            endpoints = kept
        return endpoints

    def _tiers(self, exchange: Exchange, candidates: Sequence[Endpoint], guard: Admission | None) -> Tiers:
        request, pool = exchange.request, self.pool
        if pool.healthy is pool.endpoints:
            healthy = candidates
        else:
            healthy = pool.healthy if candidates is pool.endpoints else [each for each in candidates if not each.health]
        avoided = []
        for steerer in exchange.plugins.steerers:
            if unwanted := self.hooks.optional("Steerer", steerer, _avoid, steerer, request, candidates):
                avoided.append((steerer.name, unwanted))
        full = guard.at_capacity(candidates) if guard is not None and request.does_inference else ()
        return Tiers(candidates, healthy, full, avoided)

    def _subscribe(self, listeners: list[_Listener], plugin: Plugin, hook: _Listener) -> None:
        listener = partial(self.hooks.optional, "PoolObserver", plugin, hook)
        listeners.append(listener)
        self._subscriptions.append((listeners, listener))


def _screen(screener: Screener, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
    kept = screener.screen(request, endpoints)
    return kept if kept is endpoints else among(kept, endpoints)


def _avoid(steerer: Steerer, request: Request, endpoints: Sequence[Endpoint]) -> Collection[Endpoint]:
    avoided = steerer.avoid(request, endpoints)
    return set(avoided) if avoided else ()


def _probe(prober: Prober, request: Request, tiers: Tiers) -> Endpoint | None:
    offered = tiers.testable()
    pinned = prober.probe(request, offered)
    if pinned is not None and pinned not in offered:
        raise BadResult("it returned an endpoint that it was not given")
    return pinned
