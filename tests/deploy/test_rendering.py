"""What the chart renders and refuses, with no cluster."""

import json
import re
import shlex
import shutil

import pytest
import yaml

from tests.harness import gateways
from tests.harness.chart import CHART, MODES, REQUIRED, HelmError, Pod, Release, helm, merged, render
from tests.harness.tools import ROOT


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_lints_with_only_the_required_values(mode):
    report = helm("lint", "--strict", CHART, values=merged(REQUIRED, {"gateway": {"mode": mode}}))
    assert "0 chart(s) failed" in report


def test_only_the_ai_gateway_mode_needs_the_inference_crds():
    for mode in MODES:
        release = render({"gateway": {"mode": mode}, "objectives": [{"name": "batch", "priority": -1}]})
        assert any(kind.startswith("Inference") for kind in release.kinds) == (mode == "ai-gateway")
    assert not any("gateway" in item["apiVersion"] for item in release.objects), "a sidecar needs no CRD at all"


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"modelServers": None}, "modelServers"),
        ({"image": {"repository": ""}}, "set image.repository"),
        ({"gateway": {"mode": "istio"}}, "/gateway/mode"),
        ({"replica": 2}, "replica"),
        ({"modelServers": {"matchLabels": {"version": 1}}}, "/modelServers/matchLabels/version"),
        ({"pluginFiles": {"my-plugins.py": ""}}, "my-plugins.py"),
        ({"gateway": {"namespace": "edge"}}, "connection.bufferLimit 64Mi"),
        ({"gateway": {"namespace": "edge", "mode": "ai-gateway"}}, "http2.initialStreamWindowSize 64Mi"),
        ({"gateway": {"provider": "istio"}}, "set gateway.mode=ai-gateway"),
        ({"gateway": {"clientTrafficPolicy": False, "allowEscapedSlashes": True}}, "on the Gateway itself"),
        ({"gateway": {"mode": "ai-gateway", "extProc": [{}]}}, "unset gateway.extProc"),
        ({"adaptiveAdmission": {"enabled": True}, "config": "plugins: ["}, "config is not valid YAML"),
        (
            {"adaptiveAdmission": {"enabled": True}, "config": {"saturationDetector": {"a": 1}}},
            "remove saturationDetector",
        ),
        ({"kvEvents": {"enabled": True, "listen": True}, "replicas": 2}, "reach only one replica"),
        ({"state": {"urlSecret": "a", "valkey": {"enabled": True}}}, "not both"),
        ({"flags": {"state-url": "valkey://127.0.0.1"}}, "use state.urlSecret"),
        ({"flags": {"grpc-port": 1}}, "depend on --grpc-port"),
        ({"gateway": {"mode": "sidecar"}, "externalPicker": "127.0.0.1"}, "only with"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, said):
    with pytest.raises(HelmError, match=re.escape(said)):
        render(values)


@pytest.mark.parametrize("mode", MODES)
def test_values_kept_from_the_first_release_give_todays_defaults(mode, tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "epp")
    shutil.copy(ROOT / "tests/deploy/values-0.1.0.yaml", chart / "values.yaml")
    on = {"enabled": True}
    switches = {
        "shadow": {"config": "plugins: []"},
        "adaptiveAdmission": on,
        "kvEvents": on,
        "metrics": {"alerts": on, "dashboard": on},
        "autoscaling": {
            "prometheus": {"serverAddress": "a"},
            "picker": on,
            "modelServers": on | {"scaleTargetRef": {"name": "a"}},
        },
    }
    for more in ({}, switches):
        values = {"gateway": {"mode": mode}, "replicaKey": "not random", **more}
        assert render(values, chart=chart).objects == render(values).objects


def test_each_provider_gets_only_its_own_objects():
    def groups(**gateway):
        release = render({"gateway": {"mode": "ai-gateway", **gateway}, "networkPolicy": {"enabled": True}})
        return release, {item["apiVersion"].partition("/")[0] for item in release.objects}

    envoy, istio = "gateway.envoyproxy.io", "networking.istio.io"
    assert groups()[1] & {envoy, istio} == {envoy}
    assert not groups(clientTrafficPolicy=False)[1] & {envoy, istio}
    assert "BackendTrafficPolicy" in groups(clientTrafficPolicy=False, provider="envoy")[0].kinds
    release, found = groups(provider="istio", namespace="edge")
    assert found & {envoy, istio} == {istio}
    rule = release.find("DestinationRule")["spec"]
    assert rule["host"] == release.find("InferencePool")["spec"]["endpointPickerRef"]["name"]
    assert rule["trafficPolicy"]["tls"]["mode"] == "SIMPLE"
    assert "--secure-serving=true" in release.pod["spec"]["containers"][0]["args"]
    assert "edge" in str(release.find("NetworkPolicy")["spec"]["ingress"])


def test_a_route_of_your_own_leaves_the_filter_there_once():
    values = {"gateway": {"mode": "ai-gateway"}}
    without = render(values, {"gateway": {"createRoute": False}})
    assert "HTTPRoute" not in without.kinds
    config = gateways.ai_gateway(without.beside(render(values).find("HTTPRoute")), 1, [2])
    assert str(config).count("ext_proc/endpointpicker/") == 1
    assert "'idle_timeout': '1800s'" in str(config), "the chart's policy attaches to a route of the same name"


@pytest.mark.parametrize("mode", ["envoy-gateway", "ai-gateway"])
def test_an_ordinary_upgrade_leaves_the_listener_and_other_routes_alone(mode):
    """Envoy drains a listener whose settings change, which cuts long requests on every route."""

    def listener(values):
        (found,) = gateways.envoy_gateway(render({"gateway": {"mode": mode}}, values), 1, [2])["static_resources"][
            "listeners"
        ]
        return found

    before = listener({})
    assert listener({"image": {"tag": "next"}, "replicas": 3, "config": {"plugins": []}, "drainSeconds": 5}) == before
    assert "stream_idle_timeout" not in str(before)


@pytest.mark.parametrize(
    ("limits", "buffered"),
    [
        ({}, True),
        ({"defaultRequestTTL": "5m"}, True),
        ({"defaultRequestTTL": "5m1s"}, False),
        ({"defaultRequestTTL": "0s"}, False),
        ({"defaultRequestTTL": "500ms", "noEndpointRequestTTL": "4m"}, True),
        ({"noEndpointRequestTTL": "4m30s"}, False),
        ({"priorityBands": [{"priority": 1}, {"priority": 2, "defaultRequestTTL": "4m"}]}, True),
        ({"priorityBands": [{"priority": 2, "defaultRequestTTL": "10m"}]}, False),
        ({"defaultNegativePriorityBand": {"defaultRequestTTL": "0s"}}, False),
    ],
)
def test_ai_gateway_buffers_only_requests_that_wait_at_most_five_minutes(limits, buffered):
    config = yaml.safe_dump({"featureGates": ["flowControl=true"], "flowControl": limits})
    pool = render({"gateway": {"mode": "ai-gateway"}, "config": config}).find("InferencePool")
    assert ("annotations" in pool["metadata"]) == buffered


def test_a_queue_that_a_flag_turns_on_counts_too():
    values = {"config": {"flowControl": {"defaultRequestTTL": "10m"}}, "flags": {"feature-gates": "flowControl=true"}}
    assert "annotations" not in render({"gateway": {"mode": "ai-gateway"}}, values).find("InferencePool")["metadata"]


def test_a_pool_with_no_labels_is_refused():
    with pytest.raises(HelmError, match=r"set modelServers\.matchLabels"):
        helm("template", CHART, "--set=image.repository=epp")


def test_pods_restart_when_their_files_change_and_only_then():
    base = {"config": {"plugins": []}, "pluginFiles": {"a.py": "1"}, "state": {"valkey": {"enabled": True}}}
    pod = render(base).pod
    assert render(base, {"replicas": 3}).pod == pod
    for change in ({"config": {"plugins": [{"type": "queue-scorer"}]}}, {"pluginFiles": {"a.py": "2"}}):
        assert render(base, change).pod["metadata"]["annotations"] != pod["metadata"]["annotations"]


def test_a_watched_config_restarts_no_pod():
    base = {"watchConfig": True, "config": {"plugins": []}, "shadow": {"config": "plugins: []"}}
    pod, other = render(base).pod, {"plugins": [{"type": "queue-scorer"}]}
    assert render(base, {"config": other, "shadow": {"config": json.dumps(other)}}).pod == pod
    assert render(base, {"pluginFiles": {"a.py": "1"}}).pod["metadata"] != pod["metadata"]
    assert "--watch-config=true" not in render({"watchConfig": True}).pod["spec"]["containers"][0]["args"]


def test_values_reach_the_command_line_as_written():
    flags = {"max-streams": 2_000_000, "scrape-cpu-budget": 0.25, "tracing": False, "body-timeout": "1m"}
    (container,) = render({"flags": flags, "transport": "direct", "image": {"tag": 20260101}}).pod["spec"]["containers"]
    expected = {"--max-streams=2000000", "--scrape-cpu-budget=0.25", "--tracing=false", "--body-timeout=1m"}
    assert expected | {"--transport=direct"} <= set(container["args"])
    assert container["image"] == "epp:20260101"


def test_a_rollout_waits_for_new_pods_except_under_election():
    for election, unavailable in ((False, 0), (True, "100%")):
        release = render({"replicas": 2, "leaderElection": election, "drainSeconds": 600})
        assert release.find("Deployment")["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == unavailable
        assert ("PodDisruptionBudget" in release.kinds) != election
        pause = release.pod["spec"]["containers"][0].get("lifecycle", {}).get("preStop", {}).get("sleep", {})
        assert bool(pause) != election
        assert release.pod["spec"]["terminationGracePeriodSeconds"] > 600 + pause.get("seconds", 0)


def test_long_and_odd_release_names_give_distinct_service_names():
    names = ["a" * 50 + "-1", "a" * 50 + "-2", "7b", "qwen2.5", "qwen2-5"]
    releases = [render({"state": {"valkey": {"enabled": True}}}, name=name) for name in names]
    services = [
        item["metadata"]["name"] for release in releases for item in release.objects if item["kind"] == "Service"
    ]
    assert len(set(services)) == 4 * len(names)
    assert all(re.fullmatch(r"[a-z][-a-z0-9]{0,61}[a-z0-9]", name) for name in services)


@pytest.mark.parametrize("page", ["deploying.md", "gateways.md", "monitoring.md", "replicas.md"])
def test_the_values_in_the_docs_render(page, tmp_path):
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert examples
    for number, example in enumerate(examples):
        release = render(values := yaml.safe_load(example))
        assert "Deployment" in release.kinds
        if values.keys() & {"config", "adaptiveAdmission"}:
            Pod(release, tmp_path / str(number)).check_config()


def test_the_config_and_a_plugin_can_come_from_files(tmp_path):
    files = f"--set-file config={ROOT}/config/custom-plugin.yaml"
    files += rf" --set-file 'pluginFiles.my_plugins\.py={ROOT}/config/my_plugins.py'"
    Pod(Release(helm("template", CHART, *shlex.split(files), values=REQUIRED)), tmp_path).check_config()


def test_an_external_picker_leaves_the_service_its_selector():
    services = [item for item in render({"externalPicker": "127.0.0.1"}).objects if item["kind"] == "Service"]
    (picker,) = (service for service in services if service["spec"]["ports"][0]["port"] == 9002)
    assert picker["spec"]["selector"]["app.kubernetes.io/name"] == "epp"
