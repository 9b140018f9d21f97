"""What an inference request says of its tensors, in the same terms for REST and gRPC."""

import struct
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import epp
from epp.experimental import give_way
from epp.plugins.parsers.protobuf import STRINGS_AT_ONCE
from epp.plugins.parsers.punctuation import MAX_STEPS, too_many_parts

MAX_RANK = 64
MAX_TENSORS = 2048
MAX_NAME_LENGTH = 256

DATATYPES = {
    **dict.fromkeys(("BOOL", "INT8", "UINT8"), 1),
    **dict.fromkeys(("INT16", "UINT16", "FP16", "BF16"), 2),
    **dict.fromkeys(("INT32", "UINT32", "FP32"), 4),
    **dict.fromkeys(("INT64", "UINT64", "FP64"), 8),
    "BYTES": 0,
}
"""Each with the size of an element, where that is fixed."""

SHARED_MEMORY = "shared_memory_region"

_FLOAT_FORMATS = {"FP16": "<e", "FP32": "<f", "FP64": "<d"}
_read_length = struct.Struct("<I").unpack_from


@dataclass(slots=True)
class Tensor:
    name: str = ""
    datatype: str = ""
    shape: tuple[int, ...] | None = None
    """None if it is not a list of sizes."""
    elements: int | None = None
    """None if the data is in shared memory, or cannot be counted."""
    nested: bool = False
    length_as_shape: slice | None = None
    """Where the last dimension is written, if the data is one string and that dimension is its length."""
    fault: str = ""

    def may_have_length_as_shape(self) -> bool:
        shape = self.shape
        if self.datatype != "BYTES" or self.elements != 1 or not shape or shape[-1] == 1:
            return False
        return all(size == 1 for size in shape[:-1])

    def ends_in_length_of(self, string: bytes) -> bool:
        """Clients count bytes, characters or UTF-16 units, as their language does."""
        assert self.shape
        if self.shape[-1] == len(string):
            return True
        text = string.decode(errors="replace")
        return self.shape[-1] in (len(text), len(text.encode("utf-16-le")) // 2)


@dataclass(slots=True)
class Payload:
    """It lives as long as the request, and so holds no tensor data."""

    tensors: list[Tensor] | None = None
    """None for a body in some other format."""
    fault: str = ""
    set_to_one: Callable[[epp.Request, list[slice]], None] | None = None
    """Overwrites dimensions in the request's body, and moves no other byte."""
    has_raw_contents: bool = False
    """Whether any tensor is in the raw layout: gRPC's raw contents, or REST's binary extension."""


PAYLOAD: epp.Slot[Payload] = epp.Slot()
"""Set on every request that runs a model."""
WANTS_RAW_OUTPUTS: epp.Slot[bool] = epp.Slot()
"""Set on a gRPC request whose raw contents were converted, so that its response is converted back."""


@dataclass(slots=True)
class Reading:
    """One pass over a request: its payload, and the few values that routing needs."""

    wanted: Collection[str]
    """The tensors whose first element is needed."""
    payload: Payload = field(default_factory=Payload)
    first_elements: dict[str, Any] = field(default_factory=dict)
    """A string is given as bytes."""
    parameters: dict[str, Any] = field(default_factory=dict)
    steps_left: int = MAX_STEPS

    def spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise too_many_parts()
        give_way(steps)

    def needs_first_element(self, tensor: Tensor) -> bool:
        return bool(tensor.elements) and (tensor.name in self.wanted or tensor.may_have_length_as_shape())

    def note_first_element(self, tensor: Tensor, value: Any, last_dimension: slice) -> None:
        if tensor.name in self.wanted:
            self.first_elements[tensor.name] = value
        if isinstance(value, bytes) and tensor.may_have_length_as_shape() and tensor.ends_in_length_of(value):
            tensor.length_as_shape = last_dimension

    def count_raw(self, tensor: Tensor, data: memoryview) -> None:
        """For the layout of REST's binary extension, which gRPC's raw contents share."""
        size = DATATYPES.get(tensor.datatype)
        if size == 0:
            self._count_raw_strings(tensor, data)
        elif size and len(data) % size:
            tensor.fault = f"has {len(data)} bytes of data, but each {tensor.datatype} element takes {size}"
        elif size:
            tensor.elements = len(data) // size

    def _count_raw_strings(self, tensor: Tensor, data: memoryview) -> None:
        position, count, last_start = 0, 0, len(data) - 4
        while position <= last_start:
            counted, most = count, count + STRINGS_AT_ONCE
            while position <= last_start and count < most:
                position += 4 + _read_length(data, position)[0]
                count += 1
            self.spend(count - counted)
        if position == len(data):
            tensor.elements = count
        else:
            tensor.fault = "has raw BYTES data that is not a series of 4-byte lengths, each followed by its string"


def first_raw_element(datatype: str, data: memoryview) -> Any:
    if datatype == "BYTES":
        return bytes(data[4 : 4 + _read_length(data)[0]])
    if datatype in _FLOAT_FORMATS:
        return struct.unpack_from(_FLOAT_FORMATS[datatype], data)[0]
    return int.from_bytes(data[: DATATYPES[datatype]], "little", signed=datatype.startswith("INT"))
