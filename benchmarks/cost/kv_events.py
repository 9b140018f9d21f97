"""What KV events and content keys cost: python -m benchmarks.cost.kv_events

A real picker listens to made-up engines over ZMQ. Each stores cold prompts of 4,192 tokens and answers of 304, a block
at a time, into a full cache that evicts as many. The caches turn over twice before anything is measured.
"""

import argparse
import contextlib
import itertools
import json
import tempfile
import time
import timeit
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from random import Random

import msgspec
import psutil

from epp.plugins.parsers.openai import OpenAiParser
from epp.plugins.prefix.events.tags import Signer, TextPrompt
from epp.plugins.prefix.keys import block_digests
from epp.testing import make_plugin, make_request
from tests.harness.kv_events import Publisher, removed, stored
from tests.harness.picker import Picker
from tests.harness.processes import free_port, wait_for

BLOCK_TOKENS, PROMPT_BLOCKS, ANSWER_BLOCKS = 16, 262, 19
TOKENS_A_SECOND = 20_000
FILL_BLOCKS = 250
"""Sent at once while the caches fill. With many more, the memory of the queued messages would be measured too."""
SECRET = "benchmark"
WORDS = 'the of and to that for, with as was. "at" by this f(x) return; {key} [1] which\n picker endpoint request'


def batches(capacity: int) -> Iterator[tuple[int, bytes]]:
    """One engine's messages for ever, each with the blocks that it stores."""
    random, signer, cache = Random(0), Signer(SECRET.encode(), 0), deque[int]()
    while True:
        text = random.randbytes(PROMPT_BLOCKS * BLOCK_TOKENS * 2).hex()
        more = {"group_idx": 0, "session_id": signer.tag(TextPrompt(make_request({"prompt": text})))}
        hashes = [None, *(random.getrandbits(64) for _ in range(PROMPT_BLOCKS + ANSWER_BLOCKS))]
        for start, stop in itertools.pairwise([1, *range(PROMPT_BLOCKS + 1, len(hashes) + 1)]):
            count = stop - start
            evicted = [cache.popleft() for _ in range(min(count, len(cache) + count - capacity))]
            tokens = random.choices(range(100_000), k=count * BLOCK_TOKENS)
            store = stored(hashes[start:stop], tokens, hashes[start - 1], extra_keys=[None] * count, **more)
            yield count, msgspec.msgpack.encode([time.time(), [*(removed(h, group_idx=0) for h in evicted), store], 0])
        cache.extend(reversed(hashes[1:]))


def events(keys: str, pods: int, capacity: int, seconds: float, folder: Path) -> tuple[float, float, float]:
    """The picker's cores, the MiB that events have added to it, and its MiB in all."""
    hosts, numbers, source = [f"127.0.7.{n + 1}" for n in range(pods)], itertools.count(), batches(capacity)
    port, replay_port, unserved = (free_port(*hosts) for _ in range(3))
    parameters = {"keys": keys, "kvEventsConfig": {"podDiscoveryConfig": {"socketPort": port}}}
    plugins = [{"type": "precise-prefix-cache-producer", "parameters": parameters}, {"type": "prefix-cache-scorer"}]
    config = json.dumps({"plugins": plugins, "dataLayer": {"injectDefaults": False}})
    with contextlib.ExitStack() as exits:
        publishers = [exits.enter_context(contextlib.closing(Publisher(host, port, replay_port))) for host in hosts]
        pool = ",".join(f"{host}:{unserved}" for host in hosts)
        picker = exits.enter_context(Picker(folder, "--endpoints", pool, config=config, env={"EPP_TAG_SECRET": SECRET}))
        for publisher in publishers:
            wait_for(publisher.has_new_subscriber)
        process, sent = psutil.Process(picker.pid), 0

        def take(blocks: float) -> list[tuple[int, bytes]]:
            taken = []
            while blocks > 0:
                taken.append(next(source))
                blocks -= taken[-1][0]
            return taken

        def send(messages: list[tuple[int, bytes]], blocks_a_second: float) -> float:
            """Returns the picker's cores meanwhile."""
            nonlocal sent
            started, before, due = time.monotonic(), picker.cpu_seconds, 0.0
            for blocks, payload in messages:
                number = next(numbers).to_bytes(8)
                for publisher in publishers:
                    publisher.send(b"", number, payload)
                due += blocks / blocks_a_second
                time.sleep(max(0, started + due - time.monotonic()))
            sent += len(messages) * pods
            wait_for(lambda: picker.metric("epp_kv_events_messages_total") == sent, "the picker to catch up")
            return (picker.cpu_seconds - before) / max(due, 1e-9)

        idle = process.memory_info().rss
        for _ in range(3 * capacity // FILL_BLOCKS):
            send(take(FILL_BLOCKS), float("inf"))
        rate = TOKENS_A_SECOND / BLOCK_TOKENS
        cores = send(take(rate * seconds), rate)
        assert picker.metric("epp_kv_events_skipped_total") == picker.metric("epp_kv_events_resets_total") == 0
        return cores, (process.memory_info().rss - idle) / 2**20, process.memory_info().rss / 2**20


def long_chat() -> bytes:
    """400 KB in 200 messages, each a list of one part."""
    random, words = Random(0), WORDS.split(" ")
    parts = ([{"type": "text", "text": " ".join(random.choices(words, k=500))[:1885]}] for _ in range(200))
    messages = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(parts)]
    return json.dumps({"model": "m", "messages": messages}).encode()


def keying() -> tuple[float, float]:
    """The seconds to parse and key a long chat, and those that `json.loads` takes."""
    parser, request = make_plugin(OpenAiParser), make_request(long_chat(), path="/v1/chat/completions")
    jobs = (lambda: (parser.parse(request), block_digests(request, 256, 2048)), lambda: json.loads(request.body))
    ours, loads = (min(timeit.repeat(job, timer=time.thread_time, number=1, repeat=50)) for job in jobs)
    return ours, loads


def main() -> None:
    options = argparse.ArgumentParser(prog="python -m benchmarks.cost.kv_events")
    options.add_argument("--pods", type=int, default=100)
    options.add_argument("--blocks", type=int, default=32_000, help="of 16 tokens, in each pod's cache")
    options.add_argument("--seconds", type=float, default=6)
    options.add_argument("--keys", nargs="*", choices=("tokens", "tags"), default=("tokens", "tags"))
    arguments = options.parse_args()
    ours, loads = keying()
    print(f"A 400 KB chat is parsed and keyed in {ours * 1000:.2f} ms, {ours / loads:.1f} times json.loads.\n")
    print("| Keys | Cores | MiB added | MiB in all |\n|---|---|---|---|")
    for keys in arguments.keys:
        with tempfile.TemporaryDirectory(prefix="epp-events-") as folder:
            cores, added, total = events(keys, arguments.pods, arguments.blocks, arguments.seconds, Path(folder))
        print(f"| {keys} | {cores:.2f} | {added:.0f} | {total:.0f} |", flush=True)


if __name__ == "__main__":
    main()
