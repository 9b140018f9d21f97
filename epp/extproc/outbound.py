"""The response half of a stream: shows the model server's answer to the Director, and passes it on."""

from typing import TYPE_CHECKING

from epp.api.errors import Reject
from epp.extproc import messages, replies
from epp.extproc.budget import Claim
from epp.extproc.messages import BUFFERED, DUPLEX, NONE, STREAMED, Message, Modes
from epp.extproc.replies import Send
from epp.requestcontrol.director import Director
from epp.requestcontrol.exchange import Exchange

if TYPE_CHECKING:
    from epp.extproc.processor import Processor


class Outbound:
    def __init__(
        self, processor: "Processor", director: Director, exchange: Exchange, modes: Modes, send: Send, is_tunnel: bool
    ) -> None:
        self._processor = processor
        self._responses = director.responses
        self._now = director.context.now
        self._exchange = exchange
        self._request_mode, self._mode = modes.request, modes.response
        self._send = send
        self._is_tunnel = is_tunnel
        self._asked_for_no_body = self._body_is_certain = False
        self._held_back: Claim | None = None

    def response_headers(self, message: Message, headers: dict[str, str]) -> None:
        exchange = self._exchange
        override = None if message.response_headers.end_of_stream else self._mode_to_ask_for()
        self._asked_for_no_body = override == NONE
        # The gateway may ignore an override that asks for a body.
        self._body_is_certain = self._mode != NONE and not self._asked_for_no_body
        if override == STREAMED:
            self._mode = STREAMED
        bodies_on = self._mode != NONE and not self._asked_for_no_body
        self._responses.headers(exchange, headers, messages.read_served_address(message), bodies_on)
        assert exchange.response is not None
        modes = None if override is None else (NONE if self._is_tunnel else self._request_mode, override)
        self._send(replies.headers_reply("response_headers", exchange.response, modes))

    def response_body(self, chunk: bytes, end: bool) -> None:
        mode = self._mode
        if self._asked_for_no_body:
            self._processor.diagnostics.saw_override_ignored()
        passed = self._responses.chunk(self._exchange, chunk, end or mode == BUFFERED)
        if passed is not chunk:
            self._count_held_back(chunk, passed)
        if end:
            self._add_metadata()
        if passed is chunk or mode == DUPLEX:
            replies.pass_on("response_body", mode, passed, end, self._send)
        else:
            self._send(replies.replaced_body("response_body", passed))

    def response_trailers(self, trailers: Message) -> None:
        self._responses.trailers(self._exchange, messages.read_headers(trailers))
        if self._mode != BUFFERED:
            held_back = self._responses.chunk(self._exchange, b"", True)
            if held_back and self._mode == DUPLEX:
                replies.pass_on("response_body", DUPLEX, held_back, False, self._send)
        self._add_metadata()
        self._send(replies.UNCHANGED["response_trailers"])

    def closed(self) -> bool:
        """Takes the end of a stream that showed no end of the response. Returns whether it was surely cut short."""
        response = self._exchange.response
        if response is None or response.headers_at is None:
            return True
        if self._is_tunnel:
            return False
        if self._body_is_certain or response.chunks:
            return True
        if response.is_event_stream:
            self._processor.diagnostics.saw_event_stream_end(self._now() - response.headers_at)
        return False

    def release(self) -> None:
        if self._held_back is not None:
            self._held_back.resize(0)

    def _count_held_back(self, chunk: bytes, passed: bytes) -> None:
        """A response filter is taken to hold all that it has been fed since it last passed anything on."""
        if passed:
            self.release()
        else:
            self._held_back = self._held_back or Claim(self._processor.budget)
            self._held_back.add(len(chunk))

    def _add_metadata(self) -> None:
        if self._exchange.plugins.response_metadata:
            self._send = replies.with_metadata(self._send, self._responses.metadata(self._exchange))

    def _mode_to_ask_for(self) -> int | None:
        mode, processor = self._mode, self._processor
        if DUPLEX in (self._request_mode, mode):
            request = self._exchange.request
            if mode == NONE and request.needs_response_body and request.operation in ("response", "conversation"):
                processor.diagnostics.saw_response_id_hidden()
            return None  # Envoy takes no override once either body is full duplex.
        if self._is_tunnel:
            return NONE
        is_wanted_anyway = mode != NONE and processor.options.response_bodies
        wants_body = is_wanted_anyway or self._responses.needs_chunks(self._exchange)
        if wants_body and mode != STREAMED:
            return STREAMED  # A buffered event stream would reach its client all at once.
        if processor.diagnostics.override_is_ignored:
            return None
        if not wants_body:
            return NONE
        # A gRPC answer ends in trailers, which only an override can turn on.
        return STREAMED if self._exchange.request.is_grpc else None


def gateways_own_refusal(message: Message, headers: dict[str, str]) -> Reject | None:
    """The refusal that these response headers stand for, if a later filter made them and no model server did."""
    status = headers.get(":status", "")
    if status == "200":
        if headers.get("grpc-status", "0") != "0" and messages.names_no_upstream(message):
            return Reject("the gateway refused the call", 503)
        return None
    # Envoy adds `date` and `server` to its own answers only after the filters. Its 5xx may be an endpoint's fault.
    looks_local = headers.get("content-type") == "text/plain" and "date" not in headers and "server" not in headers
    code = int(status) if status.isdecimal() and len(status) == 3 else 0
    if (400 <= code < 500 and looks_local) or (400 <= code < 600 and messages.names_no_upstream(message)):
        return Reject("the gateway refused the request", code)
    return None
