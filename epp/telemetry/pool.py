"""Gauges of the pool and of the picker itself. They are read from the members, so a pod's series leave with it."""

from collections.abc import Callable
from functools import partial
from importlib import metadata
from math import fsum, sqrt

from epp.api.endpoint import Endpoint
from epp.api.metrics import LabelValues, Legacy, MetricSet
from epp.requestcontrol.labels import legacy, pool_label
from epp.state.pool import Pool

_SCRAPED = {"kv_cache_utilization": "kv_cache_usage", "queue_size": "waiting", "running_requests": "running"}
"""The end of each metric's name, and the field of ServerMetrics that it sums up."""


def has_stale_metrics(endpoint: Endpoint) -> bool:
    """Whether an endpoint lacks metrics that it once had, or that the picker has failed to read."""
    return endpoint.metrics is None and (endpoint.scraped_at is not None or bool(endpoint.scrape_error))


def declare_pool_gauges(metrics: MetricSet, pool: Pool) -> None:
    def summary(statistic: Callable[[list[float]], float], field: str) -> list[tuple[LabelValues, float]]:
        figures = [getattr(endpoint.metrics, field, None) for endpoint in pool.endpoints]
        reported = [figure for figure in figures if figure is not None]
        return [((pool_label(pool),), round(statistic(reported), 2))] if reported else []

    for name, field in _SCRAPED.items():
        about = f"of {name.replace('_', ' ')}, over the endpoints with fresh metrics."
        older = legacy(f"inference_pool_average_{name}", "name")
        metrics.gauge(f"llm_d_epp_average_{name}", f"Mean {about}", partial(summary, _mean, field), ["name"], older)
        metrics.gauge(f"llm_d_epp_std_dev_{name}", f"Spread {about}", partial(summary, _deviation, field), ["name"])
    metrics.gauge(
        "llm_d_epp_ready_endpoints",
        "Endpoints whose metrics are fresh, or that have no metrics page.",
        lambda: [((pool_label(pool),), sum(not has_stale_metrics(endpoint) for endpoint in pool.endpoints))],
        ["name"],
        legacy("inference_pool_ready_pods", "name"),
    )
    metrics.gauge(
        "epp_endpoints", "Members of the pool.", lambda: [((pool_label(pool),), len(pool.endpoints))], ["name"]
    )
    metrics.gauge(
        "llm_d_epp_per_endpoint_queue_size",
        "The queue that each server reports, while its metrics are fresh.",
        lambda: [
            ((pool_label(pool), endpoint.name), endpoint.metrics.waiting)
            for endpoint in pool.endpoints
            if endpoint.metrics is not None and endpoint.metrics.waiting is not None
        ],
        ["name", "model_server_endpoint"],
        Legacy("inference_pool_per_pod_queue_size", {"name": "name", "model_server_pod": "model_server_endpoint"}),
    )
    metrics.gauge(
        "llm_d_epp_inflight_requests",
        "Requests booked on each endpoint and not yet finished.",
        lambda: [((endpoint.name, endpoint.namespace), endpoint.in_flight) for endpoint in pool.endpoints],
        ["endpoint_name", "namespace"],
    )


def declare_info(metrics: MetricSet) -> None:
    try:
        version = metadata.version("inference-epp")
    except metadata.PackageNotFoundError:  # Run from a checkout that is not installed.
        version = "unknown"
    metrics.gauge(
        "llm_d_epp_info",
        "Always 1. build_ref is the version.",
        lambda: [(("unknown", version), 1)],
        ["commit", "build_ref"],
        legacy("inference_extension_info", "commit", "build_ref"),
    )


def _mean(figures: list[float]) -> float:
    return fsum(figures) / len(figures)


def _deviation(figures: list[float]) -> float:
    """The sample standard deviation, as the Go picker has it."""
    mean = _mean(figures)
    return sqrt(fsum((figure - mean) ** 2 for figure in figures) / max(1, len(figures) - 1))
