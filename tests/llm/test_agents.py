"""Agent-like sessions that outgrow the caches of two real vLLMs, judged by the servers' own `cached_tokens`."""

import asyncio
import time
from random import Random

import httpx
import pytest

from epp.simulation.baselines import NAMED
from tests.harness.envoy import Envoy
from tests.harness.picker import Picker
from tests.llm.test_vllm import HOSTS, ports  # noqa: F401 - the fixture that starts the engines.

pytestmark = [pytest.mark.llm, pytest.mark.timeout(3600)]

SESSIONS, TURNS = 28, 16
SHARED_TOKENS, OPENING_TOKENS, TURN_TOKENS = 128, 640, 8
"""Each cache of 8,192 tokens holds about ten such sessions."""


async def play_sessions(url):
    """Each session sends its next turn soon after its last answer. Returns every answer's usage and seconds."""
    random, answers = Random(0), []

    def tokens(count):
        return [random.randrange(100, 40_000) for _ in range(count)]

    async def play(client, prompt):
        for _ in range(TURNS):
            prompt += tokens(TURN_TOKENS)
            started, body = time.monotonic(), {"model": "smol", "prompt": prompt, "max_tokens": 4, "ignore_eos": True}
            usage = (await client.post("/v1/completions", json=body)).raise_for_status().json()["usage"]
            answers.append((usage, time.monotonic() - started))
            await asyncio.sleep(0.05)

    shared = tokens(SHARED_TOKENS)
    async with httpx.AsyncClient(base_url=url, timeout=600) as client:
        await asyncio.gather(*(play(client, shared + tokens(OPENING_TOKENS)) for _ in range(SESSIONS)))
    return answers


async def cached_share(folder, port, policy):
    addresses = [f"{host}:{port}" for host in HOSTS]
    async with httpx.AsyncClient(timeout=60) as client:
        for address in addresses:
            (await client.post(f"http://{address}/reset_prefix_cache")).raise_for_status()
    flags = ("--drain-timeout=1s", "--endpoints", ",".join(addresses))
    with (
        Picker(folder, *flags, config=NAMED.get(policy)) as picker,
        Envoy.before(folder, picker, endpoints=addresses) as envoy,
    ):
        started = time.monotonic()
        answers = await play_sessions(envoy.url)
        seconds = time.monotonic() - started
        assert picker.metric("epp_plugin_errors_total") == 0
    prompt = sum(usage["prompt_tokens"] for usage, _ in answers)
    cached = sum((usage["prompt_tokens_details"] or {}).get("cached_tokens", 0) for usage, _ in answers)
    slowest = max(took for _, took in answers)
    print(f"\n{policy}: {cached / prompt:.1%} of {prompt} tokens cached, in {seconds:.0f} s; slowest {slowest:.1f} s")
    return cached / prompt


async def test_adaptive_admission_keeps_more_of_the_sessions_cached(tmp_path, ports):  # noqa: F811
    shares = {name: await cached_share(tmp_path, ports[0], name) for name in ("llm-d-chart", "default", "adaptive")}
    assert shares["adaptive"] > max(shares["llm-d-chart"], shares["default"])
