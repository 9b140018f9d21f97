"""Other routers, started in front of the same pods."""

import json
import os
import sys
from pathlib import Path

import httpx

from tests.harness.processes import Process, free_port, listening
from tests.harness.tools import python_environment

ROUTERS = {
    "vllm-router": ("vllm-router==0.1.17", []),
    "smg": ("smg==1.13.0", ["launch", "--disable-tokenizer-autoload"]),
}
"""Whole proxies from PyPI: each one's release, and the arguments that it needs beside the common ones."""
_ISOLATED = "EPP_BENCHMARK_ISOLATED"


def _program(name: str) -> Path:
    return python_environment(name, [ROUTERS[name][0]]) / "bin" / name


def move_to_own_network() -> None:
    """Starts this program again in a network namespace that has only loopback: the Go picker binds every address."""
    if _ISOLATED not in os.environ:
        for name in ROUTERS:
            _program(name)  # Installed while there is still a network.
        script = 'ip link set lo up && exec "$@"'
        command = ["unshare", "--net", "--map-root-user", "sh", "-c", script, "sh", sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, {**os.environ, _ISOLATED: "1"})


class Router(Process):
    def __init__(self, name: str, policy: str, addresses: list[str], folder: Path) -> None:
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        command = [
            *(_program(name), *ROUTERS[name][1], "--host=127.0.0.1", f"--port={port}"),
            *("--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"),
            *(f"--policy={policy}", "--log-level=error", "--worker-startup-check-interval=1"),
            *("--worker-urls", *(f"http://{address}" for address in addresses)),
        ]
        super().__init__(command, folder / f"{name}-{port}.log")
        self.wait_until(lambda: _is_ready(self.address), name)


def _is_ready(address: str) -> bool:
    try:
        return httpx.get(f"http://{address}/readiness", verify=False, trust_env=False).is_success
    except httpx.TransportError:
        return False


class GoPicker(Process):
    """llm-d's picker with its chart's scorers, and with logging and tracing off."""

    def __init__(self, binary: Path, addresses: list[str], folder: Path) -> None:
        self.port = free_port()
        members = [
            {"name": f"pod-{number}", "address": host, "port": port}
            for number, (host, port) in enumerate(address.split(":") for address in addresses)
        ]
        (listed := folder / f"pods-{self.port}.json").write_text(json.dumps({"endpoints": members}))
        weights = {"queue-scorer": 2, "kv-cache-utilization-scorer": 2, "prefix-cache-scorer": 3}
        config = {
            "apiVersion": "llm-d.ai/v1alpha1",
            "kind": "EndpointPickerConfig",
            "plugins": [
                {"type": "file-discovery", "parameters": {"path": str(listed)}},
                *({"type": t} for t in weights),
            ],
            "schedulingProfiles": [
                {"name": "default", "plugins": [{"pluginRef": t, "weight": w} for t, w in weights.items()]}
            ],
            "dataLayer": {"discovery": {"pluginRef": "file-discovery"}},
        }
        command = [
            *(binary, "--config-text", json.dumps(config), "--v=0", "--tracing=false", "--drain-timeout=0"),
            *(f"--grpc-port={self.port}", f"--grpc-health-port={free_port()}", f"--metrics-port={free_port()}"),
            *("--pool-name=bench", "--secure-serving=false", "--metrics-endpoint-auth=false"),
        ]
        super().__init__(command, folder / f"go-{self.port}.log")
        self.wait_until(lambda: listening(self.port), "the Go picker")
