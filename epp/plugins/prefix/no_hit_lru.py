"""Spreads new prefixes over the pool."""

from collections import OrderedDict
from collections.abc import Sequence

from pydantic import Field

import epp
from epp.experimental import Booked, PoolObserver
from epp.plugins.prefix.reader import ReadsPrefixes


class NoHitLruScorer(ReadsPrefixes, epp.Scorer, Booked, PoolObserver):
    """For a prompt that no candidate holds, prefers the endpoint that has gone longest without a new one."""

    type_name = "no-hit-lru-scorer"

    class Params(ReadsPrefixes.Params):
        lru_size: int = Field(default=1024, gt=0)
        """How many endpoints to remember."""

    params: Params

    def setup(self) -> None:
        super().setup()
        self._cold_picks: OrderedDict[epp.Endpoint, None] = OrderedDict()
        self._cold_profiles: epp.Slot[list[str]] = epp.Slot(lambda _: [])

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        if not self.prefixes.match(request).held.keys().isdisjoint(endpoints):
            return [0.5] * len(endpoints)
        self._cold_profiles[request].append(request.profile)
        age = {endpoint: position for position, endpoint in enumerate(self._cold_picks)}
        ranks = {endpoint: rank for rank, endpoint in enumerate(sorted(endpoints, key=lambda e: age.get(e, -1)))}
        return [1 - ranks[endpoint] / max(1, len(endpoints) - 1) for endpoint in endpoints]

    def on_booked(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        for profile in self._cold_profiles[request]:
            for endpoint in result.picks.get(profile, ())[:1]:
                self._cold_picks[endpoint] = None
                self._cold_picks.move_to_end(endpoint)
        while len(self._cold_picks) > self.params.lru_size:
            self._cold_picks.popitem(last=False)

    def on_endpoint_removed(self, endpoint: epp.Endpoint) -> None:
        self._cold_picks.pop(endpoint, None)
