"""Reads and splices the gRPC request messages of the Open Inference Protocol."""

import struct
from functools import partial
from typing import Any

import epp
from epp.experimental import Limits, give_way
from epp.plugins.parsers import protobuf, punctuation
from epp.plugins.parsers.grpc_messages import open_message, splice_message
from epp.plugins.parsers.oip.payload import (
    MAX_NAME_LENGTH,
    MAX_RANK,
    MAX_TENSORS,
    SHARED_MEMORY,
    Reading,
    Tensor,
    first_raw_element,
)
from epp.plugins.parsers.oip.routes import Body
from epp.plugins.parsers.protobuf import VARINT, Field, tag

# ModelInferRequest. The other requests that name a model share its first two fields.
_MODEL, _VERSION, _PARAMETERS, _INPUTS, _RAW_CONTENTS = tag(1), tag(2), tag(4), tag(5), tag(7)
# InferInputTensor.
_NAME, _DATATYPE, _SHAPE, _ONE_DIMENSION, _CONTENTS = tag(1), tag(2), tag(3), tag(3, VARINT), tag(5)
# A map's entry, and InferParameter.
_KEY, _VALUE, _STRING_PARAMETER = tag(1), tag(2), tag(3)
# InferTensorContents, by field number.
_SIGNED, _FP32, _FP64, _BYTES = (2, 3), 6, 7, 8
_FLOATS = {_FP32: (struct.Struct("<f"), protobuf.FIXED32), _FP64: (struct.Struct("<d"), protobuf.FIXED64)}

_CONTINUATION_BYTES = bytes(range(0x80, 0x100))


def read(request: epp.Request, kind: Body, limits: Limits, reading: Reading) -> None:
    data, start = open_message(request, limits)
    message = _Message(data, reading)
    fields = message.fields(start, len(data))
    request.model, request.model_version = message.text(fields, _MODEL), message.text(fields, _VERSION)
    if kind is Body.TENSORS:
        message.read_inference(fields)
        reading.payload.set_to_one = partial(_set_to_one, limits)


def rename(request: epp.Request, name: str, version: str, limits: Limits) -> None:
    data, start = open_message(request, limits)
    new, replaced = protobuf.delimited(1, name.encode(errors="replace")), [_MODEL]
    if version != request.model_version:
        new += protobuf.delimited(2, version.encode(errors="replace"))
        replaced.append(_VERSION)
    fields = protobuf.fields(data, start, len(data), Reading(()).spend)
    spans = [slice(field.tag_start, field.stop) for field in fields if field.tag in replaced]
    # Of a repeated field the last counts, so the others can go.
    splice_message(request, data, start, [(span, new if span is spans[-1] else b"") for span in spans])


class _Message:
    def __init__(self, data: bytes, reading: Reading) -> None:
        self._data = data
        self._reading = reading

    def fields(self, start: int, stop: int, run_tag: int = 0) -> list[Field]:
        return protobuf.fields(self._data, start, stop, self._reading.spend, run_tag)

    def text(self, fields: list[Field], wanted: int) -> str:
        for field in reversed(fields):
            if field.tag == wanted:
                return self._data[field.start : field.stop].decode(errors="replace")
        return ""

    def read_inference(self, fields: list[Field]) -> None:
        payload = self._reading.payload
        inputs = [field for field in fields if field.tag == _INPUTS]
        if len(inputs) > MAX_TENSORS:
            raise punctuation.too_many_parts()
        view = memoryview(self._data)
        raw = [view[field.start : field.stop] for field in reversed(fields) if field.tag == _RAW_CONTENTS]
        payload.has_raw_contents = bool(raw)
        payload.tensors = [self._tensor(self.fields(field.start, field.stop), raw) for field in inputs]
        if raw:
            payload.fault = f"raw_input_contents has {len(raw)} more than there are inputs for"
        self._reading.parameters = self._parameters(fields)

    def _merged(self, fields: list[Field], wanted: int, run_tag: int = 0) -> list[Field]:
        """A message that is given in several pieces is read as one."""
        return [inner for f in fields if f.tag == wanted for inner in self.fields(f.start, f.stop, run_tag)]

    def _parameters(self, fields: list[Field]) -> dict[str, Any]:
        entries = [self.fields(field.start, field.stop) for field in fields if field.tag == _PARAMETERS]
        return {self.text(entry, _KEY): self._parameter(self._merged(entry, _VALUE)) for entry in entries}

    def _parameter(self, choices: list[Field]) -> Any:
        if choices and choices[-1].tag & 7 == VARINT:
            return protobuf.read_varint(self._data, choices[-1].start, choices[-1].stop)[0]
        return self.text(choices[-1:], _STRING_PARAMETER)

    def _tensor(self, fields: list[Field], raw: list[memoryview]) -> Tensor:
        """Takes its raw contents, if the request has any, off the end of `raw`."""
        reading = self._reading
        tensor = Tensor(self.text(fields, _NAME)[:MAX_NAME_LENGTH], self.text(fields, _DATATYPE)[:MAX_NAME_LENGTH])
        tensor.shape, last_dimension = self._shape(fields)
        contents = [field for field in self._merged(fields, _CONTENTS, tag(_BYTES)) if self._holds_elements(field)]
        if not contents and SHARED_MEMORY in self._parameters(fields):
            return tensor
        if not reading.payload.has_raw_contents:
            self._count_typed(tensor, contents)
            if reading.needs_first_element(tensor):
                reading.note_first_element(tensor, self._first_typed_element(contents[0]), last_dimension)
        elif not raw:
            tensor.fault = "has no entry in raw_input_contents"
        elif contents:
            raw.pop()
            tensor.fault = "has typed contents in a request with raw_input_contents"
        else:
            reading.count_raw(tensor, data := raw.pop())
            if reading.needs_first_element(tensor):
                reading.note_first_element(tensor, first_raw_element(tensor.datatype, data), last_dimension)
        return tensor

    def _shape(self, fields: list[Field]) -> tuple[tuple[int, ...] | None, slice]:
        sizes: list[int] = []
        last = slice(0, 0)
        for field in fields:
            position = field.start
            while field.tag in (_SHAPE, _ONE_DIMENSION) and position < field.stop:
                size, after = protobuf.read_varint(self._data, position, field.stop)
                sizes.append(size)
                if size >= 1 << 63 or len(sizes) > MAX_RANK:
                    return None, last
                last, position = slice(position, after), after
        give_way(8 * len(sizes))
        return tuple(sizes), last

    def _holds_elements(self, field: Field) -> bool:
        number, wire_type = divmod(field.tag, 8)
        if wire_type == protobuf.LENGTH_DELIMITED:
            return number == _BYTES or (number < _BYTES and field.stop > field.start)
        return number < _BYTES and wire_type == (_FLOATS[number][1] if number in _FLOATS else VARINT)

    def _count_typed(self, tensor: Tensor, contents: list[Field]) -> None:
        numbers = {field.tag >> 3 for field in contents}
        if len(numbers) > 1:
            tensor.fault = "has contents of more than one type"
        elif not numbers or (number := numbers.pop()) == _BYTES:
            tensor.elements = sum(field.repeats for field in contents)
        elif number in _FLOATS:
            size = _FLOATS[number][0].size
            if any((field.stop - field.start) % size for field in contents):
                raise protobuf.malformed()
            tensor.elements = sum(field.stop - field.start for field in contents) // size
        else:  # Each varint has exactly one byte below 0x80.
            pieces = (memoryview(self._data)[field.start : field.stop] for field in contents)
            tensor.elements = sum(len(punctuation.without(piece, _CONTINUATION_BYTES)) for piece in pieces)

    def _first_typed_element(self, field: Field) -> Any:
        number = field.tag >> 3
        if number == _BYTES:
            return self._data[field.start : field.stop]
        if number in _FLOATS:
            return _FLOATS[number][0].unpack_from(self._data, field.start)[0]
        value = protobuf.read_varint(self._data, field.start, field.stop)[0]
        if number == _SIGNED[0]:
            return (value + (1 << 31)) % (1 << 32) - (1 << 31)
        return value - (1 << 64) if number in _SIGNED and value >= 1 << 63 else value


def _set_to_one(limits: Limits, request: epp.Request, spans: list[slice]) -> None:
    """A padded varint leaves the lengths of the enclosing messages as they are."""
    splice_message(
        request, *open_message(request, limits), [(span, protobuf.varint(1, span.stop - span.start)) for span in spans]
    )
