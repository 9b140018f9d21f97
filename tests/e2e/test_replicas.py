"""Active replicas behind one Envoy, with a real Valkey."""

import asyncio
import random

import pytest
from aiohttp import web

from tests.harness.processes import eventually
from tests.harness.valkey import Valkey

CONVERSATIONS, TURNS, AT_ONCE = 96, 5, 2
SPREAD = {"lb_policy": "RANDOM"}


@pytest.fixture
def store(stack):
    return stack.exits.enter_context(Valkey(stack.folder))


async def start_replicas(stack, store, count, backends, peers):
    def start():
        return stack.picker(backends=backends, env={"EPP_STATE_URL": store.url})

    pickers = await asyncio.gather(*(asyncio.to_thread(start) for _ in range(count)))
    await eventually(lambda: all(picker.metric("epp_peers") == peers for picker in pickers), "the replicas to meet")
    return pickers


def with_a_cache():
    """A server that reports how much of each prompt it has seen before, and takes longer for the rest."""
    seen = []

    async def answer(request):
        prompt = (await request.json())["prompt"]
        cached = max((len(old) for old in seen if prompt.startswith(old)), default=0)
        seen.append(prompt)
        await asyncio.sleep(0.005 + (len(prompt) - cached) * 1e-6)
        return web.json_response({"cached": cached})

    return answer


async def hit_rate(client, seed, turns=TURNS):
    """Each turn adds 8 KB to its conversation, so at best two thirds of all the text is found cached."""
    text = random.Random(seed)
    prompts, cached, sent = [""] * CONVERSATIONS, [], []

    async def talk(conversations):
        for _ in range(turns):
            for number in conversations:
                prompts[number] += text.randbytes(4096).hex()
                answer = await client.post("/v1/completions", json={"model": "m", "prompt": prompts[number]})
                cached.append(answer.raise_for_status().json()["cached"])
                sent.append(len(prompts[number]))

    await asyncio.gather(*(talk(range(first, CONVERSATIONS, AT_ONCE)) for first in range(AT_ONCE)))
    return sum(cached) / sum(sent)


async def test_three_replicas_keep_the_hit_rate_of_one_and_outlive_the_store(stack, store):
    backends = await stack.backends(8)
    for backend in backends:
        backend.handler = with_a_cache()
    pickers = await start_replicas(stack, store, 1, backends, peers=0)
    one = await hit_rate(await stack.client(stack.envoy(*pickers)), seed=1)

    pickers += await start_replicas(stack, store, 2, backends, peers=2)
    client = await stack.client(stack.envoy(*pickers, picker_cluster=SPREAD))
    shared = await hit_rate(client, seed=2)
    assert all(picker.metric("llm_d_epp_prefix_indexer_hit_ratio_count") > 30 for picker in pickers)

    received = sum(backend.received for backend in backends)
    traffic = asyncio.ensure_future(hit_rate(client, seed=3, turns=2))
    await eventually(lambda: sum(backend.received for backend in backends) > received + 20)
    store.kill()
    await traffic
    await eventually(lambda: not any(picker.metric("epp_state_store_up") for picker in pickers))
    assert [picker.health() for picker in pickers] == ["SERVING"] * 3
    alone = await hit_rate(client, seed=4)

    print(f"prefix hit rate: one replica {one:.3f}, three sharing {shared:.3f}, three not sharing {alone:.3f}")
    assert one > 0.5
    assert shared >= 0.95 * one
    assert alone < 0.9 * one


async def test_a_killed_replica_leaves_no_phantom_load(stack, store):
    (backend,) = await stack.backends(1)
    doomed, survivor = await start_replicas(stack, store, 2, [backend], peers=1)
    for picker, count in ((doomed, 5), (survivor, 2)):
        client = await stack.client(stack.envoy(picker))
        for _ in range(count):
            request = client.build_request(
                "POST", "/v1/completions", json={"model": "m", "prompt": "hello"}, headers={"x-hold": "stream"}
            )
            await client.send(request, stream=True)
    await eventually(lambda: survivor.metric("llm_d_epp_inflight_requests") == 7)
    doomed.kill()
    await eventually(lambda: survivor.metric("llm_d_epp_inflight_requests") == 2)
    assert survivor.metric("epp_peers") == 0
    backend.release.set()
    await eventually(lambda: survivor.metric("llm_d_epp_inflight_requests") == 0)
