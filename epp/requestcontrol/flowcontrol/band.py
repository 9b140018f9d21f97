"""The waiting requests of one priority, in one flow for each tenant."""

import asyncio
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from heapq import nsmallest
from operator import attrgetter

from epp.api.errors import BadResult
from epp.api.experimental_roles import FairnessPolicy, FlowHead, OrderingPolicy
from epp.api.metrics import OVERFLOW
from epp.api.request import Request
from epp.scheduling.hooks import Hooks

MAX_FLOWS = 1000
"""In one band at one time. Further tenants share one flow."""

_RETRIED_AT_ONCE = 2
_rank = attrgetter("rank")


def a_number(returned: float) -> float:
    """NaN from a policy would compare as false with everything, and so break an order or stop the queue."""
    if math.isnan(returned):
        raise BadResult("it returned NaN")
    return float(returned)


@dataclass(eq=False, slots=True, kw_only=True)
class Item:
    request: Request
    commit: Callable[[], None]
    answer: asyncio.Future[None]
    priority: int
    size: int
    enqueued_at: float
    expires_at: float
    flow: str = ""
    rank: FlowHead = field(init=False)
    timer: asyncio.TimerHandle | None = None
    """None when it has no deadline."""
    retry: asyncio.TimerHandle | None = None
    """When its plan asked to be tried again."""
    queued: bool = False
    is_held: bool = False
    was_held: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    requests: float = math.inf
    bytes: float = math.inf

    def holds(self, requests: int, size: int) -> bool:
        return requests <= self.requests and size <= self.bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class BandSettings:
    capacity: Capacity
    fairness: FairnessPolicy
    ordering: OrderingPolicy
    ttl: float | None = None
    """If set, it overrides the queue's own while the pool has endpoints."""


@dataclass(frozen=True, slots=True)
class BandStatus:
    priority: int
    requests: int
    bytes: int
    flows: int
    longest_wait_seconds: float


class Band:
    """The requests of one priority. A flow exists only while it holds one, and a held one takes no turns."""

    def __init__(self, settings: BandSettings, hooks: Hooks) -> None:
        self.settings = settings
        self.requests = 0
        self.bytes = 0
        self.held = 0
        self.flows: dict[str, list[Item]] = {}
        """Least recently served first."""
        self._heads: dict[str, FlowHead] = {}
        """In the same order, the rank of the first request that is not held, for each flow that has one."""
        self._in_turn: dict[str, list[Item]] = {}
        self._flow_bytes: dict[str, int] = {}
        self._arrivals = 0
        self._hooks = hooks

    def __iter__(self) -> Iterator[Item]:
        return (item for flow in self.flows.values() for item in flow)

    @property
    def has_turns(self) -> bool:
        return bool(self._heads)

    def add(self, item: Item) -> None:
        key = self._hooks.optional("Ordering", self.settings.ordering, self._sort_key, item)
        self._arrivals += 1
        item.flow, item.rank = (
            self._flow_for(item.request),
            FlowHead((math.inf if key is None else key, self._arrivals)),
        )
        item.rank.enqueued_at = item.enqueued_at
        insort(self.flows.setdefault(item.flow, []), item, key=_rank)
        self._give_turn(item)
        self._flow_bytes[item.flow] = self._flow_bytes.get(item.flow, 0) + item.size
        self.requests += 1
        self.bytes += item.size

    def remove(self, item: Item, served: bool = False) -> None:
        name, flow = item.flow, self.flows[item.flow]
        if item.is_held:
            self.held -= 1
        else:
            self._take_turn(item)
        del flow[bisect_left(flow, item.rank, key=_rank)]
        self._flow_bytes[name] -= item.size
        if not flow:
            del self.flows[name], self._flow_bytes[name]
        elif served:
            self.flows[name] = self.flows.pop(name)
            if name in self._heads:
                self._heads[name] = self._heads.pop(name)
        self.requests -= 1
        self.bytes -= item.size

    def next_in_turn(self) -> Item:
        """The caller removes it, or holds it."""
        name = self._hooks.optional("Fairness", self.settings.fairness, self._next_flow)
        return self._in_turn[next(iter(self._heads)) if name is None else name][0]

    def hold(self, item: Item) -> None:
        self._take_turn(item)
        item.is_held = item.was_held = True
        self.held += 1

    def first_held(self) -> list[Item]:
        """The held requests that lead their flows: the few best ranked, and that of the least recently served."""
        leaders = [flow[0] for flow in self.flows.values() if flow[0].is_held] if self.held else []
        return [*leaders[:1], *nsmallest(_RETRIED_AT_ONCE, leaders[1:], key=_rank)]

    def retry(self, items: Iterable[Item]) -> None:
        """Gives any of these that are held their turn again."""
        if held := [item for item in items if item.is_held]:
            for item in held:
                self._give_turn(item)
            self.held -= len(held)
            self._heads = {name: self._heads[name] for name in self.flows if name in self._heads}

    def yields_to(self, rival: Request, in_bytes: bool) -> bool:
        """Whether some flow is larger than `rival` would make its own, and the policy minds that."""
        if not self.settings.fairness.shares_queue_space:
            return False
        sizes = self._sizes(in_bytes)
        return sizes.get(self._flow_for(rival), 0) + (len(rival.body) if in_bytes else 1) < max(sizes.values())

    def first_to_give_way(self, in_bytes: bool) -> Item:
        """The last request of the largest flow."""
        sizes = self._sizes(in_bytes)
        return self.flows[max(sizes, key=sizes.__getitem__)][-1]

    def _give_turn(self, item: Item) -> None:
        item.is_held = False
        in_turn = self._in_turn.setdefault(item.flow, [])
        insort(in_turn, item, key=_rank)
        self._heads[item.flow] = in_turn[0].rank

    def _take_turn(self, item: Item) -> None:
        in_turn = self._in_turn[item.flow]
        del in_turn[bisect_left(in_turn, item.rank, key=_rank)]
        if in_turn:
            self._heads[item.flow] = in_turn[0].rank
        else:
            del self._in_turn[item.flow], self._heads[item.flow]

    def _sizes(self, in_bytes: bool) -> dict[str, int]:
        return self._flow_bytes if in_bytes else {name: len(flow) for name, flow in self.flows.items()}

    def _flow_for(self, request: Request) -> str:
        tenant = request.fairness_id
        return tenant if tenant in self.flows or len(self.flows) < MAX_FLOWS else OVERFLOW

    def _sort_key(self, item: Item) -> float:
        return a_number(self.settings.ordering.sort_key(item))

    def _next_flow(self) -> str:
        name = self.settings.fairness.next_flow(self._heads)
        if name not in self._heads:
            raise BadResult("it named a flow that it was not given")
        return name
