"""The waiting requests of one priority, in one flow for each tenant."""

import asyncio
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from epp.api.errors import BadResult
from epp.api.experimental_roles import FairnessPolicy, OrderingPolicy
from epp.api.metrics import OVERFLOW
from epp.api.request import Request
from epp.scheduling.hooks import Hooks

MAX_FLOWS = 1000
"""In one band at one time. Further tenants share one flow."""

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
    rank: tuple[float, int] = (0.0, 0)
    timer: asyncio.TimerHandle | None = None
    """None when it has no deadline."""
    queued: bool = False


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


class Band:
    """A flow exists only while it holds a request."""

    def __init__(self, settings: BandSettings, hooks: Hooks) -> None:
        self.settings = settings
        self.requests = 0
        self.bytes = 0
        self.flows: dict[str, list[Item]] = {}
        self._heads: dict[str, tuple[float, int]] = {}
        """Least recently served first."""
        self._flow_bytes: dict[str, int] = {}
        self._arrivals = 0
        self._hooks = hooks

    def __iter__(self) -> Iterator[Item]:
        return (item for flow in self.flows.values() for item in flow)

    def add(self, item: Item) -> None:
        key = self._hooks.optional("Ordering", self.settings.ordering, self._sort_key, item)
        self._arrivals += 1
        item.flow, item.rank = self._flow_for(item.request), (math.inf if key is None else key, self._arrivals)
        flow = self.flows.setdefault(item.flow, [])
        insort(flow, item, key=_rank)
        self._heads[item.flow] = flow[0].rank
        self._flow_bytes[item.flow] = self._flow_bytes.get(item.flow, 0) + item.size
        self.requests += 1
        self.bytes += item.size

    def remove(self, item: Item) -> None:
        flow = self.flows[item.flow]
        del flow[bisect_left(flow, item.rank, key=_rank)]
        if flow:
            self._heads[item.flow] = flow[0].rank
            self._flow_bytes[item.flow] -= item.size
        else:
            del self.flows[item.flow], self._heads[item.flow], self._flow_bytes[item.flow]
        self.requests -= 1
        self.bytes -= item.size

    def next_in_turn(self) -> Item:
        """Uses up its flow's turn. The caller removes it."""
        name = self._hooks.optional("Fairness", self.settings.fairness, self._next_flow)
        if name is None:
            name = next(iter(self._heads))
        self._heads[name] = self._heads.pop(name)
        return self.flows[name][0]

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

    def _sizes(self, in_bytes: bool) -> dict[str, int]:
        return self._flow_bytes if in_bytes else {name: len(flow) for name, flow in self.flows.items()}

    def _flow_for(self, request: Request) -> str:
        tenant = request.fairness_id
        return tenant if tenant in self.flows or len(self.flows) < MAX_FLOWS else OVERFLOW

    def _sort_key(self, item: Item) -> float:
        return a_number(self.settings.ordering.sort_key(item))

    def _next_flow(self) -> str:
        name = self.settings.fairness.next_flow(self._heads)
        if name not in self.flows:
            raise BadResult("it named a flow that it was not given")
        return name
