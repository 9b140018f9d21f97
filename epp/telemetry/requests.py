"""Metrics of requests, under both of the Go picker's families of names."""

from collections.abc import Sequence

from epp.api.metrics import Distribution, Family, LabelValues, MetricSet
from epp.api.placement import Outcome
from epp.api.response import Response
from epp.api.slot import Slot
from epp.requestcontrol.exchange import Exchange
from epp.requestcontrol.labels import MODEL_LABELS, REQUEST_LABELS, ByRequestLabels, legacy

# fmt: off
SECONDS = (
    0.005, 0.025, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1, 1.25, 1.5, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 45, 60, 120, 180, 240,
    300, 360, 480, 600, 900, 1200, 1800, 2700, 3600,
)
# fmt: on
SECONDS_PER_TOKEN = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)
CHUNK_GAP_SECONDS = sorted((*SECONDS_PER_TOKEN, 0.04, 0.06, 0.08, 0.15, 0.3, 0.75))
STREAM_TOKEN_SECONDS = sorted((*SECONDS_PER_TOKEN, 0.0005, 0.00205, 0.04, 0.06, 0.08, 0.125, 0.15, 0.3, 0.4, 0.6, 0.8))
BYTES = tuple(2**power for power in range(6, 31))
OUTPUT_TOKENS = (1, *(2**power for power in range(3, 21)))
# The Go picker has 32778 where it means 32768, and a query that names a bucket needs the same one here.
PROMPT_TOKENS = sorted((*OUTPUT_TOKENS, 32778))
RESPONSE_BYTES = sorted({*PROMPT_TOKENS, *BYTES})

_ERROR_CODES = {
    401: "Unauthorized",
    403: "Forbidden",
    404: "NotFound",
    412: "PreconditionFailed",
    429: "ResourceExhausted",
    503: "ServiceUnavailable",
}


def error_code(exchange: Exchange) -> str:
    """The Go picker's name for the picker's refusal of a request. Empty if there was none."""
    if (refusal := exchange.refusal) is None or refusal.status < 400:
        return ""
    return _ERROR_CODES.get(refusal.status, "BadRequest" if refusal.status < 500 else "Internal")


def server_erred(exchange: Exchange) -> bool:
    return exchange.response is not None and exchange.response.outcome in (Outcome.CLIENT_ERROR, Outcome.SERVER_ERROR)


def is_bodiless_call(exchange: Exchange) -> bool:
    """Such as a health check. The Go picker leaves these out of its request and scheduling counts."""
    return not exchange.request_size and not exchange.request.does_inference


class _Families:
    def __init__(self, metrics: MetricSet) -> None:
        def histogram(name: str, old: str, bounds: Sequence[float], help: str, *more: str) -> Family[Distribution]:
            older = legacy(f"inference_objective_{old}", *MODEL_LABELS) if old else None
            return metrics.histogram(f"llm_d_epp_{name}", help, bounds, (*REQUEST_LABELS, *more), older)

        self.total = metrics.counter(
            "llm_d_epp_request_total",
            "Requests that were given an endpoint.",
            REQUEST_LABELS,
            legacy("inference_objective_request_total", *MODEL_LABELS, "priority"),
        )
        self.errors = metrics.counter(
            "llm_d_epp_request_error_total",
            "Requests that the picker refused.",
            (*REQUEST_LABELS, "error_code"),
            legacy("inference_objective_request_error_total", *MODEL_LABELS, "error_code"),
        )
        self.server_errors = metrics.counter(
            "epp_model_server_errors_total",
            "Requests that a model server answered with an error.",
            (*REQUEST_LABELS, "outcome"),
        )
        self.duration = histogram(
            "request_duration_seconds", "request_duration_seconds", SECONDS, "From arrival to the response's end."
        )
        self.request_size = histogram("request_size_bytes", "request_sizes", BYTES, "Request body sizes.")
        self.response_size = histogram("response_size_bytes", "response_sizes", RESPONSE_BYTES, "Response body sizes.")
        self.input_tokens = histogram(
            "request_input_tokens", "input_tokens", PROMPT_TOKENS, "Prompt tokens, from usage."
        )
        self.output_tokens = histogram(
            "request_output_tokens", "output_tokens", OUTPUT_TOKENS, "Output tokens, from usage."
        )
        self.cached_tokens = histogram(
            "request_cached_tokens", "prompt_cached_tokens", PROMPT_TOKENS, "Prompt tokens that the server had cached."
        )
        self.ntpot = histogram(
            "request_ntpot_seconds",
            "normalized_time_per_output_token_seconds",
            SECONDS_PER_TOKEN,
            "A request's duration over its output tokens.",
        )
        self.ttft = histogram(
            "request_ttft_seconds", "request_ttft_seconds", SECONDS, "From arrival to the first chunk.", "streaming"
        )
        self.tpot = histogram(
            "request_streaming_tpot_seconds",
            "request_tpot_seconds",
            STREAM_TOKEN_SECONDS,
            "A stream's mean time per output token after the first.",
        )
        self.itl = histogram("request_streaming_itl_seconds", "", CHUNK_GAP_SECONDS, "Gaps between a stream's chunks.")


class _Series:
    """One label set's series in every family."""

    def __init__(self, families: _Families, labels: LabelValues) -> None:
        self.labels = labels
        self.running = 0
        self.total = families.total[labels]
        self.duration = families.duration[labels]
        self.request_size = families.request_size[labels]
        self.response_size = families.response_size[labels]
        self.input_tokens = families.input_tokens[labels]
        self.output_tokens = families.output_tokens[labels]
        self.cached_tokens = families.cached_tokens[labels]
        self.ntpot = families.ntpot[labels]
        self.ttft = (families.ttft[*labels, "false"], families.ttft[*labels, "true"])
        self.tpot = families.tpot[labels]
        self.itl = families.itl[labels]

    def observe_response(self, exchange: Exchange, response: Response, ended_at: float) -> None:
        request, first_chunk_at, usage = exchange.request, response.first_chunk_at, response.usage
        self.duration.observe(ended_at - request.received_at)
        if exchange.bodies_on:
            self.response_size.observe(response.size)
        if first_chunk_at is not None:
            self.ttft[bool(request.stream)].observe(first_chunk_at - request.received_at)
        if usage is None:
            return
        if usage.prompt_tokens is not None:
            self.input_tokens.observe(usage.prompt_tokens)
        if usage.cached_tokens is not None:
            self.cached_tokens.observe(usage.cached_tokens)
        if tokens := usage.output_tokens:
            self.output_tokens.observe(tokens)
            self.ntpot.observe((ended_at - request.received_at) / tokens)
            if request.stream and tokens > 1 and first_chunk_at is not None:
                self.tpot.observe((ended_at - first_chunk_at) / (tokens - 1))


class RequestMetrics:
    def __init__(self, metrics: MetricSet) -> None:
        families = _Families(metrics)
        self._errors, self._server_errors = families.errors, families.server_errors
        self._series = ByRequestLabels(metrics, lambda labels: _Series(families, labels))
        self._running_in: Slot[_Series] = Slot()
        metrics.gauge(
            "llm_d_epp_request_running",
            "Requests that were given an endpoint and have not ended.",
            lambda: [(labels, series.running) for labels, series in self._series.known.items()],
            REQUEST_LABELS,
            legacy("inference_objective_running_requests", "model_name"),
        )

    def on_routed(self, exchange: Exchange) -> None:
        series = self._running_in[exchange.request] = self._series[exchange.request]
        series.running += 1
        if not is_bodiless_call(exchange):
            series.total.value += 1
            series.request_size.observe(exchange.request_size)
        if exchange.request.stream:
            exchange.chunk_gaps = series.itl

    def on_closed(self, exchange: Exchange) -> None:
        request, response = exchange.request, exchange.response
        series = self._running_in.pop(request)
        if code := error_code(exchange):
            self._errors[*(series or self._series[request]).labels, code].add()
        if series is None or response is None:
            return
        series.running -= 1
        if server_erred(exchange):
            self._server_errors[*series.labels, response.outcome].add()
        if not response.aborted and response.ended_at is not None:
            series.observe_response(exchange, response, response.ended_at)
