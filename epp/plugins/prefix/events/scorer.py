"""llm-d's older pair of index and scorer in one."""

from collections.abc import Sequence

import epp
from epp.plugins.prefix.events.params import PreciseParams
from epp.plugins.prefix.events.producer import PrecisePrefixCacheProducer


class PrecisePrefixCacheScorer(epp.Scorer):
    """Prefers endpoints that hold more of the prompt, by their KV events.

    It uses the config's `precise-prefix-cache-producer`. If there is none, it adds one with these parameters.
    """

    type_name = "precise-prefix-cache-scorer"
    Params = PreciseParams
    params: PreciseParams

    def setup(self) -> None:
        parameters = self.params.model_dump(mode="json", by_alias=True, exclude_unset=True)
        parameters["speculativeTTL"] = f"{self.params.speculative_ttl:f}s"
        self._index = self.context.require(PrecisePrefixCacheProducer, **parameters)

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        match = self._index.match(request)
        return [match.ratio(endpoint) for endpoint in endpoints]
