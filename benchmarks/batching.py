"""Batch filling against least-requests, through a real Envoy, on four real Tritons with dynamic batching.

    python -m benchmarks.batching [--seconds N] [--window SECONDS] [--transport direct]

The model sleeps for a fixed time per batch, so that the servers do not compete for this machine's cores.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import re
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import uvloop

from epp.cli.flags import TRANSPORTS
from tests.harness.servers import Triton
from tests.harness.tools import ROOT
from tests.servers.gateway import Gateway, tensor

SERVERS = 4
BATCH_SIZE = 8
BATCH_TIME = 0.5
"""Of the window."""
HALF_EMPTY_RATE = SERVERS * (BATCH_SIZE / 2 - 1)
"""Requests a window. Spread evenly, they make batches of about half the size, counting the one that opens each."""
SATURATING_CALLERS = 3 * SERVERS * BATCH_SIZE
WARM_UP_WINDOWS = 5

POLICIES = {
    "least-requests": "plugins: [{type: active-request-scorer}]",
    "config/oip.yaml": (ROOT / "config" / "oip.yaml").read_text(),
}
BODY = {"inputs": [tensor("X", "INT32", [1, 1], [0])]}


@dataclass(frozen=True)
class Answer:
    sent_at: float
    ended_at: float
    batch_size: int


@dataclass(frozen=True)
class Result:
    mean_ms: float
    p99_ms: float
    mean_batch: float
    per_second: float

    @classmethod
    def of(cls, answers, start, seconds):
        answers = [answer for answer in answers if start <= answer.ended_at < start + seconds]
        latencies = [1000 * (answer.ended_at - answer.sent_at) for answer in answers]
        batches = sum(1 / answer.batch_size for answer in answers)
        p99 = statistics.quantiles(latencies, n=100)[-1]
        return cls(statistics.mean(latencies), p99, len(answers) / batches, len(answers) / seconds)


async def infer(session, due):
    """Latency counts from when the request was due, so a late client hides nothing."""
    await asyncio.sleep(max(0, due - time.monotonic()))
    async with session.post("/v2/models/sleeper/infer", json=BODY, raise_for_status=True) as response:
        reply = await response.json()
    return Answer(due, time.monotonic(), reply["outputs"][0]["data"][0])


async def half_empty(session, window, start, end):
    """Poisson arrivals, the same for each policy."""
    draw = random.Random(1).expovariate
    arrivals = itertools.accumulate(iter(lambda: draw(HALF_EMPTY_RATE / window), None), initial=start)
    return await asyncio.gather(*(infer(session, due) for due in itertools.takewhile(end.__gt__, arrivals)))


async def saturated(session, window, start, end):
    answers = []

    async def caller():
        while (now := time.monotonic()) < end:
            answers.append(await infer(session, now))

    await asyncio.gather(*(caller() for _ in range(SATURATING_CALLERS)))
    return answers


async def measure(url, load, window, seconds):
    warm_up = WARM_UP_WINDOWS * window
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        start = time.monotonic()
        answers = await load(session, window, start, start + warm_up + seconds)
    return Result.of(answers, start + warm_up, seconds)


def load_model(server, window):
    config = server.folder / "models" / "sleeper" / "config.pbtxt"
    settings = {
        "max_batch_size": BATCH_SIZE,
        "max_queue_delay_microseconds": round(window * 1e6),
        "string_value": f'"{BATCH_TIME * window}"',
    }
    config.write_text(
        re.sub(rf"({'|'.join(settings)}): \S+", lambda m: f"{m[1]}: {settings[m[1]]}", config.read_text())
    )
    server.load("sleeper")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=20, help="for each policy under each load")
    parser.add_argument("--transport", choices=TRANSPORTS, default=TRANSPORTS[0])
    parser.add_argument("--window", type=float, default=0.2, help="seconds; raise it on a busy machine")
    flags = parser.parse_args()
    window = flags.window

    print(f"{SERVERS} Tritons; batches of {BATCH_SIZE}, a {window:g} s window, {BATCH_TIME * window:g} s a batch")
    print(f"{'load':<12}{'policy':<18}{'mean ms':>9}{'p99 ms':>9}{'batch':>7}{'req/s':>8}")
    results = {half_empty: [], saturated: []}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = [stack.enter_context(Triton(folder, models=())) for _ in range(SERVERS)]
        for server in servers:
            load_model(server.wait_ready(), window)
        for policy, config in POLICIES.items():
            with Gateway(folder, servers, config=config, transport=flags.transport) as gateway:
                for load, found in results.items():
                    found.append(result := uvloop.run(measure(gateway.envoy.url, load, window, flags.seconds)))
                    figures = (
                        f"{result.mean_ms:9.1f}{result.p99_ms:9.1f}{result.mean_batch:7.1f}{result.per_second:8.1f}"
                    )
                    print(f"{load.__name__.replace('_', ' '):<12}{policy:<18}{figures}", flush=True)

    (spread, filled), (spread_flat_out, filled_flat_out) = results.values()
    latency, throughput = filled.mean_ms / spread.mean_ms, filled_flat_out.per_second / spread_flat_out.per_second
    verdicts = {
        f"mean latency, batches half empty: {latency:.2f} of least-requests (at most 0.75)": latency <= 0.75,
        f"throughput at saturation: {throughput:.2f} of least-requests (at least 0.95)": throughput >= 0.95,
    }
    for line, met in verdicts.items():
        print(f"{line}: {'met' if met else 'MISSED'}")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
