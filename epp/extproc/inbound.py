"""The request half of a stream: gathers the body, and hands it back with its destination.

Envoy's request body modes differ in which reply can carry the destination, and in what each chunk is owed:

    full duplex   the headers reply, held until the body is in; then the body, in chunks of our choosing
    buffered      the reply to the one body message; the headers are answered at once
    streamed      the headers reply, held if Envoy sends the body without waiting for it; then one reply a chunk
    none          the headers reply
"""

from collections.abc import Callable, Mapping

from epp.api.errors import Reject
from epp.api.pausing import give_way
from epp.extproc import replies
from epp.extproc.messages import BodyMode, Message
from epp.extproc.upload import Budget, Upload
from epp.requestcontrol.director import Director
from epp.requestcontrol.exchange import Exchange

_BUFFERED = (BodyMode.BUFFERED, BodyMode.BUFFERED_PARTIAL)
_QUICK_BYTES = 8192
_STEPS_PER_UNIT = 128


class Inbound:
    __slots__ = (
        "_buffered",
        "_checked",
        "_cut_short",
        "_declared_size",
        "_director",
        "_duplex",
        "_end_owed",
        "_exchange",
        "_original",
        "_passed",
        "_repeats_owed",
        "_replies_owed",
        "_send",
        "_trailers_owed",
        "headers_first",
        "upload",
    )

    def __init__(self, director: Director, exchange: Exchange, budget: Budget, send: Callable[[bytes], None]) -> None:
        self._director = director
        self._exchange = exchange
        self._send = send
        self.upload = Upload(budget, exchange.request.is_grpc)
        self.headers_first = False
        """The destination is needed before the body can be seen."""
        self._duplex = self._buffered = self._end_owed = self._trailers_owed = self._cut_short = False
        self._replies_owed = self._repeats_owed = self._passed = 0
        self._original: bytes | None = None
        self._checked: list[bytes] = []
        length = exchange.request.headers.get("content-length", "")
        self._declared_size = int(length) if length.isdecimal() and len(length) < 20 else None

    def headers(self, mode: int, body_comes_unasked: bool, end: bool, budget: Budget) -> None:
        self._duplex = mode == BodyMode.FULL_DUPLEX_STREAMED
        if end:
            self.upload.ended = True
            return
        budget.check_size(self._declared_size or 0)
        request = self._exchange.request
        if self._exchange.parser is None and "upgrade" in request.headers:
            self.headers_first = True  # A WebSocket sends nothing until it is accepted.
        elif mode in _BUFFERED:
            self._buffered = True
            self._send(replies.encode(replies.header_changes("request_headers", request)))
        elif not self._duplex:
            self.headers_first = mode == BodyMode.NONE or not body_comes_unasked

    def body(self, chunk: bytes, end: bool) -> None:
        upload = self.upload
        if upload.ended:
            # Envoy can send the last chunk twice. Outside full duplex, each message is still owed its reply.
            self._repeats_owed += not (self._duplex or self._buffered)
            return
        upload.add(chunk)
        self._replies_owed += 1
        self._end_owed = end
        # In streamed mode Envoy holds trailers back until every chunk is answered, so the length has to tell.
        upload.ended = end or self._buffered or (not self._duplex and upload.received == self._declared_size)
        if self._buffered and upload.received < (self._declared_size or 0):
            raise Reject("the request body is larger than the gateway's buffer", 413)

    def trailers(self) -> None:
        self.upload.ended = self._trailers_owed = True

    def take_first_unit(self) -> bytes | None:
        """What the pick is made on, once it is here: the body, or a gRPC stream's first message."""
        unit = self.upload.take_unit()
        self._original = b"" if unit is None and self.upload.ended else unit
        return self._original

    def is_quick_to_read(self) -> bool:
        """Whatever it holds. A gRPC body may be compressed, or be thousands of tiny messages."""
        upload, exchange = self.upload, self._exchange
        if upload.is_grpc or "content-encoding" in exchange.request.headers:
            return not upload.received
        return upload.received <= _QUICK_BYTES or exchange.parser is None

    def check_late_units(self) -> None:
        """Validates what has come after the unit that the pick is made on. More may come while this is paused."""
        upload, exchange = self.upload, self._exchange
        if self.headers_first and exchange.parser is None:
            self._checked.append(upload.take_all())
        self._cut_short = False
        while not self._cut_short and (unit := upload.take_unit()) is not None:
            mended = self._director.check_late_body(exchange, unit)
            if self._passed and not mended.startswith(unit[: self._passed]):
                raise Reject("this request has to be changed on its way, which needs a Content-Length header", 411)
            self._checked.append(mended[self._passed :])
            give_way(_STEPS_PER_UNIT)

    def cut_short(self) -> None:
        """Ends a check after its present message, so that a stream which never lets up is still forwarded."""
        self._cut_short = self._duplex  # Other modes have only so many replies to carry the body.

    @property
    def has_backlog(self) -> bool:
        return self._cut_short and self.upload.held > 0

    def send_destination(self, addresses: list[str], scores: Mapping[str, float] | None) -> None:
        request = self._exchange.request
        body = request.body + self._take_checked() if self._checked else request.body
        if self._original is not None and body and not self.upload.is_grpc:
            request._header_changes["content-length"] = str(len(body))
        if not self._buffered:
            self._send(replies.encode(replies.routing("request_headers", request, addresses, scores)))
        elif self._replies_owed:
            reply: Message = replies.routing("request_body", request, addresses, scores)
            if body is not self._original:
                reply.request_body.response.body_mutation.body = body
            self._send(replies.encode(reply))
            self._replies_owed, body = 0, b""
        else:
            raise Reject("a request with trailers and no body cannot be routed when the gateway buffers")
        request.body = request.prompt = b""
        request.raw_fields = {}
        self._original = None
        self._hand_back(body)

    def forward(self) -> bool:
        """Passes on what has been checked since the destination went out, and returns whether there was any."""
        body = self._take_checked()
        self._hand_back(body)
        return bool(body)

    def _take_checked(self) -> bytes:
        checked, self._checked = self._checked, []
        return b"".join(checked)

    def _hand_back(self, body: bytes) -> None:
        upload, more = self.upload, self.has_backlog
        if self._duplex:
            for reply in replies.duplex_chunks("request_body", body, self._end_owed and not more):
                self._send(reply)
            self._end_owed &= more
        elif self._replies_owed and not body and self._may_end_in_trailers():
            # Nothing can be sent once trailers are next, so these chunks pass now and are judged at the end.
            self._passed = upload.received
            for _ in range(self._replies_owed):
                self._send(replies.UNCHANGED["request_body"])
        else:
            for owed in reversed(range(self._replies_owed)):
                self._send(replies.replaced_body("request_body", b"" if owed else body))
        for _ in range(self._repeats_owed):
            self._send(replies.replaced_body("request_body", b""))
        self._replies_owed = self._repeats_owed = 0
        upload.settle()
        if self._trailers_owed and not more:
            self._trailers_owed = False
            self._send(replies.UNCHANGED["request_trailers"])

    def _may_end_in_trailers(self) -> bool:
        return not self.upload.ended and self._declared_size is None and not self.upload.is_grpc
