"""Turns the prompt fields of a JSON request into the content that an engine would read, and a token count."""

import contextlib
import re
from array import array
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

import epp
from epp.experimental import BYTES_PER_TOKEN, give_way
from epp.plugins.parsers import punctuation, values
from epp.plugins.parsers.transcript import MediaPart, Transcript, sorted_json

Layout = Mapping[str, Callable[[Transcript, Any], None] | None]
"""The fields that make up a prompt, in a template's order, each with its part in a conversation, if it has one."""

MEDIA_PARTS: epp.Slot[list[MediaPart]] = epp.Slot(lambda _: [])

# Past these, a prompt is keyed as it is spelled: its values would take too much memory and time to build.
_MAX_UNESCAPED_BYTES = 4 << 20
_MAX_TOKEN_IDS = 2**21
_MAX_PROMPTS = 2**14

_QUOTE, _BACKSLASH = b'"\\'
_IDS_SLICE_BYTES = 1 << 15
_LAX_IDS_A_PAUSE = 1024
_TOKEN_IDS = re.compile(rb"\[[\s\[]*\d")
_ROWS = re.compile(rb"\[\s*\[")
_decode_ids = msgspec.json.Decoder(list[int]).decode
_decode_rows = msgspec.json.Decoder(list[msgspec.Raw]).decode


def read_prompt(request: epp.Request, layout: Layout, built: Mapping[str, Any]) -> None:
    """`built` has the values of those fields that are decoded already."""
    transcript = Transcript()
    for name, lay_out in layout.items():
        raw = request.raw_fields.get(name)
        if raw is None:
            continue
        if lay_out is None:
            if isinstance(plain := _plain(raw), list):
                request.token_ids, request.token_counts = plain[0], tuple(map(len, plain))
                request.prompt, request.prompt_tokens = b"".join(plain), sum(request.token_counts)
                return
            transcript.pieces.append(plain)
        elif (value := built[name] if name in built else values.build(bytes(raw), otherwise=raw)) is raw:
            transcript.pieces.append(bytes(raw))
        elif value is not None:
            with contextlib.suppress(RecursionError):  # Only where the limit on depth has been raised very high.
                lay_out(transcript, value)
    request.prompt = b"".join(transcript.pieces)
    request.prompt_tokens = -(-len(request.prompt) // BYTES_PER_TOKEN)
    if transcript.media or MEDIA_PARTS.get(request):
        request.has_media, MEDIA_PARTS[request] = bool(transcript.media), transcript.media


def _plain(raw: msgspec.Raw) -> "bytes | list[array[int]]":
    """A prompt that goes through no template: text, or rows of ids. A batch of one is the same as its only prompt."""
    view = memoryview(raw)
    if view[0] == _QUOTE and (_BACKSLASH not in (text := bytes(view[1:-1])) or len(text) > _MAX_UNESCAPED_BYTES):
        return text
    text = bytes(view)
    if _TOKEN_IDS.match(text) and (rows := _strict_ids(text)):
        return rows
    value = values.build(text, otherwise=raw)
    if value is None or value is raw:
        return b"" if value is None else text
    if isinstance(value, list) and not all(isinstance(each, str) for each in value) and (rows := _lax_ids(value)):
        return rows
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value.encode() if isinstance(value, str) else sorted_json(value)


def _strict_ids(text: bytes) -> "list[array[int]]":
    if punctuation.more_than(_MAX_TOKEN_IDS, text, b",") or punctuation.more_than(_MAX_PROMPTS, text, b"["):
        return []
    try:
        return [_ids(bytes(row)) for row in _decode_rows(text)] if _ROWS.match(text) else [_ids(text)]
    except (ValueError, OverflowError, RecursionError):
        return []


def _lax_ids(value: list[Any]) -> "list[array[int]]":
    """Servers built on pydantic read `1.0`, `true` and, among numbers, `"1"` as ids."""
    rows = []
    try:
        for row in value if isinstance(value[0], list) else [value]:
            rows.append(ids := array("I"))
            for start in range(0, len(row), _LAX_IDS_A_PAUSE):
                ids.extend([int(float(each)) for each in row[start : start + _LAX_IDS_A_PAUSE]])
                give_way(min(len(row), _LAX_IDS_A_PAUSE))
    except (ValueError, TypeError, LookupError, OverflowError):
        return []  # Whether it is a valid prompt is for the server to say.
    return rows


def _ids(text: bytes) -> "array[int]":
    ids, opening, start = array("I"), b"", 0
    while (cut := text.find(b",", start + _IDS_SLICE_BYTES)) >= 0:
        ids.fromlist(_decode_ids(b"%b%b]" % (opening, text[start:cut])))
        opening, start = b"[", cut + 1
        give_way(_IDS_SLICE_BYTES // 16)
    ids.fromlist(_decode_ids(opening + text[start:]))
    give_way(8 + (len(text) - start) // 16)
    return ids
