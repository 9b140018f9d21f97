"""Makes an OpenAI stream report its usage for a plugin that needs it, without the client seeing any difference."""

import re

import epp

_EVENT = re.compile(rb".*?\r?\n\r?\n", re.DOTALL)
# Inside a JSON string the quotes would be escaped, so generated text cannot match.
_NO_CHOICES = re.compile(rb'"choices"\s*:\s*\[\s*\]')
_USAGE = re.compile(rb'"usage"\s*:\s*\{')
_LONGEST_USAGE_EVENT = 8192
_TRUE = ("true", "1", "1.0", "t", "y", "yes", "on")
"""Servers built on pydantic take all of these, so a client could stream without the literal `true`."""


def ask_for_stream_usage(request: epp.Request) -> "UsageHider | None":
    if str(request.field("stream")).lower() not in _TRUE:
        return None
    options = request.field("stream_options")
    options = options if isinstance(options, dict) else {}
    if str(options.get("include_usage")).lower() in _TRUE:
        return None
    request.set_field("stream_options", options | {"include_usage": True})
    return UsageHider()


class UsageHider:
    """Drops the event that holds only usage. A client that did not ask for it may fail on its empty `choices`."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, chunk: bytes, last: bool) -> bytes:
        data, position, passed = self._unfinished + chunk, 0, []
        while event := _EVENT.match(data, position):
            position = event.end()
            if not (_NO_CHOICES.search(event[0]) and _USAGE.search(event[0])):
                passed.append(event[0])
        self._unfinished = data[position:]
        if last or len(self._unfinished) > _LONGEST_USAGE_EVENT:
            passed.append(self._unfinished)
            self._unfinished = b""
        return b"".join(passed)
