"""Scores by the headroom that predicted latencies leave."""

import math
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

import epp
from epp.plugins.latency.producer import Prediction, ReadsPredictions
from epp.plugins.prefix.reader import ReadsPrefixes
from epp.plugins.scaling import min_max

_UNPREDICTED = Prediction(0.0, 0.0, 0.0, 0.0, meets_targets=False)
_MEETS, _IDLE, _MISSES_TPOT, _MISSES_TTFT, _MISSES_BOTH = range(5)


class LatencyScorer(ReadsPredictions, ReadsPrefixes, epp.Scorer):
    """Prefers the endpoint that meets the request's targets most tightly, or else misses them by least.

    Only the first of these groups that has an endpoint is scored: those that meet the targets, idle ones, those that
    miss only the time per token, only the first token, or both. With no targets, the lowest prediction wins. With no
    predictions, the score is a weighted mean of free KV cache, queue length and prefix match.
    """

    type_name = "latency-scorer"

    class Params(ReadsPredictions.Params, ReadsPrefixes.Params):
        ttft_weight: float = Field(0.8, ge=0)
        """The weight of the headroom for the first token."""
        tpot_weight: float = Field(0.2, ge=0)
        """The weight of the headroom for the time per token."""
        headroom_selection_strategy: Literal["least", "most"] = "least"
        """Among endpoints that meet the targets, `least` packs requests together and `most` spreads them."""
        composite_kv_weight: float = Field(1.0, ge=0, alias="compositeKVWeight")
        """With no predictions, the weight of free KV cache."""
        composite_queue_weight: float = Field(1.0, ge=0)
        """With no predictions, the weight of a short queue."""
        composite_prefix_weight: float = Field(1.0, ge=0)
        """With no predictions, the weight of the prefix match."""

    params: Params

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        predicted = self.latencies.predict(request, endpoints)
        if not any(predicted):
            return self._without_predictions(request, endpoints)
        predictions = [prediction or _UNPREDICTED for prediction in predicted]
        groups = list(map(_group, endpoints, predictions))
        best = min(groups)
        members = [position for position, group in enumerate(groups) if group == best]
        spreads = best == _MEETS and self.params.headroom_selection_strategy == "most"
        scores = [0.0] * len(endpoints)
        for position, distance in zip(members, self._distances([predictions[n] for n in members]), strict=True):
            # llm-d's hundredths. The last keeps every member above the endpoints of worse groups.
            hundredths = math.floor(round(100 * (distance if spreads else 1 - distance), 6))
            scores[position] = min(1.0, (hundredths + 1) / 100)
        return scores

    def _distances(self, predictions: Sequence[Prediction]) -> list[float]:
        """How far each is from its targets, from 0 to 1. A figure on which all agree gives its weight to the other."""
        ttfts = min_max([abs(prediction.ttft_headroom) for prediction in predictions])
        tpots = min_max([abs(prediction.tpot_headroom) for prediction in predictions])
        total = self.params.ttft_weight + self.params.tpot_weight
        share = self.params.ttft_weight / total if total else 1.0
        if min(ttfts) == max(ttfts):
            share = 0.0
        elif min(tpots) == max(tpots):
            share = 1.0
        return [share * ttft + (1 - share) * tpot for ttft, tpot in zip(ttfts, tpots, strict=True)]

    def _without_predictions(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        params, match = self.params, self.prefixes.match(request)
        kv, queue, prefix = params.composite_kv_weight, params.composite_queue_weight, params.composite_prefix_weight
        if not kv + queue + prefix:
            kv = 1.0
        longest = max(endpoint.waiting for endpoint in endpoints) or 1
        sums = [
            kv * (1 - ((e.metrics and e.metrics.kv_cache_usage) or 0))
            + queue * (1 - e.waiting / longest)
            + prefix * match.ratio(e)
            for e in endpoints
        ]
        return [round(each / (kv + queue + prefix), 2) for each in sums]


def _group(endpoint: epp.Endpoint, prediction: Prediction) -> int:
    if prediction.has_headroom:
        return _MEETS
    if not endpoint.in_flight:
        return _IDLE
    if prediction.ttft_headroom >= 0:
        return _MISSES_TPOT
    return _MISSES_TTFT if prediction.tpot_headroom >= 0 else _MISSES_BOTH
