"""docs/observability.md and docs/admission.md say what the picker does."""

import asyncio
import re
import shlex

from epp.datalayer.scraping import scraper
from epp.extproc.processor import Processor
from tests.harness.inprocess import make_director, open_exchange, route
from tests.harness.telemetry import metrics_port, run_command
from tests.harness.tools import ROOT

OBSERVABILITY = (ROOT / "docs/observability.md").read_text()
ADMISSION = (ROOT / "docs/admission.md").read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


async def test_the_commands_run(capsys):
    director, commands = make_director(), "".join(blocks(OBSERVABILITY, "sh")).splitlines()
    assert commands
    async with metrics_port(director) as client:
        route(director, headers={"x-request-id": "my-request-id"})
        for command in commands:
            status, printed = await run_command(
                capsys, *shlex.split(command, comments=True)[1:], "--url", client.base_url
            )
            assert status == 0 and ("pod-" in printed or "--slow" in command), command


async def test_the_flow_control_example_queues_past_its_limit():
    config = next(block for block in blocks(ADMISSION, "yaml") if "concurrency-detector" in block)
    director = make_director(config, 1)
    opened = [open_exchange(director) for _ in range(33)]
    await asyncio.sleep(0)
    assert (director.pool.endpoints[0].in_flight, director.queue.status()[0].requests) == (32, 1)
    for exchange, _ in opened:
        director.close(exchange)


def documented_metrics():
    prefixes = []
    for line in OBSERVABILITY.partition("## Metrics")[2].splitlines():
        cells = [re.findall(r"`(\w+)`", cell) for cell in line.split("|")[1:-2]]
        if line.startswith(("| After", "| Only")):
            prefixes = ["".join(cell) for cell in cells]
        elif cells:
            if "| The same |" in line:
                cells[1] = cells[0]
            yield from (prefix + name for prefix, names in zip(prefixes, cells, strict=True) for name in names)


async def test_every_metric_in_the_tables_is_served():
    plugins = "[{type: prefix-cache-scorer}, {type: inflight-load-producer}, {type: adaptive-admission}]"
    director = make_director(f"{{featureGates: [flowControl], plugins: {plugins}}}")
    Processor(director)
    scraper.Scraper(director.pool, director.context, director.plugins.all, scraper.Settings())
    async with metrics_port(director) as client:
        served = set(re.findall(r"# TYPE (\w+)", (await client.get("/metrics")).text))
    documented = set(documented_metrics())
    assert len(documented) > 70
    assert documented - served == set()
