"""One ext-proc stream, which is one HTTP request, as a state machine with no I/O.

A transport calls `receive` for each message and `closed` when the stream ends; replies go to its `Sink`.

- Neither call raises or waits. Replies can also come later: after a wait in the queue, or a body that is slow to read.
- A request gets one pick or one refusal.
- However the stream ends, its exchange is closed once, which releases all that it held.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Protocol

from google.protobuf.message import DecodeError

from epp.api.diagnostics import describe_error
from epp.api.errors import Reject
from epp.api.pausing import Pausable
from epp.extproc import messages, replies
from epp.extproc.inbound import Inbound
from epp.extproc.messages import BodyMode, Message
from epp.extproc.refusals import immediate_response
from epp.extproc.turns import Turns
from epp.extproc.upload import Budget
from epp.extproc.wiring import Wiring
from epp.requestcontrol.director import Director
from epp.requestcontrol.exchange import Exchange

log = logging.getLogger(__name__)

_DUPLEX, _BUFFERED = BodyMode.FULL_DUPLEX_STREAMED.value, BodyMode.BUFFERED.value
_SAME_BODY = replies.UNCHANGED["response_body"]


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


class Host(Protocol):
    """What all the streams of one picker share."""

    director: Director
    options: Options
    budget: Budget
    wiring: Wiring
    turns: Turns

    def admit(self, stream: "Stream") -> None: ...
    def expect_body(self, stream: "Stream") -> None: ...
    def body_is_in(self, stream: "Stream") -> None: ...
    def forget(self, stream: "Stream") -> None: ...


class Phase(Enum):
    NEW = auto()
    READING = auto()
    WAITING = auto()
    ROUTED = auto()
    DONE = auto()


class Stream:
    __slots__ = (
        "_asked_for_no_body",
        "_body_is_certain",
        "_exchange",
        "_host",
        "_inbound",
        "_modes",
        "_paused",
        "_sink",
        "phase",
    )
    _exchange: Exchange
    _inbound: Inbound

    def __init__(self, host: Host, sink: Sink) -> None:
        self._host = host
        self._sink = sink
        self.phase = Phase.NEW
        # Gateways that do not state their modes follow the endpoint-picker protocol, which is full duplex.
        self._modes: tuple[int, int] = (_DUPLEX, _DUPLEX)
        self._asked_for_no_body = self._body_is_certain = False
        self._paused: tuple[Pausable, Callable[[], None]] | None = None
        """A reading, and what follows it. That takes up whatever has arrived meanwhile."""

    def receive(self, data: bytes | memoryview) -> None:
        if self.phase is Phase.DONE:
            return
        try:
            message = messages.ProcessingRequest.FromString(data)
            kind = message.WhichOneof("request")
            if kind == "response_body" and self.phase is Phase.ROUTED:
                self._on_response_body(message.response_body)
            else:
                self._dispatch(kind, message)
        except Exception as error:
            self.fail(error)

    def closed(self) -> None:
        """The gateway half-closed or cancelled. It does either whether or not the response finished."""
        response = self._exchange.response if self.phase is Phase.ROUTED else None
        if response is None or response.headers_at is None or self._body_is_certain or response.chunks:
            self._end(aborted=True)
            return
        if response.is_event_stream:
            self._host.wiring.saw_event_stream_end(self._host.director.context.now() - response.headers_at)
        self._end(aborted=False)

    def fail(self, error: BaseException) -> None:
        """Answers the client in the server's place."""
        if self.phase is Phase.DONE:
            return
        if isinstance(error, Reject):
            refusal = error.with_traceback(None)
            refusal.__context__ = refusal.__cause__ = None  # Their frames hold the body, in a cycle through us.
        elif isinstance(error, DecodeError):
            refusal = Reject("the gateway sent a message that is not ext-proc", 500)
        else:
            log.error("a request failed inside the picker", extra=describe_error(error))
            refusal = Reject("internal error in the endpoint picker", 500)
        exchange = None if self.phase is Phase.NEW else self._exchange
        if exchange is not None:
            exchange.refusal = refusal
        self._sink.send(immediate_response(refusal, exchange))
        self._end(aborted=True)

    def _dispatch(self, kind: str | None, message: Message) -> None:
        if self.phase is Phase.NEW:
            if kind != "request_headers":
                raise Reject("the gateway must send the request headers to the picker first", 500)
            self._on_request_headers(message)
        elif kind == "request_body":
            self._inbound.body(message.request_body.body, message.request_body.end_of_stream)
            self._advance(message)
        elif kind == "request_trailers":
            self._inbound.trailers()
            self._advance(message)
        elif self.phase is not Phase.ROUTED:
            self._end(aborted=True)  # The gateway has answered the client itself.
        elif kind == "response_headers":
            self._on_response_headers(message)
        elif kind == "response_trailers":
            self._on_response_trailers(message.response_trailers)
        else:
            raise Reject("the gateway sent a message out of turn", 500)

    def _on_request_headers(self, message: Message) -> None:
        host, config = self._host, message.protocol_config
        if message.HasField("protocol_config"):
            self._modes = (config.request_body_mode, config.response_body_mode)
        self._exchange = host.director.open(messages.read_headers(message.request_headers.headers))
        self._inbound = Inbound(host.director, self._exchange, host.budget, self._sink.send)
        self.phase = Phase.READING
        host.admit(self)
        unasked = config.send_body_without_waiting_for_header_response
        self._inbound.headers(self._modes[0], unasked, message.request_headers.end_of_stream, host.budget)
        self._advance(message)

    def _advance(self, message: Message) -> None:
        inbound = self._inbound
        if self.phase is Phase.READING:
            if self._host.options.subset_hint and (subset := messages.read_subset_hint(message)) is not None:
                self._exchange.subset = subset
            if inbound.headers_first:
                if self._exchange.parser is not None:
                    self._host.wiring.saw_headers_only()
                self._route(None)
            elif self._paused is None and (unit := inbound.take_first_unit()) is not None:
                self._route(unit)
        elif self.phase is Phase.ROUTED and self._paused is None:
            self._read(inbound.check_late_units, self._forward)
        if inbound.upload.ended or self._modes[0] == BodyMode.NONE:
            self._host.body_is_in(self)

    def _read(self, job: Callable[[], None], then: Callable[[], None]) -> None:
        if self._inbound.is_quick_to_read():
            job()
            then()
        else:
            self._paused = Pausable(job), then
            self._take_turn()

    def _take_turn(self) -> None:
        assert self._paused is not None
        reading, then = self._paused
        try:
            is_done = reading.take_turn()
            if reading.inflated_bytes:  # A small compressed body is held inflated while it is read, or waits.
                self._inbound.upload.charge(reading.inflated_bytes)
            if is_done:
                self._paused = None
                then()
            else:
                self._inbound.cut_short()
                self._host.turns.wait(self._take_turn)
        except Exception as error:
            self.fail(error)

    def _forward(self) -> None:
        """Each message of a gRPC stream has as long to arrive as a whole body has."""
        if self._inbound.forward():
            self._host.body_is_in(self)
        if self._inbound.upload.held:
            self._go_on_with_what_is_held()

    def _go_on_with_what_is_held(self) -> None:
        self._host.expect_body(self)
        if self._inbound.has_backlog and self.phase is Phase.ROUTED:
            self._paused = Pausable(self._inbound.check_late_units), self._forward
            self._host.turns.wait(self._take_turn)

    def _route(self, body: bytes | None) -> None:
        if body is not None or self._exchange.parser is None or self._inbound.upload.is_grpc:
            self._host.body_is_in(self)  # What follows is an open-ended stream, or nothing.
        self._read(partial(self._host.director.read, self._exchange, body), self._pick)

    def _pick(self) -> None:
        waiting = self._host.director.dispatch(self._exchange)
        if waiting is None:
            self._after_pick()
        else:
            self.phase = Phase.WAITING
            waiting.add_done_callback(self._after_waiting)

    def _after_waiting(self, waiting: asyncio.Task[None]) -> None:
        if waiting.cancelled():
            self._end(aborted=True)
        elif error := waiting.exception():
            self.fail(error)
        elif self.phase is Phase.WAITING:
            try:
                self._after_pick()
            except Exception as error:
                self.fail(error)

    def _after_pick(self) -> None:
        if self._inbound.upload.held:
            self._read(self._inbound.check_late_units, self._send_destination)
        else:
            self._send_destination()

    def _send_destination(self) -> None:
        exchange = self._exchange
        assert exchange.response is not None
        result, scores = exchange.response.result, None
        if self._host.options.emit_scores:
            primary = exchange.record.profiles[result.primary]
            scores = {e.address: total for e, total in zip(primary.scored, primary.totals, strict=True)}
        self.phase = Phase.ROUTED
        self._inbound.send_destination(result.addresses, scores)
        if self._inbound.upload.held:
            self._go_on_with_what_is_held()

    def _on_response_headers(self, message: Message) -> None:
        host, exchange, end = self._host, self._exchange, message.response_headers.end_of_stream
        override = None if end else self._response_mode_to_ask_for()
        self._asked_for_no_body = override is BodyMode.NONE
        # The gateway may ignore an override that asks for a body.
        self._body_is_certain = self._modes[1] != BodyMode.NONE and not self._asked_for_no_body
        if override is BodyMode.STREAMED:
            self._modes = (self._modes[0], override)
        bodies_on = self._modes[1] != BodyMode.NONE and not self._asked_for_no_body
        headers = messages.read_headers(message.response_headers.headers)
        host.director.responses.headers(exchange, headers, messages.read_served_address(message), bodies_on)
        assert exchange.response is not None
        if override is None and not exchange.response._header_changes:
            self._sink.send(replies.UNCHANGED["response_headers"])
        else:
            reply = replies.header_changes("response_headers", exchange.response)
            if override is not None:
                replies.override_response_mode(reply, self._modes[0], override)
            self._sink.send(replies.encode(reply))
        if end:
            self._end(aborted=False)

    def _response_mode_to_ask_for(self) -> BodyMode | None:
        host, mode = self._host, self._modes[1]
        if _DUPLEX in self._modes or host.wiring.override_is_ignored:
            return None  # Envoy takes no override once either body is full duplex.
        # A gRPC answer ends in trailers, which only an override can turn on.
        as_it_is = BodyMode(mode) if self._exchange.request.is_grpc else None
        if host.director.responses.needs_chunks(self._exchange):
            return as_it_is if mode == BodyMode.STREAMED else BodyMode.STREAMED
        return BodyMode.NONE if mode == BodyMode.NONE or not host.options.response_bodies else as_it_is

    def _on_response_body(self, body: Message) -> None:
        chunk, end, mode = body.body, body.end_of_stream, self._modes[1]
        if self._asked_for_no_body:
            self._host.wiring.saw_override_ignored()
        passed = self._host.director.responses.chunk(self._exchange, chunk, end or mode == _BUFFERED)
        if mode != _DUPLEX:
            same = passed is chunk
            self._sink.send(_SAME_BODY if same else replies.replaced_body("response_body", passed))
        elif 0 < len(passed) <= replies.CHUNK_BYTES:
            self._sink.send(replies.duplex_chunk("response_body", passed, end))
        else:
            for reply in replies.duplex_chunks("response_body", passed, end):
                self._sink.send(reply)
        if end:
            self._end(aborted=False)

    def _on_response_trailers(self, trailers: Message) -> None:
        responses = self._host.director.responses
        responses.trailers(self._exchange, messages.read_headers(trailers.trailers))
        if self._modes[1] != _BUFFERED:
            held_back = responses.chunk(self._exchange, b"", True)
            if self._modes[1] == _DUPLEX:
                for reply in replies.duplex_chunks("response_body", held_back, False):
                    self._sink.send(reply)
        self._sink.send(replies.UNCHANGED["response_trailers"])
        self._end(aborted=False)

    def _end(self, aborted: bool) -> None:
        phase, self.phase = self.phase, Phase.DONE
        if phase is Phase.DONE:
            return
        try:
            if self._paused is not None:
                self._host.turns.leave(self._take_turn)
                self._paused[0].abandon()
                self._paused = None
            if phase is not Phase.NEW:
                self._inbound.upload.discard()
                self._host.director.close(self._exchange, aborted=aborted)
        finally:
            self._host.forget(self)
            self._sink.finish()
