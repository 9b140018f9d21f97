"""Replaces parts of a body, in any format, and copies the rest as it is."""

from collections.abc import Iterable


def splice(data: bytes, edits: Iterable[tuple[slice, bytes]]) -> bytes:
    """`edits` are in order, and do not overlap."""
    view, position = memoryview(data), 0
    pieces: list[bytes | memoryview] = []
    for span, replacement in edits:
        pieces += view[position : span.start], replacement
        position = span.stop
    return b"".join([*pieces, view[position:]])
