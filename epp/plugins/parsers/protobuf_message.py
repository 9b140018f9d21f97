"""Reads a protobuf message's fields by number, with no schema."""

from epp.experimental import give_way
from epp.plugins.parsers import protobuf, punctuation
from epp.plugins.parsers.protobuf import VARINT, Field, tag
from epp.plugins.parsers.splicing import splice


class Message:
    """Of a field that is given twice the last counts. It raises `Reject` for what is not protobuf."""

    def __init__(self, data: bytes, start: int = 0, stop: int | None = None) -> None:
        self._data, self._start, self._stop = data, start, len(data) if stop is None else stop
        self._steps = 0
        self._fields = protobuf.fields(data, start, self._stop, self._spend)

    def has(self, number: int) -> bool:
        return self._last(tag(number)) is not None

    def number(self, number: int) -> int | None:
        field = self._last(tag(number, VARINT))
        return None if field is None else protobuf.read_varint(self._data, field.start, field.stop)[0]

    def value(self, number: int) -> bytes:
        field = self._last(tag(number))
        return b"" if field is None else self._data[field.start : field.stop]

    def values(self, number: int) -> list[bytes]:
        wanted = tag(number)
        return [self._data[field.start : field.stop] for field in self._fields if field.tag == wanted]

    def child(self, number: int) -> "Message":
        field = self._last(tag(number))
        return Message(b"") if field is None else Message(self._data, field.start, field.stop)

    def replaced(self, number: int, value: bytes) -> bytes:
        """The message, with `value` in place of this field's."""
        field = self._last(tag(number))
        assert field is not None
        edit = slice(field.tag_start - self._start, field.stop - self._start), protobuf.delimited(number, value)
        return splice(self._data[self._start : self._stop], [edit])

    def _last(self, wanted: int) -> Field | None:
        return next((field for field in reversed(self._fields) if field.tag == wanted), None)

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > punctuation.MAX_STEPS:
            raise punctuation.too_many_parts()
        give_way(steps)
