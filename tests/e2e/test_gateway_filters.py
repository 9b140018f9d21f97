"""The picker among a gateway's other filters and features, in each way of wiring it."""

import asyncio
import copy
import json
from dataclasses import replace

import aiohttp
import pytest

from tests.harness import envoy
from tests.harness.backend import Backend, converse
from tests.harness.envoy import DESTINATION, Envoy, Wiring
from tests.harness.processes import eventually, free_port

COMPLETION = {"model": "m", "prompt": "hello"}
IN_FLIGHT = "llm_d_epp_inflight_requests"
REQUESTS = "llm_d_epp_request_total"
OVERRIDE = {"allow_mode_override": True}
AI_BUFFERED = Wiring("BUFFERED", "BUFFERED", filter=OVERRIDE)
REPORTS_UPSTREAM = replace(envoy.ENVOY_GATEWAY, filter={**OVERRIDE, "response_attributes": ["upstream.address"]})
WIRINGS = {
    "duplex": Wiring(),
    "duplex-bodies-off": envoy.BODIES_OFF,
    "envoy-gateway": REPORTS_UPSTREAM,
    "ai-gateway": AI_BUFFERED,
    "streamed": envoy.STREAMED,
    "headers-first": replace(envoy.HEADERS_FIRST, filter=OVERRIDE),
}


def http_filter(name, kind, **settings):
    kind = f"type.googleapis.com/envoy.extensions.filters.http.{name}.v3.{kind}"
    return {"name": name, "typed_config": {"@type": kind, **settings}}


ALWAYS = {"default_value": {"numerator": 100}, "runtime_key": "always"}
API_KEY = http_filter(
    "api_key_auth", "ApiKeyAuth", credentials=[{"key": "open", "client": "c"}], key_sources=[{"header": "x-api-key"}]
)
ONE_A_DAY = http_filter(
    "local_ratelimit",
    "LocalRateLimit",
    stat_prefix="limit",
    token_bucket={"max_tokens": 1, "fill_interval": "86400s"},
    filter_enabled=ALWAYS,
    filter_enforced=ALWAYS,
)


def gateways(stack, pickers, backends, edit, wirings=WIRINGS):
    """One Envoy with a listener for each wiring, changed by `edit(manager)`. Returns their URLs by name."""
    urls, listeners, clusters = {}, [], {}
    for name, wiring in wirings.items():
        port, addresses = free_port(), [backend.address for backend in backends]
        resources = envoy.bootstrap(port, [picker.port for picker in pickers], wiring, addresses)["static_resources"]
        resources = json.loads(json.dumps(resources).replace('"models', f'"{name}-models'))
        edit(resources["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"])
        listeners += resources["listeners"]
        clusters |= {cluster["name"]: cluster for cluster in resources["clusters"]}
        urls[name] = f"http://127.0.0.1:{port}"
    config = {"static_resources": {"listeners": listeners, "clusters": list(clusters.values())}}
    stack.exits.enter_context(Envoy(stack.folder, config, port))
    return urls


@pytest.fixture(scope="module")
def transport():
    """Nothing here reaches below the stream."""
    return "direct"


@pytest.fixture
async def session():
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=60)) as session:
        yield session


async def post(session, url, path="/v1/completions", body=COMPLETION, **headers):
    async with session.post(url + path, json=body, headers=headers) as answer:
        return answer.status, await answer.text()


async def test_the_gateways_own_answers_pass_whole_and_are_no_servers_errors(stack, session):
    def surround(manager):
        picker_filter, router = manager["http_filters"]
        manager["http_filters"] = [API_KEY, picker_filter, ONE_A_DAY, router]

    backends = await stack.backends(1)
    picker = stack.picker(backends=backends)
    key = {"x-api-key": "open"}
    for name, url in gateways(stack, [picker], backends, surround).items():
        assert await post(session, url) == (401, "Client authentication failed."), name
        assert (await post(session, url, **key))[0] == 200, name
        assert await post(session, url, **key) == (429, "local_rate_limited"), name
    await eventually(lambda: picker.metric("llm_d_epp_extproc_streams_inflight") == 0)
    errors = "llm_d_epp_request_error_total"
    assert picker.metric(errors) == picker.metric(errors, error_code="ResourceExhausted") == len(WIRINGS)
    assert (picker.metric(REQUESTS), picker.metric(IN_FLIGHT)) == (2 * len(WIRINGS), 0)


async def test_websockets_are_routed_spread_and_counted_while_open(stack, session):
    def in_flight():
        return [sample.value for sample in picker.samples() if sample.name == IN_FLIGHT]

    def allow_upgrades(manager):
        manager["upgrade_configs"] = [{"upgrade_type": "websocket"}]

    backends = await stack.backends(2)
    for backend in backends:
        backend.handler = converse
    picker = stack.picker("--body-timeout=1ms", backends=backends)
    for name, url in gateways(stack, [picker], backends, allow_upgrades).items():
        async with asyncio.timeout(60):
            rewrite = {"x-gateway-model-name-rewrite": "other"}
            sockets = [await session.ws_connect(f"{url}/v1/realtime{q}", headers=rewrite) for q in ("", "?model=m") * 2]
            for socket, greeting in zip(sockets, ("session.created", "session.created for other") * 2, strict=True):
                assert await socket.receive_str() == greeting, name
                for text in ('{"model": "other"}', "x" * 200_000):
                    await socket.send_str(text)
                    assert await socket.receive_str() == text, name
        assert in_flight() == [backend.active for backend in backends] == [2, 2], name
        for socket in sockets:
            await socket.close()
        await eventually(lambda: in_flight() == [0, 0] and not any(backend.active for backend in backends), name)


async def test_a_rewritten_path_keeps_its_route(stack, session):
    def route_one_model(manager):
        for route in manager["route_config"]["virtual_hosts"][0]["routes"]:
            route["match"]["prefix"] = "/v2/models/public/"

    backends = await stack.backends(1)
    picker = stack.picker(backends=backends)
    tensors = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}
    wirings = {name: WIRINGS[name] for name in ("duplex", "envoy-gateway", "ai-gateway")}
    for name, url in gateways(stack, [picker], backends, route_one_model, wirings).items():
        rewrite = {"x-gateway-model-name-rewrite": "private"}
        status, text = await post(session, url, "/v2/models/public/infer", tensors, **rewrite)
        assert (status, json.loads(text)["path"]) == (200, "/v2/models/private/infer"), name


ONE_AT_A_TIME = """
featureGates: [flowControl]
plugins: [{type: queue-scorer}, {type: concurrency-detector, parameters: {maxConcurrency: 1}}]
flowControl: {saturationDetector: {pluginRef: concurrency-detector}}
"""


@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_request_that_passes_the_filter_again_is_counted_once(stack, session, replicas):
    def triple(manager):
        manager["http_filters"][:1] = [copy.deepcopy(manager["http_filters"][0]) for _ in range(3)]

    backends = await stack.backends(1)
    env = {"EPP_REPLICA_KEY": "known to both"} if replicas > 1 else {}
    pickers = [stack.picker(backends=backends, config=ONE_AT_A_TIME, env=env) for _ in range(replicas)]
    wirings = {"buffered": AI_BUFFERED, "no-override": envoy.BUFFERED, "duplex": Wiring()}
    for name, url in gateways(stack, pickers, backends, triple, wirings).items():
        answers = await asyncio.gather(*(post(session, url) for _ in range(10)))
        assert {status for status, _ in answers} == {200}, name
        assert name == "duplex" or {json.loads(text)["model"] for _, text in answers} == {"m"}
    assert sum(picker.metric(REQUESTS) for picker in pickers) == backends[0].received == 30
    assert any("more than once" in picker.log for picker in pickers)


async def test_a_client_cannot_pass_for_a_routed_request(stack, session):
    backend, outsider = await stack.backends(2)
    picker = stack.picker(backends=[backend])
    url = stack.envoy(picker, wiring=AI_BUFFERED).url
    seen = json.loads((await post(session, url))[1])["headers"]
    replayed = {name: seen[name] for name in (DESTINATION, "x-epp-routed", "x-request-id")}
    for headers in (replayed, replayed | {DESTINATION: outsider.address}, replayed | {"x-epp-routed": "1"}):
        assert (await post(session, url, body=["no object"], **headers))[0] == 400
        assert json.loads((await post(session, url, **headers))[1])["served_by"] == backend.address
    assert (picker.metric(REQUESTS), outsider.received) == (4, 0)


async def test_a_retry_is_seen_in_the_upstream_address(stack, session):
    def hide_the_served_endpoint(manager):
        del manager["http_filters"][0]["typed_config"]["metadata_options"]

    (live,), dead = await stack.backends(1), Backend(port=free_port())
    config = "plugins: [{type: max-score-picker, parameters: {maxNumOfEndpoints: 2}}]"
    picker = stack.picker(backends=[dead, live], config=config)
    (url,) = gateways(stack, [picker], [dead, live], hide_the_served_endpoint, {"it": REPORTS_UPSTREAM}).values()

    async def ejected():
        for _ in range(10):
            assert (await post(session, url))[0] == 200
        return picker.metric("epp_endpoint_ejected")

    assert await eventually(ejected) == 1


async def test_an_event_stream_is_not_held_by_a_gateway_that_buffers(stack, session):
    (backend,) = await stack.backends(1)
    picker = stack.picker(backends=[backend])
    url = stack.envoy(picker, wiring=AI_BUFFERED).url
    async with session.post(f"{url}/v1/completions", json=COMPLETION, headers={"x-hold": "stream"}) as answer:
        assert b"served_by" in await answer.content.readline()
        backend.release.set()
        assert (await answer.read()).endswith(b"[DONE]\n\n")
    await eventually(lambda: picker.metric("llm_d_epp_request_output_tokens_sum") == 3)


async def test_a_subset_hint_may_be_one_string(stack, session):
    backends = await stack.backends(3)
    hint = {f"{DESTINATION}-subset": f"{backends[1].address}, 127.0.0.1:1"}
    hinting = http_filter(
        "set_metadata", "Config", metadata=[{"metadata_namespace": "envoy.lb.subset_hint", "value": hint}]
    )
    picker = stack.picker(backends=backends)
    url = stack.envoy(picker, filters=[hinting]).url
    for number in range(8):
        await post(session, url, body={"prompt": str(number)})
    assert [backend.received for backend in backends] == [0, 8, 0]
    assert picker.log.count("can cut full-duplex responses short") == 1
