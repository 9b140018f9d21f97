"""The routes of OpenAI-compatible servers where the picker needs only the model's name."""

import contextlib
from collections.abc import Mapping
from typing import ClassVar

import epp
from epp.plugins.parsers import multipart, rawjson
from epp.plugins.parsers.json_api import MAX_SETTING_BYTES, JsonApiParser, Route
from epp.plugins.parsers.splicing import splice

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

    Servers differ on these routes, so a body of any other kind passes unread.
    """

    type_name = "model-field-parser"
    implicit = True
    protocol = "openai"
    routes: ClassVar[Mapping[str, Route]] = {
        path: Route(operation, {}, limit_fields=(), does_inference=path in _OPERATIONS)
        for path, operation in (_OPERATIONS | _LIGHT_OPERATIONS).items()
    }

    def parse(self, request: epp.Request) -> None:
        with contextlib.suppress(rawjson.NotJson):
            super().parse(request)
        if spans := _model_in_form(request):
            if spans[-1].stop - spans[-1].start > MAX_SETTING_BYTES:
                raise epp.Reject(f"the field 'model' is longer than {MAX_SETTING_BYTES} bytes")
            request.model = request.body[spans[-1]].decode(errors="replace")
        elif not request.raw_fields:
            request.protocol = request.operation = ""

    def rewrite_model(self, request: epp.Request, name: str) -> None:
        if spans := _model_in_form(request):
            if "\r\n" in name:
                raise epp.Reject("a model name with a line break cannot be written in a form")
            request.body = splice(request.body, [(span, name.encode(errors="replace")) for span in spans])
        elif request.model:
            super().rewrite_model(request, name)


def _model_in_form(request: epp.Request) -> list[slice]:
    content_type = request.headers.get("content-type", "")
    return multipart.find_field(request.body, content_type, "model") if multipart.is_form(content_type) else []
