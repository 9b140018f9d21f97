"""Learns the structure of JSON text from its punctuation, with bulk operations on bytes and no values built."""

from collections.abc import Iterator
from itertools import accumulate

import epp
from epp.experimental import give_way

MAX_STEPS = 1 << 20
"""Bounds each loop that takes a step per part of a request, and so the CPU time that one request can take."""

_SLICE_BYTES = 1 << 16
_BYTES_A_STEP = 256
_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_BRACKETS_AS_STEPS = bytes.maketrans(b"[]", b"\x01\xff")


def all_but(kept: bytes) -> bytes:
    """The bytes for `translate` to delete."""
    return bytes(range(256)).translate(None, kept)


_NOT_NESTING = all_but(b'[]{}"')


def too_many_parts() -> epp.Reject:
    return epp.Reject("the request has too many separate parts to be read", 413)


def passed_over(size: int) -> None:
    """After a bulk operation on so many bytes."""
    give_way(size // _BYTES_A_STEP)


def without(text: bytes | memoryview, deleted: bytes) -> bytes:
    """In slices, since fresh memory for a copy of a long text costs about as much as reading it."""
    return b"".join([piece.translate(None, deleted) for piece in _slices(text)])


def replaced(text: bytes, old: bytes, new: bytes) -> bytes:
    """As `bytes.replace`, which takes long where there is much to replace."""
    if len(text) <= _SLICE_BYTES:
        return text.replace(old, new)
    pieces, carried = [], b""
    for piece in _slices(text):
        parts = (carried + piece).split(old)
        cut = max(0, len(parts[-1]) - len(old) + 1)  # A match may start in the last few bytes.
        parts[-1], carried = parts[-1][:cut], parts[-1][cut:]
        pieces.append(new.join(parts))
        give_way(len(parts) // 8)
    return b"".join([*pieces, carried])


def outside_strings(text: bytes, deleted: bytes, stand_in: bytes = b"") -> bytes:
    """Valid JSON without the bytes in `deleted`, which must spare the quote, and with `stand_in` for each string."""
    if b'"' not in text:
        return without(text, deleted)
    if b"\\" in text:
        text = replaced(replaced(text, b"\\\\", b""), b'\\"', b"")
    return b"".join(_between_quotes(without(text, deleted), stand_in))


def _slices(text: bytes | memoryview) -> Iterator[bytes]:
    for start in range(0, len(text), _SLICE_BYTES):
        yield (piece := bytes(text[start : start + _SLICE_BYTES]))
        passed_over(len(piece))


def _between_quotes(text: bytes, stand_in: bytes) -> Iterator[bytes]:
    inside = 0
    for piece in _slices(text):
        parts = (piece if stand_in else piece.replace(b'""', b"")).split(b'"')
        yield stand_in.join(parts[inside::2])
        inside = (inside + len(parts) - 1) % 2
        if inside and len(parts) > 1:
            yield stand_in
        give_way(len(parts) // 8)


def check_depth(text: bytes, limit: int) -> None:
    """Refuses valid JSON whose arrays and objects nest more than `limit` deep."""
    if not could_nest_beyond(text, limit):
        return
    brackets = outside_strings(text, _NOT_NESTING)
    if brackets.count(b"{") > MAX_STEPS // 2:
        raise too_many_parts()
    if _depth(brackets.translate(_BRACES_AS_BRACKETS)) > limit:
        raise too_deep(limit)


def could_nest_beyond(text: bytes, limit: int) -> bool:
    return len(text) > 2 * limit and more_than(limit, text, b"[", b"{")


def too_deep(limit: int) -> epp.Reject:
    return epp.Reject(f"the request body is nested too deeply: the limit is {limit} levels")


def more_than(limit: int, text: bytes, *marks: bytes) -> bool:
    """Of the one-byte `marks` together. Several times as fast as `count`, which does not use memchr."""
    if len(text) <= limit:
        return False
    found = 0
    for mark in marks:
        found += len(text) - len(text.replace(mark, b"", limit + 1))
    return found > limit


def _depth(brackets: bytes) -> int:
    peeled = 0
    while brackets:  # Taking off the innermost pairs costs one level, and most of any ordinary text.
        size, brackets, peeled = len(brackets), replaced(brackets, b"[]", b""), peeled + 1
        if len(brackets) > size * 0.8:
            break
    if len(brackets) > MAX_STEPS:
        raise too_many_parts()
    depth = deepest = 0
    steps = memoryview(brackets.translate(_BRACKETS_AS_STEPS)).cast("b")
    for start in range(0, len(steps), _SLICE_BYTES // 4):
        depths = list(accumulate(steps[start : start + _SLICE_BYTES // 4], initial=depth))
        depth, deepest = depths[-1], max(deepest, max(depths))
        give_way(len(depths) // 4)
    return peeled + deepest
