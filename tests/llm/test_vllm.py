"""KV events and stored responses on two real vLLMs, through a real Envoy, with the makers' own clients."""

import asyncio
import contextlib
import json
import threading
from random import Random
from statistics import mean

import anthropic
import httpx
import openai
import pytest
import zmq

from tests.harness.envoy import Envoy
from tests.harness.picker import Picker
from tests.harness.processes import eventually, free_port
from tests.llm import vllm_cpu

pytestmark = [pytest.mark.llm, pytest.mark.timeout(3600)]

HOSTS = ("127.0.9.1", "127.0.9.2")
BLOCKS, CHATS, TURNS = 256, 30, 4
"""With ten chats, the luck of their first picks alone moves the hit rate by a twentieth."""
ROUNDS = 5
"""The same chats' hit rate varies by several points from run to run, so means are compared."""
THINGS = ("apples", "nails", "lamps", "ropes", "maps", "cups", "boots", "candles", "books", "seeds", "keys", "bells")


@contextlib.contextmanager
def relay(host, engine_port, port):
    """vLLM binds its publisher only to every interface. So it connects here instead, and pickers subscribe here."""
    context = zmq.Context()
    inward, outward = context.socket(zmq.XSUB), context.socket(zmq.XPUB)
    inward.bind(f"tcp://{host}:{engine_port}")
    outward.bind(f"tcp://{host}:{port}")

    def forward():
        with contextlib.suppress(zmq.ContextTerminated), inward, outward:
            zmq.proxy(inward, outward)

    context.set(zmq.BLOCKY, False)
    threading.Thread(target=forward, daemon=True).start()
    try:
        yield
    finally:
        context.term()


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    """Starts the engines. Each has the same ports: to serve, to publish on, and to replay on."""
    folder, (serving, inner, events, replay) = tmp_path_factory.mktemp("vllm"), (free_port(*HOSTS) for _ in range(4))

    def ready(host):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{host}:{serving}/health").is_success

    with contextlib.ExitStack() as exits:
        servers = {}
        for host in HOSTS:
            exits.enter_context(relay(host, inner, events))
            sockets = {"endpoint": f"tcp://{host}:{inner}", "replay_endpoint": f"tcp://{host}:{replay}"}
            servers[host] = exits.enter_context(vllm_cpu.serve(folder, host, serving, BLOCKS, sockets))
        for host, server in servers.items():
            server.wait_until(lambda host=host: ready(host), "vLLM", timeout=1200)
        yield serving, events, replay


@contextlib.contextmanager
def gateway(folder, ports, count=1, render=False):
    """Empty caches behind the default policy with KV events, on so many pickers that share only the tags' secret."""
    serving, events, replay = ports
    addresses = [f"{host}:{serving}" for host in HOSTS]
    for address in addresses:
        httpx.post(f"http://{address}/reset_prefix_cache", timeout=60).raise_for_status()
    sockets = {"podDiscoveryConfig": {"socketPort": events, "replaySocketPort": replay}}
    plugins = [{"type": "precise-prefix-cache-producer", "parameters": {"kvEventsConfig": sockets}}]
    if render:
        plugins += [
            {"type": "token-producer", "parameters": {"vllm": {"url": f"http://{addresses[0]}", "timeout": "60s"}}}
        ]
    config = json.dumps({"plugins": [*plugins, {"type": "marginal-cost-scorer"}]})
    with contextlib.ExitStack() as exits:
        flags, secret = (
            ("--drain-timeout=1s", "--refresh-metrics-interval=1s", "--endpoints", ",".join(addresses)),
            {"EPP_TAG_SECRET": "test"},
        )
        pickers = [exits.enter_context(Picker(folder, *flags, config=config, env=secret)) for _ in range(count)]
        yield pickers, exits.enter_context(Envoy.before(folder, *pickers, endpoints=addresses)).url


def report(random):
    lines = (f"Shelf {random.randint(1, 99)} holds {random.randint(2, 500)} {thing}." for thing in THINGS)
    return f"Report {random.getrandbits(32):x}. {' '.join(lines)} Which shelf has the {random.choice(THINGS)}?"


async def hold_chats(url, with_anthropic):
    """Together they outgrow the caches. Returns the share of prompt tokens that the clients were told were cached."""
    random, chats, prompt, cached = Random(0), [[] for _ in range(CHATS)], 0, 0
    system, settings = f"You check stock. {report(random)}", {"api_key": "none", "max_retries": 0}
    async with (
        openai.AsyncOpenAI(base_url=f"{url}/v1", **settings) as chat_client,
        anthropic.AsyncAnthropic(base_url=url, **settings) as messages_client,
    ):
        for _ in range(TURNS):
            for number in random.sample(range(CHATS), CHATS):
                chats[number].append({"role": "user", "content": report(random)})
                if with_anthropic and number % 2:
                    billing = f"x-anthropic-billing-header: cch={random.getrandbits(20):05x};"
                    blocks = [{"type": "text", "text": text} for text in (billing, system)]
                    create = messages_client.messages.create
                    usage = (await create(model="smol", system=blocks, messages=chats[number], max_tokens=2)).usage
                    prompt += usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
                    cached += usage.cache_read_input_tokens
                else:
                    messages = [{"role": "system", "content": system}, *chats[number]]
                    usage = (
                        await chat_client.chat.completions.create(model="smol", messages=messages, max_tokens=2)
                    ).usage
                    prompt += usage.prompt_tokens
                    cached += usage.prompt_tokens_details.cached_tokens
                chats[number].append({"role": "assistant", "content": f"Shelf {random.randint(1, 99)}."})
    return cached / prompt


async def measure(folder, ports, name, count=1, render=False):
    """Returns the hit rate, once it has checked the pickers' predictions against it."""
    with gateway(folder, ports, count, render) as (pickers, url):
        hit_rate = await hold_chats(url, with_anthropic=not render)

        def total(metric):
            return sum(picker.metric(metric) for picker in pickers)

        await eventually(lambda: total("llm_d_epp_request_input_tokens_count") == CHATS * TURNS)
        prompt, predicted, reported = (
            total(f"epp_prefix_{n}_tokens_total") for n in ("prompt", "predicted", "reported")
        )
        print(f"\n{name}: {predicted / prompt:.1%} of {prompt:.0f} tokens predicted, {reported / prompt:.1%} reported")
        assert reported / prompt == pytest.approx(hit_rate) and abs(predicted - reported) / prompt <= 0.05
        assert total("epp_kv_events_live") == count * len(HOSTS) and total("epp_plugin_errors_total") == 0
        assert total("llm_d_epp_kv_cache_index_evictions_total") > count * BLOCKS
        assert total("epp_render_requests_total") == render * CHATS * TURNS
    return hit_rate


async def test_tags_predict_the_hits_and_two_pickers_with_no_store_do_as_well_as_one(tmp_path, ports):
    alone, together = [], []
    for _ in range(ROUNDS):
        alone.append(await measure(tmp_path, ports, "tags"))
        together.append(await measure(tmp_path, ports, "tags, two pickers", count=2))
    assert mean(together) >= 0.95 * mean(alone)


async def test_token_keys_predict_the_hits(tmp_path, ports):
    await measure(tmp_path, ports, "token keys", render=True)


async def test_a_responses_conversation_continues(tmp_path, ports):
    async def talk(client, name):
        last = await client.responses.create(model="smol", input=f"I am {name}.", max_output_tokens=16)
        for _ in range(3):
            earlier, more = last, {"previous_response_id": last.id, "max_output_tokens": 16, "stream": True}
            events = [event async for event in await client.responses.create(model="smol", input="Go on.", **more)]
            last = events[-1].response
            assert last.usage.input_tokens > earlier.usage.input_tokens
        assert (await client.responses.retrieve(last.id)).id == last.id

    with gateway(tmp_path, ports) as (_, url):
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            await asyncio.gather(*(talk(client, name) for name in THINGS[:6]))
