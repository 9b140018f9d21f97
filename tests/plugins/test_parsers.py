import gzip
import itertools

import pytest

import epp
from epp.plugins.parsers.responses import UsageReader
from epp.testing import make_endpoint, make_request
from tests.harness.inprocess import make_director, route

USER = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize(
    ("prompt", "tokens", "exact"),
    [
        ("12345678", 2, None),
        (["ab", "cd"], 3, None),
        ([1, 2, 3], 3, (3,)),
        ([[1, 2], [3]], 3, (2, 1)),
        ([1, -2], 2, None),
        (list(range(30_000)), 30_000, (30_000,)),
        ([list(range(20_000)), [], [7]], 20_001, (20_000, 0, 1)),
    ],
)
def test_prompt_shapes(prompt, tokens, exact):
    request = make_request({"prompt": prompt})
    assert (request.prompt_tokens, request.token_counts) == (tokens, exact)


@pytest.mark.parametrize(
    ("path", "body", "understood"),
    [
        ("/v1/completions?x=1", {"prompt": "a", "max_tokens": "16"}, ("openai", "completion", 16)),
        ("/team/v1/chat/completions/", {"messages": USER, "max_completion_tokens": 5}, ("openai", "chat", 5)),
        ("/v1/chat/completion%73", {"messages": USER, "max_tokens": -1}, ("openai", "chat", None)),
        ("/v1/embeddings", {"input": ["a"]}, ("openai", "embedding", None)),
        ("/v1/responses", {"input": "a", "max_output_tokens": 9}, ("openai", "response", 9)),
        ("/v1/messages", {"messages": USER, "system": "s", "max_tokens": 3}, ("anthropic", "chat", 3)),
        ("/inference/v1/generate", {"token_ids": [1], "sampling_params": {"max_tokens": 4}}, ("vllm", "generate", 4)),
    ],
)
def test_routes(path, body, understood):
    request = make_request({"model": "m", "stream": True, **body}, path=path)
    assert (request.protocol, request.operation, request.max_tokens) == understood
    assert (request.model, request.stream) == ("m", True)
    assert request.prompt


@pytest.mark.parametrize(
    "body",
    [
        b'\xef\xbb\xbf{"prompt": "a"}',
        b'{"prompt": "a", "temperature": NaN, "top_p": -Infinity, "max_tokens": 1e999}',
        b'{"prompt": "\\ud83d", "model": "\\ud83d"}',
        b'{"prompt": "caf\xe9", "model": 7, "stream": "yes"}',
        b'{"prompt": null, "prompt_embeds": "AAAA"}',
        b'{"prompt": [[1, 99999999999999999999999]]}',
    ],
)
def test_odd_bodies_are_left_for_the_server_to_judge(body):
    assert make_request(body).body == body


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "it is empty"),
        (b'{"prompt": "a"', "truncated"),
        (b"prompt=a", "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"messages": []}', "must have the field 'prompt'"),
    ],
)
def test_what_is_plainly_wrong_is_400_with_the_cause(body, cause):
    with pytest.raises(epp.Reject, match=cause) as refusal:
        make_request(body)
    assert refusal.value.status == 400


def ids_tensor(*more):
    return {"inputs": [{"name": "input_ids", "datatype": "INT64", "shape": [1, 2], "data": [[5, 6]]}, *more]}


@pytest.mark.parametrize(
    ("path", "body", "infers", "generates"),
    [
        ("/v1/chat/completions", {"messages": USER}, True, True),
        ("/v1/chat/completions/render", {"messages": USER}, False, False),
        ("/v1/messages/count_tokens", {"messages": USER}, False, False),
        ("/v1/embeddings", {"input": "a"}, True, False),
        ("/v2/models/m/generate", {"text_input": "a"}, True, True),
        ("/v2/models/bert/infer", ids_tensor(), True, False),
        (
            "/v2/models/llm/infer",
            ids_tensor({"name": "max_tokens", "datatype": "INT32", "shape": [1], "data": [9]}),
            True,
            True,
        ),
    ],
)
def test_what_work_a_request_asks_for(path, body, infers, generates):
    request = make_request(body, path=path)
    assert (request.does_inference, request.generates_text) == (infers, generates)


def test_the_first_prompts_ids_are_on_the_request():
    assert list(make_request({"prompt": [[1, 2], [3]]}).token_ids) == [1, 2]
    assert make_request({"prompt": "text"}).token_ids is None


def test_only_posts_of_json_are_parsed():
    assert make_request(method="GET", path="/v1/responses").protocol == ""
    assert make_request(b"--x", path="/v1/audio/transcriptions").protocol == ""
    assert make_request(b"--x", path="/v1/embeddings", headers={"content-type": "multipart/form-data"}).prompt == b""


def test_an_images_size_in_base64_is_not_its_size_in_tokens():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 400_000}}
    request = make_request({"messages": [{"role": "user", "content": [image]}]}, path="/v1/chat/completions")
    assert request.has_media and 256 < request.prompt_tokens < 280


def test_usage_given_in_two_events_is_merged():
    endpoint = make_endpoint()
    response = epp.Response(result=epp.SchedulingResult("p", {"p": [endpoint]}), endpoint=endpoint)
    reader = UsageReader(response)
    reader.feed(
        b'data: {"message": {"usage": {"input_tokens": 20, "cache_read_input_tokens": 8, "output_tokens": 1}}}', False
    )
    reader.feed(b'data: {"usage": {"output_tokens": 15, "input_tokens": "junk"}}', True)
    assert response.usage == epp.Usage(prompt_tokens=28, output_tokens=15, cached_tokens=8)


@pytest.mark.parametrize("headers", [{"content-encoding": "br"}, {"content-type": "multipart/form-data"}])
def test_a_misleading_header_does_not_hide_json_from_validators(headers):
    assert make_request({"prompt": "a", "seed": 1}, headers=headers).field("seed") == 1


def test_a_compressed_body_is_read_and_rewritten():
    director = make_director()
    headers = {"content-encoding": "gzip", "x-llm-d-model-name-rewrite": "new"}
    request = route(director, gzip.compress(b'{"model": "m", "prompt": "abc"}'), headers=headers).request
    assert (request.prompt, gzip.decompress(request.body)) == (b"abc", b'{"model": "new", "prompt": "abc"}')


TOO_LONG = b'{"prompt": [1], "messages": [], "max_tokens": 9999}'


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        ("/v1/completions%0A", TOO_LONG, {}),
        ("/v2/models/m/infer%0a", b'{"inputs": 3}', {}),
        ("/v1/completions", TOO_LONG.replace(b"{", b'{"max_completion_tokens": 1, '), {}),
        ("/v1/chat/completions", TOO_LONG.replace(b"{", b'{"max_output_tokens": 1, '), {}),
        ("/v1/completions", TOO_LONG.decode().encode("utf-16"), {"content-encoding": "br"}),
        ("/v1/completions", TOO_LONG.replace(b"9999", b"9999." + b"0" * 70_000), {}),
        ("/v1/completions", b"{", {"content-encoding": "identity"}),
        ("/v1/completions", TOO_LONG, {"content-encoding": "br"}),
        ("/invocations", TOO_LONG, {}),
        ("/invocations", {"prompt": [1] * 130}, {}),
        ("/invocations", TOO_LONG.decode().encode("utf-16"), {}),
        ("/v1/completions", {"prompt": [1.0] * 130}, {}),
        ("/v1/completions", {"prompt": ["1", True, *[1] * 128]}, {}),
        ("/v1/completions", {"prompt": [["1"] * 130]}, {}),
        ("/v1/chat/completions", {"messages": USER, "max_completion_tokens": 0, "max_tokens": 999}, {}),
        ("/v1/chat/completions", {"messages": USER, "max_completion_tokens": None, "max_tokens": 999}, {}),
        ("/v1/chat/completions/batch", {"messages": [USER], "max_tokens": 999}, {}),
        ("/completion", {"prompt": "a", "n_predict": 999}, {}),
        ("/infill", {"input_prefix": "a", "n_predict": 999}, {}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 1, "n_predict": 999}, {}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 999, "n_predict": 1}, {}),
    ],
    ids=itertools.count(),
)
def test_no_spelling_that_a_server_takes_walks_round_a_validator(path, body, headers):
    config = "plugins: [{type: platform-limits, parameters: {groups: [{maxContext: 128}]}}]"
    director = make_director(config, [make_endpoint(engine="vllm")])
    with pytest.raises(epp.Reject) as caught:
        route(director, body, path, headers)
    assert caught.value.status == 400


@pytest.mark.parametrize("headers", [{"content-encoding": "zstd"}, {"content-type": "multipart/form-data"}])
def test_a_body_that_cannot_be_read_passes_only_where_no_limit_is_set(headers):
    route(make_director(), b"\x28\xb5", headers=headers)
    director = make_director("plugins: [{type: platform-limits, parameters: {groups: [{maxContext: 128}]}}]")
    with pytest.raises(epp.Reject) as caught:
        route(director, b"\x28\xb5", headers=headers)
    assert caught.value.status == 415


@pytest.mark.parametrize("body", [b"1,2,3", b"", {"inputs": [[1]]}, [1]])
def test_other_servers_invocations_pass_unread(body):
    director = make_director(endpoints=[make_endpoint(engine="mlserver")])
    assert route(director, body, "/invocations").request.protocol == ""


def test_a_stream_is_asked_for_in_any_way_that_pydantic_takes():
    asked = [make_request({"prompt": "a", "stream": each}).stream for each in (True, 1, "true", "Yes", 0, "no", None)]
    assert asked == [True] * 4 + [False] * 3


def test_a_tool_is_not_media_and_a_conversation_may_start_empty():
    tools = [{"type": "file_search"}, {"type": "image_generation"}]
    assert not make_request({"input": "a", "tools": tools}, path="/v1/responses").has_media
    assert make_request(b"", path="/v1/conversations").operation == "conversation"


def test_media_is_found_among_text_that_is_full_of_punctuation():
    parts = [{"type": "text", "text": "{a, [b]}" * 10_000}, {"type": "image_url", "image_url": {"url": "x" * 900_000}}]
    request = make_request({"messages": [{"role": "user", "content": parts}]}, path="/v1/chat/completions")
    assert request.has_media and request.prompt_tokens < 21_000
