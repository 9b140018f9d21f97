"""The queue and its dispatcher.

- A request waits while the pool is empty, or saturated for it or for a waiting request that outranks it.
- One whose plan says "not now" is held: it keeps its place, and others pass it until it is tried again.
- The dispatcher commits each request itself. Merely waking the waiters would let all of them through.
- Whatever may free capacity wakes the dispatcher through `Pool.on_change`. Only a ceiling policy may poll.
- Every request leaves through `_leave`, once.
"""

import asyncio
import math
from collections.abc import Callable
from operator import attrgetter
from time import perf_counter

from epp.api.context import Context
from epp.api.errors import NotNow
from epp.api.experimental_roles import UsageLimitPolicy
from epp.api.later_hooks import later_hook
from epp.api.metrics import MetricScope
from epp.api.request import Request
from epp.requestcontrol.flowcontrol.band import Band, BandStatus, Capacity, Item, a_number
from epp.requestcontrol.flowcontrol.eviction import Evictor
from epp.requestcontrol.flowcontrol.metrics import FlowMetrics
from epp.requestcontrol.flowcontrol.outcomes import QueueOutcome
from epp.requestcontrol.flowcontrol.priorities import PrioritiesInUse
from epp.requestcontrol.flowcontrol.settings import FlowSettings
from epp.state.pool import Pool

MAX_UNLISTED_BANDS = 100
"""Priorities with no band in the config that may have requests waiting at one time."""
DISPATCHES_PER_ROUND = 32
"""A long queue that is suddenly free to go must not keep the event loop from the responses."""
SWEEP_SECONDS_PER_REQUEST = 0.002
"""The pool changes too often to plan every held request each time. The first few are tried at once, and the rest
after this long for each of them, which keeps their cost to a small share of the core."""


class FlowController:
    def __init__(self, settings: FlowSettings, pool: Pool, context: Context) -> None:
        self._settings = settings
        self._pool = pool
        self._now = context.now
        self._scope = MetricScope(context.metrics)
        self._metrics = FlowMetrics(self._scope, pool, self._known_bands)
        self._bands: dict[int, Band] = {}
        """Only those that hold a request."""
        self._requests = 0
        self._bytes = 0
        self._pool_was_empty = not pool.endpoints
        self._round_is_due = self._may_fit_now = self._closed = False
        self._sweep: asyncio.TimerHandle | None = None
        self._ceiling_timer: asyncio.TimerHandle | None = None
        self._priorities = PrioritiesInUse()
        self.evictor = Evictor(pool, self._scope, context.now, self._ask_for_round)
        self._scope.publish()
        pool.on_change.append(self._on_pool_change)

    def dispatch_at_once(self, request: Request, commit: Callable[[], None]) -> bool:
        """Commits the request, and raises what that raises, unless it has to wait."""
        started = perf_counter()
        self._priorities.note(request.priority, self._now())
        for priority, band in self._bands.items():
            if priority >= request.priority and (band.has_turns or self._may_fit_now):
                return False
        if not self._pool.endpoints:
            return False
        saturation = self._settings.admission.saturation()
        if saturation >= self._ceiling(request.priority, saturation):
            return False
        try:
            commit()
        except NotNow:
            return False
        except Exception:
            self._pass(request, QueueOutcome.DISPATCHED, started)
            raise
        self._pass(request, QueueOutcome.DISPATCHED, started)
        return True

    async def wait(self, request: Request, commit: Callable[[], None]) -> None:
        """Commits the request when it is its turn, and raises what that raises, or else raises `Reject`."""
        started = perf_counter()
        if self.dispatch_at_once(request, commit):
            return None
        self._pool.note_pressure()
        if self._closed or not self._make_room(request):
            outcome = QueueOutcome.CLOSED if self._closed else self._full()
            self._pass(request, outcome, started)
            raise outcome.refusal()
        item = self._enqueue(request, commit)
        self._metrics.arrived(request, None, perf_counter() - started)
        try:
            return await item.answer
        finally:
            if item.queued:
                self._leave(item, QueueOutcome.CANCELLED)

    def reconfigure(self, settings: FlowSettings) -> None:
        """What is queued stays, with its deadline, and is sorted by the new policies."""
        items, self._bands, self._settings = sorted(self._items(), key=attrgetter("enqueued_at")), {}, settings
        for item in items:
            self._bands.setdefault(item.priority, self._band(item.priority)).add(item)
        self._ask_for_round()

    def dissolve(self) -> None:
        """Flow control has been turned off, so what is queued is routed as a new arrival would be."""
        self._pool.on_change.remove(self._on_pool_change)
        self._scope.withdraw()
        for item in sorted(self._items(), key=lambda item: (-item.priority, item.rank)):
            self._commit(item, may_hold=False)

    def close(self) -> None:
        """Answers everything that is queued, and queues nothing more."""
        self._closed = True
        for item in self._items():
            self._leave(item, QueueOutcome.SHUT_DOWN)

    def status(self) -> list[BandStatus]:
        now, statuses = self._now(), []
        for priority, band in self._known_bands().items():
            longest_wait = now - min((item.enqueued_at for item in band), default=now)
            statuses.append(BandStatus(priority, band.requests, band.bytes, len(band.flows), longest_wait))
        return statuses

    def _known_bands(self) -> dict[int, Band]:
        """Those that the config lists, those that hold a request, and the one for requests with no objective."""
        priorities = sorted({0, *self._settings.bands, *self._bands}, reverse=True)
        return {priority: self._band(priority) for priority in priorities}

    def _band_in_turn(self) -> Band | None:
        """The highest with a request that is not held, if the pool has room for it."""
        priority = max((priority for priority, band in self._bands.items() if band.has_turns), default=None)
        if priority is None or not self._pool.endpoints:
            return None
        saturation = self._settings.admission.saturation()
        if saturation < (ceiling := self._ceiling(priority, saturation)):
            return self._bands[priority]
        self._on_held_up(priority, saturation, ceiling)
        return None

    def _ceiling(self, priority: int, saturation: float) -> float:
        settings = self._settings
        ceiling = settings.hooks.optional("UsageLimit", settings.usage_limit, self._ask_ceiling, priority, saturation)
        return 1.0 if ceiling is None else ceiling

    def _ask_ceiling(self, priority: int, saturation: float) -> float:
        priorities = self._priorities.ranked(priority, self._settings.bands, self._now())
        ceiling_among = later_hook(self._settings.usage_limit, UsageLimitPolicy.ceiling_among)
        return a_number(ceiling_among(priority, priorities, saturation))

    def _on_held_up(self, priority: int, saturation: float, ceiling: float) -> None:
        """The first band in line has met its ceiling."""
        grace, delay = self._settings.eviction_grace, self._settings.usage_limit.ask_again_in
        if grace is not None:
            self.evictor.make_room(priority, saturation, ceiling, grace)
        if self._ceiling_timer is not None:
            self._ceiling_timer.cancel()
        if delay is not None and saturation < 1:
            self._ceiling_timer = asyncio.get_running_loop().call_later(delay, self._ask_for_round)

    def _pass(self, request: Request, outcome: QueueOutcome, started: float) -> None:
        """Accounts for a request that never waited."""
        self._metrics.arrived(request, outcome, perf_counter() - started)
        self._metrics.left(request, outcome, 0.0)

    def _make_room(self, request: Request) -> bool:
        """A full queue must not let one tenant shut out the others, or a low priority a higher one."""
        priority, size, overall = request.priority, len(request.body), self._settings.capacity
        band, listed = self._band(priority), self._settings.bands
        if not band.requests and priority not in listed and len(self._bands.keys() - listed) >= MAX_UNLISTED_BANDS:
            return False
        higher = [other for rank, other in self._bands.items() if rank > priority]
        own = band.settings.capacity
        room = Capacity(
            requests=min(own.requests, overall.requests - sum(other.requests for other in higher)),
            bytes=min(own.bytes, overall.bytes - sum(other.bytes for other in higher)),
        )
        if not room.holds(1, size):
            return False
        # Its own band comes first, so that no lower priority gives way to a request that is then refused.
        while not room.holds(band.requests + 1, band.bytes + size):
            in_bytes = band.requests < room.requests
            if not band.yields_to(request, in_bytes):
                return False
            self._leave(band.first_to_give_way(in_bytes), self._full())
        while not overall.holds(self._requests + 1, self._bytes + size):
            lowest = self._bands[min(self._bands)]
            self._leave(lowest.first_to_give_way(self._requests < overall.requests), self._full())
        return True

    def _full(self) -> QueueOutcome:
        return QueueOutcome.FULL if self._pool.endpoints else QueueOutcome.FULL_WITH_NO_ENDPOINTS

    def _band(self, priority: int) -> Band:
        return self._bands.get(priority) or Band(self._settings.band(priority), self._settings.hooks)

    def _items(self) -> list[Item]:
        return [item for band in self._bands.values() for item in band]

    def _enqueue(self, request: Request, commit: Callable[[], None]) -> Item:
        now = self._now()
        item = Item(
            request=request,
            commit=commit,
            answer=asyncio.get_running_loop().create_future(),
            priority=request.priority,
            size=len(request.body),
            enqueued_at=now,
            expires_at=now + self._ttl(request.priority),
            queued=True,
        )
        band = self._bands[item.priority] = self._band(item.priority)
        band.add(item)
        self._count(item, 1)
        self._set_timer(item)
        # Capacity can also come with no event, as when a detector stops trusting old metrics.
        if self._band_in_turn() is not None:
            self._ask_for_round()
        return item

    def _commit(self, item: Item, may_hold: bool = True) -> None:
        if item.answer.cancelled():  # The client has left, and its task has yet to hear of it.
            self._leave(item, QueueOutcome.CANCELLED)
            return
        try:
            item.commit()
        except Exception as error:
            if may_hold and isinstance(error, NotNow):
                self._hold(item, error.retry_in)
                return
            item.answer.set_exception(error)
        else:
            item.answer.set_result(None)
        self._may_fit_now |= item.was_held  # Then so may the next.
        self._leave(item, QueueOutcome.DISPATCHED)

    def _hold(self, item: Item, retry_in: float | None) -> None:
        self._bands[item.priority].hold(item)
        if item.retry is not None:
            item.retry.cancel()
        if retry_in is not None and retry_in < math.inf:
            item.retry = item.answer.get_loop().call_later(max(retry_in, SWEEP_SECONDS_PER_REQUEST), self._retry, item)

    def _retry(self, item: Item) -> None:
        self._bands[item.priority].retry([item])
        self._ask_for_round()

    def _retry_all(self) -> None:
        self._sweep = None
        for band in self._bands.values():
            band.retry(list(band))
        self._ask_for_round()

    def _leave(self, item: Item, outcome: QueueOutcome) -> None:
        band = self._bands[item.priority]
        band.remove(item, served=outcome is QueueOutcome.DISPATCHED)
        if not band.requests:
            del self._bands[item.priority]
            self._ask_for_round()  # It may have held up a band with a higher ceiling.
        item.queued = False
        self._count(item, -1)
        for timer in (item.timer, item.retry):
            if timer is not None:
                timer.cancel()
        if item.answer.cancelled():
            outcome = QueueOutcome.CANCELLED
        self._metrics.left(item.request, outcome, self._now() - item.enqueued_at)
        if outcome not in (QueueOutcome.DISPATCHED, QueueOutcome.CANCELLED):
            item.answer.set_exception(outcome.refusal())

    def _count(self, item: Item, sign: int) -> None:
        self._requests += sign
        self._bytes += sign * item.size
        self._metrics.backlog_changed(item.request, sign, sign * item.size)

    def _ttl(self, priority: int) -> float:
        settings = self._settings
        return (settings.band(priority).ttl if self._pool.endpoints else settings.empty_pool_ttl) or settings.ttl

    def _set_timer(self, item: Item) -> None:
        if item.timer is not None:
            item.timer.cancel()
        remaining = item.expires_at - self._now()
        item.timer = None if remaining == math.inf else item.answer.get_loop().call_later(remaining, self._expire, item)

    def _expire(self, item: Item) -> None:
        self._leave(item, QueueOutcome.EXPIRED if self._pool.endpoints else QueueOutcome.EXPIRED_WITH_NO_ENDPOINTS)

    def _on_pool_change(self) -> None:
        is_empty = not self._pool.endpoints
        if is_empty != self._pool_was_empty:
            self._pool_was_empty = is_empty
            for item in self._items():
                if self._settings.empty_pool_ttl or self._settings.band(item.priority).ttl:
                    item.expires_at = (item.enqueued_at if is_empty else self._now()) + self._ttl(item.priority)
                    self._set_timer(item)
        if held := sum(band.held for band in self._bands.values()):
            self._may_fit_now = True
            if self._sweep is None:
                self._sweep = asyncio.get_running_loop().call_later(held * SWEEP_SECONDS_PER_REQUEST, self._retry_all)
        self._ask_for_round()

    def _ask_for_round(self) -> None:
        """Never dispatches in place: the caller may be part of the way through a release, or through a `commit`."""
        if self._bands and not self._round_is_due:
            self._round_is_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._round_is_due = False
        started = perf_counter()
        for _ in range(DISPATCHES_PER_ROUND):
            if self._may_fit_now:
                self._may_fit_now = False
                for band in self._bands.values():
                    band.retry(band.first_held())
            if (in_turn := self._band_in_turn()) is None:
                break
            self._commit(in_turn.next_in_turn())
        else:
            self._ask_for_round()
        self._metrics.cycles.observe(perf_counter() - started)
