"""The OpenAI API."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import epp
from epp.experimental import ResponseFilter
from epp.plugins.parsers import rawjson
from epp.plugins.parsers.json_api import JsonApiParser, Route, is_wide_json, plain_body
from epp.plugins.parsers.stream_usage import ask_for_stream_usage
from epp.plugins.parsers.transcript import Transcript

_CHAT_LIMITS = ("max_completion_tokens", "max_tokens")
_CHAT_LAYOUT = {"tools": Transcript.tools, "messages": Transcript.messages}
_RESPONSE_LAYOUT = {"tools": Transcript.tools, "instructions": Transcript.instructions, "input": Transcript.messages}
_EMBEDDING_LAYOUT = {"input": None, "messages": Transcript.messages}
_CHAT = Route("chat", _CHAT_LAYOUT, needs_one_of=("messages",), limit_fields=_CHAT_LIMITS)
_COMPLETION = Route("completion", {"prompt": None}, needs_one_of=("prompt", "prompt_embeds"))
_EMBEDDING = Route("embedding", _EMBEDDING_LAYOUT, ("input", "messages", "content", "prompt"))
_BY_BODY = Route("", {})
_INVOKED = {
    "messages": _CHAT,
    "prompt": _COMPLETION,
    "prompt_embeds": _COMPLETION,
    "input": _EMBEDDING,
    "model": Route("score", {}, limit_fields=()),  # Or a rerank.
}


class OpenAiParser(JsonApiParser):
    """Reads completions, chat, embeddings, responses, conversations and image generations."""

    type_name = "openai-parser"
    implicit = True
    protocol = "openai"
    routes: ClassVar[Mapping[str, Route]] = {
        "/chat/completions/render": replace(_CHAT, does_inference=False),
        "/completions/render": replace(_COMPLETION, does_inference=False),
        "/chat/completions/batch": _CHAT,
        "/images/generations": Route("image", {"prompt": None}),
        "/chat/completions": _CHAT,
        "/conversations": Route("conversation", {"items": Transcript.messages}, does_inference=False),
        "/completions": _COMPLETION,
        "/invocations": _BY_BODY,
        "/completion": _COMPLETION,
        "/embeddings": _EMBEDDING,
        "/responses": Route("response", _RESPONSE_LAYOUT, limit_fields=("max_output_tokens",)),
    }

    def _parse(self, request: epp.Request, route: Route) -> None:
        if invoked := self._invoked(request) if route is _BY_BODY else route:
            super()._parse(request, invoked)

    def _invoked(self, request: epp.Request) -> Route | None:
        """vLLM and SGLang serve SageMaker's one route by what the body has. Other servers take anything there."""
        limits = self.context.limits
        try:
            fields = rawjson.read_fields(plain_body(request, limits.inflated_bytes), limits.json_depth)
        except rawjson.NotJson:
            if is_wide_json(request.body):
                raise
            return None
        return next((route for name, route in _INVOKED.items() if name in fields), None)

    def ask_for_usage(self, request: epp.Request) -> ResponseFilter | None:
        """Only completions and chat leave usage out of a stream."""
        if request.stream and request.operation in ("completion", "chat"):
            return ask_for_stream_usage(request, self.context.limits)
        return None
