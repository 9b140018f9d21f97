"""Decodes the JSON values that make up a prompt, unless they have so many parts that it would hold the loop."""

import json
from collections.abc import Iterable
from types import GenericAlias
from typing import Any

import msgspec

from epp.plugins.parsers import punctuation
from epp.plugins.parsers.rawjson import Fields

SHALLOW_LEVELS = 8
MAX_REPAIRED_BYTES = 4 << 20

_MAX_CONTAINERS = 2**14
_MAX_ITEMS = 2**18
_NOT_STRUCTURE = punctuation.all_but(b',[{"')


def _nesting(levels: int, in_array: bool = False) -> Any:
    """JSON of a bounded depth, with no array directly in another: so each array costs its sender a key."""
    kind: Any = bool | int | float | str | None
    if levels:
        kind |= GenericAlias(dict, (str, _nesting(levels - 1)))
    if levels and not in_array:
        kind |= GenericAlias(list, _nesting(levels - 1, in_array=True))
    return kind


_decode_shallow = msgspec.json.Decoder(_nesting(SHALLOW_LEVELS)).decode


def build_shallow(body: bytes, fields: Fields, names: Iterable[str]) -> dict[str, Any]:
    """Those of the named fields that nest at most `SHALLOW_LEVELS` deep, which so need no other check of depth."""
    built: dict[str, Any] = {}
    present = [name for name in names if name in fields]
    if present and not _might_be_too_many(body, b"{"):
        for name in present:
            try:
                built[name] = _decode_shallow(fields[name])
            except ValueError:
                continue
            finally:
                punctuation.passed_over(len(fields[name]))
    return built


def build(text: bytes, otherwise: Any) -> Any:
    """The value, or `otherwise` if the text is too large or is not JSON even to a Python server."""
    if _might_be_too_many(text, b"[", b"{"):
        structure = punctuation.outside_strings(text, _NOT_STRUCTURE)
        if len(structure) > _MAX_ITEMS or _might_be_too_many(structure, b"[", b"{"):
            return otherwise
    try:
        try:
            return msgspec.json.decode(text)
        except ValueError:
            return _repaired(text) if len(text) <= MAX_REPAIRED_BYTES else otherwise
    except (ValueError, RecursionError):
        return otherwise
    finally:
        punctuation.passed_over(len(text))


def _repaired(text: bytes) -> Any:
    """Half of a surrogate pair, which a client leaves when it cuts a text, must not change the keys before it."""
    value = json.loads(text.decode(errors="replace"), parse_constant=str)
    return msgspec.json.decode(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def _might_be_too_many(text: bytes, *openers: bytes) -> bool:
    """The quick count includes the punctuation inside strings."""
    many_items = len(text) > 2 * _MAX_ITEMS and punctuation.more_than(_MAX_ITEMS, text, b",")
    return many_items or punctuation.more_than(_MAX_CONTAINERS, text, *openers)
