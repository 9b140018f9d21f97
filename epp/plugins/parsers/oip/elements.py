"""Turns the raw layout of a tensor into values and back, a few thousand at a time."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import epp
from epp.experimental import give_way
from epp.plugins.parsers.oip.payload import DATATYPES

_AT_ONCE = 2048
_STRING_BYTES_AT_ONCE = 1 << 18
_STEPS_PER_ELEMENT = 2
_LENGTH = struct.Struct("<I")
_FORMATS = {
    "BOOL": "?",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}


def unpack(datatype: str, raw: memoryview) -> Iterator[Sequence[Any]]:
    """`raw` has been counted, so it holds whole elements. It gives way between slices."""
    for values in _strings(raw) if datatype == "BYTES" else _numbers(datatype, raw):
        yield values
        give_way(_STEPS_PER_ELEMENT * len(values))


def pack(datatype: str, values: Sequence[Any]) -> bytes:
    """Raises `struct.error` or KeyError if the values are not of that datatype."""
    if datatype == "BYTES":
        return b"".join([_LENGTH.pack(len(string)) + string for string in values])
    return struct.pack(f"<{len(values)}{_FORMATS[datatype]}", *values)


class Allowance:
    """Counts the bytes of a converted request as they are made, against the body limit and the memory budget."""

    def __init__(self, limit: int) -> None:
        self._limit, self._used = limit, 0

    def gather(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            self._used += len(piece)
            if self._used > self._limit:
                raise epp.Reject(f"converted for its server, the request passes the limit of {self._limit} bytes", 413)
            give_way(len(piece) // 256, len(piece))
            yield piece


def _numbers(datatype: str, raw: memoryview) -> Iterator[Sequence[Any]]:
    size = DATATYPES[datatype]
    for start in range(0, len(raw), _AT_ONCE * size):
        piece = raw[start : start + _AT_ONCE * size]
        count = len(piece) // size
        if datatype == "BF16":  # It is the upper half of an FP32.
            wide = bytearray(4 * count)
            wide[2::4], wide[3::4] = piece[0::2], piece[1::2]
            yield struct.unpack(f"<{count}f", wide)
        else:
            yield struct.unpack(f"<{count}{_FORMATS[datatype]}", piece)


def _strings(raw: memoryview) -> Iterator[Sequence[bytes]]:
    position = 0
    while position < len(raw):
        strings: list[bytes] = []
        stop = min(len(raw), position + _STRING_BYTES_AT_ONCE)
        while position < stop and len(strings) < _AT_ONCE:
            start = position + _LENGTH.size
            position = start + _LENGTH.unpack_from(raw, position)[0]
            strings.append(bytes(raw[start:position]))
        yield strings
