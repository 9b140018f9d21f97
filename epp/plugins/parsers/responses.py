"""Filters for JSON and event-stream responses. They search the bytes, so a response is never buffered."""

import json
import re
from collections.abc import Callable
from typing import Any

import epp
from epp.experimental import ResponseFilter

# Inside a JSON string the quotes would be escaped, so generated text cannot match these patterns.
_USAGE = re.compile(rb'"usage"\s{0,8}:\s{0,8}(?=\{)')
_may_have_usage = re.compile(rb'ge"(?!:null)').search
"""Quicker to rule out than `_USAGE`, since JSON has far more quotes than it has of the letter g."""
_USAGE_KEY_BYTES = 24
_MAX_USAGE_BYTES = 4096
_ANTHROPIC_CACHE_COUNTS = ("cache_read_input_tokens", "cache_creation_input_tokens")
_NO_USAGE = epp.Usage()
_decoder = json.JSONDecoder()
_ID = re.compile(rb'"id"\s{0,8}:\s{0,8}"([^"\\]{1,512})"')
_OPENING_BYTES = 4096

ON_ID: epp.Slot[Callable[[epp.Response, str], None]] = epp.Slot()
"""Set on a request by a plugin that wants its response's id, as soon as that passes."""


class IdReader:
    """Servers put an object's own id first, ahead of those of its parts."""

    def __init__(self, found: Callable[[str], None], inner: ResponseFilter) -> None:
        self._found = found
        self._inner = inner
        self._opening: bytes | None = b""

    def feed(self, chunk: bytes, last: bool) -> bytes:
        if self._opening is not None:
            opening = self._opening + chunk[:_OPENING_BYTES]
            match = _ID.search(opening)
            self._opening = None if match or len(opening) >= _OPENING_BYTES else opening
            if match:
                self._found(match[1].decode(errors="replace"))
        return self._inner.feed(chunk, last)


class UsageReader:
    def __init__(self, response: epp.Response) -> None:
        self._response = response
        self._carried = b""

    def feed(self, chunk: bytes, last: bool) -> bytes:
        if not self._carried and chunk.endswith(b"\n\n") and not _may_have_usage(chunk):
            return chunk  # A whole event, as nearly every chunk of a stream is.
        data, position = self._carried + chunk, 0
        while match := _USAGE.search(data, position):
            position = match.end()
            try:
                usage = _decoder.raw_decode(data[position : position + _MAX_USAGE_BYTES].decode("latin-1"))[0]
            except (ValueError, RecursionError):
                if len(data) - position < _MAX_USAGE_BYTES:
                    self._carried = data[match.start() :]
                    return chunk
            else:
                self._merge(usage)
        self._carried = b"" if data.endswith(b"\n\n") else data[max(position, len(data) - _USAGE_KEY_BYTES) :]
        return chunk

    def _merge(self, usage: dict[str, Any]) -> None:
        """Some APIs report input at the start of a stream and output at its end."""
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        cached = details.get("cached_tokens") if isinstance(details, dict) else usage.get("cache_read_input_tokens")
        known = self._response.usage or _NO_USAGE
        prompt = _count(usage.get("prompt_tokens", usage.get("input_tokens")), None)
        if prompt is not None and "prompt_tokens" not in usage:  # Anthropic's input leaves out what the cache did.
            prompt += sum(_count(usage.get(name), 0) or 0 for name in _ANTHROPIC_CACHE_COUNTS)
        self._response.usage = epp.Usage(
            prompt_tokens=_count(prompt, known.prompt_tokens),
            output_tokens=_count(usage.get("completion_tokens", usage.get("output_tokens")), known.output_tokens),
            cached_tokens=_count(cached, known.cached_tokens),
        )


class NameRestorer:
    """Gives the client back the model name that it asked for, wherever a chunk boundary falls."""

    def __init__(self, request: epp.Request, key: str, inner: UsageReader | None = None) -> None:
        client_name = json.dumps(request.model).encode()
        self._replacements = {
            (start := f'"{key}":{space}'.encode()) + _encode(request.target_model, ascii_only): start + client_name
            for space in ("", " ")
            for ascii_only in (True, False)
        }
        self._longest = max(map(len, self._replacements))
        self._inner = inner
        self._held = b""

    def feed(self, chunk: bytes, last: bool) -> bytes:
        if self._inner is not None:
            self._inner.feed(chunk, last)
        data = self._held + chunk
        cut = len(data) if last else self._start_of_unfinished_match(data)
        data, self._held = data[:cut], data[cut:]
        for target, client in self._replacements.items():
            data = data.replace(target, client)
        return data

    def _start_of_unfinished_match(self, data: bytes) -> int:
        position = data.find(b'"', max(0, len(data) - self._longest))
        while position >= 0:
            tail = data[position:]
            if tail in self._replacements:
                break
            if any(target.startswith(tail) for target in self._replacements):
                return position
            position = data.find(b'"', position + 1)
        return len(data)


def _encode(name: str, ascii_only: bool) -> bytes:
    return json.dumps(name, ensure_ascii=ascii_only).encode(errors="replace")


def _count(reported: object, known: int | None) -> int | None:
    return reported if type(reported) is int and 0 <= reported < 2**32 else known
