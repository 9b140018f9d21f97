"""Metrics of the picker's own work: its ext-proc streams, and the scheduling of their requests."""

from collections.abc import Callable

from epp.api.endpoint import Endpoint
from epp.api.metrics import LabelValues, Legacy, MetricSet
from epp.requestcontrol.exchange import Exchange
from epp.scheduling.hooks import DURATION_BOUNDS
from epp.state.pool import Pool
from epp.telemetry.requests import is_bodiless_call

REQUEST_SECONDS = (
    0.0001,
    0.0002,
    0.0005,
    0.001,
    0.002,
    0.005,
    0.01,
    0.015,
    0.02,
    0.025,
    0.04,
    0.05,
    0.06,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
)
RESPONSE_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
STREAM_SECONDS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10, 30, 60, 120, 300, 600)


class SchedulerMetrics:
    def __init__(self, metrics: MetricSet, pool: Pool, now: Callable[[], float]) -> None:
        self._metrics, self._now = metrics, now
        self._streams = metrics.counter(
            "llm_d_epp_extproc_streams_total", "Streams that have ended. Canceled ones were cut short.", ("code",)
        )
        self._stream_duration = metrics.histogram(
            "llm_d_epp_extproc_stream_duration_seconds", "How long an ext-proc stream stays open.", STREAM_SECONDS
        )[()]
        self._response_processing = metrics.histogram(
            "llm_d_epp_response_processing_duration_seconds",
            "The time spent on a stream's chunks, or from another response's headers to its end.",
            RESPONSE_SECONDS,
        )[()]
        self._processing = metrics.histogram(
            "llm_d_epp_request_processing_duration_seconds",
            "From a request's arrival to its pick or refusal, with the upload and any time in the queue.",
            REQUEST_SECONDS,
        )[()]
        self._duration = metrics.histogram(
            "llm_d_epp_scheduler_e2e_duration_seconds",
            "Time to run a request's scheduling profiles.",
            DURATION_BOUNDS,
            legacy=Legacy("inference_extension_scheduler_e2e_duration_seconds"),
        )[()]
        labels = ("status", "target_model_name", "endpoint_name", "namespace", "port")
        self._attempts = metrics.counter(
            "llm_d_epp_scheduler_attempts_total",
            "Scheduling attempts, by the endpoint picked.",
            labels,
            Legacy(
                "inference_extension_scheduler_attempts_total",
                {label.replace("endpoint_name", "pod_name"): label for label in labels},
            ),
        )
        pool.on_removed.append(self._forget)

    def on_routed(self, exchange: Exchange) -> None:
        assert exchange.response is not None
        if not is_bodiless_call(exchange):
            self._processing.observe(exchange.response.routed_at - exchange.request.received_at)
            self._count(exchange, "success", _endpoint_labels(exchange.response.endpoint))

    def on_closed(self, exchange: Exchange) -> None:
        response, now = exchange.response, self._now()
        is_whole = exchange.refusal is not None or (response is not None and not response.aborted)
        self._streams["OK" if is_whole else "Canceled",].value += 1
        self._stream_duration.observe(now - exchange.request.received_at)
        if response is not None and response.headers_at is not None:
            streamed = exchange.request.stream or response.is_event_stream
            self._response_processing.observe(exchange.chunk_seconds if streamed else now - response.headers_at)
        elif response is None and not is_bodiless_call(exchange):
            if exchange.refusal is not None:
                self._processing.observe(now - exchange.request.received_at)
            if exchange.scheduling_seconds is not None:
                self._count(exchange, "failure", ("", "", ""))

    def _count(self, exchange: Exchange, status: str, endpoint: LabelValues) -> None:
        self._duration.observe(exchange.scheduling_seconds or 0.0)
        self._attempts[status, self._metrics.capped("model", exchange.request.target_model), *endpoint].value += 1

    def _forget(self, endpoint: Endpoint) -> None:
        series, departed = self._attempts.series, _endpoint_labels(endpoint)
        for values in [values for values in series if values[2:] == departed]:
            del series[values]


def _endpoint_labels(endpoint: Endpoint) -> LabelValues:
    return (endpoint.pod or endpoint.name, endpoint.namespace, str(endpoint.port))
