"""The code in the pages on configs and plugins, and the example package, work as printed."""

import doctest
import os
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest

from epp.testing import make_endpoint
from tests.harness.inprocess import make_director, route
from tests.harness.tools import ROOT

EXAMPLE = ROOT / "examples/plugin"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def my_plugins(monkeypatch):
    module = types.ModuleType("my_plugins")
    monkeypatch.setitem(sys.modules, "my_plugins", module)
    for code in blocks("writing-a-plugin.md", "python"):
        exec(code, vars(module))
    return module


def test_the_first_plugin_its_config_and_its_test(my_plugins):
    assert blocks("writing-a-plugin.md", "python")[0] == (ROOT / "config/my_plugins.py").read_text()
    my_plugins.test_prefers_the_callers_zone()
    pods = [make_endpoint(labels={"topology.kubernetes.io/zone": zone}) for zone in "ab"]
    director = make_director(*blocks("writing-a-plugin.md", "yaml"), pods)
    assert route(director, headers={"x-zone": "b"}).response.endpoint is pods[1]


def test_a_plugin_that_requires_another(my_plugins):
    clock = [0.0]
    director = make_director("plugins: [{type: 'my_plugins:Fastest'}]", now=lambda: clock[0])
    slow = route(director)
    director.responses.headers(slow, {":status": "200"})
    clock[0] = 10
    director.close(slow)
    assert sorted(route(director).record.profiles["default"].totals) == [0.5, 1]


def test_a_scorer_that_reads_the_prefix_index(my_plugins):
    director, long = make_director("plugins: [{type: 'my_plugins:LeastWork'}]", 4), {"prompt": "x" * 5000}
    picks = [route(director, long).response.endpoint for _ in range(4)]
    assert picks[0] is picks[1] is picks[2] is not picks[3], "1,250 cached tokens outweigh two requests, not three"


def test_a_second_profile_takes_effect_through_pre_request(my_plugins):
    profiles = "[{name: answer}, {name: review, plugins: [{pluginRef: mine}]}]"
    director = make_director(
        f"{{plugins: [{{type: 'my_plugins:WithReviewer', name: mine}}], schedulingProfiles: {profiles}}}"
    )
    for sent in range(1, 21):
        long = route(director, {"prompt": "a", "max_tokens": 2000})
        assert long.request.headers["x-reviewer"] == long.response.result.picks["review"][0].address
        assert long.request.headers["x-reviewer"] != long.response.endpoint.address
        assert sum(endpoint.in_flight for endpoint in director.pool.endpoints) == sent
    assert "x-reviewer" not in route(director, headers={"x-reviewer": "127.0.0.1:1"}).request.headers


@pytest.mark.parametrize(
    ("path", "sent", "forwarded"),
    [
        ("/v1/completions", b'{"prompt":"a", "n":1.0,"max_tokens":99}', b'{"prompt":"a", "n":1.0,"max_tokens":8}'),
        ("/v1/completions", b'{"prompt":"a"}', b'{"max_tokens":8,"prompt":"a"}'),
        ("/v1/responses", b'{"input":"a"}', b'{"max_output_tokens":8,"input":"a"}'),
        (
            "/v1/chat/completions",
            b'{"messages":[],"max_completion_tokens":99}',
            b'{"messages":[],"max_completion_tokens":8}',
        ),
    ],
)
def test_later_plugins_see_the_cap_on_tokens(my_plugins, path, sent, forwarded):
    limits = "{type: platform-limits, parameters: {groups: [{maxContext: 20}]}}"
    director = make_director(f"plugins: [{{type: 'my_plugins:CapTokens', parameters: {{limit: 8}}}}, {limits}]")
    request = route(director, sent, path).request
    assert (request.body, request.max_tokens) == (forwarded, 8)


def test_the_quotas_own_test(my_plugins):
    my_plugins.test_a_spent_quota_refuses()


def test_the_sample_config():
    pods = [make_endpoint(labels={"tier": "fast"}, in_flight=5), make_endpoint()]
    assert route(make_director(*blocks("configuration.md", "yaml"), pods)).response.endpoint is pods[0]


def test_the_commands_print_what_the_page_shows():
    (session,) = blocks("configuration.md", "console")
    for step in session.split("$ ")[1:]:
        command, _, shown = step.partition("\n")
        command = command.replace("epp check", f"{shlex.quote(sys.executable)} -m epp check")
        done = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True)
        assert doctest.OutputChecker().check_output(shown, done.stdout + done.stderr, doctest.ELLIPSIS), done


def test_the_example_package_installs_and_its_type_name_works(tmp_path):
    def run(*command):
        env = os.environ | {"PYTHONPATH": os.pathsep.join((str(ROOT), str(tmp_path)))}
        done = subprocess.run(command, cwd=EXAMPLE, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    uv = Path(sys.executable).with_name("uv")
    run(uv, "pip", "install", "--python", sys.executable, "--no-deps", "--target", tmp_path, ".")
    assert "2 passed" in run(sys.executable, "-m", "pytest", "-c", os.devnull, "-p", "no:cacheprovider", "tests")
    assert "canary-filter (Filter, ResponseHeaders)" in run(sys.executable, "-m", "epp", "plugins")
    assert "profile default: canary-filter -> " in run(sys.executable, "-m", "epp", "check", "config.yaml")
