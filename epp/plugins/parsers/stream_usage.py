"""Makes an OpenAI stream report its usage for a plugin that needs it, without the client seeing any difference."""

import re

import epp
from epp.experimental import Limits
from epp.plugins.parsers.json_api import MAX_SETTING_BYTES, body_with_field, is_true

_EVENT = re.compile(rb".*?\r?\n\r?\n", re.DOTALL)
# Inside a JSON string the quotes would be escaped, so generated text cannot match.
_NO_CHOICES = re.compile(rb'"choices"\s*:\s*\[\s*\]')
_USAGE = re.compile(rb'"usage"\s*:\s*\{')
_LONGEST_USAGE_EVENT = 8192


def ask_for_stream_usage(request: epp.Request, limits: Limits) -> "UsageHider | None":
    if len(request.raw_fields.get("stream_options", b"")) > MAX_SETTING_BYTES:
        raise epp.Reject(f"the field 'stream_options' is longer than {MAX_SETTING_BYTES} bytes")
    options = request.field("stream_options")
    options = options if isinstance(options, dict) else {}
    if is_true(options.get("include_usage")):
        return None
    request.body = body_with_field(request, "stream_options", options | {"include_usage": True}, limits)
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
