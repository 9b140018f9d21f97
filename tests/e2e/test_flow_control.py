"""Flow control behind a real Envoy."""

import asyncio
import collections
import json
import random

import aiohttp
import httpx
import psutil
import pytest
from aiohttp import web

from tests.harness.envoy import BODIES_OFF, Wiring
from tests.harness.processes import eventually

LIMIT, PODS, QUEUE = 7, 2, 40
CAPACITY = LIMIT * PODS
CONFIG = f"""
featureGates: [flowControl]
plugins:
- type: prefix-cache-scorer
- type: round-robin-fairness-policy
- {{type: concurrency-detector, parameters: {{maxConcurrency: {LIMIT}}}}}
schedulingProfiles: [{{name: default, plugins: [{{pluginRef: prefix-cache-scorer}}]}}]
flowControl:
  saturationDetector: {{pluginRef: concurrency-detector}}
  defaultRequestTTL: 0s
  defaultPriorityBand: {{maxRequests: {QUEUE}, fairnessPolicyRef: round-robin-fairness-policy}}
"""
OBJECTIVES = """
apiVersion: inference.networking.x-k8s.io/v1alpha2
kind: InferenceObjective
metadata: {name: urgent}
spec: {priority: 10, poolRef: {name: pool}}
"""
# Every request has the same prompt, so the scorer wants them all on one pod.
BODY = json.dumps({"model": "m", "prompt": "word " * 400}).encode().ljust(100_000)


class Overload:
    """A load that moves in steps, so that no result depends on the machine's speed. Servers answer once a step."""

    def __init__(self, session, gateway_url, picker, backends):
        self.session, self.url, self.picker = session, gateway_url, picker
        self.open, self.held = set(), []
        self.answers = collections.Counter()
        for backend in backends:
            backend.handler = self._hold

    async def _hold(self, request):
        await request.read()
        self.held.append(turn := asyncio.Event())
        await turn.wait()
        return web.json_response({})

    async def _send(self, sender):
        headers = {"x-llm-d-inference-fairness-id": sender, "x-llm-d-inference-objective": sender}
        async with self.session.post(f"{self.url}/v1/completions", data=BODY, headers=headers) as answer:
            await answer.read()
            why = (answer.headers.get(name) for name in ("x-llm-d-request-dropped-reason", "retry-after"))
            self.answers[sender, answer.status, *why] += 1

    async def queues(self):
        async with self.session.get(f"{self.picker.metrics_url}/status") as answer:
            return (await answer.json())["queues"]

    async def _is_settled(self):
        queued = sum(band["requests"] for band in await self.queues())
        self.open = {task for task in self.open if not task.done() or task.result()}
        return len(self.held) == min(CAPACITY, len(self.open)) and len(self.held) + queued == len(self.open)

    async def offer(self, senders):
        self.open |= {asyncio.create_task(self._send(sender)) for sender in senders}
        await eventually(self._is_settled)

    async def serve(self):
        while_held, self.held = self.held, []
        for turn in while_held:
            turn.set()
        await eventually(self._is_settled)

    def served(self, sender):
        return self.answers[sender, 200, None, None]


async def test_three_times_the_pools_capacity(stack):
    backends = await stack.backends(PODS)
    (stack.folder / "objectives.yaml").write_text(OBJECTIVES)
    picker = stack.picker(f"--objectives-file={stack.folder / 'objectives.yaml'}", backends=backends, config=CONFIG)
    session = await stack.exits.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
    load = Overload(session, stack.envoy(picker).url, picker, backends)
    stack.exits.callback(lambda: [task.cancel() for task in load.open])
    arrivals, order = ["urgent"] * 9 + ["modest"] * 3 + ["heavy"] * 30, random.Random(0)
    assert len(arrivals) == 3 * CAPACITY

    async def run(steps):
        for _ in range(steps):
            await load.offer(order.sample(arrivals, len(arrivals)))
            assert sum(band["bytes"] for band in await load.queues()) <= (QUEUE + 9) * len(BODY)
            await load.serve()
        return load.served("modest"), load.served("heavy"), psutil.Process(picker.pid).memory_info().rss

    warm = await run(6)
    modest, heavy, growth = (after - before for before, after in zip(warm, await run(24), strict=True))
    assert modest + heavy == 24 * (CAPACITY - 9)
    assert abs(modest - heavy) <= 2
    assert growth < 25e6, "100 MB of bodies passed in those steps, most of them refused"
    assert picker.metric("epp_buffered_bytes") <= QUEUE * len(BODY)

    while load.open:
        await load.serve()
    assert load.served("urgent") == 30 * 9
    assert {answer[1:] for answer in load.answers} == {(200, None, None), (429, "rejected-saturated", "1")}
    assert [backend.most_active for backend in backends] == [LIMIT] * PODS


@pytest.mark.parametrize("wiring", [Wiring(), BODIES_OFF], ids=["duplex", "bodies-off"])
async def test_a_sheddable_request_is_evicted_before_and_during_its_answer(stack, wiring):
    (backend,) = await stack.backends(1)
    (stack.folder / "objectives.yaml").write_text(OBJECTIVES.replace("urgent", "batch").replace("10", "-1"))
    config = CONFIG.replace(f"maxConcurrency: {LIMIT}", "maxConcurrency: 1") + "  enableEviction: true\n"
    flag = f"--objectives-file={stack.folder / 'objectives.yaml'}"
    picker, client = await stack.gateway([backend], flag, config=config, wiring=wiring)
    post = {"url": "/v1/completions", "json": {"model": "m", "prompt": "hello"}}
    batch = {"x-llm-d-inference-objective": "batch"}

    unanswered = asyncio.create_task(client.post(**post, headers={**batch, "x-hold": "headers"}))
    await eventually(lambda: backend.active == 1)
    assert (await client.post(**post)).status_code == 200
    evicted = await unanswered
    assert (evicted.status_code, evicted.headers["x-llm-d-request-dropped-reason"]) == (429, "evicted")
    await eventually(lambda: backend.active == 0)

    async with client.stream("POST", **post, headers={**batch, "x-hold": "stream"}) as streaming:
        events = streaming.aiter_bytes()
        assert b"served_by" in await anext(events)
        assert (await client.post(**post)).status_code == 200
        with pytest.raises(httpx.TransportError):
            await anext(events)
    await eventually(lambda: backend.active == 0)
    assert picker.metric("llm_d_epp_flow_control_revocations_total") == 2
    await eventually(lambda: picker.metric("llm_d_epp_request_running") == 0)


async def test_every_gauge_returns_to_zero_however_clients_leave(stack):
    (backend,) = await stack.backends(1)
    config = CONFIG.replace(f"maxConcurrency: {LIMIT}", "maxConcurrency: 2, concurrencyMode: hybrid")
    picker, client = await stack.gateway([backend], config=config)
    gauges = {
        "llm_d_epp_flow_control_queue_size": 1,
        "llm_d_epp_flow_control_queue_bytes": len(BODY),
        "llm_d_epp_request_running": 2,
        "llm_d_epp_inflight_requests": 2,
        "llm_d_epp_extproc_streams_inflight": 3,
        "inference_extension_flow_control_pool_saturation": 2,  # The decode stage's and the effective one.
    }

    def read(*more):
        samples = picker.samples()
        return {name: sum(s.value for s in samples if s.name == name) for name in (*gauges, *more)}

    def post(hold):
        return asyncio.create_task(client.post("/v1/completions", content=BODY, headers={"x-hold": hold}))

    async with client.stream("POST", "/v1/completions", content=BODY, headers={"x-hold": "stream"}) as mid_stream:
        events = mid_stream.aiter_raw()
        await anext(events)
        picked = post("headers")
        await eventually(lambda: backend.active == 2)
        queued = post("headers")
        await eventually(lambda: read() == gauges)
        queued.cancel()
        await eventually(lambda: picker.metric("llm_d_epp_flow_control_queue_size") == 0)
        picked.cancel()
    await eventually(lambda: not any(read("llm_d_epp_inflight_tokens", "epp_buffered_bytes").values()))
    assert picker.metric("llm_d_epp_flow_control_requests_total", outcome="EvictedContextCancelled") == 1
    assert backend.received == 2


async def test_a_request_waits_for_a_pool_to_scale_from_zero_and_shutdown_answers_the_queue(stack):
    (backend,) = await stack.backends(1)
    members = stack.folder / "endpoints.yaml"
    members.write_text("endpoints: []")
    config = CONFIG.replace(f"maxConcurrency: {LIMIT}", "maxConcurrency: 1")
    picker, client = await stack.gateway([], f"--endpoints-file={members}", "--drain-timeout=9s", config=config)

    async def queue_one():
        task = asyncio.create_task(client.post("/v1/completions", content=BODY, headers={"x-hold": "headers"}))
        await eventually(lambda: picker.metric("llm_d_epp_flow_control_queue_size") == 1)
        return task

    first = await queue_one()
    members.write_text(f"endpoints: [{{name: new, address: {backend.host}, port: {backend.port}}}]")
    await eventually(lambda: backend.active == 1)
    second = await queue_one()
    picker.popen.terminate()
    refusal = await second
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "rejected-shutting-down")
    backend.release.set()
    assert (await first).status_code == 200
