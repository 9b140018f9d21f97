"""Scores each endpoint by the time that a request would add there. `costs` has the formula."""

from collections.abc import Sequence

import epp
from epp.experimental import Shortlister
from epp.plugins.policy.model import UsesFleetModel, has_prompt


class MarginalCostScorer(UsesFleetModel, epp.Scorer, Shortlister):
    """Prefers the endpoint where the request adds the least time: its wait, its prefill, and what it costs the others.

    It has no weights, and learns each endpoint's speed and capacity as it goes. The best endpoint scores 1, and one
    that costs twice as much scores 0.5. For a request with no prompt, the cost is the expected wait.
    """

    type_name = "marginal-cost-scorer"

    def shortlist(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[int]:
        return self.model.shortlist(request, endpoints)

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        if has_prompt(request):
            return self.model.costs(request, endpoints, request.stage)
        waits = self.model.waits(request, endpoints)
        least = min(waits)
        return [least / wait for wait in waits]
