"""Sticks to the endpoints that hold a prompt, unless they are far behind."""

import math
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

import epp
from epp.plugins.latency.producer import PredictedLatencyProducer, ReadsPredictions
from epp.plugins.producers.inflight import ReadsTokenLoad


class PrefixCacheAffinityFilter(ReadsTokenLoad, epp.Filter):
    """Keeps the endpoints that hold most of the prompt, or all if none does or if waiting for them costs too much."""

    type_name = "prefix-cache-affinity-filter"

    class Params(ReadsPredictions.Params, ReadsTokenLoad.Params):
        affinity_threshold: float = Field(default=0.8, ge=0, le=1)
        """The share of the prompt that an endpoint must hold."""
        exploration_probability: float = Field(default=0.0, ge=0, le=1)
        """The chance of keeping all."""
        max_ttft_penalty_ms: float = Field(default=18000, ge=0, alias="maxTTFTPenaltyMs")
        """How much longer the wait for a holder may be; 0 for no limit."""
        ttft_source: Literal["prefillThroughput", "latencyPredictor"] = "prefillThroughput"
        """The wait is either tokens in flight divided by peakPrefillThroughput, or the predicted first-token time."""
        peak_prefill_throughput: float = Field(default=15928, gt=0)
        """Tokens a second."""

    params: Params

    def setup(self) -> None:
        super().setup()
        predicts, name = (
            self.params.ttft_source == "latencyPredictor",
            self.params.latency_prediction_info_producer_name,
        )
        self._latencies = self.context.require(PredictedLatencyProducer, name or None) if predicts else None

    def filter(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        params, match = self.params, self.prefixes.match(request)
        if params.exploration_probability and self.context.random.random() < params.exploration_probability:
            return endpoints
        holders = [e for e in endpoints if match.ratio(e) >= params.affinity_threshold]
        others = [e for e in endpoints if match.ratio(e) < params.affinity_threshold]
        if not holders or not others:
            return endpoints
        extra_seconds = self._least_wait(request, holders) - self._least_wait(request, others)
        return endpoints if 0 < params.max_ttft_penalty_ms < 1000 * extra_seconds else holders

    def _least_wait(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> float:
        if self._latencies is None:
            return min(map(self.load.tokens, endpoints)) / self.params.peak_prefill_throughput
        return min((each.ttft for each in self._latencies.predict(request, endpoints) if each), default=math.inf)
