"""Rewrites that name a version."""

from collections import Counter

import pytest

from epp.experimental import ModelInfo
from epp.state.objectives import Objectives, RewriteRule
from tests.harness.inprocess import make_director, make_endpoints, route
from tests.harness.oip import GRPC, SERVICE, InferRequest, call, frame, infer, message, refusal, send, tensor

BODY = infer(tensor())


def canary(*targets, weights=(1,), engine="", endpoints=None):
    objectives = Objectives()
    objectives.replace_rules([RewriteRule("canary", ("m",), targets, weights)])
    return make_director(endpoints=endpoints or make_endpoints(1, engine=engine), objectives=objectives)


@pytest.mark.parametrize(
    ("target", "asked", "sent"),
    [
        ("m/versions/2", "/v2/models/m/infer?a=b", "/v2/models/m/versions/2/infer?a=b"),
        ("n/versions/v 2", "/v2/models/m/infer", "/v2/models/n/versions/v%202/infer"),
        ("m/versions/2", "/v2/models/m/versions/1/infer", "/v2/models/m/versions/1/infer"),
        ("n/versions/2", "/v2/models/m/versions/1/infer", "/v2/models/n/versions/2/infer"),
        ("n", "/v2/models/m/versions/1/infer", "/v2/models/n/versions/1/infer"),
        ("m/versions/2", "/v2/models/m/generate", "/v2/models/m/versions/2/generate"),
        ("m/versions/2.0", "/predictions/m", "/predictions/m/2.0"),
    ],
)
def test_the_path_gets_the_version_unless_the_client_chose_one_of_that_model(target, asked, sent):
    assert send(canary(target), BODY, asked).headers[":path"] == sent


def test_torchserve_gets_a_version_on_the_route_where_it_takes_one():
    assert send(canary("m/versions/2.0", engine="torchserve"), BODY).headers[":path"] == "/predictions/m/2.0"


def test_a_route_that_has_no_versions_says_so():
    assert "cannot be written" in refusal(send, canary("m/versions/2"), BODY, "/v1/models/m:predict").message


def test_grpc_gets_the_version_in_every_message_of_a_stream():
    director = canary("n/versions/1", "n/versions/2", weights=(1, 1))
    assert InferRequest.FromString(call(director, message(tensor(), model_version="9")).body[5:]).model_version != "9"
    exchange = route(director, frame(message(tensor())), f"/{SERVICE}/ModelStreamInfer", GRPC)
    first = InferRequest.FromString(exchange.request.body[5:])
    assert first == message(tensor(), model="n", model_version=exchange.request.target_version)
    assert {director.check_late_body(exchange, frame(message(tensor()))) for _ in range(10)} == {exchange.request.body}


def test_each_version_gets_its_share_on_the_pods_that_have_it():
    endpoints = make_endpoints(2)
    for endpoint, version in zip(endpoints, "12", strict=True):
        endpoint.models = {"m": ModelInfo(versions=frozenset(version))}
    director = canary("m/versions/1", "m/versions/2", weights=(90, 10), endpoints=endpoints)
    exchanges = [route(director, BODY, "/v2/models/m/infer") for _ in range(500)]
    seen = Counter((each.request.versioned_target, each.response.endpoint.name) for each in exchanges)
    assert seen.keys() == {("m/versions/1", "pod-0"), ("m/versions/2", "pod-1")}
    assert 30 < seen["m/versions/2", "pod-1"] < 70
