"""Vertex AI's gRPC API, which carries OpenAI's JSON."""

import contextlib
from collections.abc import Iterator
from typing import Any

import epp
from epp.experimental import Parser, ResponseFilter
from epp.plugins.parsers.grpc_messages import open_message, splice_message
from epp.plugins.parsers.grpc_responses import MessageReader
from epp.plugins.parsers.openai import OpenAiParser
from epp.plugins.parsers.protobuf_message import Message
from epp.plugins.parsers.responses import UsageReader

_OPENAI_PATHS = {
    "PredictionService/ChatCompletions": "/v1/chat/completions",
    "PredictionService/RawPredict": "/v1/responses",
    "PredictionService/StreamRawPredict": "/v1/responses",
}
_HTTP_BODY, _DATA = 2, 2
"""The field of each request, and the field of HttpBody."""


class VertexAiParser(Parser):
    """Reads the chat in Vertex AI's `ChatCompletions`, and the Responses call in `RawPredict` and `StreamRawPredict`.

    After a model rewrite, the answer names the model that served it.
    """

    type_name = "vertexai-parser"

    def setup(self) -> None:
        self._openai = self.context.require(OpenAiParser)

    def claim(self, request: epp.Request) -> int:
        return len(_method(request)) if request.is_grpc else 0

    def parse(self, request: epp.Request) -> None:
        with self._unwrapped(request):
            self._openai.parse(request)
        request.protocol = "vertex"

    def rewrite_model(self, request: epp.Request, name: str) -> None:
        self.set_field(request, "model", name)

    def set_field(self, request: epp.Request, name: str, value: Any) -> None:
        with self._unwrapped(request):
            self._openai.set_field(request, name, value)

    def response_filter(self, request: epp.Request, response: epp.Response) -> ResponseFilter:
        usage = UsageReader(response)
        return MessageReader(lambda data: usage.feed(Message(data).value(_DATA), False))

    @contextlib.contextmanager
    def _unwrapped(self, request: epp.Request) -> Iterator[None]:
        """Makes the request look like the HTTP one inside it, and then puts back any change to that one's body."""
        data, start = open_message(request, self.context.limits)
        message = Message(data, start)
        if not message.has(_HTTP_BODY):
            raise epp.Reject("the call needs an `http_body`")
        http_body = message.child(_HTTP_BODY)
        path, body, inner = request.path, request.body, http_body.value(_DATA)
        request.path, request.body = _OPENAI_PATHS[_method(request)], inner
        try:
            yield
        finally:
            edited, request.path, request.body = request.body, path, body
        if edited is not inner:
            new_body = http_body.replaced(_DATA, edited)
            splice_message(request, message.replaced(_HTTP_BODY, new_body), 0, [])


def _method(request: epp.Request) -> str:
    return next(filter(request.path.endswith, _OPENAI_PATHS), "")
