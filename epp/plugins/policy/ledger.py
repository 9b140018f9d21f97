"""The work that one endpoint has in hand: what every replica sent it, corrected by what it reports."""

import math
from collections import deque
from dataclasses import dataclass

import epp
from epp.experimental import Forecast
from epp.plugins.policy.eviction import EvictionOrder
from epp.plugins.policy.meter import CounterMeter, requests_on
from epp.plugins.policy.speeds import StepModel, attention_pairs
from epp.plugins.policy.traffic import Traffic

_REMEMBERED_BOOKINGS = 256
_KV_BOUND = 0.8
_WHILE_PREFILLING = 0.3
_LONGEST_QUEUE = 1e6
_MOST_FAILURES = 256
_FAILURE_STAYS = 2.0
"""A failed request stays on its endpoint's books for this many times as long as one that succeeds."""


def context_weight(prompt_tokens: float, output_tokens: float) -> int:
    """A request's tokens of context, on average over its answer."""
    return int(prompt_tokens + output_tokens / 2)


@dataclass(eq=False, slots=True, kw_only=True)
class Booking:
    """One request on one endpoint's ledger."""

    ledger: "Ledger"
    prefill_tokens: int
    """0 only if another pod does the prefill."""
    prompt_tokens: int
    prefill_work: float
    stall_seconds: float
    """For how long its prefill was forecast to hold up the others."""
    context_tokens: int
    kv_tokens: int
    position: float
    """The ledger's `prefill_booked`, with this request."""
    context_at_start: int
    requests_at_start: int
    queued: bool
    """Whether it had to wait for its prefill to start."""
    forecast: Forecast
    first_token_at: float
    """The forecast, until the first token is seen."""
    first_step: float | None = None
    """The ledger's step count at the first token."""
    token_limit: float = math.inf
    """The mean seconds for each token that its SLO allows."""
    key: int = 0
    """What other replicas know it by."""


class Ledger:
    def __init__(self, endpoint: epp.Endpoint, speeds: StepModel, traffic: Traffic) -> None:
        self.endpoint = endpoint
        self.bookings: dict[Booking, None] = {}
        self.limited: set[Booking] = set()
        """Those that have a limit on their time per token."""
        self.context_tokens = 0
        self.free_at = -math.inf
        """When a new request could start its prefill, if there is a slot for it."""
        self.prefill_booked = 0.0
        """All the prefill work that has ever been booked."""
        self.bypassing = 0.0
        """Requests that the server reports beyond those that any replica sent."""
        self.failures = 0.0
        """Failures since the last success, fading."""
        self.slots = math.inf
        """How many requests the server runs at once, where that has been seen to hold up a queue."""
        self.kv_usage = 0.0
        self.kv_tokens = 0.0
        """In use, or wanted by requests that have yet to start."""
        self.kv_capacity = math.inf
        self.eviction_order = EvictionOrder()
        self._speeds, self._traffic, self._meter = speeds, traffic, CounterMeter()
        self._metrics: epp.ServerMetrics | None = None
        self._positions: deque[float] = deque(maxlen=_REMEMBERED_BOOKINGS)
        self._before_first_token: deque[Booking] = deque()
        self._prefill_done = self._steps = self._steps_at_scrape = self._failed_at = self._most_running = 0.0
        self._prefill_ends_at = self._queue_ends_at = self._advanced_at = -math.inf
        self._times_full = 0.0
        self._released_since_full = True
        self._reported_idle = False
        self.read_metrics()

    @property
    def is_metered(self) -> bool:
        return self._meter.works and self._metrics is not None

    def load(self, now: float) -> float:
        """Requests on the endpoint. Recent failures count too, or a pod that fails fast would look idle."""
        load = self.endpoint.in_flight + self.bypassing
        return load + self._recent_failures(now) if self.failures else load

    def timings(self, now: float) -> tuple[float, float]:
        """Seconds for a step that only decodes, and for which each token of prefill work holds up the others."""
        slowness, prices = self._speeds.slowness(self.endpoint, now), self._speeds.prices
        step = (
            prices.steps + prices.context_tokens * self.context_tokens + prices.decoding_requests * len(self.bookings)
        )
        return slowness * step, slowness * prices.stalling_tokens

    def steps(self, now: float) -> float:
        """The decoding steps so far: the server's own count where it has one, and the forecast since it was read."""
        decoding = now - max(self._advanced_at, self._prefill_ends_at)
        return self._steps + decoding / self.timings(now)[0] if decoding > 0 and self.bookings else self._steps

    def slot_wait(self, load: float, step_seconds: float) -> float:
        """The wait for a slot behind `load` requests. Each one over the limit needs another to end."""
        traffic, prices = self._traffic, self._speeds.prices
        unshared_prefill = traffic.uncached_tokens * (prices.prefill_tokens - prices.stalling_tokens)
        stay = traffic.output_tokens * step_seconds + unshared_prefill * self._speeds.typical
        return max(0.0, load + 1 - self.slots) * stay / self.slots

    def book(self, now: float, prefill_tokens: int, prompt_tokens: int, context_tokens: int, kv_tokens: int) -> Booking:
        self._advance(now)
        speeds, others = self._speeds, self.endpoint.in_flight - 1 + self.bypassing
        work = speeds.prefill_work(prefill_tokens, prompt_tokens)
        step, per_token = self.timings(now)
        slot_wait = self.slot_wait(others, step) if others >= self.slots else 0.0
        queued, stall = slot_wait > 0 or self.free_at > now + step / 2, work * per_token
        # It joins when the step under way ends, and its first token comes at the end of a step.
        begins = now + step * (1.5 if self.bookings else 1)
        first_token_at = max(begins, self.free_at) + slot_wait + stall / speeds.parameters.stall
        if prefill_tokens:
            self._prefill_ends_at = max(self._prefill_ends_at, begins) + stall
        self._queue_ends_at += stall
        self.free_at = max(self._prefill_ends_at, self._queue_ends_at)
        self._meter.saw_prefill(prefill_tokens, attention_pairs(prefill_tokens, prompt_tokens))
        self._positions.append(self.prefill_booked)
        self.prefill_booked += work
        self.context_tokens += context_tokens
        self.kv_tokens += kv_tokens
        token_seconds = self.timings(now)[0] / (1 - self._traffic.prefill_share(now))
        booking = Booking(
            ledger=self,
            prefill_tokens=prefill_tokens,
            prompt_tokens=prompt_tokens,
            prefill_work=work,
            stall_seconds=stall,
            context_tokens=context_tokens,
            kv_tokens=kv_tokens,
            position=self.prefill_booked,
            context_at_start=self.context_tokens,
            requests_at_start=len(self.bookings) + 1,
            queued=queued,
            forecast=Forecast(first_token_at - now, token_seconds),
            first_token_at=first_token_at,
        )
        self.bookings[booking], self._reported_idle = None, False
        self._before_first_token.append(booking)
        return booking

    def limit(self, booking: Booking, token_seconds: float) -> None:
        if token_seconds < math.inf:
            booking.token_limit = token_seconds
            self.limited.add(booking)

    def saw_first_token(self, booking: Booking, now: float) -> None:
        """Servers prefill in order of arrival, so only what was booked later is left."""
        self._advance(now)
        booking.first_token_at, booking.first_step = now, self._steps
        self._prefill_done = max(self._prefill_done, booking.position)
        step, per_token = self.timings(now)
        left = self.prefill_booked - self._prefill_done
        # A gateway that buffers streams shows their first token at the end, so a late one is only half believed.
        latest = max(now, self._prefill_ends_at) + booking.prefill_work * per_token
        self._prefill_ends_at = min(latest, now + step + left * per_token) if left else now
        self.free_at = max(self._prefill_ends_at, self._queue_ends_at)

    def release(self, booking: Booking, now: float) -> None:
        self._advance(now)
        del self.bookings[booking]
        self.limited.discard(booking)
        self._released_since_full = True
        self.context_tokens -= booking.context_tokens
        self.kv_tokens = max(0.0, self.kv_tokens - booking.kv_tokens)
        if not self.bookings:
            self._prefill_done, self._prefill_ends_at = self.prefill_booked, min(now, self._prefill_ends_at)
            self._before_first_token.clear()
        elif booking.position > self._prefill_done and booking.first_token_at > now:
            self._prefill_ends_at -= min(booking.first_token_at - now, booking.prefill_work * self.timings(now)[1])
        self.free_at = max(self._prefill_ends_at, self._queue_ends_at)

    def saw_failure(self, now: float) -> None:
        self.failures, self._failed_at = min(_MOST_FAILURES, self._recent_failures(now) + 1), now

    def read_metrics(self) -> None:
        """Takes in the endpoint's latest scrape, which saw all that is booked."""
        endpoint, previous = self.endpoint, self._metrics
        metrics = self._metrics = endpoint.metrics
        at = endpoint.scraped_at
        if metrics is not None and at is not None:
            self._advance(at)
        self._reported_idle = metrics is not None and metrics.running == 0 and not metrics.waiting
        self._queue_ends_at, self.free_at = -math.inf, self._prefill_ends_at
        self.bypassing = float(min(endpoint.load - endpoint.in_flight, _LONGEST_QUEUE))
        if metrics is None:
            self.kv_usage, self.kv_capacity, self.slots = 0.0, math.inf, math.inf
            return
        self._read_kv(metrics)
        if at is None or metrics is previous:
            return
        self._read_slots(metrics, at)
        if metrics.waiting and metrics.waiting > 0:
            self._count_queue(min(metrics.waiting, _LONGEST_QUEUE), at)
        before, after = previous.counters.steps if previous else None, metrics.counters.steps
        if before is not None and after is not None and 0 <= after - before < 1e9:
            self._steps = self._steps_at_scrape + after - before
        self._steps_at_scrape = self._steps
        if at >= self._meter.due_at:
            self._read_meter(metrics, at)

    def _recent_failures(self, now: float) -> float:
        failures = self.failures * math.exp(min(0.0, self._failed_at - now) / (_FAILURE_STAYS * self._traffic.seconds))
        return failures if failures > 0.1 else 0.0

    def _advance(self, now: float) -> None:
        """Accounts for the time up to now. Every change to the load comes after it."""
        if now <= self._advanced_at:
            return
        if self.bookings:
            waiting = self._before_first_token
            while waiting and waiting[0].first_token_at <= now:
                if (booking := waiting.popleft()).first_step is None:
                    booking.first_step = self.steps(booking.first_token_at)
            # A prefill pod's booking lasts until the answer starts, which may be long after its own work is done.
            if self.context_tokens or not self._reported_idle:
                self._meter.advance(now - self._advanced_at, len(self.bookings), self.context_tokens)
            self._steps = self.steps(now)
        self._advanced_at = now

    def _read_kv(self, metrics: epp.ServerMetrics) -> None:
        usage = self.kv_usage = min(1.0, max(0.0, metrics.kv_cache_usage or 0.0))
        if metrics.block_count and metrics.block_size and metrics.kv_cache_usage is not None:
            self.kv_capacity = metrics.block_count * metrics.block_size
        elif usage > 0.25 and (requests := len(self.bookings)):  # It tells only the share in use.
            self.kv_capacity = max(1, self.context_tokens / requests * max(1, metrics.running or requests) / usage)
        self.kv_tokens = usage * self.kv_capacity if self.kv_capacity < math.inf else 0.0

    def _read_slots(self, metrics: epp.ServerMetrics, at: float) -> None:
        """A queue that neither prefill nor memory explains means that the server is out of slots.

        That is remembered once it has recurred at the most that the server was ever seen to run. A busy server is
        hardly ever without a prefill, so a queue at that very number counts even then, but for less.
        """
        running = max(0.0, metrics.running or 0)
        if running > self._most_running:
            self._most_running, self._times_full, self._released_since_full = running, 0, True
        queues = running >= 1 and (metrics.waiting or 0) > 0 and self.kv_usage < _KV_BOUND
        full = queues and self._prefill_ends_at < at
        if queues and running == self._most_running and self._released_since_full:
            self._times_full += 1 if full else _WHILE_PREFILLING
            self._released_since_full = False
        self.slots = running if full else self._most_running if self._times_full > 1 else math.inf

    def _count_queue(self, waiting: float, at: float) -> None:
        """Those that wait are the latest to have been sent."""
        traffic = self._traffic
        ours = min(int(waiting), len(self.bookings), len(self._positions))
        tokens = self.prefill_booked - self._positions[-ours] if ours > 0 else 0.0
        tokens += (waiting - ours) * traffic.uncached_tokens * traffic.local_prefill
        self.kv_tokens += tokens + waiting * traffic.output_tokens
        self._queue_ends_at = at + tokens * self.timings(at)[1]
        self.free_at = max(self._prefill_ends_at, self._queue_ends_at)

    def _read_meter(self, metrics: epp.ServerMetrics, at: float) -> None:
        measured = self._meter.read(metrics, at, self.free_at > at, shared=requests_on(metrics) > len(self.bookings))
        if measured is not None:
            self._speeds.observe(self.endpoint, measured.work, measured.seconds, at)
            if measured.work.context_tokens:  # A prefill pod's one-token answers are not the clients'.
                self._traffic.saw_answers(measured.output_tokens, measured.answers)
