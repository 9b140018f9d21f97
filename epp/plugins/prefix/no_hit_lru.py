"""Spreads new prefixes over the pool."""

from collections import OrderedDict
from collections.abc import Sequence

from pydantic import Field

import epp
from epp.experimental import Bookkeeper, Placement, PoolObserver
from epp.plugins.prefix.producer import CACHING_STAGES
from epp.plugins.prefix.reader import ReadsPrefixes


class NoHitLruScorer(ReadsPrefixes, epp.Scorer, Bookkeeper, PoolObserver):
    """For a prompt that no candidate holds, prefers the endpoint that has gone longest without a new one."""

    type_name = "no-hit-lru-scorer"

    class Params(ReadsPrefixes.Params):
        lru_size: int = Field(default=1024, gt=0)
        """How many endpoints to remember."""

    params: Params

    def setup(self) -> None:
        super().setup()
        self._cold_picks = self.context.keep((self.type_name, self.name), OrderedDict[epp.Endpoint, None])

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        if not self.prefixes.match(request).held.keys().isdisjoint(endpoints):
            return [0.5] * len(endpoints)
        age = {endpoint: position for position, endpoint in enumerate(self._cold_picks)}
        ranks = {endpoint: rank for rank, endpoint in enumerate(sorted(endpoints, key=lambda e: age.get(e, -1)))}
        return [1 - ranks[endpoint] / max(1, len(endpoints) - 1) for endpoint in endpoints]

    def on_placed(self, request: epp.Request, placement: Placement) -> None:
        if placement.stage in CACHING_STAGES and placement.endpoint not in self.prefixes.match(request).held:
            self._cold_picks[placement.endpoint] = None
            self._cold_picks.move_to_end(placement.endpoint)
            while len(self._cold_picks) > self.params.lru_size:
                self._cold_picks.popitem(last=False)

    def on_endpoint_removed(self, endpoint: epp.Endpoint) -> None:
        self._cold_picks.pop(endpoint, None)
