"""The routes of OpenAI-compatible servers where the picker needs only the model's name."""

import contextlib
import re
from collections.abc import Mapping
from typing import ClassVar
from urllib.parse import quote, unquote_plus

import epp
from epp.experimental import ResponseFilter
from epp.plugins.parsers import multipart, rawjson
from epp.plugins.parsers.json_api import MAX_SETTING_BYTES, JsonApiParser, Route
from epp.plugins.parsers.splicing import splice

_REALTIME = "/v1/realtime"
_MODEL_PARAMETER = re.compile("[?&]model=([^&]+)")
_OPERATIONS = {
    "/audio/transcriptions": "transcription",
    "/audio/translations": "translation",
    "/generative_scoring": "score",
    "/responses/compact": "compaction",
    "/audio/speech": "speech",
    "/images/variations": "image",
    "/images/edits": "image",
    "/v1/videos": "video",
    "/v1/decisions": "decision",
    "/moderations": "moderation",
    "/reranking": "rerank",
    "/rerank": "rerank",
    "/embedding": "embedding",
    "/v2/embed": "embedding",
    "/classify": "classify",
    "/pooling": "pooling",
    "/infill": "infill",
    "/score": "score",
}
_LIGHT_OPERATIONS = {
    "/responses/input_tokens": "count-tokens",
    "/v1/unload_lora_adapter": "adapter-unload",
    "/v1/load_lora_adapter": "adapter-load",
    "/apply-template": "render",
    "/detokenize": "detokenize",
    "/tokenize": "tokenize",
}


class ModelFieldParser(JsonApiParser):
    """Reads and rewrites `model` in audio, image, rerank, score and tokenize calls, whether JSON or multipart forms.

    Servers differ on these routes, so a body of any other kind passes unread. A realtime WebSocket has it in its query.
    """

    type_name = "model-field-parser"
    implicit = True
    protocol = "openai"
    routes: ClassVar[Mapping[str, Route]] = {
        path: Route(operation, {}, limit_fields=(), does_inference=path in _OPERATIONS)
        for path, operation in (_OPERATIONS | _LIGHT_OPERATIONS).items()
    }

    def claim(self, request: epp.Request) -> int:
        if request.method == "POST":
            return len(self._suffix(request.path))
        return len(_REALTIME) if _model_in_query(request) else 0

    def is_handshake(self, request: epp.Request) -> bool:
        return request.method == "GET"

    def parse(self, request: epp.Request) -> None:
        if named := _model_in_query(request):
            request.protocol, request.operation, request.model = self.protocol, "realtime", unquote_plus(named[1])
            return
        with contextlib.suppress(rawjson.NotJson):
            super().parse(request)
        if spans := _model_in_form(request):
            if spans[-1].stop - spans[-1].start > MAX_SETTING_BYTES:
                raise epp.Reject(f"the field 'model' is longer than {MAX_SETTING_BYTES} bytes")
            request.model = request.body[spans[-1]].decode(errors="replace")
        elif not request.raw_fields:
            request.protocol = request.operation = ""

    def rewrite_model(self, request: epp.Request, name: str) -> None:
        if named := _model_in_query(request):
            written = quote(name, safe="", errors="replace")
            request.set_header(":path", named.string[: named.start(1)] + written + named.string[named.end(1) :])
        elif spans := _model_in_form(request):
            if "\r\n" in name:
                raise epp.Reject("a model name with a line break cannot be written in a form")
            request.body = splice(request.body, [(span, name.encode(errors="replace")) for span in spans])
        elif request.model:
            super().rewrite_model(request, name)

    def response_filter(self, request: epp.Request, response: epp.Response) -> ResponseFilter | None:
        """A WebSocket's frames state their lengths, so nothing in them is changed."""
        return None if request.operation == "realtime" else super().response_filter(request, response)


def _model_in_query(request: epp.Request) -> re.Match[str] | None:
    if request.method == "GET" and "upgrade" in request.headers and request.path.endswith(_REALTIME):
        return _MODEL_PARAMETER.search(request.headers.get(":path", ""))
    return None


def _model_in_form(request: epp.Request) -> list[slice]:
    content_type = request.headers.get("content-type", "")
    return multipart.find_field(request.body, content_type, "model") if multipart.is_form(content_type) else []
