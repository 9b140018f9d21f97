"""Adaptive admission: holds a request in the queue while sending it would cost others more than its wait costs it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import epp
from epp.experimental import (
    Bookkeeper,
    Duration,
    NotNow,
    OrderingPolicy,
    Outcome,
    Placement,
    QueuedRequest,
    SaturationDetector,
    Stage,
)
from epp.plugins.policy.leases import Leases
from epp.plugins.policy.ledger import context_weight
from epp.plugins.policy.model import UsesFleetModel, has_prompt
from epp.plugins.policy.slack import AnswerLengths, harm
from epp.plugins.policy.slots import SlotQueue
from epp.plugins.targets import targets_of

MISS_SECONDS = 60.0
"""What one request that misses its SLO counts for, beside the default policy's cost."""
TOLERATED_HARM = 0.1
LONGEST_SLO_HOLD = 5.0
"""Seconds. Running requests have gained what slack they can by then."""
LAST_CHANCE_HARM = 0.5
LAST_CHANCE_SECONDS = 0.5
FORECAST_MARGIN = 1.1
PREFILL_DELAY = 50.0
"""A request with a deadline queues as if it had come this many times its prefill later. So if some must be late or
refused, they are the costliest, and the fewest."""
SPILL_WAIT = 0.25
"""Of its patience: how much longer a request that outwaited it may wait on a pod, to spare the other pods' caches."""

_LEAST_SAMPLES = 5
_SATURATION_SECONDS = 1.0
_RECHECK_SECONDS = 0.2
"""The pool changes with every scrape, and a held request is weighed again no more often than this."""


class _Choice(NamedTuple):
    cost: float
    endpoint: epp.Endpoint
    harm: float
    first_token_seconds: float


class AdaptiveAdmission(
    UsesFleetModel, epp.Filter, SaturationDetector, OrderingPolicy, Bookkeeper, epp.ResponseComplete
):
    """Holds cold requests that would thrash the caches and, given an SLO, those that would make others miss it.

    Use it under flow control, as the saturation detector and as the profile's last filter. It has no threshold to set,
    and holds nothing until it has metrics and has learned the fleet's speed.
    """

    type_name = "adaptive-admission"

    class Params(UsesFleetModel.Params):
        patience: Duration = 20.0
        """The longest that a request is held."""
        ttft: Duration = 0.0
        """The SLO on the time to the first token, for requests whose headers give none. 0 is no limit."""
        ttft_per_token: Duration = 0.0
        """Raises `ttft` for a long prompt to this much for each of its tokens."""
        tpot: Duration = 0.0
        """The SLO on the mean time for each later token, for requests whose headers give none. 0 is no limit."""
        refuse: bool = False
        """Answer 429 to a request that cannot be served within the SLO. These are mostly the longest prompts."""

    params: Params

    def setup(self) -> None:
        super().setup()
        if self.params.ttft_per_token and not self.params.ttft:
            raise ValueError("ttftPerToken needs ttft, the limit for short prompts")
        self._fleet, self._leases, self._slots = self.model.fleet, Leases(self.model), SlotQueue(self.model.fleet)
        self._lengths = self.context.keep((self.type_name, self.name), AnswerLengths)
        self._saturation = (-math.inf, 0.0)
        self._held: epp.Slot[tuple[float, str]] = epp.Slot()
        about = "The share of the fleet that is spare: 1 is idle, 0 is full, and below 0 demand exceeds the fleet."
        self.context.metrics.gauge("epp_fleet_headroom", about, lambda: [((), 1 - self._utilization())])

    def filter(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        if request.stage is not Stage.SERVE or not has_prompt(request) or self._fleet.speeds.samples < _LEAST_SAMPLES:
            return endpoints
        now = self.context.now()
        self._wait_for_a_slot(request, endpoints, now)
        if (held := self._held.get(request)) is not None and now < held[0] - 1e-6:
            raise NotNow(held[1], retry_in=held[0] - now)
        try:
            return self._admit(request, endpoints)
        except NotNow as hold:
            self._held[request] = (now + min(_RECHECK_SECONDS, hold.retry_in or 0.0), hold.message)
            raise

    def _wait_for_a_slot(self, request: epp.Request, endpoints: Sequence[epp.Endpoint], now: float) -> None:
        """Asked at every change to the pool, unlike the rest, since a free slot goes to whoever asks first."""
        params, ttft, waited = self.params, self._limits(request)[0], now - request.received_at
        slack = ttft - waited - LAST_CHANCE_SECONDS
        if slack < math.inf:
            slack -= FORECAST_MARGIN * self.model.least_prefill_seconds(request)
        if waited < params.patience and not self._slots.may_go(request, endpoints, slack, now):
            time_left = ttft - waited if params.refuse else math.inf
            raise self._hold(request, params.patience - waited, time_left, "every slot is in use")

    def _admit(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        params, (ttft, tpot) = self.params, self._limits(request)
        waited = self.context.now() - request.received_at
        patience_left = params.patience - waited
        refuses = params.refuse and min(ttft, tpot) < math.inf
        listed = self.model.shortlisted(request, endpoints)
        if all(endpoint.metrics is None for endpoint in listed):
            return endpoints
        roomy = self._leases.with_room(request, listed)
        if not roomy and patience_left > 0:
            raise self._hold(request, patience_left, ttft - waited if refuses else math.inf, "every cache is in use")
        roomy = roomy or self._leases.to_spill_on(request, endpoints, listed, SPILL_WAIT * params.patience)
        if len(roomy) < len(listed):
            endpoints = listed = roomy
        if ttft == tpot == math.inf and not any(ledger.limited for ledger in self._fleet.ledgers_of(listed)):
            return endpoints

        best = self._least_harmful(request, listed, ttft - waited, tpot, refuses)
        if best is not None:
            slack = ttft - waited - FORECAST_MARGIN * best.first_token_seconds - LAST_CHANCE_SECONDS
            slack = min(slack, min(params.patience, LONGEST_SLO_HOLD) - waited)
            if best.harm <= TOLERATED_HARM or (slack <= 0 and (best.harm <= LAST_CHANCE_HARM or not refuses)):
                return (best.endpoint,)
            if slack > 0:
                raise NotNow("it would make other requests miss their SLO", retry_in=slack)
        raise self._hold(request, patience_left, ttft - waited, "no endpoint can serve it within the SLO")

    def saturation(self, endpoints: Sequence[epp.Endpoint]) -> float:
        """Always under 1, since the filter does the holding. A band with a lower ceiling still stops at it."""
        if (now := self.context.now()) >= self._saturation[0]:
            self._saturation = (now + _SATURATION_SECONDS, min(0.99, self._utilization()))
        return self._saturation[1]

    def sort_key(self, item: QueuedRequest) -> float:
        if not has_prompt(item.request) or (self._limits(item.request)[0] == math.inf and not self.params.refuse):
            return item.enqueued_at
        return item.enqueued_at + PREFILL_DELAY * self.model.least_prefill_seconds(item.request)

    def on_placed(self, request: epp.Request, placement: Placement) -> None:
        if placement.stage is Stage.SERVE and (booking := self.model.bookings.get(placement)) is not None:
            booking.ledger.limit(booking, self._limits(request)[1])

    def on_complete(self, request: epp.Request, response: epp.Response) -> None:
        booking = self.model.bookings.get(request)
        if booking is None or response.outcome is not Outcome.SUCCEEDED or not request.generates_text:
            return
        if response.usage is not None and response.usage.output_tokens:
            self._lengths.add(response.usage.output_tokens)
        elif booking.first_step is not None:
            self._lengths.add(1 + booking.ledger.steps(self.context.now()) - booking.first_step)

    def on_released(self, request: epp.Request, placement: Placement, why: Outcome) -> None:
        """The limit goes with the booking."""

    def _limits(self, request: epp.Request) -> tuple[float, float]:
        params, asked = self.params, targets_of(request)
        ttft = asked.ttft or max(params.ttft, params.ttft_per_token * request.prompt_tokens)
        return ttft or math.inf, asked.tpot or params.tpot or math.inf

    def _hold(self, request: epp.Request, patience_left: float, time_left: float, why: str) -> epp.Reject:
        """A hold, or a refusal if the request's prefill alone would outlast `time_left`, or its patience is over."""
        wait = min(patience_left, time_left - FORECAST_MARGIN * self.model.least_prefill_seconds(request))
        if wait <= 0:
            return epp.Reject(
                "the request cannot be served within its SLO", 429, reason="rejected-saturated", retry_after=1
            )
        return NotNow(why, retry_in=wait)

    def _least_harmful(
        self, request: epp.Request, endpoints: Sequence[epp.Endpoint], time_left: float, tpot: float, strict: bool
    ) -> _Choice | None:
        """The endpoint with the least cost, counting missed SLOs. `strict` leaves out those that are late or full."""
        fleet, now, prompt = self._fleet, self.context.now(), request.prompt_tokens
        costs = self.model.costs(request, endpoints, Stage.SERVE)
        uncached = self.model.uncached_tokens(request, endpoints)
        # Half of the fleet's usual prefill is expected still to come, since admission itself keeps the rest away.
        stretch = 1 / (1 - fleet.traffic.prefill_share(now) / 2)
        prices = fleet.speeds.prices
        added = prices.decoding_requests + prices.context_tokens * context_weight(prompt, fleet.traffic.output_tokens)
        best = None
        for position in sorted(range(len(endpoints)), key=costs.total):
            cost, first_token = costs.total(position), costs.forecast(position).first_token_seconds
            if best is not None and cost >= best.cost:
                break
            late = first_token > time_left
            if strict and (late or costs.parts(position)["overflow"]):
                continue
            ledger = fleet.ledgers[endpoints[position]]
            step, per_token = ledger.timings(now)
            paces = step * stretch, (step + added * fleet.speeds.slowness(ledger.endpoint, now)) * stretch
            cost += MISS_SECONDS * (late or paces[1] > tpot)
            stall = fleet.speeds.prefill_work(uncached[position], prompt) * per_token * fleet.traffic.local_prefill
            enough = math.inf if best is None else (best.cost - cost) / MISS_SECONDS
            harmed = harm(ledger, self._lengths, stall, paces, now, enough)
            if best is None or cost + MISS_SECONDS * harmed < best.cost - 1e-9:
                best = _Choice(cost + MISS_SECONDS * harmed, ledger.endpoint, harmed, first_token)
        return best

    def _utilization(self) -> float:
        """The share of the fleet that is in demand, by whichever is scarcest: time, slots or cache."""
        fleet, now = self._fleet, self.context.now()
        if not (ledgers := [fleet.ledgers[endpoint] for endpoint in self.context.endpoints if not endpoint.health]):
            return 1.0
        decoding = slots = 0.0
        for ledger in ledgers:
            # More pods cannot meet a limit that an idle one would miss, so such a limit must not drive an autoscaler.
            idle_step = fleet.speeds.prices.steps * fleet.speeds.slowness(ledger.endpoint, now)
            limits = (each.token_limit for each in ledger.bookings if each.token_limit > idle_step)
            decoding += ledger.timings(now)[0] / min(limits, default=math.inf)
            slots += ledger.load(now) / ledger.slots
        time = fleet.traffic.prefill_share(now) + decoding / len(ledgers)
        return max(time, slots / len(ledgers), sum(map(self._leases.share_in_use, ledgers)) / len(ledgers))
