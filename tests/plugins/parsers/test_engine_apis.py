"""The parsers for vLLM's gRPC, Vertex AI and SGLang."""

import gzip
import json

import pytest

from epp import Usage
from epp.plugins.parsers.grpc_responses import MAX_MESSAGE_BYTES
from tests.harness.generation import (
    VERTEX,
    VLLM,
    EmbedResponse,
    GenerateRequest,
    GenerateResponse,
    HttpBody,
    PredictRequest,
)
from tests.harness.inprocess import make_director, route
from tests.harness.oip import GRPC, frame, refusal

CONFIG = "plugins: [{type: vllmgrpc-parser}, {type: vertexai-parser}, {type: sglanghttp-parser}]"


@pytest.fixture
def director():
    return make_director(CONFIG)


def call(director, message, method=f"{VLLM}/Generate", compress=None, **headers):
    return route(director, frame(message, compress), f"/{method}", GRPC | {"grpc-encoding": "gzip"} | headers)


def usage_of(director, send, body, content_type="application/grpc"):
    """The usage, which must be the same wherever the body is cut."""
    found = set()
    for cut in range(0, len(body), 1 if len(body) < 1000 else len(body) // 3):
        exchange = send()
        director.responses.headers(exchange, {":status": "200", "content-type": content_type})
        pieces = [(body[:cut], False), (body[cut:], True)]
        assert b"".join(director.responses.chunk(exchange, *piece) for piece in pieces) == body
        found.add(exchange.response.usage)
    (usage,) = found
    return usage


@pytest.mark.parametrize("compress", [None, gzip.compress])
def test_a_vllm_call_reads_like_the_same_tokens_over_http(director, compress):
    ids = [1, 300, 70_000, 2**32 - 1]
    sampling = {"temperature": 0.5, "max_tokens": 16, "n": 3}
    message = GenerateRequest(tokenized={"original_text": "x", "input_ids": ids}, sampling_params=sampling, stream=True)
    request = call(director, message, compress=compress).request
    assert (list(request.token_ids), request.prompt_tokens, request.max_tokens, request.choices) == (ids, 4, 16, 3)
    assert (request.stream, request.generates_text, request.body) == (True, True, frame(message, compress))
    assert request.prompt == route(director, {"prompt": ids}).request.prompt


def test_vllm_text_embeddings_and_other_calls(director):
    text = call(director, GenerateRequest(text="twelve bytes")).request
    assert (text.prompt_tokens, text.token_counts, text.max_tokens, text.stream) == (3, None, None, False)
    embed = call(director, GenerateRequest(tokenized={"input_ids": [5, 6]}), f"{VLLM}/Embed").request
    assert (embed.operation, embed.token_counts, embed.generates_text) == ("embedding", (2,), False)
    assert not call(director, b"", f"{VLLM}/HealthCheck").request.does_inference


def test_the_same_placeholders_for_another_image_are_no_prefix_match(director):
    first, second = (
        call(director, GenerateRequest(tokenized={"input_ids": [7] * 99}, mm_inputs={"mm_hashes": [digest]})).request
        for digest in "ab"
    )
    assert (first.has_media, first.prompt_tokens, first.prompt[:256] == second.prompt[:256]) == (True, 99, False)


@pytest.mark.parametrize(
    ("message", "method", "cause"),
    [
        (GenerateRequest(request_id="a"), f"{VLLM}/Generate", "needs `tokenized` or `text`"),
        (GenerateRequest(text="a"), f"{VLLM}/Embed", "needs `tokenized`"),
        (b"\x12\x05a", f"{VLLM}/Generate", "not valid protobuf"),
        (b"\x12\x03\x12\x01\xff", f"{VLLM}/Generate", "not valid protobuf"),
        (PredictRequest(endpoint="e"), f"{VERTEX}/RawPredict", "needs an `http_body`"),
        (PredictRequest(http_body={"data": b"{}"}), f"{VERTEX}/ChatCompletions", "the field 'messages'"),
    ],
)
def test_a_call_that_no_server_could_take_is_refused(director, message, method, cause):
    refused = refusal(call, director, message, method)
    assert (refused.status, cause in refused.message) == (400, True)


def test_vllm_usage_is_the_last_that_a_message_reports(director):
    def generate():
        return call(director, GenerateRequest(text="hi"))

    chunk = frame(GenerateResponse(chunk={"token_ids": [9], "prompt_tokens": 11, "completion_tokens": 1}))
    counts = {"prompt_tokens": 11, "completion_tokens": 4, "cached_tokens": 8}
    complete = frame(GenerateResponse(complete={"finish_reason": "stop", **counts}), gzip.compress)
    silent = frame(GenerateResponse(chunk={"token_ids": [9]}))
    assert usage_of(director, generate, chunk + silent) == Usage(prompt_tokens=11, output_tokens=1, cached_tokens=0)
    expected = Usage(prompt_tokens=11, output_tokens=4, cached_tokens=8)
    assert usage_of(director, generate, chunk + frame(b"\xff") + complete) == expected
    assert usage_of(director, generate, frame(bytes(MAX_MESSAGE_BYTES + 1)) + complete) == expected

    def embed():
        return call(director, GenerateRequest(tokenized={"input_ids": [1]}), f"{VLLM}/Embed")

    embedded = frame(EmbedResponse(embedding=[0.5, 1], prompt_tokens=6))
    assert usage_of(director, embed, embedded) == Usage(prompt_tokens=6, output_tokens=0)


def vertex(body):
    return PredictRequest(endpoint="projects/p", http_body={"content_type": "application/json", "data": body})


@pytest.mark.parametrize(
    ("method", "path", "field"),
    [
        ("ChatCompletions", "/v1/chat/completions", "messages"),
        ("RawPredict", "/v1/responses", "input"),
        ("StreamRawPredict", "/v1/responses", "input"),
    ],
)
def test_a_vertex_call_reads_like_the_json_inside_it(director, method, path, field):
    body = json.dumps({"model": "m", field: [{"role": "user", "content": "Hello there"}], "stream": True}).encode()
    request, plain = call(director, vertex(body), f"{VERTEX}/{method}").request, route(director, body, path).request
    assert (request.model, request.stream, request.prompt, request.operation) == (
        "m",
        True,
        plain.prompt,
        plain.operation,
    )
    assert (request.path, request.body) == (f"/{VERTEX}/{method}", frame(vertex(body)))


def test_a_vertex_model_is_rewritten_inside_its_message_and_usage_is_read(director):
    body, name = b'{"top_p": 1.10, "model": "%b", "messages": []}', "n" * 200

    def send():
        return call(director, vertex(body % b"m"), f"{VERTEX}/ChatCompletions", **{"x-llm-d-model-name-rewrite": name})

    assert send().request.body == frame(vertex(body % name.encode()))
    pieces = (b'data: {"choices": []}\n\ndata: {"usage": {"prompt_', b'tokens": 11, "completion_tokens": 4}}\n\n')
    answer = b"".join(frame(HttpBody(data=piece)) for piece in pieces)
    assert usage_of(director, send, answer) == Usage(prompt_tokens=11, output_tokens=4)


def test_sglang_requests(director):
    body = {"input_ids": [1, 2, 3], "extra_key": "tenant", "sampling_params": {"max_new_tokens": 9}, "stream": True}
    request = route(director, body, "/generate").request
    assert (request.token_counts, request.cache_salt, request.max_tokens, request.stream) == ((3,), "tenant", 9, True)
    assert route(director, {"input_ids": [[1], [2, 3]]}, "/generate").request.token_counts == (1, 2)
    assert route(director, {"text": "twelve bytes"}, "/generate").request.prompt_tokens == 3
    assert refusal(route, director, {"stream": True}, "/generate").status == 400
    assert route(director, {"token_ids": [1]}, "/inference/v1/generate").request.protocol == "vllm"
    assert route(director, {}, "/api/generate").request.protocol == ""


def test_sglang_usage(director):
    def send():
        return route(director, {"input_ids": [1]}, "/generate")

    def answer(output):
        counts = {"prompt_tokens": 110, "completion_tokens": output, "cached_tokens": 8}
        return json.dumps({"text": '"prompt_tokens": 5,', "meta_info": counts}).encode()

    stream = b"data: %b\n\ndata: %b\n\ndata: [DONE]\n\n" % (answer(1), answer(24))
    one = Usage(prompt_tokens=110, output_tokens=24, cached_tokens=8)
    assert usage_of(director, send, stream, "text/event-stream") == one
    assert usage_of(director, send, answer(24), "application/json") == one
    batch = usage_of(director, send, b"[%b, %b]" % (answer(1), answer(24)), "application/json")
    assert batch == Usage(prompt_tokens=220, output_tokens=25, cached_tokens=16)
