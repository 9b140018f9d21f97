"""Reads the few fields of a JSON body that routing needs, and splices one without touching the others."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec

import epp
from epp.experimental import Limits, give_way
from epp.plugins.parsers import punctuation
from epp.plugins.parsers.splicing import splice

T = TypeVar("T")
Fields = Mapping[str, msgspec.Raw]
Member = tuple[str, slice]
"""A key, and where its value is."""

MAX_KEYS = 16_384
DEFAULT_DEPTH = Limits().json_depth

_STEPS_PER_MEMBER = 8
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_NEXT_KEY = re.compile(rb'[^"]*+"((?:[^"\\]++|\\.)*+)"\s*+:\s*+')


class NotJson(epp.Reject):
    """The text is not the JSON that was asked for. A text that passes a limit gets a plain `Reject`."""


class _Key:
    """Equal to no other, so that a dict keeps every occurrence of a repeated key."""

    __slots__ = ()


class _Keys:
    """Stops a decoder at `MAX_KEYS`. One serves them all, since a decoder never gives way."""

    left = 0

    def make(self, kind: type, text: str) -> _Key:
        self.left -= 1
        if self.left < 0:
            raise epp.Reject(f"the request body has more than {MAX_KEYS} fields", 413)
        return _Key()


_keys = _Keys()
_Object = dict[_Key, msgspec.Raw]
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_object = msgspec.json.Decoder(_Object, dec_hook=_keys.make).decode
_decode_objects = msgspec.json.Decoder(list[Annotated[_Object, msgspec.Meta(min_length=1)]], dec_hook=_keys.make).decode


def read_object(body: bytes, max_depth: int = DEFAULT_DEPTH) -> Fields:
    """The top-level fields, undecoded. Of a repeated key, the last."""
    fields = read_fields(body, max_depth)
    check_depth(body, fields.values(), max_depth)
    return fields


def read_fields(body: bytes, max_depth: int) -> Fields:
    """`read_object`, for a caller that will call `check_depth` itself."""
    fields = _read_short_strict_object(body)
    if fields is None:
        view = memoryview(body)
        fields = {name: msgspec.Raw(view[span]) for name, span in members(body, max_depth=max_depth)}
    return fields


def check_depth(body: bytes, values: Iterable[msgspec.Raw], max_depth: int) -> None:
    """Refuses a body if one of the given top-level values takes it past the limit."""
    if len(body) > 2 * max_depth and (nested := _containers(values)):
        punctuation.check_depth(b"[%b]" % b"".join(nested), max_depth)


def members(text: bytes, span: slice = slice(0, None), max_depth: int = DEFAULT_DEPTH) -> list[Member]:
    """Every member of the object at `span`, repeated ones included. `max_depth` is not enforced, only quoted."""
    return _locate(text, span.start, _decode(_decode_object, memoryview(text)[span], max_depth).values())


def members_of_each(text: bytes, span: slice) -> list[list[Member]]:
    """The same for an array of objects, none of which is empty."""
    objects, position = [], span.start
    for found in _decode(_decode_objects, memoryview(text)[span], DEFAULT_DEPTH):
        objects.append(_locate(text, position, found.values()))
        position = objects[-1][-1][1].stop
    return objects


def scalar(text: bytes) -> Any:
    """A string, number or boolean; None for anything else, which is not built."""
    if not text or text[0] in b"[{":
        return None
    try:
        return msgspec.json.decode(text)
    except ValueError:  # Text that is not valid Unicode, or a number that is not finite.
        return _string(text[1:-1]) if text.startswith(b'"') else None


def set_field(body: bytes, name: str, value: object) -> bytes:
    """Replaces a top-level field's value, or adds the field. `body` has passed `read_object`."""
    encoded = json.dumps(value, ensure_ascii=False).encode(errors="replace")
    found = members(body)
    # Servers disagree about which of a repeated key counts, so every one changes.
    if edits := [(span, encoded) for key, span in found if key == name]:
        return splice(body, edits)
    opening = body.index(b"{") + 1
    return splice(body, [(slice(opening, opening), b'"%b":%b%b' % (name.encode(), encoded, b"," if found else b""))])


def _read_short_strict_object(body: bytes) -> Fields | None:
    """The usual case, with no Python call per key. So short a body cannot pass `MAX_KEYS`."""
    try:
        return _decode_fields(body) if len(body) < 5 * MAX_KEYS else None
    except (ValueError, RecursionError):
        return None


def _containers(values: Iterable[msgspec.Raw]) -> list[msgspec.Raw]:
    return [value for value in values if memoryview(value)[0] in b"[{"]


def _decode(decode: Callable[[Any], T], text: memoryview, max_depth: int) -> T:
    punctuation.passed_over(len(text))
    try:
        try:
            _keys.left = MAX_KEYS
            return decode(text)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            strict = _as_strict_json(bytes(text))
            _keys.left = MAX_KEYS
            return decode(strict)
    except msgspec.ValidationError:
        raise NotJson("the request body must be a JSON object") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        cause = str(error).removeprefix("JSON is malformed: ") if bytes(text).strip() else "it is empty"
        raise NotJson(f"the request body is not valid JSON: {cause}") from None
    except RecursionError:
        raise punctuation.too_deep(max_depth) from None


def _locate(text: bytes, position: int, values: Iterable[msgspec.Raw]) -> list[Member]:
    """The decoder gives each value's length but not its place, which follows from the keys between them."""
    found = []
    for value in values:
        key = _NEXT_KEY.match(text, position)
        assert key is not None
        position = key.end() + len(value)
        found.append((_string(key[1]), slice(key.end(), position)))
        give_way(_STEPS_PER_MEMBER)
    return found


def _string(escaped: bytes) -> str:
    text = escaped.decode(errors="replace")
    return json.loads(f'"{text}"', strict=False).encode(errors="replace").decode() if "\\" in text else text


def _as_strict_json(text: bytes) -> bytes:
    """Python servers accept a byte-order mark, NaN, Infinity and lone surrogates. Stand-ins keep every offset."""
    if text.startswith(_BYTE_ORDER_MARK):
        text = b"   " + text[3:]
    for word in (b"NaN", b"-Infinity", b"Infinity"):
        text = punctuation.replaced(text, word, b"[%b]" % (b" " * (len(word) - 2)))
    return punctuation.replaced(punctuation.replaced(text, b"\\ud", b"\\u0"), b"\\uD", b"\\u0")
