"""Scores by prefix-cache hits."""

from collections.abc import Sequence

from pydantic import Field

import epp
from epp.plugins.prefix.reader import ReadsPrefixes


class PrefixCacheScorer(ReadsPrefixes, epp.Scorer):
    """Prefers endpoints that hold more of the prompt."""

    type_name = "prefix-cache-scorer"

    class Params(ReadsPrefixes.Params):
        match_length_weight: float = Field(0.0, ge=0, le=1)
        """How much of the score comes from the length of the match, and not from its share of the prompt."""
        match_length_scale_tokens: int = Field(8192, gt=0)
        """The length that earns all of that part."""

    params: Params

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        match = self.prefixes.match(request)
        weight, scale = self.params.match_length_weight, self.params.match_length_scale_tokens
        if not weight:
            return [match.ratio(endpoint) for endpoint in endpoints]
        return [
            (1 - weight) * match.ratio(e) + weight * min(1.0, match.cached_tokens(e) / scale) ** 2 for e in endpoints
        ]
