"""Values that switch a feature of the picker, each shown by what a request through the gateway then meets."""

from tests.harness.chart import render
from tests.harness.installation import HOSTS, Installation
from tests.harness.processes import eventually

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
