"""Cuts a connection's bytes into frames, and checks each rule that needs no knowledge of its streams."""

from collections.abc import Iterator

from epp.extproc.direct import frames
from epp.extproc.direct.frames import DATA, FRAME_BYTES, HEAD_BYTES, MAX_31_BITS, PREFACE, Error, Violation

Frame = tuple[int, int, int, bytes]
"""The type, the flags, the stream id and the payload."""

_MOST_FRAMES_A_BLOCK = 1024
_unpack_head = frames.HEAD.unpack_from
_FOR_THE_CONNECTION = {frames.SETTINGS, frames.PING, frames.GOAWAY}
_SIZES = {
    frames.PRIORITY: (5,),
    frames.RST_STREAM: (4,),
    frames.SETTINGS: range(0, FRAME_BYTES + 1, frames.SETTING.size),
    frames.PING: (8,),
    frames.GOAWAY: range(8, FRAME_BYTES + 1),
    frames.WINDOW_UPDATE: (4,),
}


class Reader:
    """A header block comes out as one HEADERS frame with no padding. DATA keeps its padding, which uses window."""

    def __init__(self, header_bytes: int) -> None:
        self._header_bytes = header_bytes
        self.saw_preface = False
        self._unread = b""
        self._required: int | None = frames.SETTINGS
        """The only type of frame that may come next."""
        self._block = bytearray()
        self._block_stream = self._block_flags = self._block_frames = 0

    def read(self, data: bytes) -> Iterator[Frame]:
        data = self._unread + data
        position, end = 0, len(data)
        if not self.saw_preface:
            if not PREFACE.startswith(data[: len(PREFACE)]):
                raise Violation(Error.PROTOCOL, "this port serves only HTTP/2")
            if end < len(PREFACE):
                self._unread = data
                return
            self.saw_preface, position = True, len(PREFACE)
        while (start := position + HEAD_BYTES) <= end:
            word, flags, stream_id = _unpack_head(data, position)
            size, kind = word >> 8, word & 0xFF
            if size > FRAME_BYTES:
                raise Violation(Error.FRAME_SIZE, "a frame is too large")
            if start + size > end:
                break
            position = start + size
            if kind == DATA and self._required is None:
                yield DATA, flags, stream_id & MAX_31_BITS, data[start:position]
            elif frame := self._take(kind, flags, stream_id & MAX_31_BITS, data[start:position]):
                yield frame
        self._unread = data[position:]

    def _take(self, kind: int, flags: int, stream_id: int, payload: bytes) -> Frame | None:
        required, self._required = self._required, None
        if required is not None and kind != required:
            raise Violation(Error.PROTOCOL, "a frame came out of turn")
        if kind == frames.HEADERS:
            return self._begin_block(flags, stream_id, payload)
        if kind == frames.CONTINUATION:
            if required is None or stream_id != self._block_stream:
                raise Violation(Error.PROTOCOL, "a continuation follows no headers")
            return self._continue_block(flags, payload)
        if kind == frames.PUSH_PROMISE:
            raise Violation(Error.PROTOCOL, "a client cannot push")
        if (kind in _FOR_THE_CONNECTION and stream_id) or (kind == frames.PRIORITY and not stream_id):
            raise Violation(Error.PROTOCOL, "a control frame names the wrong stream")
        if kind in _SIZES and len(payload) not in _SIZES[kind]:
            raise Violation(Error.FRAME_SIZE, "a control frame has the wrong size")
        if kind == frames.SETTINGS and flags & frames.ACK:
            if required is not None:
                raise Violation(Error.PROTOCOL, "the greeting lacks the client's settings")
            if payload:
                raise Violation(Error.FRAME_SIZE, "an acknowledgement holds settings")
        return kind, flags, stream_id, payload

    def _begin_block(self, flags: int, stream_id: int, payload: bytes) -> Frame | None:
        if not stream_id & 1:
            raise Violation(Error.PROTOCOL, "a client's stream ids are odd")
        if flags & (frames.PADDED | frames.HAS_PRIORITY):
            payload = frames.content(flags, payload, skip=5 if flags & frames.HAS_PRIORITY else 0)
        if flags & frames.END_HEADERS:
            return frames.HEADERS, flags, stream_id, payload
        self._block, self._block_stream, self._block_flags, self._block_frames = bytearray(), stream_id, flags, 0
        return self._continue_block(flags, payload)

    def _continue_block(self, flags: int, payload: bytes) -> Frame | None:
        self._block_frames += 1
        if len(self._block) + len(payload) > self._header_bytes or self._block_frames > _MOST_FRAMES_A_BLOCK:
            raise Violation(Error.ENHANCE_YOUR_CALM, "the headers are too large")
        self._block += payload
        if flags & frames.END_HEADERS:
            return frames.HEADERS, self._block_flags, self._block_stream, bytes(self._block)
        self._required = frames.CONTINUATION
        return None
