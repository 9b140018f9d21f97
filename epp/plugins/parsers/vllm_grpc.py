"""vLLM's gRPC API."""

from array import array
from functools import cache, partial
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

import epp
from epp.experimental import BYTES_PER_TOKEN, Parser, ResponseFilter, give_way
from epp.plugins.parsers import protobuf
from epp.plugins.parsers.grpc_messages import open_message
from epp.plugins.parsers.grpc_responses import MessageReader
from epp.plugins.parsers.prompts import MEDIA_PARTS
from epp.plugins.parsers.protobuf_message import Message
from epp.plugins.parsers.transcript import MediaPart

_SERVICE = "/vllm.grpc.engine.VllmEngine/"
_OPERATIONS = {"Generate": "generate", "Embed": "embedding"}
_MAX_IDS_BYTES = 4 << 20
"""Past this, ids are compared as they are written, since decoding them would hold up other requests."""
_MAX_CHOICES = 1024

# GenerateRequest, of which EmbedRequest has the first.
_TOKENIZED, _TEXT, _SAMPLING, _STREAM, _MEDIA = 2, 3, 4, 5, 7
# TokenizedInput, SamplingParams and MultimodalInputs.
_INPUT_IDS, _MAX_TOKENS, _CHOICES, _HASHES = 2, 8, 15, 6
# The prompt, output and cached counts in GenerateResponse's `chunk` and `complete`, and the first in EmbedResponse.
_COUNTS = {1: (2, 3, 4), 2: (3, 4, 5)}
_EMBEDDED_TOKENS = 2


class VllmGrpcParser(Parser):
    """Reads `Generate` and `Embed` of vLLM's gRPC service, and their usage. These calls name no model."""

    type_name = "vllmgrpc-parser"

    def claim(self, request: epp.Request) -> int:
        return len(_SERVICE) if request.is_grpc and _SERVICE in request.path else 0

    def parse(self, request: epp.Request) -> None:
        method = request.path.rpartition("/")[2]
        request.protocol, request.operation = "vllm", _OPERATIONS.get(method, "")
        request.does_inference, request.generates_text = method in _OPERATIONS, method == "Generate"
        if not request.does_inference:
            return
        message = Message(*open_message(request, self.context.limits))
        if message.has(_TOKENIZED):
            _read_ids(request, message.value(_TOKENIZED))
        elif request.generates_text and message.has(_TEXT):
            request.prompt = message.value(_TEXT)
        else:
            raise epp.Reject(f"a call to {method} needs `tokenized`" + " or `text`" * request.generates_text)
        request.prompt_tokens = -(-len(request.prompt) // BYTES_PER_TOKEN)
        if request.generates_text:
            _read_settings(request, message)

    def response_filter(self, request: epp.Request, response: epp.Response) -> ResponseFilter | None:
        read = _read_generated if request.generates_text else _read_embedded
        return MessageReader(partial(read, response)) if request.does_inference else None


def _read_ids(request: epp.Request, tokenized: bytes) -> None:
    if len(tokenized) > _MAX_IDS_BYTES:
        request.prompt = tokenized
        return
    try:
        ids = array("I", _tokenized_input().FromString(tokenized).input_ids[:])
    except DecodeError:
        raise protobuf.malformed() from None
    request.prompt, request.token_ids, request.token_counts = ids.tobytes(), ids, (len(ids),)
    give_way(len(ids) // 8)


def _read_settings(request: epp.Request, message: Message) -> None:
    sampling = message.child(_SAMPLING)
    request.stream = bool(message.number(_STREAM))
    request.max_tokens = None if (limit := sampling.number(_MAX_TOKENS)) is None else min(limit, 2**31)
    request.choices = min(sampling.number(_CHOICES) or 1, _MAX_CHOICES)
    if hashes := message.child(_MEDIA).values(_HASHES):
        request.has_media = True
        MEDIA_PARTS[request] = [MediaPart("image", digest[:128].decode(errors="replace")) for digest in hashes]
        # Different images have the same placeholder tokens, so the ids alone would match what no pod holds.
        request.prompt, request.token_ids = b"".join([*hashes, request.prompt]), None


def _read_generated(response: epp.Response, data: bytes) -> None:
    message = Message(data)
    for part, numbers in _COUNTS.items():
        if message.has(part):
            prompt, output, cached = (count or 0 for count in map(message.child(part).number, numbers))
            if prompt or output:
                response.usage = epp.Usage(prompt_tokens=prompt, output_tokens=output, cached_tokens=cached)


def _read_embedded(response: epp.Response, data: bytes) -> None:
    if prompt := Message(data).number(_EMBEDDED_TOKENS):
        response.usage = epp.Usage(prompt_tokens=prompt, output_tokens=0)


@cache
def _tokenized_input() -> Any:
    """A message class with the ids alone. Protobuf's own runtime unpacks them far faster than a Python loop."""
    file = descriptor_pb2.FileDescriptorProto(name="ids.proto", syntax="proto3")
    ids = file.message_type.add(name="TokenizedInput").field.add(name="input_ids", number=_INPUT_IDS)
    ids.label, ids.type = ids.LABEL_REPEATED, ids.TYPE_UINT32
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())["TokenizedInput"]
