"""The smaller APIs."""

from collections.abc import Mapping
from typing import Any, ClassVar

import epp
from epp.experimental import Parser
from epp.plugins.parsers.json_api import MAX_SETTING_BYTES, JsonApiParser, Route, token_limit
from epp.plugins.parsers.transcript import Transcript

_ANTHROPIC_LAYOUT = {"tools": Transcript.tools, "system": Transcript.system, "messages": Transcript.messages}
_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class AnthropicParser(JsonApiParser):
    """Reads Anthropic's Messages API."""

    type_name = "anthropic-parser"
    implicit = True
    protocol = "anthropic"
    routes: ClassVar[Mapping[str, Route]] = {
        "/v1/messages/count_tokens": Route("count-tokens", {}, needs_one_of=("messages",), does_inference=False),
        "/v1/messages": Route("chat", _ANTHROPIC_LAYOUT, needs_one_of=("messages",)),
    }

    def error_body(self, refusal: epp.Reject) -> Any:
        kind = _ANTHROPIC_ERRORS.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": refusal.message}}


class VllmHttpParser(JsonApiParser):
    """Reads vLLM's tokens-in, tokens-out route."""

    type_name = "vllmhttp-parser"
    implicit = True
    protocol = "vllm"
    routes: ClassVar[Mapping[str, Route]] = {
        "/inference/v1/generate": Route("generate", {"token_ids": None}, needs_one_of=("token_ids",))
    }

    def parse(self, request: epp.Request) -> None:
        super().parse(request)
        short = len(request.raw_fields.get("sampling_params", b"")) <= MAX_SETTING_BYTES
        if short and isinstance(sampling := request.field("sampling_params"), dict):
            request.max_tokens = token_limit(sampling.get("max_tokens"))


class PassthroughParser(Parser):
    """Reads nothing. Passing through what no parser claims is built in; name it alone to turn all parsing off."""

    type_name = "passthrough-parser"

    def claim(self, request: epp.Request) -> int:
        return 0

    def parse(self, request: epp.Request) -> None:
        """Never called, since it claims nothing."""
