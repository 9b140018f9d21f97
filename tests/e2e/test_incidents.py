"""Incidents behind a real Envoy: `epp status` names each cause, and its alert fires in a real Prometheus."""

import asyncio
import contextlib
import itertools
import time
import zlib

import pytest
from aiohttp import web

import epp
from epp.extproc.overload import BURST_SECONDS
from tests.harness.chart import render
from tests.harness.prometheus import MONITORED, Prometheus
from tests.harness.telemetry import run_command

SECONDS = 0.1
COSTLY_SECONDS = 0.03
OVERLOADING_BURST = int(2 * BURST_SECONDS / COSTLY_SECONDS)
"""Twice what the picker would serve whole."""
PREFILL_TOKEN_SECONDS = 60e-6
DOCUMENTS = [f"This is document {number}. " * 400 for number in range(12)]


@pytest.fixture
def transport():
    return "direct"


class Costly(epp.Validator):
    def validate(self, request):
        if "x-costly" in request.headers:
            time.sleep(COSTLY_SECONDS)  # As a plugin that blocks would.


class Pod:
    """A model server whose cache holds the last `capacity` prompts. A miss takes time, so the policy shuns it."""

    def __init__(self, backend):
        self.address, backend.handler = backend.address, self.serve
        self.seconds, self.status, self.capacity, self.cache = SECONDS, 200, 1000, []

    async def serve(self, request):
        if self.status != 200:
            return web.json_response({"error": {}}, status=self.status)
        prompt = (await request.json())["prompt"]
        cached = {"cached_tokens": len(prompt) // 4 * (prompt in self.cache[-self.capacity :])}
        self.cache = [*(other for other in self.cache if other != prompt), prompt]
        await asyncio.sleep(self.seconds + PREFILL_TOKEN_SECONDS * (len(prompt) // 4 - cached["cached_tokens"]))
        usage = {"prompt_tokens": len(prompt) // 4, "completion_tokens": 8, "prompt_tokens_details": cached}
        return web.json_response({"usage": usage})


class Renderer:
    status = 200

    async def serve(self, request):
        prompt = (await request.json())["prompt"].encode()
        tokens = [zlib.crc32(prompt[start : start + 4]) % 50_000 for start in range(0, len(prompt), 4)]
        return web.json_response([{"token_ids": tokens}], status=self.status)


@contextlib.asynccontextmanager
async def serving(handler):
    runner = web.ServerRunner(web.Server(handler))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def test_five_incidents_are_named_and_healthy_traffic_raises_nothing(stack, capsys):
    backends, renderer = await stack.backends(4), Renderer()
    pods = [Pod(backend) for backend in backends]
    url = await stack.exits.enter_async_context(serving(renderer.serve))
    tokens = f"{{type: token-producer, parameters: {{modelName: m, vllm: {{url: '{url}'}}}}}}"
    config = f"plugins: [{{type: marginal-cost-scorer}}, {tokens}, {{type: '{__name__}:Costly'}}]"
    picker, client = await stack.gateway(backends, config=config)
    prometheus = stack.exits.enter_context(Prometheus(stack.folder, render(MONITORED), picker.metrics_port))
    documents, numbers = itertools.cycle(DOCUMENTS), itertools.count()

    async def send(prompts, headers=None):
        bodies = [{"model": "m", "prompt": prompt} for prompt in prompts]
        posts = (client.post("/v1/completions", json=body, headers=headers) for body in bodies)
        return {answer.status_code for answer in await asyncio.gather(*posts)}

    async def repeats():
        await send(itertools.islice(documents, len(DOCUMENTS)))

    async def questions(count=12, headers=None):
        return await send([f"Question {next(numbers)}" for _ in range(count)], headers)

    async def findings():
        return (await run_command(capsys, "status", "--url", picker.metrics_url))[1].rpartition("\n\n")[2]

    async def incident(traffic, words, alert, pod=None):
        async with asyncio.timeout(120):
            while alert not in prometheus.firing():
                await traffic()
        assert words in await findings()
        assert prometheus.firing()[alert]["labels"].get("endpoint_name") == (pod and pod.address)

    for _ in range(5):
        await repeats()
        await questions()
    await asyncio.to_thread(prometheus.wait_for_rules)
    assert (await findings(), prometheus.firing()) == ("No findings.\n", {})

    for pod in pods:
        pod.capacity = 1
    await incident(repeats, "The caches are thrashing", "EppCacheThrashing")
    pods[0].seconds = 15 * SECONDS
    await incident(questions, f"{pods[0].address} is slow", "EppSlowEndpoint", pods[0])
    pods[0].seconds, pods[1].status = SECONDS, 500
    await incident(questions, f"{pods[1].address} is failing", "EppFailingEndpoint", pods[1])
    renderer.status = 500
    await incident(questions, "The tokenizer is failing", "EppTokenizerFailing")
    async with asyncio.timeout(120):
        while 429 not in await questions(OVERLOADING_BURST, {"x-costly": "1"}):
            pass
    await incident(questions, "The picker is overloaded", "EppPickerOverloaded")
