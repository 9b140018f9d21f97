"""Header blocks, in and out. hpack is slow and the blocks repeat, so each is coded once."""

import contextlib
from enum import Enum
from functools import cache, lru_cache
from typing import NamedTuple

import hpack
from hpack.hpack import decode_integer, encode_integer

from epp.extproc.direct.frames import Error, Violation

_CACHED_BLOCKS = 32
_MOST_FIELDS = 200
# From HPACK (RFC 7541).
_TABLE_BYTES, _LONGEST_CODE_BITS = 4096, 30
_INDEXED, _ADD_TO_TABLE, _TABLE_SIZE_UPDATE, _HUFFMAN = 0x80, 0x40, 0x20, 0x80
_TOO_LONG_FOR_THE_TABLE = bytes(encode_integer(_TABLE_BYTES, 7)) + bytes(_TABLE_BYTES)
_PSEUDO_HEADERS = [b":authority", b":method", b":path", b":scheme"], [b":method", b":path", b":scheme"]


class Request(NamedTuple):
    path: str
    is_grpc: bool
    is_well_formed: bool


def _request(fields: list[tuple[bytes, bytes]]) -> Request:
    values = dict(fields)
    path = values.get(b":path", b"").decode("latin-1")
    is_grpc = values.get(b":method") == b"POST" and values.get(b"content-type", b"").startswith(b"application/grpc")
    return Request(path, is_grpc, bool(path) and _are_in_order(next(zip(*fields, strict=True))))


@lru_cache(maxsize=_CACHED_BLOCKS)
def _are_in_order(names: tuple[bytes, ...]) -> bool:
    """Pseudo-headers come first, and once each. No other field is passed on, so none is checked."""
    count = sum(name.startswith(b":") for name in names)
    return sorted(names[:count]) in _PSEUDO_HEADERS


def _without_long_values(block: bytes) -> bytes:
    """An equivalent block for our purposes, in which values that a client may have written need no decoding.

    A value that is too long for the dynamic table empties it, so any other such value will do in its place.
    """
    view, position, kept_to = memoryview(block), 0, 0
    kept: list[bytes | memoryview] = []

    def read_integer(prefix_bits: int) -> int:
        nonlocal position
        value, size = decode_integer(view[position:], prefix_bits)
        position += size
        return value

    with contextlib.suppress(hpack.HPACKError):  # The decoder will meet the same fault, and report it.
        for _ in range(_MOST_FIELDS):
            if position >= len(block):
                break
            first = block[position]
            if first & _INDEXED or first & 0xE0 == _TABLE_SIZE_UPDATE:
                read_integer(7 if first & _INDEXED else 5)
                continue
            if not read_integer(6 if first & _ADD_TO_TABLE else 4):
                name_size = read_integer(7)
                position += name_size
            value_start, size = position, read_integer(7)
            position += size
            fewest_bytes = size * 8 // _LONGEST_CODE_BITS if block[value_start] & _HUFFMAN else size
            if position <= len(block) and (fewest_bytes if first & _ADD_TO_TABLE else size) > _TABLE_BYTES:
                kept += view[kept_to:value_start], _TOO_LONG_FOR_THE_TABLE if first & _ADD_TO_TABLE else b"\0"
                kept_to = position
    return b"".join([*kept, view[kept_to:]])


class RequestDecoder:
    """A block's meaning depends only on its bytes and the dynamic table.

    So a block that left the table as it was may be answered from the cache, until some other block changes the table.
    """

    def __init__(self, max_bytes: int) -> None:
        self._decoder = hpack.Decoder(max_header_list_size=max_bytes)
        self._known: dict[bytes, Request] = {}

    def decode(self, block: bytes) -> Request:
        if len(block) > _TABLE_BYTES:
            block = _without_long_values(block)
            if len(block) > self._decoder.max_header_list_size:
                raise Violation(Error.ENHANCE_YOUR_CALM, "the headers are too large")
        if (request := self._known.get(block)) is not None:
            return request
        table = self._table()
        try:
            request = _request(list(self._decoder.decode(block, raw=True)))
        except hpack.OversizedHeaderListError:
            raise Violation(Error.ENHANCE_YOUR_CALM, "the headers are too large") from None
        except hpack.HPACKError:
            raise Violation(Error.COMPRESSION, "the headers cannot be decoded") from None
        if self._table() != table or len(self._known) >= _CACHED_BLOCKS:
            self._known.clear()
        else:
            self._known[block] = request
        return request

    def _table(self) -> object:
        return self._decoder.header_table_size, tuple(self._decoder.header_table.dynamic_entries)


class Status(Enum):
    """Each way that a call can end: its gRPC code and message."""

    OK = 0, ""
    MALFORMED = 3, "malformed request"
    REQUEST_TOO_LARGE = 8, "the message is larger than --grpc-max-recv-msg-size"
    REPLY_TOO_LARGE = 8, "the reply is larger than --grpc-max-send-msg-size"
    HOLDING_TOO_MUCH = 8, "too many bytes are waiting on this connection"
    UNKNOWN_METHOD = 12, "unknown method"
    COMPRESSED = 12, "compressed messages are not supported"
    NOT_ONE_MESSAGE = 12, "this method takes exactly one message"
    TRUNCATED = 13, "the stream ended inside a message"
    NOT_GRPC = 13, "this port serves only gRPC"


def _encode(fields: list[tuple[str, str]]) -> bytes:
    """With no dynamic table, the same bytes are right on every connection, whatever the peer's settings."""
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    return encoder.encode([hpack.NeverIndexedHeaderTuple(*field) for field in fields], huffman=False)


def _opening(http_status: str) -> list[tuple[str, str]]:
    return [(":status", http_status), ("content-type", "application/grpc")]


RESPONSE = _encode(_opening("200"))


@cache
def trailers(status: Status, after_response: bool) -> bytes:
    code, message = status.value
    opening = [] if after_response else _opening("415" if status is Status.NOT_GRPC else "200")
    return _encode([*opening, ("grpc-status", str(code)), *([("grpc-message", message)] if message else [])])
