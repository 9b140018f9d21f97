"""Rewrites a REST request that uses the binary tensor extension as plain JSON."""

import codecs
import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

import epp
from epp.experimental import Limits
from epp.plugins.parsers import rawjson
from epp.plugins.parsers.oip import elements, rest
from epp.plugins.parsers.oip.payload import Tensor
from epp.plugins.parsers.splicing import splice

_SIZE = "binary_data_size"
_TEXT_BYTES_AT_ONCE = 1 << 18


def convert(request: epp.Request, tensors: Sequence[Tensor], limits: Limits) -> None:
    """`tensors` are the request's, and have no faults. Every other byte of the JSON stays as it is."""
    head, tail = rest.split(request.body, request.headers, limits)
    allowance, edits = elements.Allowance(limits.body_bytes), list[tuple[slice, bytes]]()
    inputs = rawjson.members_of_each(head, dict(rawjson.members(head))["inputs"])
    for tensor, fields in zip(tensors, map(dict, inputs), strict=True):
        span = fields.get("parameters")
        parameters = dict(rawjson.members(head, span)) if span and head[span.start] == ord("{") else {}
        if span is None or _SIZE not in parameters:
            continue
        size = rawjson.scalar(head[parameters.pop(_SIZE)])
        data, tail = b"".join(allowance.gather(_array(tensor, tail[:size]))), tail[size:]
        others = msgspec.json.encode({name: msgspec.Raw(head[value]) for name, value in parameters.items()})
        if "data" in fields:  # It is null.
            edits += (span, others), (fields["data"], data)
        else:
            edits += (span, others + b',"data":'), (slice(span.stop, span.stop), data)
    request.body = splice(head, sorted(edits, key=lambda edit: edit[0].start))
    request.remove_header(rest.HEAD_LENGTH)
    request.remove_header("content-encoding")
    request.set_header("content-type", "application/json")


def _array(tensor: Tensor, raw: memoryview) -> Iterator[bytes]:
    yield b"["
    for index, values in enumerate(elements.unpack(tensor.datatype, raw)):
        if index:
            yield b","
        yield from _strings(tensor, values) if tensor.datatype == "BYTES" else [_numbers(values)]
    yield b"]"


def _numbers(values: Sequence[Any]) -> bytes:
    text = msgspec.json.encode(values)
    # msgspec writes NaN and the infinities as null. Python's own spellings keep them, for a server that reads those.
    return (json.dumps(values, separators=(",", ":")).encode() if b"null" in text else text)[1:-1]


def _strings(tensor: Tensor, strings: Sequence[bytes]) -> Iterator[bytes]:
    """Only the last string of a slice can be long, and it is escaped in parts."""
    *short, last = strings
    parts = (last[start : start + _TEXT_BYTES_AT_ONCE] for start in range(0, len(last), _TEXT_BYTES_AT_ONCE))
    try:
        yield msgspec.json.encode([*map(bytes.decode, short), ""])[1:-2]
        for text in codecs.iterdecode(parts, "utf-8"):
            yield msgspec.json.encode(text)[1:-1]
        yield b'"'
    except UnicodeDecodeError:
        raise epp.Reject(
            f"input {tensor.name!r} has bytes that are not UTF-8, and its model's server takes only JSON over REST: "
            "use gRPC, or encode them as text"
        ) from None
