"""The protobuf wire format, walked in place: a message's fields are found, and their data is never copied."""

from collections.abc import Callable
from typing import NamedTuple

import epp

VARINT, FIXED64, LENGTH_DELIMITED, FIXED32 = 0, 1, 2, 5
STRINGS_AT_ONCE = 4096

_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}
_FIELDS_AT_ONCE = 256
_STEPS_PER_FIELD = 16


class Field(NamedTuple):
    tag: int
    start: int
    """Of the value, after any length."""
    stop: int
    tag_start: int
    repeats: int
    """How many fields of a run this one stands for."""


def tag(number: int, wire_type: int = LENGTH_DELIMITED) -> int:
    return number << 3 | wire_type


def malformed() -> epp.Reject:
    return epp.Reject("the gRPC message is not valid protobuf")


def read_varint(data: bytes, position: int, stop: int) -> tuple[int, int]:
    """The value, and the position after it."""
    value = 0
    for index in range(position, min(position + 10, stop)):
        value |= (data[index] & 0x7F) << 7 * (index - position)
        if data[index] < 0x80:
            return value & 0xFFFF_FFFF_FFFF_FFFF, index + 1
    raise malformed()


def varint(value: int, width: int = 1) -> bytes:
    """Padded to `width` bytes, which every protobuf reader accepts."""
    width = max(width, -(-value.bit_length() // 7))
    return bytes((value >> 7 * index) & 0x7F | (0x80 if index < width - 1 else 0) for index in range(width))


def delimited(number: int, value: bytes) -> bytes:
    return varint(tag(number)) + varint(len(value)) + value


def fields(data: bytes, position: int, stop: int, spend: Callable[[int], None], run_tag: int = 0) -> list[Field]:
    """`spend` is told of the work as it is done, and may raise to end it.

    Of a run of strings with the one-byte `run_tag`, one field stands for thousands.
    """
    found = []
    while position < stop:
        tag_start, field_tag = position, data[position]
        if field_tag < 0x80:
            position += 1
        else:
            field_tag, position = read_varint(data, position, stop)
        wire_type = field_tag & 7
        if wire_type == LENGTH_DELIMITED:
            if position < stop and data[position] < 0x80:
                length, position = data[position], position + 1
            else:
                length, position = read_varint(data, position, stop)
            end = position + length
        elif wire_type == VARINT:
            end = read_varint(data, position, stop)[1]
        elif wire_type in _FIXED_SIZES:
            end = position + _FIXED_SIZES[wire_type]
        else:
            raise malformed()
        if end > stop or not 8 <= field_tag < 1 << 32:
            raise malformed()
        after, skipped = end, 0
        if field_tag == run_tag:
            after, skipped = _skip_run(data, end, stop, run_tag)
            spend(skipped)
        found.append(Field(field_tag, position, end, tag_start, 1 + skipped))
        position = after
        if len(found) % _FIELDS_AT_ONCE == 0:
            spend(_FIELDS_AT_ONCE * _STEPS_PER_FIELD)
    spend((len(found) % _FIELDS_AT_ONCE + 1) * _STEPS_PER_FIELD)
    return found


def _skip_run(data: bytes, position: int, stop: int, run_tag: int) -> tuple[int, int]:
    """Passes strings whose length takes one byte or two. Returns where they end, and how many they were."""
    count, last_start = 0, stop - 3
    while position <= last_start and data[position] == run_tag and count < STRINGS_AT_ONCE:
        length = data[position + 1]
        if length < 0x80:
            position += 2 + length
        elif data[position + 2] < 0x80:
            position += 3 + (length & 0x7F) + (data[position + 2] << 7)
        else:
            break
        count += 1
    if position > stop:
        raise malformed()
    return position, count
