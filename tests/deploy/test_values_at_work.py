"""Values that switch a feature of the picker, each shown by what a request through the gateway then meets."""

import contextlib

import yaml

from tests.harness.chart import Pod, Release, render
from tests.harness.installation import HOSTS, Installation
from tests.harness.kv_events import Publisher, removed
from tests.harness.processes import eventually, free_port
from tests.harness.tools import ROOT

BODY = {"model": "m", "prompt": "hello"}
PLUGIN = """
import epp

class First(epp.Scorer):
    def score(self, request, endpoints):
        return [float(e.host == "127.0.0.2") for e in endpoints]

class Last(epp.Scorer):
    def score(self, request, endpoints):
        return [float(e.host == "127.0.0.3") for e in endpoints]
"""


async def test_a_watched_config_is_reloaded_and_a_shadow_runs_beside_it(tmp_path):
    values = {
        "gateway": {"mode": "envoy-gateway"},
        "pluginFiles": {"my_plugins.py": PLUGIN},
        "config": {"plugins": [{"type": "my_plugins:First"}]},
        "shadow": {"config": {"plugins": [{"type": "my_plugins:Last"}]}},
        "watchConfig": True,
    }

    async def served_by(host):
        return (await client.post("/v1/completions", json=BODY)).json()["served_by"].startswith(host)

    with Installation(tmp_path, values) as installed:
        async with installed.backends(), installed.gateway() as client:
            assert await served_by(HOSTS[0])
            await eventually(lambda: installed.picker.metric("epp_shadow_decisions_total") == 1)

            plugins = [{"type": "my_plugins:Last"}, *installed.values["config"]["plugins"][1:]]
            upgraded = render(installed.values, {"config": {"plugins": plugins}})
            assert upgraded.pod == installed.release.pod
            text = upgraded.find("ConfigMap", "-epp")["data"]["config.yaml"]
            (tmp_path / "etc/epp/config/config.yaml").write_text(text)
            await eventually(lambda: served_by(HOSTS[1]))


async def test_management_calls_can_be_refused(tmp_path):
    with Installation(tmp_path, {"gateway": {"mode": "envoy-gateway"}, "modelManagement": False}) as installed:
        async with installed.backends() as backends, installed.gateway() as client:
            assert (await client.post("/v1/unload_lora_adapter", json={"lora_name": "a"})).status_code == 403
            assert not any(backend.received for backend in backends)
            assert (await client.post("/v1/completions", json=BODY)).status_code == 200


async def test_the_gateway_and_not_the_client_sets_priority_and_tenant(tmp_path):
    values = {
        "gateway": {"mode": "envoy-gateway"},
        "trustClientHeaders": False,
        "gatewayHeaders": {"tenant": "x-client-id", "objective": "x-client-id"},
        "objectives": [{"name": "research", "priority": -1}, {"name": "urgent", "priority": 9}],
    }
    claims = dict.fromkeys(["x-client-id", "x-llm-d-inference-objective", "x-llm-d-inference-fairness-id"], "urgent")
    keys = Release((ROOT / "examples/kind/api-keys.yaml").read_text())
    with Installation(tmp_path, values) as installed:
        async with installed.backends(), installed.gateway(beside=[keys]) as client:
            headers = claims | {"x-api-key": "change-me", "x-llm-d-model-name-rewrite": "another"}
            assert (await client.post("/v1/completions", json=BODY, headers=headers)).json()["model"] == "m"
        assert installed.picker.metric("llm_d_epp_request_total", fairness_id="research", priority="-1") == 1


def test_adaptive_admission_is_the_ready_made_config_and_keeps_what_a_config_sets():
    def config(*values):
        return yaml.safe_load(
            render({"adaptiveAdmission": {"enabled": True}}, *values).find("ConfigMap")["data"]["config.yaml"]
        )

    ready_made, ours = yaml.safe_load((ROOT / "config/adaptive.yaml").read_text()), config()
    assert ours["plugins"][0].pop("parameters") == {}
    assert ours == {key: value for key, value in ready_made.items() if key not in ("apiVersion", "kind")}

    own = "flowControl: {maxBytes: 100000000, defaultPriorityBand: {maxRequests: 7}}"
    ours = config({"config": own, "adaptiveAdmission": {"ttft": "5s", "refuse": True}})
    assert ours["plugins"][0]["parameters"] == {"ttft": "5s", "refuse": True}
    assert (ours["flowControl"]["maxBytes"], ours["flowControl"]["defaultPriorityBand"]["maxRequests"]) == (10**8, 7)


async def test_kv_events_reach_the_picker(tmp_path):
    port = free_port(*HOSTS)
    values = {"gateway": {"mode": "envoy-gateway"}, "kvEvents": {"enabled": True, "port": port}}
    with contextlib.closing(Publisher(HOSTS[0], port)) as engine, Installation(tmp_path, values) as installed:
        await engine.subscribed()
        engine.publish(removed(1))
        await eventually(lambda: installed.picker.metric("epp_kv_events_messages_total") == 1)
        assert len(installed.pod.env["EPP_TAG_SECRET"]) >= 32


def test_a_picker_that_listens_for_events_lets_in_only_the_model_servers(tmp_path):
    events = {"enabled": True, "listen": True, "port": 6000, "renderUrl": "http://render.example.com"}
    release = render({"kvEvents": events, "networkPolicy": {"enabled": True}})
    index, tokens, *_ = yaml.safe_load(release.find("ConfigMap")["data"]["config.yaml"])["plugins"]
    assert index["parameters"]["kvEventsConfig"]["zmqEndpoint"] == "tcp://*:6000"
    assert tokens["parameters"]["vllm"]["url"] == events["renderUrl"]
    assert release.find("Service", "-kv-events")["spec"]["ports"][0]["port"] == 6000
    admitted = {"ports": [{"port": 6000}], "from": [{"podSelector": {"matchLabels": {"app": "model"}}}]}
    assert admitted in release.find("NetworkPolicy")["spec"]["ingress"]
    Pod(release, tmp_path).check_config()
