"""What each way of wiring the gateway tells the picker, and what the picker does with it."""

import asyncio
import contextlib
import hashlib
import json

import pytest
import yaml

from tests.harness import envoy
from tests.harness.backend import Backend
from tests.harness.processes import eventually, free_port

COMPLETION = {"model": "m", "prompt": "hello", "stream": True}
IN_FLIGHT = "llm_d_epp_inflight_requests"
FALLBACKS = """
plugins:
- {type: max-score-picker, parameters: {maxNumOfEndpoints: 2}}
- {type: destination-endpoint-served-verifier}
"""


@contextlib.asynccontextmanager
async def open_stream(client):
    """Yields the rest of the lines, once the first has come."""
    async with client.stream("POST", "/v1/completions", json=COMPLETION, headers={"x-hold": "stream"}) as response:
        lines = response.aiter_lines()
        response.first = json.loads((await anext(lines)).removeprefix("data: "))
        response.rest = lines
        yield response


@pytest.mark.parametrize(
    ("wiring", "flags", "sees_usage"),
    [
        (envoy.AI_GATEWAY, [], True),
        (envoy.ENVOY_GATEWAY, [], True),
        (envoy.ENVOY_GATEWAY, ["--response-bodies=false"], False),
        (envoy.BODIES_OFF, [], False),
    ],
    ids=["duplex", "streamed", "off-by-override", "off"],
)
async def test_load_is_held_until_the_response_ends_or_the_client_goes(stack, wiring, flags, sees_usage):
    (backend,) = await stack.backends(1)
    picker, client = await stack.gateway([backend], *flags, wiring=wiring)

    def gauges():
        names = (IN_FLIGHT, "llm_d_epp_request_running", "llm_d_epp_extproc_streams_inflight")
        return {picker.metric(name) for name in names}

    unanswered = asyncio.create_task(client.post("/v1/completions", json=COMPLETION, headers={"x-hold": "headers"}))
    await eventually(lambda: backend.active)
    assert gauges() == {1}
    unanswered.cancel()
    await eventually(lambda: gauges() == {0})

    async with open_stream(client):
        assert gauges() == {1}
    await eventually(lambda: gauges() == {0})

    async with open_stream(client) as response:
        assert gauges() == {1}
        backend.release.set()
        assert "data: [DONE]" in [line async for line in response.rest]
    await eventually(lambda: gauges() == {0})
    assert picker.metric("llm_d_epp_request_output_tokens_sum") == (3 if sees_usage else 0)


async def test_a_wiring_that_hides_the_end_is_noticed(stack):
    (backend,) = await stack.backends(1)
    picker, client = await stack.gateway([backend], wiring=envoy.Wiring(response_body="NONE", trailers=False))

    async def noticed():
        async with open_stream(client):
            return picker.metric("epp_response_end_hidden")

    await eventually(noticed)
    assert "hides the end of responses" in picker.log


async def test_a_pod_that_refuses_connections_costs_the_client_nothing(stack):
    (live,) = await stack.backends(1)
    dead = Backend(port=free_port())
    picker, client = await stack.gateway([dead, live], config=FALLBACKS, wiring=envoy.ENVOY_GATEWAY)

    async with contextlib.AsyncExitStack() as streams:
        responses = [await streams.enter_async_context(open_stream(client)) for _ in range(24)]
        assert {response.headers["x-conformance-test-served-endpoint"] for response in responses} == {live.address}
        assert sorted(sample.value for sample in picker.samples() if sample.name == IN_FLIGHT) == [0, 24]

    async def ejected():
        for _ in range(10):
            (await client.post("/v1/completions", json=COMPLETION)).raise_for_status()
        return picker.metric("epp_endpoint_ejected")

    assert await eventually(ejected) == 1


async def test_the_subset_hint(stack):
    backends = await stack.backends(4)
    hint = {
        "metadata_namespace": "envoy.lb.subset_hint",
        "value": {f"{envoy.DESTINATION}-subset": [backends[2].address]},
    }
    kind = "type.googleapis.com/envoy.extensions.filters.http.set_metadata.v3.Config"
    picker = stack.picker(backends=backends)
    gateway = stack.envoy(picker, filters=[{"name": "hint", "typed_config": {"@type": kind, "metadata": [hint]}}])
    client = await stack.client(gateway)
    for number in range(8):
        await client.post("/v1/completions", json={"prompt": str(number)})
        await client.get("/v1/models")
    # The stand-in's answer is no model list, so each of those is asked for by the picker and then passed on.
    assert [backend.received for backend in backends] == [0, 0, 24, 0]


@pytest.mark.parametrize("wiring", ["AI_GATEWAY", "ENVOY_GATEWAY", "BUFFERED", "HEADERS_FIRST"])
async def test_a_request_may_end_in_trailers(stack, wiring):
    (backend,) = await stack.backends(1)
    _, client = await stack.gateway([backend], wiring=getattr(envoy, wiring))
    body = json.dumps(COMPLETION).encode()
    reader, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n")
    writer.write(b"%x\r\n%b\r\n0\r\nchecksum: 1\r\n\r\n" % (len(body), body))
    answer = await asyncio.wait_for(reader.readuntil(b"}}"), 60)
    writer.close()
    assert hashlib.sha256(body).hexdigest().encode() in answer


async def test_the_decode_pod_is_told_its_prefill_pod(stack):
    decode, prefill = await stack.backends(2)
    members = [
        {"name": role, "address": pod.host, "port": str(pod.port), "labels": {"llm-d.ai/role": role}}
        for role, pod in (("decode", decode), ("prefill", prefill))
    ]
    (stack.folder / "pods.yaml").write_text(yaml.safe_dump({"endpoints": members}))
    config = """
    plugins:
    - {type: prefill-filter}
    - {type: decode-filter}
    - {type: always-disagg-pd-decider}
    - {type: disagg-profile-handler, parameters: {deciders: {prefill: always-disagg-pd-decider}}}
    schedulingProfiles:
    - {name: prefill, plugins: [{pluginRef: prefill-filter}]}
    - {name: decode, plugins: [{pluginRef: decode-filter}]}
    """
    _, client = await stack.gateway([], "--endpoints-file", stack.folder / "pods.yaml", config=config)
    spoofed = {"x-prefiller-host-port": "127.6.6.6:80"}
    answer = (await client.post("/v1/completions", json={"prompt": [1, 2, 3]}, headers=spoofed)).json()
    assert (answer["served_by"], answer["headers"]["x-prefiller-host-port"]) == (decode.address, prefill.address)
