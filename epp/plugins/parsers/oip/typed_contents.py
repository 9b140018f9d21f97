"""Converts a gRPC request's raw contents to typed contents, and its response's typed contents back to raw."""

import struct
from collections.abc import Generator, Sequence

from google.protobuf.message import DecodeError

import epp
from epp.experimental import GRPC_PREFIX, Limits, ResponseFilter, give_way
from epp.plugins.parsers import protobuf
from epp.plugins.parsers.grpc_messages import framed, open_message
from epp.plugins.parsers.oip import elements
from epp.plugins.parsers.oip.messages import Contents
from epp.plugins.parsers.oip.payload import Tensor
from epp.plugins.parsers.protobuf import LENGTH_DELIMITED, VARINT, delimited, tag, varint

# ModelInferRequest and ModelInferResponse, their tensors, and InferTensorContents.
_TENSORS, _RAW_INPUTS, _RAW_OUTPUTS = 5, 7, 6
_DATATYPE, _CONTENTS = 2, 5
_FLOATS, _STRINGS = (6, 7), 8

_WIDENED = {"FP16": "FP32", "BF16": "FP32"}
"""The protocol has no typed contents for these. Each of their values is exact in the wider type."""
_FIELD_OF = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))
_PACKED_BYTES_AT_ONCE = 1 << 14


def convert(request: epp.Request, tensors: Sequence[Tensor], limits: Limits) -> None:
    """`tensors` are the request's, and have no faults. Every other field stays as it is."""
    data, start = open_message(request, limits)
    view, fields = memoryview(data), protobuf.fields(data, start, len(data), give_way)
    raw = (view[field.start : field.stop] for field in fields if field.tag == tag(_RAW_INPUTS))
    allowance, remaining = elements.Allowance(limits.body_bytes), iter(tensors)
    pieces: list[bytes | memoryview] = []
    for field in fields:
        if field.tag == tag(_TENSORS) and (tensor := next(remaining)).elements is not None:
            datatype = _WIDENED.get(tensor.datatype, tensor.datatype)
            slices = (Contents(**{_FIELD_OF[datatype]: each}) for each in elements.unpack(tensor.datatype, next(raw)))
            # Protobuf joins the parts of a repeated field, and of any other field takes the last.
            contents = _field(_CONTENTS, list(allowance.gather(each.SerializeToString() for each in slices)))
            widened = delimited(_DATATYPE, datatype.encode()) if datatype != tensor.datatype else b""
            pieces += _field(_TENSORS, [view[field.start : field.stop], widened, *contents])
        elif field.tag != tag(_RAW_INPUTS):
            pieces.append(view[field.tag_start : field.stop])
    request.body = b"".join([GRPC_PREFIX.pack(False, sum(map(len, pieces))), *pieces])


def _field(number: int, pieces: Sequence[bytes | memoryview]) -> list[bytes | memoryview]:
    return [varint(tag(number)) + varint(sum(map(len, pieces))), *pieces]


class _LeftAlone(Exception):
    """The response needs no conversion, or cannot have one."""


class RawOutputs:
    """A response filter for a client that sent raw contents, and so may read no others.

    A message starts with its length, so nothing can leave before all of it is here. Each chunk is still converted as
    it arrives, by generators that yield when they run out of bytes, so that no one step takes long.
    """

    def __init__(self, limits: Limits, then: ResponseFilter | None) -> None:
        self._limit, self._then = limits.body_bytes, then
        self._received, self._position = bytearray(), 0
        self._conversion: Generator[None, None, bytes] | None = self._message()

    def feed(self, chunk: bytes, last: bool) -> bytes:
        if self._conversion is not None:
            self._received += chunk
            try:
                next(self._conversion)
                if not last:
                    return b""
                chunk = bytes(self._received)
            except StopIteration as done:
                chunk = done.value + self._received[self._position :]
            except (_LeftAlone, epp.Reject, DecodeError, struct.error, KeyError):
                chunk = bytes(self._received)
            self._conversion, self._received = None, bytearray()
        return chunk if self._then is None else self._then.feed(chunk, last)

    def _message(self) -> Generator[None, None, bytes]:
        compressed, length = GRPC_PREFIX.unpack((yield from self._take(GRPC_PREFIX.size)))
        if compressed or length > self._limit:
            raise _LeftAlone
        stop, kept = self._position + length, list[bytes]()
        raw: list[bytes | memoryview] = []
        while self._position < stop:
            field_tag, size, header = yield from self._header()
            if field_tag == tag(_RAW_OUTPUTS):
                raise _LeftAlone
            if field_tag == tag(_TENSORS):
                description, data = yield from self._output(self._position + size)
                kept.append(delimited(_TENSORS, description))
                raw += _field(_RAW_OUTPUTS, data)
            else:
                kept.append(header + (yield from self._take(size)))
        return framed(b"".join([*kept, *raw]))

    def _output(self, stop: int) -> Generator[None, None, tuple[bytes, list[bytes]]]:
        """Returns the tensor without its contents, and those in the raw layout."""
        kept, datatype, data = list[bytes](), "", []
        while self._position < stop:
            field_tag, size, header = yield from self._header()
            if field_tag == tag(_CONTENTS):
                data += yield from self._contents(self._position + size, datatype)
            else:
                kept += header, (yield from self._take(size))
                if field_tag == tag(_DATATYPE):
                    datatype = kept[-1].decode(errors="replace")
        return b"".join(kept), data

    def _contents(self, stop: int, datatype: str) -> Generator[None, None, list[bytes]]:
        name, data = _FIELD_OF[datatype], []
        number = Contents.DESCRIPTOR.fields_by_name[name].number
        while self._position < stop:
            field_tag, size, _ = yield from self._header()
            if field_tag != tag(number):
                raise _LeftAlone
            if number == _STRINGS:
                data.append(elements.pack(datatype, [(yield from self._take(size))]))
                continue
            end = self._position + size
            while self._position < end:
                packed = yield from self._take(min(_PACKED_BYTES_AT_ONCE, end - self._position))
                while number not in _FLOATS and packed[-1] in _CONTINUATION_BYTES and self._position < end:
                    packed += yield from self._take(1)  # The rest of a varint.
                data.append(elements.pack(datatype, getattr(Contents.FromString(delimited(number, packed)), name)))
        return data

    def _header(self) -> Generator[None, None, tuple[int, int, bytes]]:
        """A field's tag, how many of its bytes are still to come, and those that have come."""
        start = self._position
        field_tag = yield from self._varint()
        if field_tag & 7 not in (VARINT, LENGTH_DELIMITED):
            raise _LeftAlone
        value = yield from self._varint()
        return field_tag, 0 if field_tag & 7 == VARINT else value, bytes(self._received[start : self._position])

    def _varint(self) -> Generator[None, None, int]:
        encoded = yield from self._take(1)
        while encoded[-1] in _CONTINUATION_BYTES and len(encoded) < 10:
            encoded += yield from self._take(1)
        return protobuf.read_varint(encoded, 0, len(encoded))[0]

    def _take(self, size: int) -> Generator[None, None, bytes]:
        while len(self._received) < self._position + size:
            yield
        self._position += size
        return bytes(self._received[self._position - size : self._position])
