"""One class for each way that Envoy sends a request body.

The modes differ in which reply can carry the destination, and in what each chunk is owed:

    full duplex   the headers reply, held until the body is in; then the body, in chunks of our choosing
    buffered      the reply to the one body message; the headers are answered at once
    streamed      the headers reply, held if Envoy sends the body without waiting for it; then one reply a chunk
    unread        the headers reply; then each chunk as it came
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from epp.api.errors import Reject
from epp.api.experimental_roles import Parser
from epp.api.later_hooks import later_hook
from epp.extproc import replies
from epp.extproc.budget import Budget
from epp.extproc.messages import BUFFERED, BUFFERED_PARTIAL, DUPLEX, NONE, Modes
from epp.extproc.replies import Send
from epp.extproc.upload import Upload
from epp.requestcontrol.exchange import Exchange

Scores = Mapping[str, float] | None


class RequestBody(ABC):
    """Takes a request's body from Envoy, and gives it back with the destination."""

    destination_first = False
    """Envoy needs the destination before it will show the body."""
    _trailers_owed = False

    def __init__(self, exchange: Exchange, modes: Modes, upload: Upload, declared_size: int | None, send: Send) -> None:
        self._request = exchange.request
        self._modes = modes
        self.upload = upload
        self.declared_size = declared_size
        self._send = send

    @property
    def is_incomplete(self) -> bool:
        """Whether the client owes more bytes. Between the messages of a gRPC stream it does not."""
        upload = self.upload
        return upload.held > 0 or not (upload.ended or upload.is_grpc)

    def begin(self) -> None:  # noqa: B027
        """Answers the headers, in a mode where Envoy waits for that."""

    @abstractmethod
    def add(self, chunk: bytes, end: bool) -> None:
        """Takes a chunk. Envoy can send the last one twice."""

    def add_trailers(self) -> None:
        self.upload.ended = self._trailers_owed = True

    def still_to_send(self, unit: bytes, repaired: bytes) -> bytes:
        """The part of a validated unit that has not gone out yet."""
        return repaired

    def send_destination(self, scores: Scores, body: bytes, is_changed: bool) -> None:
        self._send(replies.routing("request_headers", self._request, scores))
        self.emit(body)

    def emit(self, body: bytes) -> None:
        """Sends validated bytes, and every reply that is due."""
        self._emit_body(body)
        self.upload.settle()
        if self._trailers_owed:
            self._trailers_owed = False
            self._send(replies.UNCHANGED["request_trailers"])

    def _emit_body(self, body: bytes) -> None:  # noqa: B027
        """Sends the body replies, in a mode that has any to send after the destination."""


class DuplexBody(RequestBody):
    _end_owed = False

    def add(self, chunk: bytes, end: bool) -> None:
        if not self.upload.ended:
            self.upload.add(chunk)
            self.upload.ended = self._end_owed = end

    def _emit_body(self, body: bytes) -> None:
        end, self._end_owed = self._end_owed, False
        if body or end:
            replies.pass_on("request_body", DUPLEX, body, end, self._send)


class BufferedBody(RequestBody):
    _has_come = False

    def begin(self) -> None:
        self._send(replies.headers_reply("request_headers", self._request))

    def reserve(self) -> None:
        """Claims room for the body before Envoy sends it, for a transport that cannot refuse it on its way in."""
        self.upload.claim.take(self.declared_size or 0)

    def add(self, chunk: bytes, end: bool) -> None:
        if not self.upload.ended:
            self.upload.settle()
            self.upload.add(chunk)
            self.upload.ended = self._has_come = True
            if len(chunk) < (self.declared_size or 0):
                raise Reject("the request body is larger than the gateway's buffer", 413)

    def send_destination(self, scores: Scores, body: bytes, is_changed: bool) -> None:
        if not self._has_come:
            raise Reject("a request with trailers and no body cannot be routed when the gateway buffers")
        self._send(replies.routing("request_body", self._request, scores, body=body if is_changed else None))
        self.emit(b"")


class StreamedBody(RequestBody):
    _replies_owed = 0
    _passed = 0
    """Bytes that went out before they could be validated."""

    def begin(self) -> None:
        self.destination_first = not self._modes.body_comes_unasked

    def add(self, chunk: bytes, end: bool) -> None:
        upload = self.upload
        self._replies_owed += 1
        if not upload.ended:
            upload.add(chunk)
            # Envoy holds trailers back until every chunk is answered, so the length has to tell.
            upload.ended = end or upload.received == self.declared_size

    def still_to_send(self, unit: bytes, repaired: bytes) -> bytes:
        if not repaired.startswith(unit[: self._passed]):
            raise Reject("this request has to be changed on its way, which needs a Content-Length header", 411)
        return repaired[self._passed :]

    def _emit_body(self, body: bytes) -> None:
        upload, owed, self._replies_owed = self.upload, self._replies_owed, 0
        if not (upload.ended or upload.is_grpc) and self.declared_size is None:
            # Nothing can be sent once trailers are next, so these chunks pass now and are judged at the end.
            self._passed = upload.received
            for _ in range(owed):
                self._send(replies.UNCHANGED["request_body"])
        else:
            for later in reversed(range(owed)):
                self._send(replies.replaced_body("request_body", b"" if later else body))


class UnreadBody(RequestBody):
    """A body that the picker is not shown, or has no parser for and cannot wait for."""

    destination_first = True

    @property
    def is_incomplete(self) -> bool:
        return False

    def add(self, chunk: bytes, end: bool) -> None:
        if not self.upload.ended:
            self.upload.ended = end
            replies.pass_on("request_body", self._modes.request, chunk, end, self._send)


class NoBody(UnreadBody):
    destination_first = False

    def begin(self) -> None:
        self.upload.ended = True


class Tunnel(UnreadBody):
    """A WebSocket or another upgrade, which sends nothing until it is accepted, and must never be buffered."""

    def send_destination(self, scores: Scores, body: bytes, is_changed: bool) -> None:
        self._send(replies.routing("request_headers", self._request, scores, modes=(NONE, NONE)))


def choose(exchange: Exchange, modes: Modes, ended: bool, budget: Budget, send: Send) -> RequestBody:
    """The class for a request, from its headers. `ended` says that nothing follows them."""
    request, kind = exchange.request, _class_for(exchange, modes, ended)
    is_grpc = request.is_grpc
    request.can_be_answered = kind is DuplexBody or not is_grpc
    length = request.headers.get("content-length", "")
    declared_size = int(length) if length.isdecimal() and len(length) < 20 and not ended else None
    budget.check_size(declared_size or 0)
    return kind(exchange, modes, Upload(budget, is_grpc), declared_size, send)


def _class_for(exchange: Exchange, modes: Modes, ended: bool) -> type[RequestBody]:
    request, parser = exchange.request, exchange.parser
    if ended:
        return NoBody
    if "upgrade" in request.headers and (parser is None or later_hook(parser, Parser.is_handshake)(request)):
        return Tunnel
    if modes.request == DUPLEX:
        return DuplexBody
    if modes.request in (BUFFERED, BUFFERED_PARTIAL):
        return BufferedBody
    if modes.request != NONE and (parser is not None or modes.body_comes_unasked):
        return StreamedBody
    return UnreadBody
