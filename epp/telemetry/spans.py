"""One OpenTelemetry span for each request. Needs the `tracing` extra."""

import logging
import time
from collections.abc import Callable

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from epp.api.metrics import MAX_VALUE_LENGTH
from epp.api.request import Request
from epp.api.slot import Slot
from epp.requestcontrol.exchange import Exchange
from epp.telemetry.history import reference
from epp.telemetry.requests import error_code, server_erred

_LOGGERS_THAT_QUOTE_HEADERS = ("opentelemetry.trace.span", "opentelemetry.baggage")


class Spans:
    def __init__(self, exporter: SpanExporter, now: Callable[[], float]) -> None:
        for name in _LOGGERS_THAT_QUOTE_HEADERS:
            logging.getLogger(name).setLevel(logging.CRITICAL)
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "epp"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("epp")
        self._now = now
        self._open: Slot[trace.Span] = Slot()

    def on_routed(self, exchange: Exchange) -> None:
        request = exchange.request
        span = self._open[request] = self._start(request)
        span.add_event("routed")
        headers: dict[str, str] = {}
        propagate.inject(headers, trace.set_span_in_context(span))
        for name, value in headers.items():
            request.set_header(name, value)

    def on_closed(self, exchange: Exchange) -> None:
        span = self._open.pop(exchange.request) or self._start(exchange.request)
        if span.is_recording():
            span.set_attributes(_attributes(exchange))
            if exchange.response is not None and exchange.response.first_chunk_at is not None:
                span.add_event("first chunk", timestamp=self._wall_clock(exchange.response.first_chunk_at))
            if code := error_code(exchange) or ("ModelServerError" if server_erred(exchange) else ""):
                span.set_status(trace.StatusCode.ERROR, code)
        span.end()

    def close(self) -> None:
        """Sends the spans that are still held."""
        self._provider.shutdown()

    def _start(self, request: Request) -> trace.Span:
        """Dated back to the request's arrival, so that it covers the upload and the time in the queue."""
        caller, arrival = propagate.extract(request.headers), self._wall_clock(request.received_at)
        return self._tracer.start_span("gateway.request", caller, trace.SpanKind.SERVER, start_time=arrival)

    def _wall_clock(self, moment: float) -> int:
        return time.time_ns() - int((self._now() - moment) * 1e9)


def _attributes(exchange: Exchange) -> dict[str, str | int]:
    request, response, refusal = exchange.request, exchange.response, exchange.refusal
    usage = response.usage if response else None
    found = {
        "epp.reference": reference(request.id),
        "epp.priority": request.priority,
        "epp.endpoint": response and response.endpoint.name,
        "epp.dropped_reason": refusal and refusal.reason,
        "http.response.status_code": refusal.status if refusal else response and (response.status or None),
        "gen_ai.request.model": request.model[:MAX_VALUE_LENGTH].encode(errors="replace").decode(),
        "gen_ai.usage.input_tokens": usage and usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage and usage.output_tokens,
    }
    return {name: value for name, value in found.items() if isinstance(value, str | int) and value != ""}
