"""The chart's alert rules, dashboard and scaling queries, in a real Prometheus."""

import asyncio
import contextlib
import itertools
import math
import re
import time

import pytest

from epp.simulation.demo.server import MODEL, SimulatedServer
from tests.harness.backend import Backend
from tests.harness.chart import HelmError, merged, render
from tests.harness.installation import HOSTS, Installation
from tests.harness.processes import eventually
from tests.harness.prometheus import MONITORED, Prometheus, dashboard, dashboard_queries
from tests.harness.tools import ROOT

SCALED = {
    "gateway": {"mode": "envoy-gateway", "placeholderAddress": "127.0.0.9"},
    "adaptiveAdmission": {"enabled": True},
    "autoscaling": {
        "prometheus": {"serverAddress": "http://prometheus.example.com"},
        "modelServers": {"enabled": True, "scaleTargetRef": {"name": "vllm"}, "minReplicas": 0},
        "picker": {"enabled": True},
    },
}
ALERTS_OF_FINDINGS = {
    "slow-endpoint": "EppSlowEndpoint",
    "failing-endpoint": "EppFailingEndpoint",
    "cache-thrashing": "EppCacheThrashing",
    "tokenizer-failing": "EppTokenizerFailing",
    "plugin-failing": "EppPluginFailing",
    "stale-metrics": "EppStaleMetrics",
    "picker-overloaded": "EppPickerOverloaded",
}


def rules(release):
    (group,) = release.find("PrometheusRule")["spec"]["groups"]
    return group["rules"]


def test_the_docs_have_each_alert_and_each_links_to_its_entry():
    found = rules(render(MONITORED, {"metrics": {"alerts": {"runbookUrl": "https://example.com/runbook"}}}))
    headings = re.findall(r"^## (.*)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    links = [f"https://example.com/runbook#{heading.lower()}" for heading in headings]
    assert [rule["annotations"]["runbook_url"] for rule in found] == links
    table = re.findall(
        r"^\| `(Epp\w+)` \|.*\| (\w+) \| (\w+) \|$", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE
    )
    assert table == [(rule["alert"], rule["for"], rule["labels"]["severity"]) for rule in found]


def test_panels_do_not_overlap_and_every_query_keeps_to_the_release():
    release = render(MONITORED, SCALED, {"metrics": {"seriesSelector": r'job=~"a\\.b"'}})
    cells = [
        cell
        for place in (panel["gridPos"] for panel in dashboard(release)["panels"])
        for cell in itertools.product(
            range(place["x"], place["x"] + place["w"]), range(place["y"], place["y"] + place["h"])
        )
    ]
    assert len(cells) == len(set(cells))
    assert max(x for x, _ in cells) == 23
    queries = [
        *dashboard_queries(release).values(),
        *(rule["expr"] for rule in rules(release)),
        *triggers(release).values(),
    ]
    for query in queries:
        series = re.findall(r"\b(?:up|\w*epp_\w+)\b(.{0,13})", query)
        assert set(series) == {r'{job=~"a\\.b"'}, query


async def test_each_finding_fires_its_own_alert(tmp_path):
    source = (ROOT / "epp/telemetry/findings.py").read_text()
    assert all(f'"{kind}"' in source for kind in ALERTS_OF_FINDINGS)
    async with Backend() as page:
        page.metrics, expected = 'epp_config_last_reload_successful{config="main"} 1\n', set()
        with await asyncio.to_thread(Prometheus, tmp_path, render(MONITORED), page.port) as prometheus:
            assert not prometheus.firing()
            for kind, alert in ALERTS_OF_FINDINGS.items():
                page.metrics += f'epp_finding{{kind="{kind}",endpoint_name="pod-1"}} 1\n'
                expected.add(alert)
                await eventually(lambda alert=alert: alert in prometheus.firing(), alert)
                assert set(prometheus.firing()) == expected
            slow = prometheus.firing()["EppSlowEndpoint"]
            assert slow["annotations"]["summary"].startswith("pod-1 is")
            assert slow["labels"]["pool"] == "my-pool"

            page.metrics = 'epp_config_last_reload_successful{config="main"} 0\n'
            await eventually(lambda: "EppConfigRejected" in prometheus.firing())
            page.metrics = None
            await eventually(lambda: "EppPickerDown" in prometheus.firing())


def triggers(release):
    objects = [item for item in release.objects if item["kind"] == "ScaledObject"]
    return {trigger["name"]: trigger["metadata"]["query"] for item in objects for trigger in item["spec"]["triggers"]}


async def test_healthy_traffic_fills_every_panel_and_fires_no_alert(tmp_path):
    async def converse(number):
        messages = [{"role": "user", "content": f"conversation {number} " * 300}]
        for turn in itertools.count():
            body = {"model": MODEL, "messages": messages, "max_tokens": 16, "stream": True}
            (await client.post("/v1/chat/completions", json=body)).raise_for_status()
            messages.append({"role": "user", "content": f"turn {turn} " * 20})

    def empty_panels():
        results = {name: prometheus.query(query) for name, query in queries.items()}
        return [name for name, series in results.items() if all(math.isnan(value) for _, value in series)]

    async with contextlib.AsyncExitStack() as exits:
        installed = Installation(tmp_path, merged(MONITORED, {"gateway": {"mode": "envoy-gateway"}}))
        for host in HOSTS:
            await exits.enter_async_context(SimulatedServer(host, installed.port))
        await asyncio.to_thread(exits.enter_context, installed)
        client = await exits.enter_async_context(installed.gateway())
        load = [asyncio.create_task(converse(number)) for number in range(8)]
        for task in load:
            exits.callback(task.cancel)
        prometheus = exits.enter_context(
            await asyncio.to_thread(Prometheus, tmp_path, installed.release, installed.picker.metrics_port)
        )
        queries = dashboard_queries(installed.release)
        deadline = time.monotonic() + 90
        while empty := await asyncio.to_thread(empty_panels):
            assert time.monotonic() < deadline, empty
            await asyncio.to_thread(prometheus.wait_for_rules)
        assert not any(task.done() for task in load)
        assert not prometheus.firing()
        # With no delay, that one fired before the first scrape.
        assert not prometheus.query('last_over_time(ALERTS{alertname!="EppPickerDown"}[1h])')
        in_flight = prometheus.query(queries["Requests in flight: {{endpoint_name}}"])
        assert len({labels["endpoint_name"] for labels, _ in in_flight}) == len(HOSTS)


async def test_keda_sees_an_empty_pool_as_idle_until_a_request_waits(tmp_path):
    def reading(trigger):
        """KEDA takes one number, and holds the pods when there is none."""
        series = prometheus.query(triggers(installed.release)[trigger])
        assert len(series) <= 1
        return series[0][1] if series else math.nan

    async with contextlib.AsyncExitStack() as exits:
        installed = exits.enter_context(Installation(tmp_path, merged(MONITORED, SCALED)))
        await installed.scale([])
        prometheus = exits.enter_context(Prometheus(tmp_path, installed.release, installed.picker.metrics_port))
        await eventually(lambda: reading("utilization") == 0)
        assert reading("traffic") == 0
        assert 0 <= reading("busy") <= 1

        client = await exits.enter_async_context(installed.gateway())
        body = {"model": MODEL, "prompt": "a long prompt " * 3000, "max_tokens": 2}
        waiting = asyncio.create_task(client.post("/v1/completions", json=body))
        await eventually(lambda: reading("traffic") == 1)
        await exits.enter_async_context(SimulatedServer(HOSTS[0], installed.port))
        await installed.scale(HOSTS[:1])
        assert (await waiting).status_code == 200
        await eventually(lambda: reading("utilization") > 0)

        installed.picker.kill()
        await eventually(lambda: math.isnan(reading("traffic")) and math.isnan(reading("busy")))


def test_keda_takes_over_the_number_of_pickers():
    release = render(SCALED, {"replicas": 2})
    deployment = release.find("Deployment")
    assert "replicas" not in deployment["spec"]
    scaled = release.find("ScaledObject", "-epp")["spec"]
    assert (scaled["scaleTargetRef"]["name"], scaled["minReplicaCount"]) == (deployment["metadata"]["name"], 2)


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"autoscaling": {"prometheus": {"serverAddress": ""}}}, "set autoscaling.prometheus.serverAddress"),
        ({"autoscaling": {"modelServers": {"scaleTargetRef": {"name": ""}}}}, "scaleTargetRef.name"),
        ({"adaptiveAdmission": {"enabled": False}}, "set adaptiveAdmission.enabled"),
        ({"gateway": {"placeholderAddress": ""}}, "set gateway.placeholderAddress"),
        ({"leaderElection": True}, "cannot go with leaderElection"),
    ],
)
def test_scaling_that_could_not_work_is_refused(values, said):
    with pytest.raises(HelmError, match=re.escape(said)):
        render(SCALED, values)
