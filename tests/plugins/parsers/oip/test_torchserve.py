"""Standard gRPC calls in pools with TorchServe."""

import pytest

from epp.api.endpoint import ModelInfo
from tests.harness.inprocess import make_director, make_endpoints, route
from tests.harness.oip import GRPC, SERVICE, TORCHSERVE_SERVICE, call, frame, message, refusal, tensor

TYPED, RAW = message(tensor()), message(tensor(data=bytes(4)))


def pool(*pods, config=None):
    endpoints = make_endpoints(len(pods))
    for endpoint, (engine, model) in zip(endpoints, pods, strict=True):
        endpoint.engine, endpoint.models = engine, {model: ModelInfo()}
    return make_director(config, endpoints)


@pytest.mark.parametrize("asked", [SERVICE, TORCHSERVE_SERVICE])
@pytest.mark.parametrize(("engine", "service"), [("torchserve", TORCHSERVE_SERVICE), ("triton", SERVICE), ("", None)])
def test_each_pod_gets_the_path_that_it_knows(asked, engine, service):
    request = route(pool((engine, "m")), frame(TYPED), f"/{asked}/ModelInfer", GRPC).request
    assert request.headers[":path"] == f"/{service or asked}/ModelInfer"


def test_fallbacks_all_know_the_path_that_is_sent():
    config = "plugins: [{type: random-picker, parameters: {maxNumOfEndpoints: 4}}]"
    director = pool(*[("torchserve", "m"), ("triton", "m")] * 2, config=config)
    seen = set()
    for _ in range(20):
        exchange = route(director, frame(TYPED), f"/{SERVICE}/ModelInfer", GRPC)
        engines = tuple(director.pool.by_address[address].engine for address in exchange.response.result.addresses)
        seen.add((exchange.request.headers[":path"].split("/")[1], engines))
    assert seen == {(TORCHSERVE_SERVICE, ("torchserve",) * 2), (SERVICE, ("triton",) * 2)}


@pytest.mark.parametrize(("sent", "method"), [(RAW, "ModelInfer"), (TYPED, "ModelStreamInfer")])
def test_what_torchserve_cannot_take_goes_to_another_holder(sent, method):
    director = pool(("torchserve", "m"), ("triton", "m"))
    exchanges = [route(director, frame(sent), f"/{SERVICE}/{method}", GRPC) for _ in range(10)]
    assert {exchange.response.endpoint.engine for exchange in exchanges} == {"triton"}


def test_with_no_other_holder_the_error_says_why():
    director = pool(("torchserve", "m"), ("triton", "other"))
    stream = refusal(call, director, TYPED, "ModelStreamInfer")
    assert (stream.status, "does not implement ModelStreamInfer" in stream.message) == (501, True)


def test_invocations_is_read_as_tensors_only_if_it_then_goes_to_torchserve():
    body = {"model": "m", "messages": []}
    assert route(pool(("vllm", "m"), ("", "m")), body, "/invocations").request.protocol != "oip"
    mixed = pool(("vllm", "m"), ("torchserve", "m"))
    assert {route(mixed, body, "/invocations").response.endpoint.engine for _ in range(6)} == {"torchserve"}
