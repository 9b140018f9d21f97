"""Scores clusters by the means that their own pickers report.

One more request barely moves a cluster's mean, so these do not add our own bookings as the scorers for pods do.
"""

from collections.abc import Sequence

import epp
from epp.plugins.attributes import lowest_known_is_best


class ClusterQueueScorer(epp.Scorer):
    """Prefers the cluster with the shortest mean queue. One that reports none scores 0."""

    type_name = "multicluster-queue-scorer"

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        return lowest_known_is_best([each.metrics.waiting if each.metrics else None for each in endpoints])


class ClusterKvCacheScorer(epp.Scorer):
    """Scores 1 minus a cluster's mean KV-cache use. One that reports none scores 0."""

    type_name = "multicluster-kv-cache-utilization-scorer"

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        usages = [each.metrics.kv_cache_usage if each.metrics else None for each in endpoints]
        return [0.0 if usage is None else 1 - usage for usage in usages]
