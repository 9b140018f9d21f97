"""Counts the elements of JSON arrays without building them."""

import re
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from epp.experimental import give_way
from epp.plugins.parsers import punctuation
from epp.plugins.parsers.oip.payload import MAX_TENSORS
from epp.plugins.parsers.splicing import splice

LONG_ARRAY_BYTES = 4096

_STEPS_PER_OBJECT = 8
_MAX_LEVELS = 1024
"""Deeper arrays count as ragged. The depth limit, which is checked later, is normally far lower."""
_WHITESPACE = b" \t\r\n"
_NOT_PUNCTUATION = punctuation.all_but(b'[]{},"')
_SCALAR_CHARACTERS = b"0123456789+-.eE" + b"true false null NaN Infinity" + _WHITESPACE
_DATA_KEY = b'"data"'
_ARRAY_VALUE = re.compile(rb"\s*+:\s*+(?=\[)")
_BRACE = re.compile(rb"[{}]")
_FIRST_SCALAR = re.compile(rb'[\s\[]*+("(?:[^"\\]++|\\.)*+"|[^\s,\]]*+)')


class Count(NamedTuple):
    elements: int
    nesting: tuple[int, ...] | None
    """The length of the arrays at each level, outermost first. None if they are ragged."""


def count(array: bytes, spend: Callable[[int], None]) -> Count:
    """Over all levels of a valid JSON array. An object is one element."""
    marks = punctuation.outside_strings(array, _NOT_PUNCTUATION)
    if b"{" in marks:
        spend(_STEPS_PER_OBJECT * marks.count(b"{"))
        marks = _without_objects(marks)
    return _count(array, marks, marks.count(b","))


def first_scalar(text: bytes, span: slice) -> bytes:
    match = _FIRST_SCALAR.match(text, span.start, span.stop)
    assert match is not None
    return match[1]


def _count(array: bytes | memoryview, marks: bytes, commas: int) -> Count:
    """Each comma adds an element, and each empty array stands where an element would."""
    nested = len(marks) - commas > 2
    empty = 0
    if (not commas or nested) and b"[]" in marks:  # Punctuation alone does not tell `[]` from `[1]`.
        empty = _without_objects(punctuation.outside_strings(bytes(array), _WHITESPACE, b"0"), b"0").count(b"[]")
    elements = commas + 1 - empty
    nesting = _nesting(marks) if nested else (commas + 1,)
    if nesting is None or not empty:
        return Count(elements, nesting)
    return Count(elements, None if elements else (*nesting[:-1], 0))


def _nesting(marks: bytes) -> tuple[int, ...] | None:
    """Works outwards from the first innermost array. At each level, an array must be its first item repeated."""
    opening = marks[:_MAX_LEVELS]
    start = stop = len(opening) - len(opening.lstrip(b"["))
    lengths = []
    for level in range(1, start + 1):
        length = 1
        if marks[stop] != ord("]"):
            item = b"," + marks[start:stop]
            length += (marks.find(b"]" * level, stop) + level - 1 - stop) // len(item)
            if length < 2 or not marks.startswith(item * (length - 1) + b"]", stop):
                return None
            stop += len(item) * (length - 1)
            punctuation.passed_over(stop - start)
        start, stop = start - 1, stop + 1
        lengths.append(length)
    return tuple(reversed(lengths))


def _without_objects(text: bytes, stand_in: bytes = b"") -> bytes:
    if b"{" not in text:
        return text
    kept, depth, start = [], 0, 0
    for brace in _BRACE.finditer(text):
        if depth == 0:
            kept.append(text[start : brace.start()])
        depth += 1 if brace[0] == b"{" else -1
        start = brace.end()
        give_way(2)
    return stand_in.join([*kept, text[start:]])


class Outline:
    """A JSON text with its long `data` arrays of numbers counted and left out, so that no parser has to cross them.

    Such an array is checked for its characters and for as many closing brackets as opening ones. Whether each number
    is well formed is left to the server.
    """

    def __init__(self, original: bytes, max_depth: int) -> None:
        self._original = self.text = original
        self._counts: dict[int, Count] = {}
        self._starts: list[int] = []
        self._shifts = [0]
        if len(original) > LONG_ARRAY_BYTES:
            self._leave_out_long_arrays(max_depth)

    def count(self, span: slice, spend: Callable[[int], None]) -> Count:
        return self._counts.get(span.start) or count(self.text[span], spend)

    def first_scalar(self, span: slice) -> bytes:
        return first_scalar(self._original, self.in_original(span))

    def in_original(self, span: slice) -> slice:
        start, stop = (
            offset + self._shifts[bisect_right(self._starts, offset - 1)] for offset in (span.start, span.stop)
        )
        return slice(start, stop)

    def _leave_out_long_arrays(self, max_depth: int) -> None:
        original, position = self._original, 0
        spans, counts, nestings = [], [], []
        for _ in range(MAX_TENSORS):
            # Inside a string the closing quote would be escaped, so this is a key or a whole value.
            position = original.find(_DATA_KEY, position) + len(_DATA_KEY)
            if position < len(_DATA_KEY):
                break
            if not (value := _ARRAY_VALUE.match(original, position)):
                continue
            span = _up_to_last_bracket(original, value.end())
            give_way(_STEPS_PER_OBJECT)
            if span.stop - span.start < LONG_ARRAY_BYTES:
                continue
            array = memoryview(original)[span]
            marks = punctuation.without(array, _SCALAR_CHARACTERS)
            brackets = marks.translate(None, b",")
            if 2 * brackets.count(b"[") == 2 * brackets.count(b"]") == len(brackets):
                spans.append(span)
                counts.append(_count(array, marks, len(marks) - len(brackets)))
                nestings.append(brackets)
                position = span.stop
        if spans:
            # A tensor's data is three levels down.
            punctuation.check_depth(b"[[[%b]]]" % b"".join(nestings), max_depth)
            self.text = splice(original, [(span, b"[]") for span in spans])
            self._shifts += accumulate(span.stop - span.start - 2 for span in spans)
            self._starts = [span.start - shift for span, shift in zip(spans, self._shifts, strict=False)]
            self._counts = dict(zip(self._starts, counts, strict=True))


def _up_to_last_bracket(text: bytes, start: int) -> slice:
    """An array of numbers ends before the next key, or else before the end of the object that holds it."""
    stop = len(text)
    for end in b'"}':
        if (found := text.find(end, start, stop)) >= 0:
            stop = found
    return slice(start, text.rfind(b"]", start, stop) + 1)
