"""Standard clients against the mixed pool, which they cannot tell from one server."""

import json
from collections import Counter

import httpx
import pytest

from tests.harness.processes import wait_for
from tests.harness.servers import Triton
from tests.servers.gateway import NOT_LOADED, Gateway, ask, call, tensor

pytestmark = pytest.mark.servers
both_protocols = pytest.mark.parametrize("client", ["tritonclient-http", "tritonclient-grpc"])

TIMES = 20
TEXT = call("text", tensor("PROMPT", "BYTES", [1, 1], ["triton"]), tensor("RESPONSE_LIMIT", "INT32", [1, 1], [3]))
PLAIN = call("plain", tensor("said", "BYTES", [2], ["mlserver", "é"]), tensor("n", "INT64", [1, 2], [-(2**63), 7]))
LINEAR = call("linear", tensor("x", "FP32", [2, 3], [1, 2, 3, 0, 0, 1]))
STAMP = call("stamp", tensor("X", "INT32", [1], [0]))
HELD = ("text", "counter", "plain", "linear")


def always(send, client, calls, at_once=4):
    """The one answer that each call gets, however often it is made."""
    answers = send(client, [each for each in calls for _ in range(TIMES)], at_once=at_once)
    runs = [answers[start : start + TIMES] for start in range(0, len(answers), TIMES)]
    assert runs == [run[:1] * TIMES for run in runs]
    return [run[0] for run in runs]


def is_ready(server, model):
    return httpx.get(f"{server.url}/v2/models/{model}/ready").is_success


@both_protocols
def test_health_readiness_metadata_and_the_index(send, client):
    health = [ask("is_server_live"), ask("is_server_ready"), ask("get_server_metadata")]
    ready = [
        ask("is_model_ready", *each)
        for each in (*zip(HELD), ("linear", "1.0"), ("linear", "9"), ("sleeper",), ("nope",))
    ]
    metadata = [ask("get_model_metadata", model) for model in (*HELD, "nope")]
    answers = iter(always(send, client, [*health, *ready, *metadata, ask("get_model_repository_index")]))
    assert (next(answers), next(answers), next(answers)["name"]) == (True, True, "triton")
    assert [next(answers) for _ in ready] == [True] * 5 + [False] * 3
    assert [next(answers).get("name") for _ in HELD] == list(HELD)
    assert NOT_LOADED in next(answers)["error"]

    index = next(answers)
    entries = index["models"] if client.endswith("grpc") else index
    ready_models = [(each["name"], each.get("version")) for each in entries if each.get("state") == "READY"]
    assert ready_models == [
        ("counter", "1"),
        ("echo", None),
        ("linear", "1.0"),
        ("plain", None),
        ("rows", "v2"),
        ("text", "1"),
    ]
    assert "sleeper" in [each["name"] for each in entries]


@both_protocols
def test_tritonclients_defaults_reach_every_server(send, gateway_for, client):
    converted = gateway_for(client).picker.metric("epp_tensor_conversions_total")
    versioned = LINEAR | {"options": {"model_version": "1.0"}}
    answers = send(client, [TEXT, PLAIN, LINEAR, versioned] * TIMES, at_once=16)
    outputs = [{name: data for name, data in answer.items() if name.lower() != "batch_size"} for answer in answers]
    linear = {"y": [14.5, 3.5]}
    assert outputs == [{"RESPONSE": ["tri"]}, {"said": ["mlserver", "é"], "n": [-(2**63), 7]}, linear, linear] * TIMES
    # Triton takes both forms as they are, and MLServer takes raw contents.
    expected = TIMES * (2 if client.endswith("grpc") else 3)
    assert gateway_for(client).picker.metric("epp_tensor_conversions_total") - converted == expected


def test_mlserver_reads_each_converted_datatype_back_as_it_was_sent(send):
    extremes = {f"INT{bits}": [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1] for bits in (8, 16, 32, 64)}
    extremes |= {f"UINT{bits}": [0, 2**bits - 1] for bits in (8, 16, 32, 64)}
    extremes |= {"BOOL": [True, False], "FP16": [65504, 2**-24], "FP32": [2.0**127, 2**-149], "FP64": [0.1, 5e-324]}
    inputs = [tensor(datatype, datatype, [2], values) for datatype, values in extremes.items()]
    assert send("tritonclient-http", [call("plain", *inputs)]) == [extremes]


@pytest.mark.parametrize("client", ["kserve-http", "kserve-grpc"])
def test_the_kserve_sdk(send, client):
    ready = [ask("is_server_live"), ask("is_server_ready"), *(ask("is_model_ready", each) for each in (*HELD, "nope"))]
    *verdicts, text, plain, linear = always(send, client, [*ready, TEXT, PLAIN, LINEAR])
    assert verdicts == [True] * 6 + [False]
    assert (text["RESPONSE"], plain["said"], linear["y"]) == (["tri"], ["mlserver", "é"], [14.5, 3.5])


@both_protocols
def test_a_load_or_an_unload_holds_from_the_very_next_call(send, gateway_for, client):
    cycle = [ask("unload_model", "plain"), ask("is_model_ready", "plain"), PLAIN]
    cycle += [ask("load_model", "plain"), ask("is_model_ready", "plain"), PLAIN]
    wait_for(lambda: "said" in send(client, [PLAIN])[0], "the other gateway's last load to be scraped")
    answers = send(client, cycle * TIMES)
    assert answers == answers[:6] * TIMES
    unloaded, ready_before, refused, loaded, ready_after, served = answers[:6]
    assert (unloaded, ready_before, loaded, ready_after) == (None, False, None, True)
    assert (NOT_LOADED in refused["error"], served["said"]) == (True, ["mlserver", "é"])
    for other in ("json", "stub"):
        wait_for(lambda other=other: "said" in send(other, [call("plain", PLAIN["inputs"][0])])[0])


@both_protocols
def test_loads_reach_both_tritons_and_failures_are_named(servers, send, client):
    tritons = (servers.triton, servers.other_triton)
    assert always(send, client, [ask("load_model", "sleeper")], at_once=1) == [None]
    assert [is_ready(each, "sleeper") for each in tritons] == [True, True]
    unloads = [ask("unload_model", each) for each in ("sleeper", "nope", "linear")]
    unloaded, unknown, torchserve, unloadable = always(send, client, [*unloads, ask("load_model", "nope")], at_once=1)
    assert (unloaded, [is_ready(each, "sleeper") for each in tritons]) == (None, [False, False])
    assert unknown["error"] == f"model 'nope' {NOT_LOADED}"
    assert f"management API (on {servers.torchserve.name})" in torchserve["error"]
    assert all(each.name in unloadable["error"] for each in (*tritons, servers.mlserver))


@pytest.fixture(scope="module")
def stamp(servers):
    servers.triton.load("stamp")
    yield
    servers.triton.unload("stamp")


@both_protocols
def test_a_canary_of_a_version_and_the_switch(servers, stamp, transport, tmp_path, client):
    def rule(model, *targets):
        targets = [{"modelRewrite": target, "weight": weight} for target, weight in targets]
        return {"matches": [{"model": {"value": model}}], "targets": targets}

    rules = [
        rule("stamp", ("stamp/versions/1", 90), ("stamp/versions/2", 10)),
        rule("line", ("linear/versions/1.0", 1)),
    ]
    rewrite = {"apiVersion": "llm-d.ai/v1alpha2", "kind": "InferenceModelRewrite", "metadata": {"name": "canary"}}
    (objectives := tmp_path / "objectives.json").write_text(json.dumps(rewrite | {"spec": {"rules": rules}}))
    flags = (f"--objectives-file={objectives}", "--model-management=false")
    with Gateway(tmp_path, servers.all, *flags, grpc=client.endswith("grpc"), transport=transport) as gateway:
        *answers, line, refused = gateway.send(
            client, [*[STAMP] * 400, LINEAR | {"model": "line"}, ask("unload_model", "stamp")], 4
        )
        served = Counter(answer["VERSION"][0] for answer in answers)
        assert served.keys() == {1, 2} and 15 <= served[2] <= 70  # Five standard deviations, or nearly.
        for version, count in served.items():
            assert (
                gateway.picker.metric("llm_d_epp_request_total", target_model_name=f"stamp/versions/{version}") == count
            )
    assert line["y"] == [14.5, 3.5]
    assert (refused["code"] in ("403", "PERMISSION_DENIED"), is_ready(servers.triton, "stamp")) == (True, True)


@pytest.fixture(scope="module")
def guarded_triton(tmp_path_factory):
    flags = [f"--{api}=model-repository:team=secret" for api in ("http-restricted-api", "grpc-restricted-protocol")]
    with Triton(tmp_path_factory.mktemp("guarded"), flags=flags) as triton:
        yield triton.wait_ready()


@both_protocols
def test_a_client_without_the_servers_key_gets_no_index_and_unloads_nothing(guarded_triton, tmp_path, client):
    grpc = client.endswith("grpc")
    key = {"triton-grpc-protocol-team" if grpc else "team": "secret"}
    calls = [
        ask("get_model_repository_index"),
        ask("unload_model", "text"),
        ask("get_model_repository_index", headers=key),
    ]
    with Gateway(tmp_path, [guarded_triton], grpc=grpc, lists_are_readable=False) as gateway:
        index, unload, allowed = gateway.send(client, calls)
    assert all("is restricted" in each["error"] and "triton-127" not in each["error"] for each in (index, unload))
    assert "text" in json.dumps(allowed) and is_ready(guarded_triton, "text")
