"""One ext-proc stream, which is one HTTP request, as a state machine with no I/O.

A transport calls `receive` for each message and `closed` when the stream ends; replies go to its `Sink`. The stream
hands the request's messages to an `Inbound`, and from the pick onwards the response's to an `Outbound`. Traffic that
is not ours to route goes to a `PassThrough` instead.

- Neither call raises or waits. Replies can also come later: after a wait in the queue, or a body that is slow to read.
- A request gets one pick or one refusal.
- However the stream ends, its exchange is closed once, which releases all that it held.
"""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from epp.api.diagnostics import describe_error
from epp.api.errors import Reject
from epp.extproc import body_modes, messages
from epp.extproc.inbound import Inbound
from epp.extproc.marks import MARK
from epp.extproc.messages import DUPLEX, Message, Modes
from epp.extproc.outbound import Outbound, gateways_own_refusal
from epp.extproc.pass_through import PassThrough
from epp.extproc.refusals import as_refusal, local_response
from epp.requestcontrol.exchange import Exchange
from epp.scheduling.hooks import CRASHES

if TYPE_CHECKING:
    from epp.extproc.processor import Processor

log = logging.getLogger(__name__)


class Sink(Protocol):
    def send(self, reply: bytes) -> None: ...

    def finish(self) -> None:
        """Ends the gRPC stream with OK, after the replies already sent."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    response_bodies: bool = True
    """False asks the gateway to leave response bodies out, where it allows that and nothing needs them."""
    subset_hint: bool = True
    emit_scores: bool = False
    max_pick_delay: float = 0
    """How long an overloaded picker lets a request wait for its time. With 0 it keeps no backlog, and refuses none."""
    on_grpcio: bool = False
    """grpcio queues calls and gathers messages where the picker cannot see them."""
    replica_key: str = ""
    """A secret by which replicas know a request that one of them has routed."""


class Stream:
    def __init__(self, processor: "Processor", sink: Sink) -> None:
        self._processor = processor
        self._director = processor.director
        self._sink = sink
        self._modes: Modes | None = None
        """Known from the first message."""
        self._exchange: Exchange | None = None
        self._inbound: Inbound | PassThrough | None = None
        self._outbound: Outbound | PassThrough | None = None
        self._mark = ""
        self._is_done = False

    def receive(self, data: bytes | memoryview) -> None:
        if self._is_done:
            return
        try:
            if self._outbound is not None and (chunk := messages.read_small_chunk(data)):
                self._outbound.response_body(chunk, False)
            else:
                message = messages.ProcessingRequest.FromString(data)
                self._dispatch(message.WhichOneof("request"), message)
        except CRASHES as error:
            self.fail(error)

    def closed(self) -> None:
        """Takes the gateway's half-close or cancellation. It does either whether or not the response finished."""
        if not self._is_done:
            self._end(aborted=self._outbound is None or self._outbound.closed())

    def fail(self, error: BaseException) -> None:
        """Answers the client in the server's place."""
        if self._is_done:
            return
        refusal = as_refusal(error)
        if self._exchange is not None:
            self._exchange.refusal = refusal
        for reply in local_response(refusal, self._exchange):
            self._sink.send(reply)
        self._end(aborted=True)

    def routed(self) -> None:
        """Gets ready for the response. The inbound half calls this just before it sends the destination."""
        exchange, processor = self._exchange, self._processor
        assert exchange is not None and self._modes is not None and isinstance(self._inbound, Inbound)
        self._mark = exchange.request._header_changes[MARK] = processor.marks.issue(exchange.request.headers)
        exchange.request.can_be_answered = not exchange.request.is_grpc
        is_tunnel = type(self._inbound.body) is body_modes.Tunnel
        self._outbound = Outbound(processor, self._director, exchange, self._modes, self._sink.send, is_tunnel)

    def _dispatch(self, kind: str | None, message: Message) -> None:
        if self._modes is None:
            self._modes = messages.read_modes(message)
            if kind == "request_headers":
                self._on_request_headers(message, self._modes)
                return
            if kind != "response_headers":
                raise Reject("the gateway must send the request headers to the picker first", 500)
        if kind == "request_body":
            if self._inbound is not None:
                self._read_subset_hint(message)
                part = message.request_body
                self._inbound.request_body(part.body, part.end_of_stream)
        elif kind == "request_trailers":
            if self._inbound is not None:
                self._read_subset_hint(message)
                self._inbound.request_trailers()
        elif kind == "response_headers":
            self._on_response_headers(message, self._modes)
        elif kind == "response_body" and self._outbound is not None:
            part = message.response_body
            self._outbound.response_body(part.body, part.end_of_stream)
            if part.end_of_stream:
                self._end(aborted=False)
        elif kind == "response_trailers" and self._outbound is not None:
            self._outbound.response_trailers(message.response_trailers.trailers)
            self._end(aborted=False)
        else:
            raise Reject("the gateway sent a message out of turn", 500)

    def _on_request_headers(self, message: Message, modes: Modes) -> None:
        processor, send = self._processor, self._sink.send
        part = message.request_headers
        headers = messages.read_headers(part.headers)
        if MARK in headers and processor.marks.is_genuine(headers):
            processor.diagnostics.saw_second_pass()
            self._inbound = self._outbound = PassThrough(modes, send)
            self._inbound.request_headers()
            return
        exchange = self._exchange = self._director.open(headers)
        exchange.interrupt = self.fail
        body = body_modes.choose(exchange, modes, part.end_of_stream, processor.budget, send)
        processor.admit(self, exchange.request, body.declared_size or 0)
        self._inbound = Inbound(self, processor, self._director, exchange, body)
        if processor.options.on_grpcio and isinstance(body, body_modes.BufferedBody):
            body.reserve()
        self._read_subset_hint(message)
        self._inbound.begin()

    def _read_subset_hint(self, message: Message) -> None:
        exchange, processor = self._exchange, self._processor
        if exchange is None or self._outbound is not None or not processor.options.subset_hint:
            return
        if (subset := messages.read_subset_hint(message)) is not None:
            exchange.subset = subset
            if self._modes is not None and self._modes.response == DUPLEX:
                processor.diagnostics.saw_earlier_filter_in_full_duplex()

    def _on_response_headers(self, message: Message, modes: Modes) -> None:
        part = message.response_headers
        headers = messages.read_headers(part.headers)
        self._processor.marks.revoke(self._mark)
        refusal = gateways_own_refusal(message, headers)
        if self._outbound is None or (refusal is not None and self._exchange is not None):
            # The gateway is answering by itself: before it asked us, while it waited for us, or after the pick.
            if self._exchange is not None:
                self._exchange.refusal = refusal
            self._release(aborted=True)
            self._exchange = None
            self._outbound = PassThrough(modes, self._sink.send)
        self._outbound.response_headers(message, headers)
        if part.end_of_stream:
            self._end(aborted=False)

    def _end(self, aborted: bool) -> None:
        if not self._is_done:
            self._is_done = True
            self._release(aborted)
            self._sink.finish()

    def _release(self, aborted: bool) -> None:
        if isinstance(self._outbound, Outbound):
            self._outbound.release()
        inbound, self._inbound, self._outbound = self._inbound, None, None
        self._processor.forget(self, self._mark)
        try:
            if isinstance(inbound, Inbound):
                inbound.close()
            if self._exchange is not None:
                self._director.close(self._exchange, aborted=aborted)
        except CRASHES as error:
            log.error("a request could not be closed", extra=describe_error(error))
