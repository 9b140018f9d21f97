"""The OpenAI API."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import epp
from epp.experimental import ResponseFilter
from epp.plugins.parsers.json_api import JsonApiParser, Route
from epp.plugins.parsers.stream_usage import ask_for_stream_usage

_CHAT_LIMITS = ("max_completion_tokens", "max_tokens")
_CHAT = Route("chat", ("tools", "messages"), needs_one_of=("messages",), limit_fields=_CHAT_LIMITS)
_COMPLETION = Route("completion", ("prompt",), needs_one_of=("prompt", "prompt_embeds"))


class OpenAiParser(JsonApiParser):
    """Reads completions, chat, embeddings, responses, conversations and image generations."""

    type_name = "openai-parser"
    implicit = True
    protocol = "openai"
    routes: ClassVar[Mapping[str, Route]] = {
        "/chat/completions/render": replace(_CHAT, does_inference=False),
        "/completions/render": replace(_COMPLETION, does_inference=False),
        "/images/generations": Route("image", ("prompt",)),
        "/chat/completions": _CHAT,
        "/conversations": Route("conversation", ("items",), does_inference=False),
        "/completions": _COMPLETION,
        "/embeddings": Route("embedding", ("input", "messages"), ("input", "messages", "content", "prompt")),
        "/responses": Route("response", ("tools", "instructions", "input"), limit_fields=("max_output_tokens",)),
    }

    def ask_for_usage(self, request: epp.Request) -> ResponseFilter | None:
        """Only completions and chat leave usage out of a stream."""
        return ask_for_stream_usage(request) if request.operation in ("completion", "chat") else None
