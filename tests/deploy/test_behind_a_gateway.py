"""Traffic through a real Envoy, configured from what the chart renders and from what else a Gateway may have."""

import asyncio
import contextlib
import functools
import hashlib
import json
import os
from collections import Counter

import aiohttp
import grpc
import httpx
import pytest
import yaml
from aiohttp import web
from envoy_data_plane.envoy.service.ext_proc import v3 as ext_proc

from tests.harness.backend import converse
from tests.harness.chart import MODES, render
from tests.harness.installation import HOSTS, Installation
from tests.harness.kube import manifest
from tests.harness.processes import eventually
from tests.harness.tools import ROOT

PLUGIN = """
import epp

class OnlyHost(epp.Filter):
    def filter(self, request, endpoints):
        return [e for e in endpoints if request.headers.get("x-host", e.host) == e.host]
"""
PLACES = 2 * len(HOSTS)
VALUES = {
    # Servers come and go with each test, and a picker that noticed would eject them.
    "flags": {"refresh-metrics-interval": "1h"},
    "pluginFiles": {"my_plugins.py": PLUGIN},
    "config": {
        "featureGates": ["flowControl"],
        "plugins": [
            {"type": "my_plugins:OnlyHost"},
            {"type": "active-request-scorer"},
            {"type": "concurrency-detector", "parameters": {"maxConcurrency": 2}},
        ],
        "flowControl": {"saturationDetector": {"pluginRef": "concurrency-detector"}},
    },
}
BODY = {"model": "m", "prompt": "hello"}
OPEN, QUEUED = "llm_d_epp_extproc_streams_inflight", "llm_d_epp_flow_control_queue_size"
RUNNING, COUNTED = "llm_d_epp_request_running", "llm_d_epp_request_total"
GATEWAYS = ["envoy-gateway", "ai-gateway"]
ELSEWHERE = "other.example.com"
TWO_HOSTNAMES = {"gateway": {"hostnames": ["a.example.com", "b.example.com"]}}


def wirings(*modes, bodies=(False, True)):
    cases = [pytest.param((m, b), id=f"{m}-bodies-{'on' if b else 'off'}") for m in modes for b in bodies]
    return pytest.mark.parametrize("installed", cases, indirect=True)


def on_gateway(kind, **spec):
    target = {"kind": "Gateway", "name": "inference-gateway"}
    return manifest("gateway.envoyproxy.io/v1alpha1", kind, "for-all", spec={"targetRefs": [target], **spec})


def two_listeners():
    listeners = [{"name": name, "port": 80} for name in ("http", "more")]
    return manifest("gateway.networking.k8s.io/v1", "Gateway", "inference-gateway", spec={"listeners": listeners})


def other_route(port, **more):
    """Someone else's, which leads to the same servers without the picker."""
    rule = {"backendRefs": [{"name": "other", "port": port}], "matches": more.pop("matches", [{}])}
    return [
        manifest("v1", "Service", "other", spec={"ports": [{"port": port}]}),
        manifest("gateway.networking.k8s.io/v1", "HTTPRoute", "other", spec={"rules": [rule], **more}),
    ]


def complete(client, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return asyncio.ensure_future(client.post("/v1/completions", json=BODY, headers=headers))


@pytest.fixture(scope="module")
def installations(tmp_path_factory):
    with contextlib.ExitStack() as exits:

        @functools.cache
        def install(mode, bodies):
            values = VALUES | {"gateway": {"mode": mode}, "responseBodies": bodies}
            return exits.enter_context(Installation(tmp_path_factory.mktemp(mode), values))

        yield install


@pytest.fixture
async def installed(installations, request):
    installation = installations(*request.param)
    yield installation
    await eventually(lambda: not installation.picker.metric(OPEN) and not installation.picker.metric(RUNNING))


@pytest.fixture
async def backends(installed):
    async with installed.backends() as started:
        yield started


@wirings(*GATEWAYS)
@pytest.mark.parametrize("limit_first", [False, True], ids=["default-order", "limit-first"])
async def test_keys_cors_and_a_rate_limit_answer_as_they_do_on_other_routes(installed, backends, limit_first):
    origin = "https://app.example.com"
    beside = [
        manifest("v1", "Secret", "keys", stringData={"client": "secret"}),
        on_gateway(
            "SecurityPolicy",
            apiKeyAuth={"credentialRefs": [{"name": "keys"}], "extractFrom": [{"headers": ["x-api-key"]}]},
            cors={"allowOrigins": [origin], "allowMethods": ["POST"], "allowHeaders": ["x-api-key"]},
        ),
        on_gateway(
            "BackendTrafficPolicy", rateLimit={"local": {"rules": [{"limit": {"requests": 2, "unit": "Hour"}}]}}
        ),
        *other_route(installed.port, hostnames=[ELSEWHERE]),
        *([yaml.safe_load((ROOT / "examples/kind/proxy.yaml").read_text())] if limit_first else []),
    ]

    async def answers(host):
        preflight = {"host": host, "origin": origin, "access-control-request-method": "POST"}
        replies = [await client.options("/v1/completions", headers=preflight)]
        for key in (None, "wrong", *["secret"] * 4):
            replies.append(await complete(client, host=host, origin=origin, **({"x_api_key": key} if key else {})))
        return [
            (reply.status_code, reply.headers["access-control-allow-origin"], reply.is_error and reply.text)
            for reply in replies
        ]

    counted = installed.picker.metric(COUNTED)
    async with installed.gateway(beside=beside) as client:
        ours = await answers("models.example.com")
        assert ours == await answers(ELSEWHERE)
    assert [status for status, *_ in ours] == [200, 401, 401, 200, 200, 429, 429]
    if limit_first or installed.mode == "ai-gateway":
        assert installed.picker.metric(COUNTED) == counted + 2
    await eventually(lambda: not installed.picker.metric(OPEN))
    assert not installed.picker.metric("epp_model_server_errors_total")


@wirings("envoy-gateway")
async def test_a_gateways_script_still_runs_and_can_name_one_pod(installed, backends):
    script = f"""
      function envoy_on_request(handle)
        handle:streamInfo():dynamicMetadata():set(
          "envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset", "{backends[1].address}")
      end"""
    async with installed.gateway(beside=[on_gateway("EnvoyExtensionPolicy", lua=[{"inline": script}])]) as client:
        assert {(await complete(client)).json()["served_by"] for _ in range(12)} == {backends[1].address}


@contextlib.asynccontextmanager
async def another_processor():
    """It sees requests and changes nothing. Yields its port, and a count of the messages of each kind."""
    seen, answers = Counter(), {"request_headers": ext_proc.HeadersResponse(), "request_body": ext_proc.BodyResponse()}

    async def process(messages, _):
        async for message in messages:
            seen[kind := "request_headers" if message.request_headers else "request_body"] += 1
            yield ext_proc.ProcessingResponse(**{kind: answers[kind]})

    method = grpc.stream_stream_rpc_method_handler(process, ext_proc.ProcessingRequest.parse, bytes)
    service = grpc.method_handlers_generic_handler("envoy.service.ext_proc.v3.ExternalProcessor", {"Process": method})
    server = grpc.aio.server(handlers=[service])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield port, seen
    finally:
        await server.stop(0)


@wirings("envoy-gateway")
async def test_the_gateways_own_processor_can_run_ahead_of_the_picker(installed, backends):
    service = manifest("v1", "Service", "guard", spec={"ports": [{"port": 9000}]})
    modes = {"request": {"body": "Buffered"}}
    guard = {"backendRefs": [{"name": "guard", "port": 9000}], "processingMode": modes, "messageTimeout": "60s"}
    beside = [service, on_gateway("EnvoyExtensionPolicy", extProc=[guard])]
    async with (
        another_processor() as (port, seen),
        installed.gateway({"gateway": {"extProc": [guard]}}, beside, processors={"guard": [port]}) as client,
    ):
        assert (await complete(client, x_host=HOSTS[1])).json()["served_by"] == backends[1].address
        assert (await complete(client, x_host="none")).status_code == 503
    assert seen == {"request_headers": 2, "request_body": 2}


@wirings(*MODES)
async def test_large_prompts_pass_over_http2(installed, backends):
    async def pieces(body):
        """httpx copies the rest of a body for each frame that it sends."""
        for start in range(0, len(body), 1 << 16):
            yield body[start : start + (1 << 16)]

    async with (
        installed.gateway({"gateway": {"sectionName": "http"}}, [two_listeners()]) as plain,
        httpx.AsyncClient(base_url=plain.base_url, http1=False, http2=True, timeout=60, verify=False) as client,
    ):
        for size in (70_000, 20_000_000):
            body = json.dumps({"model": "m", "prompt": "x" * size}).encode()
            reply = await client.post(
                "/v1/completions", content=pieces(body), headers={"content-length": str(len(body))}
            )
            assert (reply.http_version, reply.status_code) == ("HTTP/2", 200)
            assert reply.json()["sha256"] == hashlib.sha256(body).hexdigest()


@wirings(*MODES)
async def test_websockets_are_spread_and_counted_while_open(installed, backends):
    for backend in backends:
        backend.handler = converse
    async with (
        installed.gateway() as client,
        aiohttp.ClientSession(str(client.base_url)) as session,
        asyncio.timeout(60),
    ):
        sockets = [await session.ws_connect("/v1/realtime?model=m") for _ in range(PLACES)]
        for socket in sockets:
            assert await socket.receive_str() == "session.created for m"
            for text in ("one", "x" * 200_000):
                await socket.send_str(text)
                assert await socket.receive_str() == text
        assert [backend.active for backend in backends] == [2, 2]
        assert installed.picker.metric(RUNNING) == PLACES
        await sockets[0].close()
        await eventually(lambda: installed.picker.metric(RUNNING) == PLACES - 1)


@wirings(*GATEWAYS)
async def test_a_rewritten_path_stays_on_its_route(installed, backends):
    values = {"gateway": {"matches": [{"path": {"value": "/v2/models/alias"}}]}}
    tensor = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}
    headers = {"x-llm-d-model-name-rewrite": "real", "x-host": HOSTS[0]}
    # Matched again, the new path would find no route, or else one to a pod of another pool.
    for beside in ([], other_route(installed.port)):
        async with installed.gateway(values, beside, {"my-pool-models": HOSTS[:1], "other": HOSTS[1:]}) as client:
            answer = (
                (await client.post("/v2/models/alias/infer", json=tensor, headers=headers)).raise_for_status().json()
            )
        assert (answer["path"], answer["served_by"]) == ("/v2/models/real/infer", backends[0].address)


@wirings("ai-gateway")
async def test_a_request_that_meets_the_filter_many_times_is_counted_once(installed, backends):
    def check_copies(config):
        assert json.dumps(config).count('"name": "envoy.filters.http.ext_proc/endpointpicker/') == 4
        return config

    before = installed.picker.metric(COUNTED)
    async with installed.gateway(TWO_HOSTNAMES, [two_listeners()], edit=check_copies) as client:
        replies = [complete(client, host="a.example.com", x_hold="headers") for _ in range(20)]
        await eventually(lambda: sum(backend.active for backend in backends) == PLACES)
        await eventually(lambda: installed.picker.metric(QUEUED) == 20 - PLACES)
        assert installed.picker.metric(RUNNING) == PLACES
        for backend in backends:
            backend.release.set()
        assert Counter(reply.status_code for reply in await asyncio.gather(*replies)) == {200: 20}
        assert installed.picker.metric(COUNTED) == before + 20


# Envoy 1.38 loses bodies between full-duplex filters: envoyproxy/envoy#43983.
@wirings("ai-gateway", bodies=[False] if os.environ.get("EPP_TEST_ENVOY") == "1.38" else [False, True])
async def test_large_bodies_pass_whole_through_copies_of_the_filter(installed, backends):
    async def mirror(request):
        return web.Response(body=await request.read())

    for backend in backends:
        backend.handler = mirror
    body = json.dumps({"model": "m", "prompt": str(list(range(200_000)))}).encode()
    async with installed.gateway(TWO_HOSTNAMES, [two_listeners()]) as client:
        for _ in range(3):
            reply = await client.post("/v1/completions", content=body, headers={"host": "a.example.com"})
            assert (len(reply.content), reply.content == body) == (len(body), True)


@wirings("ai-gateway", bodies=[False])
async def test_copies_of_the_filter_that_reach_different_replicas_count_a_request_once(installed, backends):
    before = installed.picker.metric(COUNTED)
    with installed.pod.picker() as other:
        replicas = {"my-pool-epp": [installed.picker.port, other.port]}
        async with installed.gateway(beside=[two_listeners()], processors=replicas) as client:
            for _ in range(40):
                assert (await complete(client)).status_code == 200
        assert 0 < other.metric(COUNTED) == 40 - (installed.picker.metric(COUNTED) - before) < 40


@wirings("ai-gateway", bodies=[False])
async def test_a_queue_that_may_outlast_ai_gateways_patience_gets_full_duplex(installed, backends):
    def less_patient(config):
        return json.loads(json.dumps(config).replace('"message_timeout": "300s"', '"message_timeout": "0.2s"'))

    long_wait = {"config": {"flowControl": {"noEndpointRequestTTL": "10m"}}}
    await installed.scale([])
    try:
        async with (
            installed.gateway(long_wait, edit=less_patient) as duplex,
            installed.gateway(edit=less_patient) as buffered,
        ):
            waiting = complete(duplex)
            await eventually(lambda: installed.picker.metric(QUEUED) == 1)
            assert (await complete(buffered)).status_code == 504
            await installed.scale(HOSTS)
            assert (await waiting).status_code == 200
    finally:
        await installed.scale(HOSTS)


@wirings(*MODES, bodies=[False])
async def test_a_request_waits_for_a_pool_to_scale_from_zero(installed, backends, tmp_path):
    members = tmp_path / "members.json"

    def publish(hosts, health):
        endpoints = [
            {"endpoint": {"address": {"socket_address": {"address": host, "port_value": installed.port}}}}
            for host in hosts
        ]
        assignment = {
            "@type": "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment",
            "cluster_name": "models",
            "endpoints": [{"lb_endpoints": [endpoint | {"health_status": health} for endpoint in endpoints]}],
        }
        members.with_suffix(".new").write_text(json.dumps({"resources": [assignment]}))
        members.with_suffix(".new").rename(members)

    def follow_the_pods(config):
        """As Envoy Gateway updates a cluster's endpoints and leaves a request on the route that it matched."""
        if installed.mode == "envoy-gateway":
            _, cluster = config["static_resources"]["clusters"]
            del cluster["load_assignment"]
            source = {"eds_config": {"path_config_source": {"path": str(members)}}, "service_name": "models"}
            cluster |= {"type": "EDS", "eds_cluster_config": source}
        return config | {"node": {"id": "test", "cluster": "test"}}

    placeholder = "127.0.0.9"
    publish([placeholder], "DRAINING")
    await installed.scale([])
    try:
        async with installed.gateway(
            {"gateway": {"placeholderAddress": placeholder}}, (), [], follow_the_pods
        ) as client:
            waiting = complete(client)
            await eventually(lambda: installed.picker.metric(QUEUED) == 1)
            publish(HOSTS, "HEALTHY")
            await installed.scale(HOSTS)
            assert (await waiting).status_code == 200
    finally:
        await installed.scale(HOSTS)


@wirings("envoy-gateway")
async def test_a_retried_request_is_booked_on_the_pod_that_serves_it(installed, backends):
    refusing, serving = backends
    await refusing.__aexit__()

    async with installed.gateway() as client:
        headers = {"x-host": refusing.host, "x-hold": "stream"}
        async with client.stream("POST", "/v1/completions", json=BODY, headers=headers) as reply:
            assert serving.address in await anext(lines := reply.aiter_lines())
            assert installed.in_flight() == {refusing.address: 0, serving.address: 1}
            serving.release.set()
            assert "data: [DONE]" in [line async for line in lines]


@wirings(*MODES, bodies=[False])
async def test_underscores_and_escaped_slashes_pass_only_when_asked_for(installed, backends):
    path = "/v2/models/org%2Fname/ready"

    async def passing(**gateway):
        async with installed.gateway({"gateway": gateway}) as client:
            slash, underscore = await client.get(path), False
            # Envoy may close the connection before its 400 has been through the filters.
            with contextlib.suppress(httpx.RemoteProtocolError):
                underscore = (await client.get("/health", headers={"session_id": "a"})).is_success
        return underscore, slash.is_success and slash.json()["path"] == path

    if installed.mode != "sidecar":
        assert await passing() == (False, False)
        assert await passing(allowEscapedSlashes=True) == (False, True)
    assert await passing(allowEscapedSlashes=True, allowUnderscoresInHeaders=True) == (True, True)


@wirings(*MODES)
async def test_calls_that_do_no_inference_pass_a_full_queue_and_a_filter_that_leaves_no_pod(installed, backends):
    async with installed.gateway() as client:
        held = [complete(client, x_hold="headers") for _ in range(PLACES + 1)]
        await eventually(lambda: installed.picker.metric(QUEUED) == 1)
        for method, path in (("OPTIONS", "/v1/completions"), ("GET", "/health"), ("GET", "/any/path")):
            assert (await client.request(method, path, headers={"x-host": "none"})).status_code == 200
        assert installed.picker.metric(QUEUED) == 1
        for backend in backends:
            backend.release.set()
        await asyncio.gather(*held)
        assert (await complete(client, x_host="none")).status_code == 503


@wirings("ai-gateway")
async def test_responses_stream_while_the_gateway_still_has_the_other_body_mode(installed, backends):
    before = {"responseBodies": not installed.values["responseBodies"]}
    async with (
        installed.gateway(before) as client,
        client.stream("POST", "/v1/completions", json=BODY, headers={"x-hold": "stream"}) as reply,
    ):
        assert "served_by" in await anext(lines := reply.aiter_lines())
        for backend in backends:
            backend.release.set()
        assert "data: [DONE]" in [line async for line in lines]
    # The gateway looks again when the old policy is deleted.
    old, new = (
        release.find("BackendTrafficPolicy") for release in (render(installed.values, before), installed.release)
    )
    assert old["metadata"]["name"] != new["metadata"]["name"]
    assert old["spec"] == new["spec"]
