"""examples/torchserve, behind the gateway."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.harness.processes import wait_for
from tests.servers.gateway import call, tensor

pytestmark = pytest.mark.servers
both_protocols = pytest.mark.parametrize("client", ["json", "stub"])


def linear(*rows):
    return call("linear", tensor("x", "FP32", [len(rows), 3], [value for row in rows for value in row]))


@both_protocols
def test_concurrent_callers_share_a_batch_and_each_gets_its_own_prediction(send, client):
    answers = send(client, [linear([number, 1, 1], [0, 0, number]) for number in range(32)], at_once=32)
    assert [answer["y"] for answer in answers] == [[number + 5.5, 3 * number + 0.5] for number in range(32)]
    assert max(answer["batch_size"][0] for answer in answers) > 1


@both_protocols
def test_one_bad_request_does_not_fail_its_batch(send, client):
    # Valid as a tensor, so it passes the picker: TorchServe publishes no signature.
    bad = call("linear", tensor("x", "FP32", [1, 2], [1, 2]))
    refusal = {"code": "400", "error": "the model takes one input: x, FP32, with shape [rows, 3]"}

    def shares_a_batch():
        first, refused, last = send(client, [linear([1, 2, 3]), bad, linear([1, 0, 0])], at_once=3)
        assert (first["y"], last["y"]) == ([14.5], [1.5])
        # TorchServe's gRPC front end has no way to fail one request of a batch.
        assert refused == (refusal if client == "json" else {})
        return first["batch_size"] == [3]

    wait_for(shares_a_batch)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xff{",
        b"[]",
        b'{"inputs": 1}',
        b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": ["a", null, {}]}]}',
        b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [99999999999999999999, 3], "data": [1]}]}',
        b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1e38, 1e38, 1e38]}]}',
    ],
)
def test_the_handler_answers_400_even_with_no_picker_before_it(servers, body):
    url = f"{servers.torchserve.url}/v2/models/linear/infer"
    response = httpx.post(url, content=body, headers={"content-type": "application/json"}, timeout=60)
    assert (response.status_code, "error" in response.json()) == (400, True)


def test_its_own_routes_reach_it_in_a_mixed_pool(gateway_for):
    body = {"inputs": linear([1, 2, 3])["inputs"]}
    paths = ["/predictions/linear", "/predictions/linear/1.0", "/v1/models/linear:predict"] * 4
    with ThreadPoolExecutor(len(paths)) as threads:
        answers = list(threads.map(lambda path: gateway_for("json").http.post(path, json=body).json(), paths))
    assert [answer["outputs"][0]["data"] for answer in answers] == [[14.5]] * len(paths)
