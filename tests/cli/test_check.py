import os
import socket
import subprocess
import sys

import pytest

from epp.cli.main import main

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
