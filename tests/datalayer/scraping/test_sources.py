"""The source role, and what a reload does to the sources."""

import asyncio
import sys
import types

import pytest

from epp import Context
from epp.config.build import build_director
from epp.config.load import load_text
from epp.datalayer import watching
from epp.datalayer.scraping import backoff, catalog
from epp.datalayer.scraping.scraper import Scraper, Settings
from epp.experimental import DataSource
from epp.testing import make_endpoint, make_plugin, make_request
from tests.config.test_manual import blocks
from tests.harness.processes import eventually
from tests.harness.scraping import running, scraping
from tests.harness.sites import errors, vllm, waiting_is

INDEX = "/v2/repository/index"


def reloaded(scraper, plugins="", more=""):
    """The scraper of another config, on the same pool."""
    config = load_text(f"{{plugins: [{{type: queue-scorer}}, {plugins}], {more}}}", "test", scraper.context.limits)
    director = build_director(config, scraper.pool, Context(scraper.pool))
    return Scraper(scraper.pool, director.context, director.plugins.all, scraper.poller.settings)


class Recorder(DataSource):
    def setup(self):
        self.events = []

    async def watch_endpoint(self, endpoint):
        self.events.append(f"start {endpoint.name}")
        if endpoint.name == "flaky" and self.events.count("start flaky") < 3:
            raise ValueError("no luck")
        try:
            if endpoint.name != "brief":
                await asyncio.Event().wait()
        finally:
            self.events.append(f"end {endpoint.name}")


async def test_a_source_runs_for_each_endpoint_while_it_is_in_the_pool_and_restarts_if_it_raises(monkeypatch, caplog):
    monkeypatch.setattr(watching, "FIRST_RESTART_SECONDS", 0.01)
    a, brief, flaky = (make_endpoint(name) for name in ("a", "brief", "flaky"))
    source = make_plugin(Recorder, endpoints=[a, brief])
    pool, tasks = source.context._pool, asyncio.all_tasks()
    async with running(Scraper(pool, source.context, [source], Settings())) as scraper:
        await eventually(lambda: "end brief" in source.events)
        pool.replace([brief, flaky])
        await eventually(lambda: source.events.count("start flaky") == 3)
    assert [event for event in source.events if event != "start flaky"] == [
        *("start a", "start brief", "end brief", "end a", "end flaky")
    ]
    assert (errors(scraper, "Recorder"), caplog.text.count("a data source failed")) == (2, 1)
    assert (pool.on_added, pool.on_removed, pool.on_pressure, asyncio.all_tasks()) == ([], [], [], tasks)


async def test_the_manuals_source(site, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_plugins", module := types.ModuleType("my_plugins"))
    exec(next(code for code in blocks("writing-a-plugin.md", "python") if "DataSource" in code), vars(module))
    sites = [await site({"/temperature": {"celsius": celsius}}) for celsius in (75, 50, "unknown")]
    endpoints = [each.endpoint() for each in sites]
    source = make_plugin(module.CoolestGpu, endpoints=endpoints)
    async with running(Scraper(source.context._pool, source.context, [source], Settings())) as scraper:
        await eventually(lambda: errors(scraper, "CoolestGpu"))
        await eventually(lambda: source.score(make_request(), endpoints) == [0.25, 0.5, 0])


async def test_a_reload_leaves_no_gap_in_metrics_engines_or_models(site):
    names = [f"m{number}" for number in range(2 * catalog.DETAILS_PER_READ)]
    pages = {f"/v2/models/{name}": {"inputs": [{"name": "x"}]} for name in names}
    index = [{"name": name, "state": "READY"} for name in names]
    server = await site(pages | {"/metrics": "nv_inference_pending_request_count 6\n", INDEX: index})
    quick = "{type: metrics-data-source, parameters: {modelListInterval: 10ms}}"

    def facts():
        described = sum(bool(info.inputs) for info in (endpoint.models or {}).values())
        return endpoint.engine, endpoint.metrics and endpoint.metrics.waiting, described

    async with scraping([endpoint := server.endpoint()], quick) as scraper:
        await eventually(lambda: facts() == ("triton", 6, len(names)))
    seen = {facts()}
    scraper.pool.on_change.append(lambda: seen.add(facts()))
    for _ in range(3):
        async with running(reloaded(scraper, quick)):
            await asyncio.sleep(0)
            seen.add(facts())
            await server.is_read(INDEX, 2)
    assert seen == {("triton", 6, len(names))}


@pytest.mark.parametrize("more", ["", "dataLayer: {injectDefaults: false}"])
async def test_what_the_new_config_does_not_read_is_forgotten(site, more):
    server = await site({"/metrics": vllm(1), "/v1/models": {"data": [{"id": "base"}]}})
    async with scraping([endpoint := server.endpoint()], "{type: models-data-source}", staleness=0.3) as scraper:
        await eventually(lambda: endpoint.models and endpoint.metrics)
    server.pages["/metrics"] = vllm(2)
    del server.pages["/v1/models"]
    async with running(reloaded(scraper, more=more)):
        await eventually(lambda: endpoint.models is None)
        await (eventually(lambda: endpoint.metrics is None) if more else waiting_is(endpoint, 2))


async def test_a_refusal_has_an_idle_endpoint_read_at_once(site, monkeypatch):
    monkeypatch.setattr(backoff, "LONGEST_IDLE_SECONDS", 1e7)
    server = await site({"/metrics": vllm(0)})
    async with scraping([endpoint := server.endpoint()], staleness=1e8) as scraper:
        await eventually(lambda: scraper.poller.idle._waiting)
        server.pages["/metrics"] = vllm(4)
        scraper.pool.note_pressure()
        await waiting_is(endpoint, 4)
