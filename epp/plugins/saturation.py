"""Plugins that judge how full the pool is."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

import epp
from epp.experimental import Admitter, Duration, PoolObserver, ReadsMetrics, SaturationDetector
from epp.plugins.producers.inflight import InFlightLoadProducer

ASSUMED_CAPACITY = 100
"""Requests that fill an endpoint whose queue cannot be read, unless it has been seen to run more."""


class ReadsUtilization(ReadsMetrics, PoolObserver):
    class Params(epp.Params):
        queue_depth_threshold: int = Field(5, gt=0)
        """The queue at which an endpoint is full. What was just booked counts too, past what the server can run."""
        kv_cache_util_threshold: float = Field(0.8, gt=0, le=1)
        """The KV-cache use at which an endpoint is full."""

    params: Params

    def setup(self) -> None:
        self.full_at_queue = self.params.queue_depth_threshold
        self._capacity = self.context.keep((self.name, "capacity"), lambda: epp.Slot[float](lambda _: ASSUMED_CAPACITY))

    def on_scraped(self, endpoint: epp.Endpoint) -> None:
        if (metrics := endpoint.metrics) is not None and metrics.waiting is not None:
            capacity = (metrics.running or 0) + self.params.queue_depth_threshold
            self._capacity[endpoint] = max(capacity, self._capacity[endpoint])

    def on_endpoint_removed(self, endpoint: epp.Endpoint) -> None:
        """Its capacity goes with it."""

    def fresh_metrics(self, endpoint: epp.Endpoint) -> epp.ServerMetrics | None:
        return endpoint.metrics

    def utilization(self, endpoint: epp.Endpoint) -> float:
        metrics, params = self.fresh_metrics(endpoint), self.params
        if metrics is None:
            return endpoint.in_flight / self._capacity[endpoint]
        if metrics.waiting is None:
            queue = endpoint.in_flight / self._capacity[endpoint]
        else:
            queue = endpoint.queued / params.queue_depth_threshold
        return max(queue, (metrics.kv_cache_usage or 0) / params.kv_cache_util_threshold)

    def saturation(self, endpoints: Sequence[epp.Endpoint]) -> float:
        return sum(map(self.utilization, endpoints)) / len(endpoints)


class UtilizationDetector(ReadsUtilization, SaturationDetector, epp.Filter):
    """Saturation is the mean, over endpoints, of the larger of queue and KV-cache use, each over its threshold.

    An endpoint with no fresh metrics is full at 100 requests in flight, or at the most that it was seen to run plus
    the queue threshold. In a profile, it filters out full endpoints, unless all are full.
    """

    type_name = "utilization-detector"
    drops_busy_endpoints = True

    class Params(ReadsUtilization.Params):
        metrics_staleness_threshold: Duration = 0.0
        """Older metrics give way to the in-flight count. 0 leaves that to `--metrics-staleness-threshold`."""
        headroom: float = Field(0.0, ge=0)
        """How far past the thresholds the filter lets an endpoint go: 0.2 is 20%."""

    params: Params

    def setup(self) -> None:
        super().setup()
        self.stale_after = self.params.metrics_staleness_threshold or self.stale_after
        self.context.metrics.gauge(
            "llm_d_epp_flow_control_stale_endpoints",
            "Endpoints that the detector judges by the picker's own count, since their metrics are stale or missing.",
            lambda: [((self.name,), sum(self.fresh_metrics(each) is None for each in self.context.endpoints))],
            ("detector",),
        )

    def fresh_metrics(self, endpoint: epp.Endpoint) -> epp.ServerMetrics | None:
        limit, scraped_at = self.params.metrics_staleness_threshold, endpoint.scraped_at
        if limit and scraped_at is not None and self.context.now() - scraped_at > limit:
            return None
        return endpoint.metrics

    def filter(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        limit = 1 + self.params.headroom
        return [endpoint for endpoint in endpoints if self.utilization(endpoint) < limit] or endpoints


class ProbabilisticAdmitter(ReadsUtilization, Admitter):
    """Refuses a request whose priority is below 0 with probability `k * saturation ** power`.

    Saturation is reckoned as `utilization-detector` does it, over the endpoints that could serve the request.
    """

    type_name = "probabilistic-admitter"

    class Params(ReadsUtilization.Params):
        power: float = Field(5.0, gt=0)
        """How sharply refusals set in."""
        k: float = Field(300.0, gt=0)
        """With the defaults, every such request is refused from a saturation of 0.32."""

    params: Params

    def admit(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> bool:
        if request.priority >= 0:
            return True
        try:
            refusal_odds: float = self.params.k * self.saturation(endpoints) ** self.params.power
        except OverflowError:
            return False
        return self.context.random.random() >= refusal_odds


class ConcurrencyDetector(SaturationDetector, epp.Filter):
    """Saturation is the picker's own count of requests or tokens in flight, over the pool's limit. Needs no metrics.

    When flow control dispatches by it, an endpoint at its limit gets nothing, and a request that needs it waits.
    In a profile, it filters such endpoints out, and the client gets 429 if that leaves none.
    """

    type_name = "concurrency-detector"
    drops_busy_endpoints = True

    class Params(epp.Params):
        max_concurrency: int = Field(100, gt=0)
        """Requests in flight on one endpoint."""
        max_token_concurrency: int = Field(1_000_000, gt=0)
        """Tokens in flight on one endpoint."""
        concurrency_mode: Literal["requests", "tokens", "hybrid"] = "requests"
        """Which limit counts. `hybrid` takes whichever each endpoint is nearer to."""
        headroom: float = Field(0.0, ge=0)
        """How far past its limit one endpoint may go while the pool has room: 0.2 is 20%."""
        fail_open: bool = False
        """As a filter, keep every endpoint when all are full. Under `llm-d.ai/v1` it is true unless you say."""
        in_flight_load_producer_name: str | None = None
        """The producer that counts tokens. One is added if the config has none."""

    params: Params

    def setup(self) -> None:
        params = self.params
        self._request_limit = _with_headroom(params.max_concurrency, params.headroom)
        self._token_limit = _with_headroom(params.max_token_concurrency, params.headroom)
        if params.concurrency_mode != "requests":
            self._tokens = self.context.require(InFlightLoadProducer, params.in_flight_load_producer_name).tokens

    def saturation(self, endpoints: Sequence[epp.Endpoint]) -> float:
        params = self.params
        if params.concurrency_mode == "requests":
            return sum([endpoint.in_flight for endpoint in endpoints]) / (len(endpoints) * params.max_concurrency)
        if params.concurrency_mode == "tokens":
            return sum(map(self._tokens, endpoints)) / (len(endpoints) * params.max_token_concurrency)
        return sum(
            max(endpoint.in_flight / params.max_concurrency, self._tokens(endpoint) / params.max_token_concurrency)
            for endpoint in endpoints
        ) / len(endpoints)

    def filter(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        full = self.at_capacity(endpoints)
        if not full or (self.params.fail_open and len(full) == len(endpoints)):
            return endpoints
        return [endpoint for endpoint in endpoints if endpoint not in full]

    def at_capacity(self, endpoints: Sequence[epp.Endpoint]) -> set[epp.Endpoint]:
        mode, full = self.params.concurrency_mode, set()
        if mode != "tokens":
            full |= {endpoint for endpoint in endpoints if endpoint.in_flight >= self._request_limit}
        if mode != "requests":
            full |= {endpoint for endpoint in endpoints if self._tokens(endpoint) >= self._token_limit}
        return full


def _with_headroom(limit: int, headroom: float) -> int:
    return int(round(limit * (1 + headroom), 6))  # In floating point, 100 * 1.15 is just under 115.
