"""The numbers and layouts of HTTP/2 (RFC 9113)."""

from enum import IntEnum
from struct import Struct

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

HEAD = Struct(">IBI")
"""The length and the type in one word, the flags, and the stream id."""
HEAD_BYTES = HEAD.size
SETTING = Struct(">HI")

# Plain integers, since looking up an enum's member costs as much as parsing a frame.
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = range(2, 7)

FRAME_BYTES = 16_384
"""The largest payload in either direction. It is the protocol's default, which every peer must take."""
DEFAULT_WINDOW = 65_535
MAX_31_BITS = 2**31 - 1


class Error(IntEnum):
    NONE = 0
    PROTOCOL = 1
    FLOW_CONTROL = 3
    STREAM_CLOSED = 5
    FRAME_SIZE = 6
    REFUSED_STREAM = 7
    COMPRESSION = 9
    ENHANCE_YOUR_CALM = 11


class Violation(Exception):
    """The peer broke a rule that the whole connection rests on."""

    def __init__(self, code: Error, reason: str) -> None:
        super().__init__(reason)
        self.code = code


def frame(kind: int, flags: int, stream_id: int, payload: bytes | bytearray = b"") -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def reset(stream_id: int, code: Error) -> bytes:
    return frame(RST_STREAM, 0, stream_id, code.to_bytes(4))


def window_update(stream_id: int, increment: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream_id, increment.to_bytes(4))


def go_away(last_stream_id: int, code: Error, reason: str = "") -> bytes:
    return frame(GOAWAY, 0, 0, last_stream_id.to_bytes(4) + code.to_bytes(4) + reason.encode())


def content(flags: int, payload: bytes, skip: int = 0) -> bytes:
    """A payload without its padding, and without `skip` bytes of leading fields."""
    start = skip + bool(flags & PADDED)
    if len(payload) < start:
        raise Violation(Error.FRAME_SIZE, "a frame is too short for its flags")
    stop = len(payload) - (payload[0] if flags & PADDED else 0)
    if stop < start:
        raise Violation(Error.PROTOCOL, "padding is longer than its frame")
    return payload[start:stop]


def read_initial_window(settings: bytes, window: int) -> int:
    """Checks a SETTINGS payload. No other setting bears on what we send."""
    for name, value in SETTING.iter_unpack(settings):
        if name == INITIAL_WINDOW_SIZE:
            if value > MAX_31_BITS:
                raise Violation(Error.FLOW_CONTROL, "the initial window is too large")
            window = value
        elif (name == ENABLE_PUSH and value > 1) or (name == MAX_FRAME_SIZE and not FRAME_BYTES <= value < 1 << 24):
            raise Violation(Error.PROTOCOL, "a setting is out of range")
    return window
