"""Drops endpoints that are over a limit."""

from collections.abc import Callable, Sequence
from typing import Literal

from pydantic import Field

import epp
from epp.experimental import ReadsMetrics
from epp.plugins.scorers.load import running_requests

_READINGS: dict[str, Callable[[epp.Endpoint], float]] = {
    "active-requests": lambda endpoint: endpoint.in_flight,
    "running-requests": running_requests,
    # An unknown queue is not a long one.
    "waiting-queue": lambda endpoint: endpoint.queued if endpoint.metrics else 0,
    "kv-cache-utilization": lambda endpoint: (endpoint.metrics.kv_cache_usage or 0) if endpoint.metrics else 0,
}


class Condition(epp.Params):
    metric: Literal["active-requests", "running-requests", "waiting-queue", "kv-cache-utilization"]
    max_value: float = Field(ge=0)


class UtilizationFilter(ReadsMetrics, epp.Filter):
    """Keeps endpoints that are within every limit."""

    type_name = "utilization-filter"
    drops_busy_endpoints = True

    class Params(epp.Params):
        conditions: tuple[Condition, ...] = Field(min_length=1)
        """Each has a `metric` and its `maxValue`."""
        fallback_on_empty: bool = False
        """Keep all when none is within the limits."""

    params: Params

    def setup(self) -> None:
        limits = (each.max_value for each in self.params.conditions if each.metric == "waiting-queue")
        self.full_at_queue = min(limits, default=self.full_at_queue) + 1

    def filter(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        kept = [e for e in endpoints if all(_READINGS[c.metric](e) <= c.max_value for c in self.params.conditions)]
        return endpoints if not kept and self.params.fallback_on_empty else kept
