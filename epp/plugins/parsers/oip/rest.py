"""Reads the body of an inference request over REST."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import msgspec

import epp
from epp.experimental import Limits, give_way
from epp.plugins.parsers import compression, punctuation, rawjson
from epp.plugins.parsers.oip.arrays import Outline, first_scalar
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
from epp.plugins.parsers.splicing import splice

HEAD_LENGTH = "inference-header-content-length"

_STEPS_PER_KEY = 32
_STEPS_PER_TENSOR = 64
_SHAPE = re.compile(rb"\[\s*+(?:(?:\d{1,18}\s*+,\s*+){0,%d}(\d{1,18})\s*+)?\]" % (MAX_RANK - 1))
_WIDE_OPENING = re.compile(rb'[\0\s\xfe\xff]*+\{[\0\s]++"')
_decode_shape = msgspec.json.Decoder(tuple[int, ...]).decode


def read(request: epp.Request, kind: Body, limits: Limits, reading: Reading) -> None:
    needs_json = kind is not Body.ANYTHING and (request.method == "POST" or bool(request.body))
    try:
        head, tail = split(request.body, request.headers, limits)
        # A length of 0 means bare tensor bytes to Triton, and nothing to the servers that would read JSON here.
        needs_json = needs_json and request.headers.get(HEAD_LENGTH) != "0"
        # TorchServe ignores that header, and a Python handler reads UTF-16, so neither may hide JSON from us.
        needs_json = needs_json or bool(tail) or _is_wide_object(head)
        if not needs_json and not head.startswith((b"{", b" ", b"\t", b"\r", b"\n", b"\xef")):
            return
        _BodyReader(head, tail, limits, reading).read(kind)
    except (rawjson.NotJson, compression.Corrupt):
        if needs_json:
            raise
        return
    reading.payload.set_to_one = partial(_set_to_one, limits)
    _offer_fields(request, limits)


class _BodyReader:
    def __init__(self, head: bytes, tail: memoryview, limits: Limits, reading: Reading) -> None:
        self._outline = Outline(head, limits.json_depth)
        self._text = self._outline.text
        self._tail = tail
        self._reading = reading
        try:
            self._top = rawjson.members(self._text, max_depth=limits.json_depth)
        except rawjson.NotJson:
            if self._text is not head:
                rawjson.members(head)  # For an error that gives the place in what the client sent.
            raise
        punctuation.check_depth(self._text, limits.json_depth)

    def read(self, kind: Body) -> None:
        payload = self._reading.payload
        # A handler's own format may repeat keys, so long as that hides no tensors.
        lenient = kind is Body.ANYTHING and sum(name == "inputs" for name, _ in self._top) < 2
        fields = dict(self._top) if lenient else self._unique(self._top)
        inputs = self._inputs(fields.get("inputs"), kind is Body.TENSORS)
        parameters = self._object(fields.get("parameters"))
        if inputs is not None:
            payload.tensors = [self._tensor(self._unique(members)) for members in inputs]
            if self._tail and not payload.fault:
                payload.fault = f"the body has {len(self._tail)} bytes of binary data that no input accounts for"
        elif kind is Body.JSON:
            parameters |= fields  # The flat form takes an input or a parameter in either place.
            for name in parameters.keys() & self._reading.wanted:
                self._reading.first_elements[name] = _element(first_scalar(self._text, parameters[name]))
        for name in ("sequence_id", "sequence_start", "sequence_end"):
            if name in parameters:
                self._reading.parameters[name] = self._scalar(parameters[name])

    def _inputs(self, span: slice | None, required: bool) -> list[list[rawjson.Member]] | None:
        """Other formats use the name `inputs` too. Outside an infer route, a datatype marks it as tensors."""
        if span is None:
            return None
        if not required and not any(mark in self._text[span] for mark in (b'"datatype"', b"\\u00")):
            return None
        try:
            inputs = rawjson.members_of_each(self._text, span)
        except rawjson.NotJson:
            if required:
                self._reading.payload.fault = "'inputs' must be a list of tensors"
            return None
        if not required and not any(name == "datatype" for members in inputs for name, _ in members):
            return None
        if len(inputs) > MAX_TENSORS:
            raise punctuation.too_many_parts()
        return inputs

    def _tensor(self, fields: dict[str, slice]) -> Tensor:
        give_way(_STEPS_PER_TENSOR)
        reading, text = self._reading, self._text
        tensor = Tensor(self._name(fields.get("name")), self._name(fields.get("datatype")))
        last_dimension = slice(0, 0)
        if (span := fields.get("shape")) and (shape := _SHAPE.fullmatch(text, span.start, span.stop)):
            tensor.shape, last_dimension = _decode_shape(shape[0]), slice(*shape.span(1))
        parameters, data = self._object(fields.get("parameters")), fields.get("data")
        if data is not None and text[data.start] == ord("n"):
            data = None
        first: Callable[[], Any] | None = None
        if "binary_data_size" in parameters:
            reading.payload.has_raw_contents = True
            raw = self._take_binary(tensor, self._scalar(parameters["binary_data_size"]), data is not None)
            first = partial(first_raw_element, tensor.datatype, raw)
        elif data is None:
            tensor.fault = "" if SHARED_MEMORY in parameters else "has no data"
        elif text[data.start] != ord("["):
            tensor.fault = "has data that is not a JSON array"
        else:
            tensor.elements, nesting = self._outline.count(data, reading.spend)
            tensor.nested, tensor.fault = len(nesting or ()) != 1, _nesting_fault(nesting, tensor)
            first = partial(self._first_element, data)
        if first is not None and reading.needs_first_element(tensor):
            reading.note_first_element(tensor, first(), self._outline.in_original(last_dimension))
        return tensor

    def _take_binary(self, tensor: Tensor, size: object, has_json_data: bool) -> memoryview:
        if type(size) is not int or not 0 <= size <= len(self._tail):
            left, self._tail = len(self._tail), self._tail[:0]
            tensor.fault = f"has a binary_data_size that does not fit the {left} bytes of binary data left for it"
            return self._tail
        raw, self._tail = self._tail[:size], self._tail[size:]
        if has_json_data:
            tensor.fault = "has both JSON data and binary data"
        else:
            self._reading.count_raw(tensor, raw)
        return raw

    def _first_element(self, data: slice) -> Any:
        return _element(self._outline.first_scalar(data))

    def _object(self, span: slice | None) -> dict[str, slice]:
        if span is None or self._text[span.start] != ord("{"):
            return {}
        members = rawjson.members(self._text, span)
        self._reading.spend(_STEPS_PER_KEY * len(members))
        return self._unique(members)

    def _unique(self, members: list[rawjson.Member]) -> dict[str, slice]:
        """Triton takes the first of a repeated key and Python servers the last, so no check could hold for both."""
        fields = dict(members)
        if len(fields) < len(members):
            name = Counter(name for name, _ in members).most_common(1)[0][0]
            self._reading.payload.fault = f"the key {name[:MAX_NAME_LENGTH]!r} is repeated in one object"
        return fields

    def _scalar(self, span: slice) -> Any:
        return rawjson.scalar(self._text[span])

    def _name(self, span: slice | None) -> str:
        value = self._scalar(span) if span else None
        return value[:MAX_NAME_LENGTH] if isinstance(value, str) else ""


def _is_wide_object(text: bytes) -> bool:
    encoding = json.detect_encoding(text)
    return not encoding.startswith("utf-8") and _WIDE_OPENING.match(text) is not None


def _nesting_fault(nesting: tuple[int, ...] | None, tensor: Tensor) -> str:
    """A server that builds an array from nested data takes its dimensions from the nesting, and not from `shape`."""
    if nesting is None:
        return "has ragged data: the arrays at each level must all have the same length"
    shape = tensor.shape or ()
    if len(nesting) == len(shape) and nesting != shape and 0 < math.prod(shape) == tensor.elements:
        return f"has shape {list(shape)}, but its data is nested as {list(nesting)}"
    return ""


def _element(text: bytes) -> Any:
    value = rawjson.scalar(text)
    return value.encode() if isinstance(value, str) else value


def _is_compressed(body: bytes, headers: Mapping[str, str]) -> bool:
    return "content-encoding" in headers and compression.is_compressed(body, headers["content-encoding"])


def _content(body: bytes, headers: Mapping[str, str], limits: Limits) -> bytes:
    return compression.inflate(body, limits.inflated_bytes) if _is_compressed(body, headers) else body


def split(body: bytes, headers: Mapping[str, str], limits: Limits) -> tuple[bytes, memoryview]:
    """The JSON, and the binary tensors after it. Their boundary is counted in inflated bytes."""
    content, stated = _content(body, headers, limits), headers.get(HEAD_LENGTH, "0")
    if not (stated.isascii() and stated.isdecimal() and len(stated) < 20):
        raise epp.Reject("Inference-Header-Content-Length must be a number of bytes")
    if int(stated) > len(content):
        raise epp.Reject(f"Inference-Header-Content-Length is {stated}, but the body has only {len(content)} bytes")
    length = int(stated) or len(content)
    return content[:length], memoryview(content)[length:]


def _set_to_one(limits: Limits, request: epp.Request, spans: list[slice]) -> None:
    """Spaces make up the length, so that no header has to change: the gateway may have sent them on already."""
    body = request.body
    edits = [(span, b"1".ljust(span.stop - span.start)) for span in spans]
    content = splice(_content(body, request.headers, limits), edits)
    request.body = compression.compress_like(body, content) if _is_compressed(body, request.headers) else content
    _offer_fields(request, limits)


def _offer_fields(request: epp.Request, limits: Limits) -> None:
    request.raw_fields = _LazyFields(request.body, request.headers, limits)


class _LazyFields(Mapping[str, msgspec.Raw]):
    """Few plugins ask for a tensor request's fields, and finding them means crossing all of its data."""

    def __init__(self, body: bytes, headers: Mapping[str, str], limits: Limits) -> None:
        self._source = body, headers, limits

    @cached_property
    def _fields(self) -> rawjson.Fields:
        return rawjson.read_object(split(*self._source)[0], self._source[2].json_depth)

    def __getitem__(self, name: str) -> msgspec.Raw:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)
