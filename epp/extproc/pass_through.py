"""Answers for traffic that is none of the picker's business."""

from epp.extproc import replies
from epp.extproc.messages import NONE, Message, Modes, ProcessingResponse
from epp.extproc.replies import Send


class PassThrough:
    """Lets every message pass as it came, and asks to be sent no more where the gateway allows that.

    It serves an answer that the gateway gives by itself, and a request that has been through the picker already.
    Merely ending the stream would not do: in full duplex, Envoy keeps no copy of the chunks that it has sent.
    """

    def __init__(self, modes: Modes, send: Send) -> None:
        self._modes = modes
        self._send = send

    def request_headers(self) -> None:
        self._send(_NO_MORE["request_headers"])

    def request_body(self, chunk: bytes, end: bool) -> None:
        replies.pass_on("request_body", self._modes.request, chunk, end, self._send)

    def request_trailers(self) -> None:
        self._send(replies.UNCHANGED["request_trailers"])

    def response_headers(self, message: Message, headers: dict[str, str]) -> None:
        self._send(_NO_MORE["response_headers"])

    def response_body(self, chunk: bytes, end: bool) -> None:
        replies.pass_on("response_body", self._modes.response, chunk, end, self._send)

    def response_trailers(self, trailers: Message) -> None:
        self._send(replies.UNCHANGED["response_trailers"])

    def closed(self) -> bool:
        return False


def _asking_for_no_more(kind: str) -> bytes:
    reply = ProcessingResponse.FromString(replies.UNCHANGED[kind])
    reply.mode_override.request_body_mode = reply.mode_override.response_body_mode = NONE
    reply.mode_override.response_header_mode = replies.SKIP
    return replies.encode(reply)


_NO_MORE = {kind: _asking_for_no_more(kind) for kind in ("request_headers", "response_headers")}
