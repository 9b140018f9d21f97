"""Flow control's metrics, under both of the Go picker's families of names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from epp.api.metrics import Distribution, Family, LabelValues, MetricSet
from epp.api.request import Request
from epp.requestcontrol.flowcontrol.band import Band
from epp.requestcontrol.flowcontrol.outcomes import QueueOutcome
from epp.requestcontrol.labels import REQUEST_LABELS, ByRequestLabels, legacy, pool_label
from epp.state.pool import Pool

WAIT_SECONDS = (0.0001, 0.0005, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
WORK_SECONDS = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1)

_NEW, _OLD = "llm_d_epp_flow_control_", "inference_extension_flow_control_"
_QUEUE_LABELS = (*REQUEST_LABELS, "inference_pool")


@dataclass(slots=True)
class _Backlog:
    labels: LabelValues
    requests: int = 0
    bytes: int = 0


class FlowMetrics:
    def __init__(self, metrics: MetricSet, pool: Pool, bands: Callable[[], Mapping[int, Band]]) -> None:
        def histogram(name: str, help: str, bounds: Sequence[float], *labels: str) -> Family[Distribution]:
            return metrics.histogram(_NEW + name, help, bounds, labels, legacy(_OLD + name, *labels))

        def gauge(name: str, help: str, field: str) -> None:
            def read() -> list[tuple[LabelValues, float]]:
                backlogs = self._backlogs.known.values()
                return [((*backlog.labels, pool_label(pool)), getattr(backlog, field)) for backlog in backlogs]

            metrics.gauge(_NEW + name, help, read, _QUEUE_LABELS, legacy(_OLD + name, *_QUEUE_LABELS))

        def utilization(unit: str) -> list[tuple[LabelValues, float]]:
            return [
                ((str(priority), pool_label(pool)), getattr(band, unit) / getattr(band.settings.capacity, unit))
                for priority, band in bands().items()
            ]

        for unit in ("requests", "bytes"):
            name, about = f"{_NEW}capacity_utilization_{unit}", f"The share of a band's limit in {unit} that is in use."
            metrics.gauge(name, about, partial(utilization, unit), ("priority", "inference_pool"))
        self._pool = pool
        self._backlogs = ByRequestLabels(metrics, _Backlog)
        gauge("queue_size", "Requests waiting in the queue.", "requests")
        gauge("queue_bytes", "Body bytes waiting in the queue.", "bytes")
        self._waits = histogram(
            "request_queue_duration_seconds", "Time in the queue.", WAIT_SECONDS, *_QUEUE_LABELS, "outcome"
        )
        self._arrivals = histogram(
            "request_enqueue_duration_seconds",
            "Time to dispatch, queue or refuse a request as it arrives.",
            WORK_SECONDS,
            *("fairness_id", "priority", "outcome"),
        )
        self.cycles = histogram("dispatch_cycle_duration_seconds", "Time for one round of dispatch.", WORK_SECONDS)[()]
        self._outcomes = metrics.counter(
            _NEW + "requests_total", "Requests that have left flow control.", ("outcome", "priority", "inference_pool")
        )

    def arrived(self, request: Request, outcome: QueueOutcome | None, seconds: float) -> None:
        """`outcome` is None for a request that has been queued."""
        *_, tenant, priority = self._backlogs[request].labels
        is_accepted = outcome in (None, QueueOutcome.DISPATCHED)  # The Go picker queues every request that it accepts.
        self._arrivals[tenant, priority, "NotYetFinalized" if is_accepted else str(outcome)].observe(seconds)

    def backlog_changed(self, request: Request, requests: int, size: int) -> None:
        backlog = self._backlogs[request]
        backlog.requests += requests
        backlog.bytes += size

    def left(self, request: Request, outcome: QueueOutcome, waited: float) -> None:
        labels, pool = self._backlogs[request].labels, pool_label(self._pool)
        self._waits[*labels, pool, outcome].observe(waited)
        self._outcomes[outcome, labels[-1], pool].add()
