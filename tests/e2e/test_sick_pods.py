import asyncio
import itertools
import json
from dataclasses import replace

from aiohttp import web

from tests.harness.backend import Backend
from tests.harness.envoy import DESTINATION, ENVOY_GATEWAY
from tests.harness.processes import eventually

CONFIG = """
plugins:
- {type: active-request-scorer}
- {type: outlier-ejection, parameters: {probeInterval: 10ms, recoveryTime: 100ms}}
"""
SPLIT = f"""{CONFIG}
- {{type: always-disagg-pd-decider}}
- {{type: disagg-profile-handler, parameters: {{deciders: {{prefill: always-disagg-pd-decider}}}}}}
schedulingProfiles:
- {{name: prefill, plugins: [{{pluginRef: prefill-filter}}, {{pluginRef: active-request-scorer}}]}}
- {{name: decode, plugins: [{{pluginRef: decode-filter}}, {{pluginRef: active-request-scorer}}]}}
"""
_NUMBERS = itertools.count()


async def test_a_failing_pod_is_ejected_and_returns_but_a_bad_client_ejects_none(stack):
    sick, *_ = backends = await stack.backends(4)
    picker, client = await stack.gateway(backends, config=CONFIG)
    numbers = itertools.count()

    async def send(count, bad_every=0):
        before = sick.received
        for _ in range(count // 10):
            batch = list(itertools.islice(numbers, 10))
            prompts = ["bad" if bad_every and n % bad_every == 0 else str(n) for n in batch]
            await asyncio.gather(*(client.post("/v1/completions", json={"prompt": prompt}) for prompt in prompts))
        return (sick.received - before) / count

    async def fussy(request):
        return web.Response(status=500 if b"bad" in await request.read() else 200)

    async def ejections():
        await send(20)
        return picker.metric("epp_endpoint_ejected")

    async def healed():
        return not await ejections() and await send(100) > 0.15

    for backend in backends:
        backend.handler = fussy
    sick.handler = fail
    assert await eventually(ejections) == 1
    assert await send(200) < 0.05
    sick.handler = fussy
    await eventually(healed)

    await send(300, bad_every=2)
    assert picker.log.count("ejecting") == 1


async def share_that_fails(client, count, **fields):
    """Sends ten at a time, each with a prompt of its own."""
    failed = 0
    for _ in range(count // 10):
        bodies = [{"prompt": f"{next(_NUMBERS)} " * 100, **fields} for _ in range(10)]
        answers = await asyncio.gather(*(client.post("/v1/completions", json=body) for body in bodies))
        failed += sum(answer.status_code != 200 or '"error"' in answer.text for answer in answers)
    return failed / count


async def until_none_is_ejected(picker, client, **fields):
    async def healed():
        return await share_that_fails(client, 40, **fields) == 0 and not picker.metric("epp_endpoint_ejected")

    await eventually(healed)


async def fail(request):
    return web.Response(status=500)


async def test_half_of_a_large_pool_fails_at_once_under_the_default_policy(stack):
    backends = await stack.backends(40)
    for backend in backends[:20]:
        backend.handler = fail
    picker, client = await stack.gateway(backends)
    await share_that_fails(client, 400)
    assert await share_that_fails(client, 400) < 0.1
    assert picker.metric("epp_endpoint_ejected") <= 20


async def test_error_events_cost_a_pod_its_traffic_even_with_response_bodies_off(stack):
    sick, *_ = backends = await stack.backends(4)
    flags = ("--response-bodies=false",)
    picker, client = await stack.gateway(backends, *flags, config=CONFIG, wiring=ENVOY_GATEWAY)

    def streams(event, seconds):
        async def handler(request):
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            await response.write(event)
            await asyncio.sleep(seconds)  # The time that it takes to generate.
            return response

        return handler

    for backend in backends:
        backend.handler = working = streams(b"data: {}\n\n", 0.25)
    sick.handler = streams(b'data: {"error": {"message": "out of memory"}}\n\n', 0)

    async def ejected():
        await share_that_fails(client, 20, stream=True)
        return picker.metric("epp_endpoint_ejected")

    assert await eventually(ejected) == 1
    assert await share_that_fails(client, 100, stream=True) < 0.05
    sick.handler = working
    await until_none_is_ejected(picker, client, stream=True)


async def share_of(backend, client):
    before = backend.received
    assert await share_that_fails(client, 100) == 0
    return (backend.received - before) / 100


async def until_it_has_its_share(backend, client):
    async def has_its_share():
        return await share_of(backend, client) > 0.15

    await eventually(has_its_share)


async def test_a_sleeping_engine_loses_its_traffic_until_it_wakes(stack):
    def page(awake):
        return f'vllm:num_requests_waiting 0\nvllm:engine_sleep_state{{engine="0",sleep_state="awake"}} {awake}\n'

    sleeper, *_ = backends = await stack.backends(4)
    for backend in backends:
        backend.metrics = page(awake=1)
    # A page that went stale on a slow machine would count as awake.
    picker, client = await stack.gateway(backends, "--metrics-staleness-threshold=60s", config=CONFIG)
    await until_it_has_its_share(sleeper, client)
    sleeper.metrics = page(awake=0)
    await eventually(lambda: picker.metric("epp_finding", kind="sleeping-endpoint"))
    assert await share_of(sleeper, client) == 0
    sleeper.metrics = page(awake=1)
    await until_it_has_its_share(sleeper, client)


async def test_an_unreachable_pod_loses_its_traffic_though_the_gateway_hides_its_retries(stack):
    dead = Backend()
    backends = [dead, *await stack.backends(3)]
    # With no metadata forwarded, the picker cannot tell that another pod answered.
    hides_retries = replace(ENVOY_GATEWAY, filter={"allow_mode_override": True, "metadata_options": {}})
    picker, client = await stack.gateway(backends, config=CONFIG, wiring=hides_retries)
    await eventually(lambda: "ejecting an endpoint that takes no connections" in picker.log)
    answers = [await client.post("/v1/completions", json={"prompt": str(number)}) for number in range(100)]
    assert {each.json()["headers"][DESTINATION] for each in answers} == {each.address for each in backends[1:]}
    await stack.exits.enter_async_context(dead)
    await until_it_has_its_share(dead, client)


async def test_a_failing_prefill_pod_loses_its_traffic_and_comes_back(stack, tmp_path):
    backends, broken = await stack.backends(4), set()
    roles = ["prefill", "prefill", "decode", "decode"]
    listed = [
        {"name": f"pod-{n}", "address": each.host, "port": each.port, "labels": {"llm-d.ai/role": roles[n]}}
        for n, each in enumerate(backends)
    ]
    (tmp_path / "endpoints.json").write_text(json.dumps({"endpoints": listed}))

    async def sidecar(request):
        return web.Response(status=500 if request.headers["x-prefiller-host-port"] in broken else 200)

    for backend in backends:
        backend.handler = sidecar
    picker = stack.picker(f"--endpoints-file={tmp_path}/endpoints.json", config=SPLIT)
    client = await stack.client(stack.envoy(picker))
    broken.add(backends[0].address)

    async def ejected():
        await share_that_fails(client, 40)
        return picker.metric("epp_endpoint_ejected", endpoint_name="pod-0")

    await eventually(ejected)
    assert await share_that_fails(client, 200) < 0.05
    assert picker.log.count("ejecting") == 1
    broken.clear()
    await until_none_is_ejected(picker, client)
