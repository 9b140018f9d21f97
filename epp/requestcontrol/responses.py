"""The life of a response: headers, chunks, end."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from google.protobuf.struct_pb2 import Struct

from epp.api.experimental_roles import ResponseMetadata
from epp.api.placement import Outcome
from epp.api.response import Response
from epp.requestcontrol.bookings import Bookings
from epp.requestcontrol.exchange import Exchange
from epp.scheduling.hooks import CRASHES
from epp.state.pool import Pool

# A JSON string holds no raw newline, so generated text cannot match.
_ERROR_EVENT = re.compile(
    rb"^(?:event: ?(?:error|response\.failed)\r?$|error: ?\{"
    rb'|data: ?\{\s*"(?:error":\s*[{"]|(?:object|type)":\s*"error"))',
    re.MULTILINE,
)
_OPENING_CHUNKS = 3
"""The Responses API and Anthropic's send an event or two before any work is done."""
_OPENING_BYTES = 8192


@dataclass(frozen=True, slots=True)
class Responses:
    """Passes a response by the plugins. Nothing here can fail it: the server has already done the work."""

    pool: Pool
    bookings: Bookings
    now: Callable[[], float]

    def needs_chunks(self, exchange: Exchange) -> bool:
        plugins, request = exchange.plugins, exchange.request
        for_usage = plugins.needs_usage and request.does_inference
        return exchange.model_was_rewritten or request.needs_response_body or for_usage or bool(plugins.response_chunk)

    def headers(self, exchange: Exchange, headers: dict[str, str], served: str = "", bodies_on: bool = True) -> None:
        request, response, hooks = exchange.request, exchange.response, exchange.pipeline.hooks
        assert response is not None
        response.headers = headers
        response.headers_at = self.now()
        response.status = _number(headers.get(":status", "")) or 0
        response.grpc_status = _number(headers["grpc-status"]) if "grpc-status" in headers else None
        response.served_address = served
        exchange.bodies_on = bodies_on

        # A plugin may have sent the request to another port of the pick; that is no fallback.
        endpoint = self.pool.by_address.get(served) if served and served != response.result.addresses[0] else None
        if endpoint is not None and endpoint is not response.endpoint:
            response.endpoint = endpoint
            self.bookings.fall_back(exchange, endpoint)

        parser = exchange.parser
        if bodies_on and parser is not None and headers.get("content-encoding", "identity") == "identity":
            if reader := hooks.optional("ResponseParsing", parser, parser.response_filter, request, response):
                exchange.response_filters = (reader,)
            if exchange.usage_filter is not None and response.is_event_stream:
                exchange.response_filters += (exchange.usage_filter,)
                response.remove_header("content-length")
            if exchange.model_was_rewritten:
                response.remove_header("content-length")
        for plugin in exchange.plugins.response_headers:
            hooks.optional("ResponseReceived", plugin, plugin.on_headers, request, response)
        if not bodies_on:
            self._start(exchange, response)

    def chunk(self, exchange: Exchange, chunk: bytes, last: bool) -> bytes:
        """Returns the bytes for the client."""
        response = exchange.response
        assert response is not None
        clock = self.now
        now = clock()
        if chunk:
            response.chunks += 1
            response.size += len(chunk)
            if response.chunks <= _OPENING_CHUNKS and response.is_event_stream and _has_error_event(chunk):
                response.error_event = True
            if response.first_chunk_at is None:
                response.first_chunk_at = now
                self._start(exchange, response)
            elif exchange.chunk_gaps is not None:
                exchange.chunk_gaps.observe(now - exchange.last_chunk_at)
            exchange.last_chunk_at = now
            if watchers := exchange.plugins.response_chunk:
                hooks = exchange.pipeline.hooks
                for plugin in watchers:
                    hooks.optional("ResponseStreaming", plugin, plugin.on_chunk, exchange.request, response, chunk)
        try:
            for response_filter in exchange.response_filters:
                chunk = response_filter.feed(chunk, last)
        except CRASHES as error:
            assert exchange.parser is not None
            exchange.pipeline.hooks.failed("ResponseParsing", exchange.parser, error)
            exchange.response_filters = ()
        exchange.chunk_seconds += clock() - now
        return chunk

    def metadata(self, exchange: Exchange) -> Struct:
        """What plugins have for the gateway, once the whole body has passed."""
        found = Struct()
        for plugin in exchange.plugins.response_metadata:
            exchange.pipeline.hooks.optional("ResponseMetadata", plugin, _add_metadata, found, plugin, exchange)
        return found

    def trailers(self, exchange: Exchange, trailers: dict[str, str]) -> None:
        assert exchange.response is not None
        exchange.response.grpc_status = _number(trailers.get("grpc-status", ""))

    def complete(self, exchange: Exchange, aborted: bool) -> None:
        response = exchange.response
        if response is None or not exchange.placements:
            return
        response.ended_at = self.now()
        response.aborted = aborted
        response.refused |= exchange.refusal is not None
        told: Exchange | None = exchange
        while told is not None:
            for plugin in told.plugins.response_complete:
                told.pipeline.hooks.optional("ResponseComplete", plugin, plugin.on_complete, told.request, response)
            told = told.shadow
        self.bookings.release_all(exchange, response.outcome)
        if exchange.plugins.needs_usage and response.usage is None:
            _warn_of_missing_usage(exchange, response)

    def _start(self, exchange: Exchange, response: Response) -> None:
        if exchange.started or not exchange.placements:
            return
        exchange.started = True
        self.bookings.release_helpers(exchange, response.outcome)
        told: Exchange | None = exchange
        while told is not None:
            for plugin in told.plugins.response_start:
                told.pipeline.hooks.optional("ResponseStart", plugin, plugin.on_start, told.request, response)
            told = told.shadow


def _has_error_event(chunk: bytes) -> bool:
    return (b"error" in chunk or b".failed" in chunk) and bool(_ERROR_EVENT.search(chunk, 0, _OPENING_BYTES))


def _warn_of_missing_usage(exchange: Exchange, response: Response) -> None:
    if exchange.request.generates_text and response.outcome is Outcome.SUCCEEDED:
        cause = "the server sent none" if response.chunks else "the gateway sent no response body; allow mode override"
        exchange.pipeline.hooks.log.warn_once(f"a plugin needs token usage, but {cause}")


def _add_metadata(found: Struct, plugin: ResponseMetadata, exchange: Exchange) -> None:
    assert exchange.response is not None
    for namespace, values in plugin.metadata(exchange.request, exchange.response).items():
        checked = Struct()
        checked.update(values)
        found.get_or_create_struct(namespace).MergeFrom(checked)


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 10 else None
