"""Keeps a large pool in order of cost, so that a pick need not look at every endpoint."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from itertools import count, islice
from typing import NamedTuple

import epp
from epp.experimental import Shortlister

LARGE_POOL = Shortlister.large_pool
HOLDERS = 4
CHEAPEST = 8
IN_TURN = 3
"""Endpoints that take turns on the list, for the sake of whatever the order leaves out."""


class _Rank(NamedTuple):
    cost: float
    serial: int
    endpoint: epp.Endpoint
    load: float
    kv_usage: float


class Ranking:
    """Each endpoint by what a usual request would cost there, as of the last event on it. Empty in a small pool."""

    def __init__(self) -> None:
        self.members: Sequence[epp.Endpoint] = ()
        self.turn = 0
        self.total_load = self.total_kv_usage = 0.0
        self._ranks: dict[epp.Endpoint, _Rank] = {}
        self._order: list[_Rank] = []
        self._serials = count()
        self._positions: tuple[Sequence[epp.Endpoint], dict[epp.Endpoint, int]] = ((), {})

    def __len__(self) -> int:
        return len(self._order)

    def __contains__(self, endpoint: epp.Endpoint) -> bool:
        return endpoint in self._ranks

    def set_members(self, members: Sequence[epp.Endpoint]) -> list[epp.Endpoint]:
        """Returns those that have yet to be ranked."""
        self.members, ranked = members, members if len(members) > LARGE_POOL else ()
        for endpoint in self._ranks.keys() - ranked:
            self._remove(endpoint)
        return [endpoint for endpoint in ranked if endpoint not in self._ranks]

    def rank(self, endpoint: epp.Endpoint, cost: float, load: float, kv_usage: float) -> None:
        if endpoint in self._ranks:
            self._remove(endpoint)
        rank = self._ranks[endpoint] = _Rank(cost, next(self._serials), endpoint, load, kv_usage)
        insort(self._order, rank)
        self.total_load += load
        self.total_kv_usage += kv_usage

    def shortlist(self, endpoints: Sequence[epp.Endpoint], holders: Iterable[epp.Endpoint]) -> list[int]:
        """The positions in `endpoints` that are worth scoring. `holders` have the prompt, the most of it first."""
        if endpoints is not self._positions[0]:  # Most requests are offered the same tuple.
            self._positions = (tuple(endpoints), dict(zip(endpoints, count())))
        positions = self._positions[1]
        holding = (positions[endpoint] for endpoint in holders if endpoint in positions)
        cheapest = (positions[rank.endpoint] for rank in self._order if rank.endpoint in positions)
        in_turn = [(self.turn * IN_TURN + n) % len(endpoints) for n in range(IN_TURN)]
        return list(dict.fromkeys([*islice(holding, HOLDERS), *islice(cheapest, CHEAPEST), *in_turn]))

    def _remove(self, endpoint: epp.Endpoint) -> None:
        rank = self._ranks.pop(endpoint)
        del self._order[bisect_left(self._order, rank[:2])]
        self.total_load = max(0.0, self.total_load - rank.load)
        self.total_kv_usage = max(0.0, self.total_kv_usage - rank.kv_usage)
