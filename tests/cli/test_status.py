import asyncio
import json
import re
import sys

import pytest

from epp import ServerMetrics
from epp.experimental import ModelInfo
from epp.testing import make_endpoint
from tests.harness.inprocess import make_director, open_exchange, route
from tests.harness.processes import Process, eventually, free_port
from tests.harness.telemetry import metrics_port, run_command
from tests.harness.tools import ROOT

CONFIG = """
featureGates: [flowControl]
plugins: [{type: concurrency-detector, parameters: {maxConcurrency: 8}}]
flowControl: {saturationDetector: {pluginRef: concurrency-detector}, priorityBands: [{priority: 10}]}
"""
TABLES = """\
Pool default/pool: 3 endpoints, 1 ejected, 16 in flight, 2 queued, saturation 1.00

ENDPOINT  ADDRESS         ROLE    ENGINE  IN FLIGHT  RUNNING  WAITING  KV CACHE          METRICS  MODELS      NOTES
llama-0   127.0.1.1:8000  decode  vllm            9        7        2       61%         40ms old  llama, sql
llama-1   127.0.1.2:8000  decode  vllm            7                              stale, 8.0s old
llama-2   127.0.1.3:8000                          0                                         none              ejected

PRIORITY  QUEUED  BYTES  TENANTS  LONGEST WAIT
      10       0      0        0
       0       2     66        1          1.5s

Findings
  llama-1 has stale metrics, so it is routed on the picker's own counts.
  llama-2 is failing, and is ejected: see the picker's log.
"""


async def test_the_tables(capsys):
    known = {"engine": "vllm", "labels": {"llm-d.ai/role": "decode"}}
    fresh = {"metrics": ServerMetrics(running=7, waiting=2, kv_cache_usage=0.61), "scraped_at": 9.96}
    models = {"sql": ModelInfo(), "llama": ModelInfo()}
    endpoints = [
        make_endpoint("llama-2", host="127.0.1.3", ejected=True),
        make_endpoint("llama-0", host="127.0.1.1", in_flight=9, models=models, **known, **fresh),
        make_endpoint("llama-1", host="127.0.1.2", in_flight=7, scraped_at=2, **known),
    ]
    clock = [8.5]
    director = make_director(CONFIG, endpoints, now=lambda: clock[0])
    async with metrics_port(director) as client:
        queued = [open_exchange(director, headers={"x-llm-d-inference-fairness-id": "secret"})[0] for _ in range(2)]
        await asyncio.sleep(0)
        clock[0] = 10
        assert await run_command(capsys, "status", "--url", client.base_url) == (0, TABLES)
        _, printed = await run_command(capsys, "status", "--json", "--url", f"127.0.0.1:{client.base_url.port}/metrics")
        assert [endpoint["in_flight"] for endpoint in json.loads(printed)["endpoints"]] == [9, 7, 0]
        assert "secret" not in printed
        for exchange in queued:
            director.close(exchange)


async def test_predicted_hits_stand_beside_reported_ones_even_with_response_bodies_off(capsys):
    """The server's prefix caching is off, which only the two figures together show."""
    clock = [0]
    director = make_director("plugins: [{type: precise-prefix-cache-scorer}]", 1, now=lambda: clock[0])

    async def row_after(prompts, total):
        for prompt in prompts:
            exchange = route(director, {"model": "m", "prompt": prompt * 4096})
            director.responses.headers(exchange, {":status": "200"}, bodies_on=False)
            director.close(exchange)
        totals = {"prompt_tokens_total": total, "prefix_hit_tokens_total": 0}
        director.pool.record_metrics(director.pool.endpoints[0], ServerMetrics(extra=totals), clock[0])
        return "".join((await run_command(capsys, "status", "--url", client.base_url))[1].splitlines(True)[2:4])

    async with metrics_port(director) as client:
        assert "PREDICTED" not in await row_after("", 0)
        assert re.search(r"CACHE HITS  PREDICTED  NOTES\n.* 0% +75%  no KV events\n", await row_after("aaaa", 4096))
        clock[0] = 30
        assert re.search(r" 0% +25%  no KV", await row_after("bcde", 8192)), "the earlier four now count half"


async def test_watch_follows_the_pool(tmp_path):
    director = make_director()
    async with metrics_port(director) as client:
        command = [sys.executable, "-m", "epp", "status", "--watch", "--url", client.base_url]
        with Process(command, tmp_path / "watch.log", cwd=ROOT) as watch:
            await eventually(lambda: "2 endpoints" in watch.log)
            director.pool.unload()
            await eventually(lambda: "not loaded" in watch.log)


@pytest.mark.parametrize("url", ["127.0.0.1:{port}", "http://127.0.0.1:port", "ftp://127.0.0.1:{port}"])
async def test_an_unreachable_picker_gets_one_line(capsys, url):
    status, printed = await run_command(capsys, "status", "--url", url.format(port=free_port()))
    (line,) = printed.splitlines()
    assert status == 1 and "--url must name a picker's metrics port" in line
