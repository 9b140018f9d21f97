"""Keeps a large pool in order of cost, so that a pick need not look at every endpoint."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from itertools import count, islice
from operator import itemgetter

import epp
from epp.experimental import Shortlister

LARGE_POOL = Shortlister.large_pool
HOLDERS = 4
CHEAPEST = 8
IN_TURN = 3
"""Endpoints that take turns on the list, for the sake of whatever the order leaves out."""

_Rank = tuple[float, int, epp.Endpoint, float, float]
"""A cost, a serial number that breaks ties, and the endpoint with its load and KV use."""
_endpoint_of = itemgetter(2)


class Ranking:
    """Each endpoint by what a usual request would cost there, as of the last event on it. Empty in a small pool."""

    def __init__(self) -> None:
        self.members: Sequence[epp.Endpoint] = ()
        self.turn = 0
        self.total_load = self.total_kv_usage = 0.0
        self.ranks: dict[epp.Endpoint, _Rank] = {}
        self._order: list[_Rank] = []
        self._serials = count()
        self._positions: tuple[Sequence[epp.Endpoint], dict[epp.Endpoint, int]] = ((), {})

    def set_members(self, members: Sequence[epp.Endpoint]) -> list[epp.Endpoint]:
        """Returns those that have yet to be ranked."""
        self.members, ranked = members, members if len(members) > LARGE_POOL else ()
        for endpoint in self.ranks.keys() - ranked:
            self._remove(endpoint)
        return [endpoint for endpoint in ranked if endpoint not in self.ranks]

    def rank(self, endpoint: epp.Endpoint, cost: float, load: float, kv_usage: float) -> None:
        if endpoint in self.ranks:
            self._remove(endpoint)
        rank = self.ranks[endpoint] = (cost, next(self._serials), endpoint, load, kv_usage)
        insort(self._order, rank)
        self.total_load += load
        self.total_kv_usage += kv_usage

    def shortlist(self, endpoints: Sequence[epp.Endpoint], holders: Iterable[epp.Endpoint]) -> list[int]:
        """The positions in `endpoints` that are worth scoring. `holders` have the prompt, the most of it first."""
        if endpoints is not self._positions[0]:  # Most requests are offered the same tuple.
            self._positions = (tuple(endpoints), dict(zip(endpoints, count())))
        positions = self._positions[1]
        holding = islice(filter(positions.__contains__, holders), HOLDERS)
        cheapest = islice(filter(positions.__contains__, map(_endpoint_of, self._order)), CHEAPEST)
        in_turn = [(self.turn * IN_TURN + n) % len(endpoints) for n in range(IN_TURN)]
        return list(dict.fromkeys([*map(positions.__getitem__, [*holding, *cheapest]), *in_turn]))

    def _remove(self, endpoint: epp.Endpoint) -> None:
        rank = _, _, _, load, kv_usage = self.ranks.pop(endpoint)
        del self._order[bisect_left(self._order, rank)]
        self.total_load = max(0.0, self.total_load - load)
        self.total_kv_usage = max(0.0, self.total_kv_usage - kv_usage)
