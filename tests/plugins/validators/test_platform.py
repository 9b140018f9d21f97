"""Platform limits."""

import json

import pytest

from epp.api.endpoint import ModelInfo
from epp.api.roles import Validator
from epp.config import registry
from tests.harness.inprocess import make_director, make_endpoints, open_exchange, route
from tests.harness.oip import GRPC, SERVICE, frame, infer, message, refusal, tensor

CHAT = "/v1/chat/completions"
SHAPES = {"shapes": [{"promptTokens": 64, "outputTokens": 20}, {"promptTokens": 128, "outputTokens": 10}]}
PADDED = {"maxContext": 2048, "padPromptTo": 64}
FEATURES = ["structured-output", "seed", "prompt-logprobs"]


def limited(*groups, kinds=("small",), **config):
    endpoints = make_endpoints(len(kinds))
    for endpoint, kind in zip(endpoints, kinds, strict=True):
        endpoint.labels = {"kind": kind}
    plugins = [{"type": "platform-limits", "parameters": {"groups": groups}}, {"type": "queue-scorer"}]
    return make_director(json.dumps({"plugins": plugins, **config}), endpoints)


def on(kind, **limits):
    return {"name": kind, "selector": {"matchLabels": {"kind": kind}}, **limits}


def ids(prompt, output=None):
    return {"model": "m", "prompt": [1] * prompt, "max_tokens": output}


def kinds_picked(director, *args):
    return {route(director, *args).response.endpoint.labels["kind"] for _ in range(8)}


@pytest.mark.parametrize(
    ("limits", "prompt", "output", "advice"),
    [
        (SHAPES, 64, 20, None),
        (SHAPES, 65, 10, None),
        (SHAPES, 65, 11, "64 prompt and 20 output tokens or 128 prompt and 10 output tokens"),
        (SHAPES, 64, 21, "64 prompt and 20 output"),
        (SHAPES, 129, 1, "128 prompt and 10 output"),
        (PADDED, 65, 1920, None),
        (PADDED, 65, 1921, "at most 1920 output tokens or a prompt of 64 tokens would fit"),
        (PADDED, 1984, None, None),
        (PADDED, 1985, None, "at most a prompt of 1984 tokens would fit"),
    ],
)
def test_lengths(limits, prompt, output, advice):
    director = limited(limits)
    tensors = [tensor("input_ids", "INT32", [1, prompt], [1] * prompt)]
    tensors += [tensor("max_tokens", "INT32", [1, 1], [output])] if output else []
    for request in [(ids(prompt, output),), (infer(*tensors), "/v2/models/m/generate")]:
        if advice is None:
            route(director, *request)
        else:
            refused = refusal(route, director, *request)
            assert refused.status == 400
            assert f"{prompt} prompt tokens" in refused.message and advice in refused.message


def test_each_prompt_of_a_batch_is_measured_alone():
    director = limited({"maxContext": 10})
    route(director, {"prompt": [[1] * 9] * 3, "max_tokens": 1})
    assert refusal(route, director, {"prompt": [[1], [1] * 10], "max_tokens": 1}).status == 400


def test_a_request_goes_to_the_pods_that_can_serve_it():
    groups = on("small", maxContext=100), on("large", maxContext=1000, unsupported=["seed"])
    director = limited(*groups, kinds=("small", "large"))
    assert kinds_picked(director, ids(10, 10)) == {"small", "large"}
    assert kinds_picked(director, ids(100, 10)) == {"large"}
    assert kinds_picked(director, ids(10, 10) | {"seed": 0}) == {"small"}
    both = refusal(route, director, ids(100, 10) | {"seed": 0}).message
    assert "on small it needs 100 prompt tokens" in both and "on large it must not use seed" in both
    assert kinds_picked(limited(*groups, kinds=("small", "large", "other")), ids(5000, 10)) == {"other"}


def test_an_estimate_steers_but_never_refuses():
    groups, long_text = (on("small", maxContext=100), on("large", maxContext=1000)), {"prompt": "word " * 200}
    assert kinds_picked(limited(*groups, kinds=("small", "large")), long_text) == {"large"}
    assert kinds_picked(limited(*groups), long_text) == {"small"}
    assert "101 output tokens" in refusal(route, limited(*groups), long_text | {"max_tokens": 101}).message


def test_only_the_pods_with_the_model_count():
    director = limited(on("small", maxContext=10), kinds=("small", "large"))
    director.pool.endpoints[0].models, director.pool.endpoints[1].models = {"m": ModelInfo()}, {"other": ModelInfo()}
    assert refusal(route, director, infer(tensor("max_tokens", "INT32", [1], [11])), "/v2/models/m/infer").status == 400


@pytest.mark.parametrize("kinds", [("small",), ()])
async def test_a_refusal_comes_before_the_queue(kinds):
    director = limited({"maxContext": 10}, on("absent", maxContext=2), kinds=kinds, featureGates=["flowControl"])
    assert refusal(open_exchange, director, ids(10, 1)).status == 400
    exchange, waiting = open_exchange(director, ids(5, 1))
    assert waiting is not None or exchange.response is not None
    director.close(exchange)


@pytest.mark.parametrize(
    ("fields", "feature"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "structured-output"),
        ({"text": {"format": {"type": "json_object"}}}, "structured-output"),
        ({"guided_regex": "a+"}, "structured-output"),
        ({"structured_outputs": {"choice": ["a"]}}, "structured-output"),
        ({"tool_choice": "required"}, "structured-output"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "structured-output"),
        ({"seed": 0}, "seed"),
        ({"sampling_params": {"seed": 1}}, "seed"),
        ({"prompt_logprobs": 0}, "prompt-logprobs"),
        ({"echo": True, "logprobs": 1}, "prompt-logprobs"),
        ({"echo": "yes", "logprobs": 1}, "prompt-logprobs"),
        ({"echo": 1, "logprobs": 1}, "prompt-logprobs"),
        ({"echo": "no", "logprobs": 1}, None),
        ({"response_format": {"type": "text"}, "tool_choice": "auto", "seed": None, "logprobs": True}, None),
        ({"response_format": None, "text": "a", "tool_choice": {"type": "none"}, "echo": True}, None),
    ],
)
def test_features(fields, feature):
    body = {"messages": [], **fields}
    route(limited({"unsupported": [other for other in FEATURES if other != feature]}), body, CHAT)
    if feature:
        assert f"must not use {feature}" in refusal(route, limited({"unsupported": [feature]}), body, CHAT).message


def test_features_of_tensor_requests():
    director = limited({"unsupported": ["seed"]})
    assert refusal(route, director, infer(tensor("random_seed")), "/v2/models/m/infer").status == 400
    assert refusal(route, director, {"parameters": {"seed": 1}}, "/v2/models/m/generate").status == 400


VALID_REQUESTS = [
    ({"model": "m", "prompt": "hi", "max_tokens": 5}, "/v1/completions"),
    (ids(3, 5), "/v1/completions"),
    ({"model": "m", "messages": [{"role": "user", "content": "hi"}]}, CHAT),
    ({"model": "m", "input": ["a", "b"]}, "/v1/embeddings"),
    ({"model": "m", "input": "hi"}, "/v1/responses"),
    (infer(tensor()), "/v2/models/m/infer"),
    ({"text_input": "hi", "max_tokens": 5}, "/v2/models/m/generate"),
    (b"\x89PNG", "/predictions/other"),
    (frame(message(tensor())), f"/{SERVICE}/ModelInfer", GRPC),
    (b"", "/v2/health/ready", None, "GET"),
    (b"", "/v1/models", None, "GET"),
]
STRICT_PARAMETERS = {
    "platform-limits": {"groups": [SHAPES | PADDED | {"unsupported": FEATURES}]},
    "tensor-validator": {"models": [{"name": "m", "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1]}]}]},
}


@pytest.mark.parametrize("name", [name for name, kind in registry.built_ins().items() if issubclass(kind, Validator)])
def test_every_validator_passes_valid_requests_of_every_kind(name):
    director = make_director(json.dumps({"plugins": [{"type": name, "parameters": STRICT_PARAMETERS.get(name, {})}]}))
    for body, *rest in VALID_REQUESTS:
        sent = body if isinstance(body, bytes) else json.dumps(body).encode()
        assert route(director, sent, *rest).request.body is sent
