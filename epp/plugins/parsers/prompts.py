"""Turns the prompt fields of a JSON request into bytes for prefix hashing, and a token count."""

import re
from array import array
from typing import Any

import msgspec
import xxhash

import epp
from epp.experimental import BYTES_PER_TOKEN, give_way
from epp.plugins.parsers import punctuation

MEDIA_TOKENS = 256
"""A guess at what one image, clip or file costs. Its length in base64 says nothing about that."""

MEDIA_KINDS: epp.Slot[list[str]] = epp.Slot(lambda _: [])
"""`image`, `video` and so on, once for each media part of a request."""

# Past these, a prompt is hashed as text: its values would take too much memory and time to build.
_MAX_TOKEN_IDS = 2**21
_MAX_PARTS = 2**14

_IDS_SLICE_BYTES = 1 << 15
_NOT_PARTS = punctuation.all_but(b',[{"')
_MEDIA_TYPE = re.compile("(?:input_)?(image|audio|video|file|document)(?:_url|_embeds)?")
_TOKEN_IDS = re.compile(rb"\[[\s\[]*\d")
_decode_ids = msgspec.json.Decoder(list[int]).decode
_decode_rows = msgspec.json.Decoder(list[msgspec.Raw]).decode


def read_prompt(request: epp.Request, *names: str) -> None:
    """`names` are the fields that make up the prompt, in the order in which a chat template lays them out."""
    parts = [_content(request, raw) for name in names if (raw := request.raw_fields.get(name)) is not None]
    request.prompt = b"".join(parts)
    if len(parts) > 1:
        request.token_counts = request.token_ids = None
    request.prompt_tokens = -(-len(request.prompt) // BYTES_PER_TOKEN)


def _content(request: epp.Request, raw: msgspec.Raw) -> bytes | memoryview:
    view = memoryview(raw)
    if view[0] == ord('"'):
        return view[1:-1]
    if view[0] == ord("n"):  # null.
        return b""
    try:
        text = bytes(view)
        if match := _TOKEN_IDS.match(text):
            if punctuation.more_than(_MAX_TOKEN_IDS, text, b",") or punctuation.more_than(_MAX_PARTS, text, b"["):
                return text
            prompts = [_ids(row) for row in (_decode_rows(raw) if match[0].count(b"[") > 1 else [raw])]
            request.token_ids, request.token_counts = prompts[0], tuple(map(len, prompts))
            return b"".join(prompts)
        if b'"type"' in text and not _has_too_many_parts(text):
            value = msgspec.json.decode(raw)
            if kinds := _replace_media(value):
                MEDIA_KINDS[request].extend(kinds)
                request.has_media = True
                return msgspec.json.encode(value)
        return text
    except (ValueError, OverflowError, RecursionError):
        return view  # Whether it is a valid prompt is for the server to say.


def _ids(raw: msgspec.Raw) -> "array[int]":
    text, ids, opening, start = bytes(raw), array("I"), b"", 0
    while (cut := text.find(b",", start + _IDS_SLICE_BYTES)) >= 0:
        ids.fromlist(_decode_ids(b"%b%b]" % (opening, text[start:cut])))
        opening, start = b"[", cut + 1
        give_way(_IDS_SLICE_BYTES // 16)
    ids.fromlist(_decode_ids(opening + text[start:]))
    give_way(8 + (len(text) - start) // 16)
    return ids


def _has_too_many_parts(text: bytes) -> bool:
    """The quick count includes the punctuation inside strings."""
    might_have = punctuation.more_than(_MAX_PARTS, text, b",", b"[", b"{")
    return might_have and len(punctuation.outside_strings(text, _NOT_PARTS)) > _MAX_PARTS


def _replace_media(value: Any) -> list[str]:
    """Puts a stand-in, as long as its tokens and as unique as its content, in place of each media part."""
    found = []
    if isinstance(value, dict):
        return _replace_media(value.get("content"))
    if isinstance(value, list):
        for index, item in enumerate(value):
            kind = item.get("type") if isinstance(item, dict) else None
            if isinstance(kind, str) and (media := _MEDIA_TYPE.fullmatch(kind)):
                digest = xxhash.xxh3_64_hexdigest(msgspec.json.encode(item))
                value[index] = digest.ljust(MEDIA_TOKENS * BYTES_PER_TOKEN)
                found.append(media[1])
            else:
                found += _replace_media(item)
            give_way(4)
    return found
