"""The fields that came with llm-d.ai/v1."""

import asyncio

import pytest

from epp import Reject
from epp.config.load import load_text
from epp.state.objectives import Objectives
from tests.harness.inprocess import make_director, make_endpoints, open_exchange, route


def objectives(**priorities):
    made = Objectives()
    made.priorities = priorities
    return made


def asking_for(objective):
    return {"x-llm-d-inference-objective": objective}


def test_the_new_discovery_field_wins_over_the_old():
    config = load_text("dataLayer:\n  discovery:\n    pluginRef: old\n    endpoints: {pluginRef: new}")
    assert config.data_layer.discovery.plugin_ref == "new"
    assert config.notices == [
        "the config:3: dataLayer.discovery.pluginRef: ignored, because line 4 sets the same thing"
    ]


@pytest.mark.parametrize(("engine", "written"), [("vllm", b"-7"), ("", b"-7"), ("sglang", b"7")])
def test_priority_is_spliced_in_with_the_engines_own_sign(engine, written):
    config = "requestHandler: {propagatePriority: true}"
    director = make_director(config, make_endpoints(1, engine=engine), objectives(urgent=7))
    body = b'{"seed": 9007199254740993, "priority": %b, "prompt":"hi",  "top_p": 1.10}'
    assert route(director, body % b"-1000", headers=asking_for("urgent")).request.body == body % written
    assert route(director, b'{"prompt": "hi"}').request.field("priority") == 0


@pytest.mark.parametrize(
    ("setting", "path", "body"),
    [
        ("false", "/v1/completions", b'{"prompt": "hi", "priority": 3}'),
        ("true", "/v1/messages/count_tokens", b'{"messages": []}'),
        ("true", "/v2/models/m/infer", b'{"inputs": []}'),
        ("true", "/unknown", b"anything"),
    ],
)
def test_other_bodies_get_no_priority(setting, path, body):
    director = make_director(f"requestHandler: {{propagatePriority: {setting}}}")
    assert route(director, body, path).request.body == body


@pytest.mark.parametrize(
    ("version", "parameter", "opens"),
    [("v1", "", True), ("v1", "failOpen: false", False), ("v1alpha1", "", False), ("v1alpha1", "failOpen: true", True)],
)
def test_fail_open_sends_to_a_full_pool(version, parameter, opens):
    plugin = f"{{type: concurrency-detector, parameters: {{maxConcurrency: 1, {parameter}}}}}"
    director = make_director(f"apiVersion: llm-d.ai/{version}\nplugins: [{plugin}]")
    assert route(director).response.endpoint is not route(director).response.endpoint
    if opens:
        assert route(director).response.endpoint.in_flight == 2
    else:
        with pytest.raises(Reject) as refusal:
            route(director)
        assert refusal.value.status == 429


FALLBACK = """
plugins:
- type: disagg-profile-handler
  parameters: {profiles: {fallback: whole}, deciders: {prefill: always-disagg-pd-decider}}
- {type: label-selector-filter, name: spare, parameters: {matchLabels: {llm-d.ai/role: spare}}}
schedulingProfiles:
- {name: decode, plugins: [pluginRef: decode-filter]}
- {name: prefill, plugins: [pluginRef: prefill-filter]}
- {name: whole, plugins: [pluginRef: spare]}
"""


def test_the_fallback_profile_serves_alone_when_decode_finds_nothing():
    spare, prefill, decode = endpoints = make_endpoints(3)
    for endpoint, role in zip(endpoints, ("spare", "prefill", "decode"), strict=True):
        endpoint.labels = {"llm-d.ai/role": role}
    director = make_director(FALLBACK, endpoints)
    usual = route(director)
    assert (usual.response.endpoint, usual.request.headers["x-prefiller-host-port"]) == (decode, prefill.address)
    director.pool.replace([spare, prefill])
    alone = route(director)
    assert (alone.response.endpoint, alone.request.headers.get("x-prefiller-host-port")) == (spare, None)
    assert (spare.in_flight, prefill.in_flight) == (1, 1)


BANDS = """
featureGates: [flowControl]
plugins: [{type: concurrency-detector, parameters: {maxConcurrency: 1}}]
flowControl:
  saturationDetector: {pluginRef: concurrency-detector}
  defaultRequestTTL: 20ms
  priorityBands: [{priority: 1, defaultRequestTTL: 0s}, {priority: 2, defaultRequestTTL: 1ms}]
"""


async def test_a_bands_ttl_overrides_the_global_one_while_the_pool_has_endpoints():
    director = make_director(BANDS, 1, objectives(patient=1, hasty=2))
    route(director)
    patient, usual, hasty = (open_exchange(director, headers=asking_for(name))[1] for name in ("patient", "", "hasty"))
    expired = []
    for task in (usual, hasty):
        task.add_done_callback(expired.append)
    await asyncio.wait([usual, hasty])
    assert [task.exception().reason for task in expired] == ["rejected-ttl-expired"] * 2
    assert (expired[0], patient.done()) == (hasty, False)
    director.pool.replace([])
    with pytest.raises(Reject) as refusal:
        await patient
    assert refusal.value.status == 503
