import os
import socket
import subprocess
import sys
import textwrap

import pytest
import yaml

from epp.cli.main import main
from tests.harness.tools import ROOT, program

NEEDS_A_NETWORK = """
apiVersion: inference.networking.x-k8s.io/v1alpha1
plugins:
- {type: token-producer, parameters: {vllm: {url: "http://127.0.0.1:1"}}}
- {type: file-discovery, parameters: {path: only-in-the-pod.yaml}}
- {type: metrics-data-source, parameters: {scheme: https, caCertPath: only-in-the-pod.crt}}
- {type: queue-scorer, parameters: {size: 1}}
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.yaml").write_text(NEEDS_A_NETWORK)
    (tmp_path / "bad.yaml").write_text("plugins:\n- type: random-piker\n")


def test_a_good_config_passes_with_no_socket_and_shows_its_warnings(capsys, monkeypatch):
    monkeypatch.setattr(socket.socket, "__init__", lambda *_, **__: pytest.fail("it opened a socket"))
    assert main(["check", "good.yaml"]) == 0
    out, err = capsys.readouterr()
    assert "profile default: queue-scorer x1 -> max-score-picker" in out
    assert err.startswith("warning: good.yaml:7: plugins[3].parameters.size: ignored")


def test_every_file_is_checked_and_one_fault_fails_the_command(capsys):
    assert main(["check", "bad.yaml", "absent.yaml", "good.yaml"]) == 1
    out, err = capsys.readouterr()
    assert out.startswith("good.yaml: ok")
    assert err.splitlines()[:2] == [
        "bad.yaml:2: plugins[0].type: unknown plugin type 'random-piker'; did you mean 'random-picker'?",
        "cannot read absent.yaml: No such file or directory",
    ]


@pytest.mark.parametrize("flag", ["--max-config-size", "--max-yaml-nodes"])
@pytest.mark.parametrize("command", [["check", "good.yaml"], ["--config-file=good.yaml", "--bind-address=127.0.0.1"]])
def test_the_limits_flags_apply_here_and_at_start_up(capsys, monkeypatch, command, flag):
    monkeypatch.setattr("epp.telemetry.logs.configure", lambda *_: None)
    assert main([*command, f"{flag}=10"]) == 1
    assert flag in capsys.readouterr().err


def test_a_name_that_the_locale_cannot_write_is_escaped():
    config = "plugins: [{type: queue-scorer, name: zoë}]".encode()
    command, env = [sys.executable, "-m", "epp", "check", "-"], os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, input=config, env=env, capture_output=True, timeout=60, check=True)
    assert rb"zo\xeb x1" in done.stdout


MANY_FAULTS = """\
apiVersion: llm-d.ai/v2
featureGates: [flowControll]
plugins:
- type: low-queue-filter
- type: decision-tree-filter
- {type: random-picker, parameters: {maxNumOfEndpoints: many, colour: red}}
- {type: prefix-based-pd-decider, name: decider, parameters: {nonCachedTokens: -1}}
- {type: disagg-profile-handler, parameters: {deciders: {prefill: decider}}}
- {typ: queue-scorer}
schedulingProfiles:
- name: default
  plugins:
  - {pluginRef: low-queue-filter, weight: heavy}
  - pluginRef: absent
  - pluginRef: missing
requestHandler: {composeFairnessIDs: true}
"""


def test_every_fault_is_listed_once_in_the_files_order(capsys, tmp_path):
    (tmp_path / "f").write_text(MANY_FAULTS)
    assert main(["check", "f"]) == 1
    assert [line.split(": ")[:2] for line in capsys.readouterr().err.splitlines()] == [
        ["f:1", "apiVersion"],
        ["f:2", "featureGates[0]"],
        ["f:4", "plugins[0].type"],
        ["f:5", "plugins[1].type"],
        ["f:6", "plugins[2].parameters.maxNumOfEndpoints"],
        ["f:6", "plugins[2].parameters.colour"],
        ["f:7", "plugins[3].parameters.nonCachedTokens"],
        ["f:9", "plugins[5].typ"],
        ["f:13", "schedulingProfiles[0].plugins[0].weight"],
        ["f:14", "schedulingProfiles[0].plugins[1].pluginRef"],
        ["f:15", "schedulingProfiles[0].plugins[2].pluginRef"],
        ["f:16", "requestHandler.composeFairnessIDs"],
    ]


SOUND = "kind: EndpointPickerConfig\nplugins:\n- type: queue-scorer\n"
FAULTY = SOUND.replace("scorer", "scorrer")
OTHERS = """\
kind: ConfigMap
data: {plugin.py: "def f(x):\\n    return {x: [", LEVEL: "*"}
---
kind: CustomResourceDefinition
spec: {description: "An EndpointPickerConfig has\\nplugins: a list, as in: this: one"}
---
"""


def block(text, depth):
    return "|\n" + textwrap.indent(text, " " * depth)


EVEN = """import epp

class Even(epp.Scorer):
    def score(self, request, endpoints):
        return [1.0] * len(endpoints)
"""
HOLDERS = {
    "a ConfigMap": f"kind: ConfigMap\ndata:\n  a.yaml: {block(SOUND, 4)}  b.yaml: {block(FAULTY, 4)}",
    "manifests": f"{OTHERS}{SOUND}---\nkind: Deployment\nargs:\n- --config-text\n- {block(FAULTY, 2)}",
    "Helm values": (
        "grafana: {plugins: [clock]}\nrouter:\n  epp:\n    pluginsCustomConfig:\n"
        f"      a.yaml: {block(SOUND, 8)}      b.yaml: {block(FAULTY, 8)}"
    ),
    "inline": f"config: {{plugins: [type: queue-scorer]}}\nspec:\n  inline:\n{textwrap.indent(FAULTY, '    ')}",
}


@pytest.mark.parametrize("form", HOLDERS)
def test_each_config_in_a_file_is_checked(capsys, tmp_path, form):
    (tmp_path / "f").write_text(HOLDERS[form])
    assert main(["check", "f"]) == 1
    out, err = capsys.readouterr()
    line = HOLDERS[form].partition("scorrer")[0].count("\n") + 1
    assert (out.count(": ok\n"), err.count("\n")) == (1, 1)
    assert err.startswith(f"f:{line}: ")
    assert "did you mean 'queue-scorer'?" in err


@pytest.mark.parametrize(
    "faulty",
    [
        block('# A comment.\nkind: "EndpointPickerConfig"\nplugins:  # Another.\n- type: nope\n', 4),
        block(SOUND.replace("Config", "Confg"), 4),
        block("featureGates: [flowControl]\nflowControl: {maxRequets: 3}\n", 4),
        """'{"plugins": [{"type": "nope"}]}'""",
        "{requestHandler: {propagatePriorty: true}}",
    ],
    ids=["comments and quotes", "a misspelt kind", "text with no plugins", "JSON with no kind", "no plugins"],
)
def test_a_faulty_config_is_not_overlooked_beside_a_sound_one(capsys, tmp_path, faulty):
    others = "other: {flowControl: {enabled: true}}\nnote: 'plugins: these: are: prose'\n"
    (tmp_path / "f").write_text(f"{others}config: {block(SOUND, 2)}shadow:\n  config: {faulty}")
    assert main(["check", "f"]) == 1
    out, err = capsys.readouterr()
    assert (out.count(": ok\n"), err.count("\n")) == (1, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [("replicas: 2\nconfig:\nflowControl: {}", "f holds no EndpointPickerConfig"), ("plugin: []", "did you mean")],
)
def test_a_file_with_no_config_fails(capsys, tmp_path, text, message):
    (tmp_path / "f").write_text(text)
    assert main(["check", "f"]) == 1
    assert message in capsys.readouterr().err


def test_our_own_charts_output_is_checked(capsys, tmp_path):
    files = {"unused.py": "x = {\n", "held.py": EVEN}
    values = {"config": {"plugins": [{"type": "held:Even"}]}, "pluginFiles": files}
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values | {"modelServers": {"matchLabels": {"app": "a"}}}))
    helm = [program("helm"), "template", "a", ROOT / "charts" / "epp", "-f", "values.yaml", "--set=image.repository=a"]
    (tmp_path / "rendered.yaml").write_bytes(subprocess.run(helm, stdout=subprocess.PIPE, check=True).stdout)
    assert main(["check", "values.yaml", "rendered.yaml"]) == 0
    assert capsys.readouterr().out.count("Even x1") == 2


def test_a_module_in_a_config_map_serves_only_that_file(capsys, tmp_path):
    config = "plugins: [{type: 'held:Even'}]"
    for name, code in {"sound": EVEN, "broken": EVEN.replace("def score", "def rate")}.items():
        data = {"config.yaml": config, "held.py": code}
        (tmp_path / name).write_text(yaml.safe_dump({"kind": "ConfigMap", "data": data}))
    (tmp_path / "bare").write_text(config)
    assert main(["check", "sound", "broken", "bare"]) == 1
    out, err = capsys.readouterr()
    broken, bare = err.splitlines()
    assert out.startswith("sound: ok") and "score" in broken and "no module 'held'" in bare


@pytest.mark.parametrize("text", ["{}", "parser: {pluginRef: openai-parser}", "dataLayer: {injectDefaults: false}"])
def test_a_config_with_no_kind_and_no_plugins_is_still_one(tmp_path, text):
    (tmp_path / "f").write_text(text)
    assert main(["check", "f"]) == 0
