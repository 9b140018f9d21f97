"""SGLang's own HTTP API."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import ClassVar

import epp
from epp.experimental import ResponseFilter
from epp.plugins.parsers.json_api import MAX_SETTING_BYTES, JsonApiParser, Route, token_limit

# Inside a JSON string the quotes would be escaped, so generated text cannot match.
_COUNT = re.compile(rb'"(prompt|completion|cached)_tokens"\s{0,8}:\s{0,8}(\d{1,9})(?=\D)')
_LONGEST_COUNT_BYTES = 48


class SglangHttpParser(JsonApiParser):
    """Reads SGLang's `/generate`, with `input_ids` or `text`, and the usage in its `meta_info`."""

    type_name = "sglanghttp-parser"
    protocol = "sglang"
    routes: ClassVar[Mapping[str, Route]] = {
        "/generate": Route(
            "generate", {"input_ids": None, "text": None}, ("input_ids", "text", "input_embeds"), limit_fields=()
        )
    }

    def claim(self, request: epp.Request) -> int:
        """Other servers' routes end in `/generate` too."""
        return super().claim(request) if request.path.rstrip("/") == "/generate" else 0

    def parse(self, request: epp.Request) -> None:
        super().parse(request)
        short = {name for name, raw in request.raw_fields.items() if len(raw) <= MAX_SETTING_BYTES}
        if "extra_key" in short and isinstance(key := request.field("extra_key"), str):
            request.cache_salt += key
        if "sampling_params" in short and isinstance(sampling := request.field("sampling_params"), dict):
            request.max_tokens = token_limit(sampling.get("max_new_tokens"))

    def rewrite_model(self, request: epp.Request, name: str) -> None:
        """The route has no model's name to change."""

    def response_filter(self, request: epp.Request, response: epp.Response) -> ResponseFilter:
        return _MetaInfoReader(response)


class _MetaInfoReader:
    """Each event of a stream has the counts so far. A batch's answer has them for each of its prompts."""

    def __init__(self, response: epp.Response) -> None:
        self._response = response
        self._adds_up = not response.is_event_stream
        self._counts: Counter[bytes] = Counter()
        self._carried = b""

    def feed(self, chunk: bytes, last: bool) -> bytes:
        data, position, counts = self._carried + chunk, 0, self._counts
        for found in _COUNT.finditer(data):
            counts[found[1]] = int(found[2]) + (counts[found[1]] if self._adds_up else 0)
            position = found.end()
        if position:
            self._response.usage = epp.Usage(
                prompt_tokens=counts.get(b"prompt"),
                output_tokens=counts.get(b"completion"),
                cached_tokens=counts.get(b"cached"),
            )
        self._carried = data[max(position, len(data) - _LONGEST_COUNT_BYTES) :]
        return chunk
