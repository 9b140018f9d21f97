"""The public configs of the Go picker's projects: all route requests, but for two that name dropped types."""

import csv
import json
import re

import pytest

from epp.api.endpoint import Endpoint, ServerMetrics
from epp.api.errors import SetupError
from tests.harness.data import reference
from tests.harness.inprocess import make_director, open_exchange
from tests.harness.tools import ROOT

UPSTREAM = reference("upstream")
FILES = sorted(UPSTREAM.glob("configs*/*.yaml"))
DROPPED_TYPES = {
    "configs/ai-gateway-1.yaml": {
        *("low-queue-filter", "least-queue-filter", "least-kv-cache-filter"),
        *("lora-affinity-filter", "decision-tree-filter", "kv-cache-scorer"),
    },
    "configs/gie-6.yaml": {"predicted-latency-scorer"},
}
SET = "disaggregatedset.x-k8s.io"
ROLES = ("decode", "prefill", "encode")
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
CHAT = {"model": "m", "messages": [{"role": "user", "content": [{"type": "text", "text": "word " * 500}, IMAGE]}]}


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines(), delimiter="\t"))


def set_labels(path, role):
    """What a DisaggregatedSet of the name that the config selects would put on its pod."""
    name = re.search(rf"{SET}/name=([\w-]+)", path.read_text())
    return {f"{SET}/name": name[1], f"{SET}/revision": "one", f"{SET}/role": role} if name else {}


def test_the_go_picker_refuses_those_that_we_do():
    verdicts = {row["file"]: row["go"] for row in rows(reference("captures/go-picker/verdicts.tsv"))}
    assert sorted(UPSTREAM / name for name in verdicts) == FILES
    assert (len(FILES), {verdicts[name] for name in DROPPED_TYPES}) == (145, {"refuses"})


@pytest.mark.parametrize("path", sorted(set(FILES) - {UPSTREAM / name for name in DROPPED_TYPES}), ids=lambda p: p.stem)
async def test_a_config_routes(path):
    endpoints = [
        Endpoint(
            name=f"{role}-{n}",
            host=f"127.0.{index + 1}.{n}",
            port=8000,
            labels={"llm-d.ai/role": role, "role": role} | set_labels(path, role),
            metrics=ServerMetrics(waiting=n, running=1, kv_cache_usage=0.1),
        )
        for index, role in enumerate(ROLES)
        for n in (1, 2)
    ]
    director = make_director(path.read_text(), endpoints)
    headers = {"test-epp-endpoint-selection": endpoints[0].host}
    exchange, waiting = open_exchange(director, json.dumps(CHAT).encode(), "/v1/chat/completions", headers)
    if waiting:
        await waiting

    result = exchange.response.result
    assert result.endpoint.in_flight >= 1
    assert all(s.scores is not None for profile in exchange.record.profiles.values() for s in profile.scorings)
    for stage, header in (("prefill", "x-prefiller-host-port"), ("encode", "x-encoder-hosts-ports")):
        assert exchange.request.headers.get(header) == (
            result.picks[stage][0].address if stage in result.picks else None
        )
    director.close(exchange)
    assert [endpoint.in_flight for endpoint in endpoints] == [0] * 6
    assert not director.context.metrics.counters["epp_plugin_errors_total"].series


@pytest.mark.parametrize("name", DROPPED_TYPES)
def test_a_refusal_names_every_dropped_type(name):
    with pytest.raises(SetupError) as refusal:
        make_director((UPSTREAM / name).read_text())
    assert set(re.findall(r"'([\w-]+)' is not supported; the nearest", str(refusal.value))) == DROPPED_TYPES[name]


def test_the_migration_page_has_a_row_for_each_guide():
    sources = [row for folder in UPSTREAM.glob("configs*") for row in rows(folder / "SOURCES.tsv")]
    guides = {row["path"].split("/")[1] for row in sources if row["path"].startswith("guides/")}
    page = (ROOT / "docs" / "migrating.md").read_text()
    assert guides == set(
        re.findall(
            r"`([\w-]+)`", "".join(re.findall(r"(?m)^\|[^|]*", page.split("## llm-d's guides")[1].split("\n## ")[0]))
        )
    )
