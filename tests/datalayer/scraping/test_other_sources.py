"""DCGM, other clusters, and the configs of their page in the manual."""

import pytest

from epp.api.errors import SetupError
from epp.api.limits import Limits
from epp.config.load import load_text
from epp.datalayer import discovery
from epp.datalayer.kubernetes.pods import read_pod
from epp.datalayer.scraping.scraper import Scraper, Settings
from epp.experimental import get_attribute
from epp.state.objectives import Objectives
from epp.testing import make_endpoint
from tests.config.test_manual import blocks
from tests.harness.inprocess import make_director, route
from tests.harness.processes import eventually
from tests.harness.scraping import running, scraping
from tests.harness.sites import errors

GPUS, BY_LOAD, BY_LATENCY = blocks("data-sources.md", "yaml")
NODE = "".join(
    f'DCGM_FI_DEV_GPU_UTIL{{gpu="{gpu}",namespace="default",pod="{pod}"}} {percent}\n'
    for gpu, (pod, percent) in enumerate([("a", 20), ("a", 95), ("b", 40), ("c", 25), ("", 100)])
)


def scraper_of(director):
    return running(Scraper(director.pool, director.context, director.plugins.all, Settings(cpu_budget=10)))


def totals(director):
    profile = route(director).record.profiles["default"]
    return {endpoint.name: total for endpoint, total in zip(profile.scored, profile.totals, strict=True)}


async def test_a_nodes_exporter_gives_each_pod_its_busiest_gpu(site):
    node = await site({"/metrics": NODE})
    endpoints = [make_endpoint(name, port=1, node_host=node.host) for name in "abcd"]
    director = make_director(GPUS.replace("useNodeAddress", f"port: {node.port}, useNodeAddress"), endpoints)
    async with scraper_of(director) as scraper:
        await eventually(
            lambda: errors(scraper, "dcgm-data-source") and totals(director) == {"b": 0.6, "c": 0.75, "d": 0}
        )


async def test_an_exporter_in_the_pod_needs_no_label_and_its_reading_lapses(site):
    sidecar = await site({"/metrics": 'DCGM_FI_DEV_GPU_UTIL{gpu="0"} 30\nDCGM_FI_DEV_GPU_UTIL{gpu="1"} 10\n'})
    endpoint = make_endpoint(host=sidecar.host, port=1)
    source = f"{{type: dcgm-data-source, parameters: {{port: {sidecar.port}, interval: 10ms}}}}"
    async with scraping([endpoint], source, "{type: dcgm-extractor}", staleness=0.2) as scraper:
        await eventually(lambda: get_attribute(endpoint, "GPUUtilization", scraper.context.now()) == 0.3)
        sidecar.pages.clear()
        await eventually(lambda: get_attribute(endpoint, "GPUUtilization", scraper.context.now()) is None)


def test_a_pod_knows_its_node():
    status = {"conditions": [{"type": "Ready", "status": "True"}], "podIP": "127.0.1.1", "hostIP": "127.0.2.1"}
    assert read_pod({"metadata": {"uid": "u"}, "status": status}).node_ip == "127.0.2.1"


async def test_clusters_are_scored_by_their_pickers_means(site, tmp_path):
    means = 'llm_d_epp_average_queue_size{{name="p"}} {}\nllm_d_epp_average_kv_cache_utilization{{name="p"}} {}\n'
    pickers = [await site({"/metrics": means.format(*each)}) for each in ((1, 0.5), (2, 0.25), (5, 0))]
    lines = [
        f"- {{name: c{n}, address: 127.0.7.{n + 1}, port: 1,"
        f" labels: {{metricsAddress: {p.host}, metricsPort: {p.port}}}}}"
        for n, p in enumerate(pickers)
    ]
    (path := tmp_path / "clusters.yaml").write_text(
        "\n".join(["endpoints:", *lines, "- {name: mute, address: localhost, port: 1}"])
    )
    config = BY_LOAD.replace("/etc/epp/clusters.yaml", str(path))
    director = make_director(config.replace("-source", "-source\n  parameters: {scheme: http}"), [])
    assert "metrics-data-source" not in {plugin.type_name for plugin in director.plugins.all}
    listing = discovery.start(discovery.Settings(), director.pool, Objectives(), Limits(), director.plugins.all)
    async with listing, scraper_of(director):
        await eventually(lambda: sum(bool(each.metrics) for each in director.pool.endpoints) == 3)
        assert totals(director) == {"c0": 1.5, "c1": 1.5, "c2": 1, "mute": 0}
        assert director.pool.endpoints[-1].address == "localhost:1"
        assert get_attribute(director.pool.endpoints[1], "llm-d.ai/multicluster-queue-size", 0) == 2


def test_clusters_are_read_over_verified_tls_by_default():
    (source,) = (each for each in make_director(BY_LOAD).plugins.all if each.type_name.endswith("data-source"))
    assert (source.params.scheme, source.params.verifies) == ("https", True)


def test_a_watch_of_another_kind_than_pods_is_announced_as_idle():
    text = "plugins: [{type: queue-scorer}, {type: k8s-notification-source, parameters: {version: v1, kind: Service}}]"
    assert "no plugin reads Service objects" in str(load_text(text, "f", Limits()).notices)
    with pytest.raises(SetupError, match="needs the parameters"):
        load_text(text.replace("version: v1, ", ""), "f", Limits())


def test_a_cluster_scorer_needs_its_source():
    with pytest.raises(SetupError, match="scores what a multicluster-metrics-data-source reads"):
        make_director("plugins: [{type: multicluster-queue-scorer}]")


@pytest.mark.parametrize(
    "config",
    [
        BY_LATENCY,
        "plugins: [{type: multicluster-approx-prefix-cache-producer}, {type: multicluster-prefix-cache-scorer},"
        " {type: multicluster-session-affinity-filter}]",
        "{plugins: [{type: queue-scorer}, {type: k8s-notification-source, parameters: {version: v1, kind: Pod}}],"
        " dataLayer: {sources: [{pluginRef: k8s-notification-source}]}}",
    ],
)
def test_other_configs_route(config):
    director = make_director(config)
    assert route(director).response.endpoint in director.pool.endpoints
