"""The fleet model as a plugin: it keeps the books as requests come and go, and answers other plugins' questions."""

from collections.abc import Mapping, Sequence
from typing import Any

import epp
from epp.experimental import (
    Bookkeeper,
    Costs,
    Forecast,
    Forecaster,
    Outcome,
    Placement,
    PoolObserver,
    PrefixMatch,
    ResponseStart,
    Shared,
    Speed,
    Stage,
)
from epp.plugins.policy.costs import prefill_costs, serving_costs, usual_cost
from epp.plugins.policy.fleet import Fleet
from epp.plugins.policy.ledger import Booking, Ledger, context_weight
from epp.plugins.policy.peers import PeerBookings
from epp.plugins.policy.ranking import HOLDERS, LARGE_POOL
from epp.plugins.prefix.producer import ApproxPrefixCacheProducer, is_split
from epp.plugins.prefix.reader import ReadsPrefixes

_ERROR_BOUNDS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1, 2, 5)
_FAILURES = (Outcome.SERVER_ERROR, Outcome.CLIENT_ERROR, Outcome.FELL_BACK)


class FleetModel(ReadsPrefixes, Forecaster, Bookkeeper, ResponseStart, epp.ResponseComplete, PoolObserver, Shared):
    """Learns each endpoint's speed and capacity, and forecasts in seconds what a request would meet there.

    The plugins that need it add it themselves.
    """

    type_name = "fleet-model"
    replays = False

    def setup(self) -> None:
        super().setup()
        self.fleet = fleet = self.context.keep(("fleet-model", self.name), Fleet)
        self._peers = self.context.keep(("fleet-model", self.name, "peers"), lambda: PeerBookings(fleet))
        # The approximate index mirrors the caches with their ages, even where a precise one does the matching.
        own = self.prefixes
        self.mirrors = (
            own if isinstance(own, ApproxPrefixCacheProducer) else self.context.require(ApproxPrefixCacheProducer)
        )
        self.mirrors.remember_evicted()
        self.bookings: epp.Slot[Booking] = epp.Slot()
        """By placement. The serving one is also filed under its request."""
        self._loads_at_start: epp.Slot[float] = epp.Slot()
        about = "How far forecasts were from the times then measured, as a share of the latter."
        self._errors = self.context.metrics.histogram("epp_forecast_error_ratio", about, _ERROR_BOUNDS, ("figure",))

    def forecast(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[Forecast]:
        if not has_prompt(request):
            return [Forecast(wait, 0.0) for wait in self.waits(request, endpoints)]
        costs = self.costs(request, endpoints, request.stage)
        return [costs.forecast(position) for position in range(len(endpoints))]

    def speed(self, endpoint: epp.Endpoint) -> Speed | None:
        return self.fleet.speed(endpoint, self.context.now())

    def costs(self, request: epp.Request, endpoints: Sequence[epp.Endpoint], stage: Stage) -> Costs:
        """What a request with a prompt would cost on each endpoint."""
        fleet, now = self.fleet, self.context.now()
        ledgers, uncached = fleet.ledgers_of(endpoints), self.uncached_tokens(request, endpoints)
        if stage in (Stage.PREFILL, Stage.ENCODE):
            return prefill_costs(fleet, ledgers, uncached, request.prompt_tokens, now)
        output = fleet.traffic.expected_output(request)
        return serving_costs(fleet, ledgers, uncached, request.prompt_tokens, output, now)

    def waits(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        """What a request with no prompt would cost on each endpoint."""
        return self.fleet.service_times.waits(request, self.fleet.ledgers_of(endpoints), self.context.now())

    def uncached_tokens(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[int]:
        """What each endpoint would prefill. Never 0: a server computes the last token even of a prompt it holds."""
        match, prompt, prices = self.prefixes.match(request), request.prompt_tokens, self.fleet.speeds.prices
        held, size = match.held, match.block_tokens
        if not held:
            return [prompt] * len(endpoints)
        # A hit that saves less than a step is not worth any crowding.
        least = prices.steps / prices.prefill_tokens / size
        blocks = list(map(held.get, endpoints))
        left = {count: max(1, prompt - count * size) if count and count > least else prompt for count in set(blocks)}
        return list(map(left.__getitem__, blocks))

    def least_prefill_seconds(self, request: epp.Request) -> float:
        """The request's prefill on a typical endpoint that held as much of it as any does."""
        speeds, prompt = self.fleet.speeds, request.prompt_tokens
        work = speeds.prefill_work(max(1, prompt - _most_cached(self.prefixes.match(request))), prompt)
        return speeds.typical * speeds.prices.prefill_tokens * work

    def shortlist(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[int]:
        """The positions of the endpoints that are worth costing, in a large pool."""
        self._rank_newcomers()
        holders = self.prefixes.match(request).longest(4 * HOLDERS) if has_prompt(request) else ()
        return self.fleet.ranking.shortlist(endpoints, holders)

    def shortlisted(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        """The same as endpoints, and all of them in a small pool."""
        return endpoints if len(endpoints) <= LARGE_POOL else [endpoints[n] for n in self.shortlist(request, endpoints)]

    def on_placed(self, request: epp.Request, placement: Placement) -> None:
        ranking, ledger, now = self.fleet.ranking, self.fleet.ledgers[placement.endpoint], self.context.now()
        if has_prompt(request) and placement.stage in (Stage.SERVE, Stage.PREFILL):
            booking = self.bookings[placement] = self._book(request, placement, ledger, now)
            if self.sharing:
                self._peers.tell(booking, released=False)
        elif placement.stage is Stage.SERVE:
            self._loads_at_start[request] = placement.endpoint.load
        self._rank_newcomers()
        self._reassess(ledger)
        if ranking.ranks:  # Time changes an endpoint's cost with no event.
            ranking.turn += 1
            self._reassess(self.fleet.ledgers[ranking.members[ranking.turn % len(ranking.members)]])

    def on_start(self, request: epp.Request, response: epp.Response) -> None:
        booking = self.bookings.get(request)
        if booking is not None and _shows_first_token(request, response) and response.outcome is Outcome.SUCCEEDED:
            booking.ledger.saw_first_token(booking, self.context.now())
            self._rank(response.endpoint)

    def on_complete(self, request: epp.Request, response: epp.Response) -> None:
        # A failure or a disconnect ends early, and a fallback starts late: neither says how fast the endpoint is.
        if response.outcome is not Outcome.SUCCEEDED or response.endpoint is not response.result.endpoint:
            return
        if response.status == 101:  # A WebSocket lasts as long as its client likes.
            return
        fleet, now = self.fleet, self.context.now()
        if (booking := self.bookings.get(request)) is not None:
            self._learn_from_answer(request, response, booking, now)
        elif (load := self._loads_at_start.get(request)) is not None and request.does_inference:
            fleet.service_times.observe(request, response.endpoint, load, now - response.routed_at, now)

    def on_released(self, request: epp.Request, placement: Placement, why: Outcome) -> None:
        fleet, endpoint, now = self.fleet, placement.endpoint, self.context.now()
        if (booking := self.bookings.pop(placement)) is not None:
            booking.ledger.release(booking, now)
            if self.sharing:
                self._peers.tell(booking, released=True)
            if placement.stage is Stage.SERVE:
                fleet.reuse.saw_release(self.mirrors.released_tokens)
        if placement.stage is Stage.NONE or not (ledger := fleet.ledgers.get(endpoint)):
            return
        if why is Outcome.SUCCEEDED and request.does_inference:
            ledger.failures = 0.0
            if placement.stage is Stage.SERVE:
                fleet.traffic.saw_success(max(1e-3, now - placement.placed_at))
        elif why in _FAILURES and request.does_inference:
            ledger.saw_failure(now)
        self._reassess(ledger)

    def on_scraped(self, endpoint: epp.Endpoint) -> None:
        ledger = self.fleet.ledgers[endpoint]
        capacity = ledger.kv_capacity
        ledger.read_metrics()
        if self.sharing or ledger.kv_capacity != capacity:  # Nothing else changes a mirror unannounced.
            self._reassess(ledger)
        else:
            self._rank(endpoint)

    def on_cache_emptied(self, endpoint: epp.Endpoint) -> None:
        self._reassess(self.fleet.ledgers[endpoint])

    def on_endpoint_removed(self, endpoint: epp.Endpoint) -> None:
        self.fleet.ledgers.pop(endpoint)  # Each holds the other, and would wait for a full garbage collection.
        self.fleet.speeds.forget(endpoint)
        self.fleet.service_times.forget(endpoint)

    def take_updates(self) -> list[Any]:
        self._peers.give_up(self.context.now())
        return self._peers.take_updates()

    def apply_updates(self, updates: list[Any], endpoints: Mapping[str, epp.Endpoint]) -> None:
        for ledger in self._peers.apply_updates(updates, endpoints, self.context.now()):
            self._reassess(ledger)

    def _book(self, request: epp.Request, placement: Placement, ledger: Ledger, now: float) -> Booking:
        fleet, endpoint, prompt = self.fleet, placement.endpoint, request.prompt_tokens
        match, traffic = self.prefixes.match(request), fleet.traffic
        tokens = max(1, prompt - match.cached_tokens(endpoint))
        if placement.stage is Stage.PREFILL:
            return ledger.book(now, tokens, prompt, 0, tokens)
        output, split = traffic.expected_output(request), is_split(request.result)
        if self.bookings.get(request) is None:  # A fallback is not another use of the prompt.
            fleet.reuse.saw_prompt(self.mirrors.last_used(request), _most_cached(match), request.received_at)
            traffic.saw_prompt(prompt, tokens, split)
        booking = ledger.book(now, 0 if split else tokens, prompt, context_weight(prompt, output), tokens + int(output))
        self.bookings[request] = booking
        traffic.saw_stall(booking.stall_seconds / max(1, len(self.context.endpoints)), now)
        self.mirrors.usual_answer_tokens = traffic.output_tokens
        fleet.speeds.review(now)
        return booking

    def _reassess(self, ledger: Ledger) -> None:
        """Brings up to date what scoring reads of an endpoint, and must not work out afresh for each request."""
        answers = len(ledger.bookings) * self.fleet.traffic.output_tokens
        ledger.eviction_order.read(self.mirrors.mirror(ledger.endpoint), answers)
        self._rank(ledger.endpoint)

    def _rank_newcomers(self) -> None:
        if (members := self.context.endpoints) is not self.fleet.ranking.members:
            for endpoint in self.fleet.ranking.set_members(members):
                self._rank(endpoint, is_new=True)

    def _rank(self, endpoint: epp.Endpoint, is_new: bool = False) -> None:
        fleet = self.fleet
        if is_new or endpoint in fleet.ranking.ranks:
            ledger = fleet.ledgers[endpoint]
            cost = usual_cost(fleet, ledger, self.context.now()) / fleet.speeds.typical
            fleet.ranking.rank(endpoint, cost, endpoint.in_flight + ledger.bypassing, ledger.kv_usage)

    def _learn_from_answer(self, request: epp.Request, response: epp.Response, booking: Booking, now: float) -> None:
        """It needs usage, or at least a stream whose events can be counted."""
        fleet, streamed = self.fleet, _shows_first_token(request, response) and response.chunks > 1
        output = (response.usage and response.usage.output_tokens) or (response.chunks if streamed else 0)
        if not output:
            return
        split = not booking.prefill_tokens
        if streamed and not split and fleet.speeds.samples:
            self._record_error("first_token", booking.forecast[0], booking.first_token_at - response.routed_at)
            self._record_error("token", booking.forecast[1], (now - booking.first_token_at) / max(1, output - 1))
        if not booking.ledger.is_metered:
            fleet.traffic.saw_answers(output / request.choices)
            if not split and request.choices == 1 and fleet.speeds.wants(response.endpoint, now):
                fleet.learn_from_response(booking, response, request.prompt_tokens, output, streamed, now)

    def _record_error(self, figure: str, forecast: float, measured: float) -> None:
        if measured > 0:
            self._errors[figure,].observe(abs(forecast - measured) / measured)


class UsesFleetModel(ReadsPrefixes):
    """The base of built-ins that ask the fleet model."""

    def setup(self) -> None:
        super().setup()
        named = self.params.model_dump(include={"prefix_match_info_producer_name"}, exclude_unset=True)
        self.model = self.context.require(FleetModel, **named)


def has_prompt(request: epp.Request) -> bool:
    """Whether a language model will prefill the request, so that its tokens tell what it costs."""
    return request.prompt_tokens > 0 and (request.generates_text or request.operation == "embedding")


def _most_cached(match: PrefixMatch) -> int:
    return sum(map(match.cached_tokens, match.longest(1)))


def _shows_first_token(request: epp.Request, response: epp.Response) -> bool:
    """The Responses API opens its stream with events that come before any work."""
    return response.first_chunk_at is not None and response.is_event_stream and request.operation != "response"
