"""Real TorchServe, Triton and MLServer processes, with every port on one loopback address."""

import contextlib
import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import httpx

from epp.datalayer.scraping.ports import HTTP_PORT_LABEL, MANAGEMENT_PORT_LABEL, METRICS_PORT_LABEL
from tests.harness.processes import Process, free_port, listening
from tests.harness.tools import ROOT, python_environment

MODELS = ROOT / "tests" / "servers" / "models"
EXAMPLE = ROOT / "examples" / "torchserve"


class ModelServer(Process):
    """Starts at once and does not wait, so that several can load together. Call `wait_ready` before using it."""

    def __init__(self, folder, host="127.0.0.1", port=None, *, grpc_port=None, metrics_port=None, **options):
        self.host = host
        self.port, self.grpc_port, self.metrics_port = (n or free_port(host) for n in (port, grpc_port, metrics_port))
        self.address = f"{host}:{self.port}"
        self.url = f"http://{self.address}"
        self.name = f"{type(self).__name__.lower()}-{host.replace('.', '-')}-{self.port}"
        self.folder = folder / self.name
        self.folder.mkdir()
        self.environment = options.pop("environment", None) or python_environment(type(self).__name__.lower())
        self.labels = {HTTP_PORT_LABEL: str(self.port), METRICS_PORT_LABEL: str(self.metrics_port)}
        """What a pod needs for the picker to find the other ports. The engine is left for the picker to tell."""
        self._env = {"PATH": f"{self.environment / 'bin'}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
        command = self._prepare(**options)
        super().__init__(command, self.folder / "server.log", env=self._env, cwd=self.folder)

    def wait_ready(self):
        def ready():
            with contextlib.suppress(httpx.TransportError):
                return listening(self.grpc_port, self.host) and self._models_are_ready()

        self.wait_until(ready, self.name, timeout=240)
        return self

    def endpoint(self, grpc=False):
        """An entry for an endpoints file."""
        port = self.grpc_port if grpc else self.port
        return {"name": self.name, "address": self.host, "port": str(port), "labels": self.labels}


class RepositoryServer(ModelServer):
    def load(self, model):
        httpx.post(f"{self.url}/v2/repository/models/{model}/load", timeout=120).raise_for_status()

    def unload(self, model):
        httpx.post(f"{self.url}/v2/repository/models/{model}/unload", timeout=120).raise_for_status()

    def _models_are_ready(self):
        routes = ["health/live", *(f"models/{model}/ready" for model in self.models)]
        return all(httpx.get(f"{self.url}/v2/{route}").is_success for route in routes)


class MLServer(RepositoryServer):
    """Serves every model in tests/servers/models/mlserver."""

    def _prepare(self):
        repository = shutil.copytree(MODELS / "mlserver", self.folder / "models")
        self.models = [path.parent.name for path in repository.glob("*/model-settings.json")]
        self._env |= {
            "PYTHONPATH": str(repository),
            "MLSERVER_HOST": self.host,
            "MLSERVER_HTTP_PORT": str(self.port),
            "MLSERVER_GRPC_PORT": str(self.grpc_port),
            "MLSERVER_METRICS_PORT": str(self.metrics_port),
            "MLSERVER_METRICS_DIR": str(self.folder / "metrics"),
            "MLSERVER_PARALLEL_WORKERS": "0",
            "MLSERVER_DEBUG": "false",
        }
        return [self.environment / "bin" / "mlserver", "start", repository]


class Triton(RepositoryServer):
    """Loads `models` from tests/servers/models/triton. The others can be loaded later."""

    def _prepare(self, models=("text",), flags=(), source=MODELS / "triton", variables=None):
        self.models = models
        self._env |= variables or {}
        repository = shutil.copytree(source, self.folder / "models")
        (home,) = self.environment.glob("lib/python*/site-packages/pytriton/tritonserver")
        # The wheel has a stub for each Python version, and the backend wants one of them beside itself.
        backend = self.folder / "backends" / "python"
        backend.mkdir(parents=True)
        for file in (home / "backends" / "python").iterdir():
            (backend / file.name).symlink_to(file)
        stub = home / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
        shutil.copy(stub, backend)
        libraries = (sysconfig.get_config_var("LIBDIR"), home.parents[1] / "nvidia_pytriton.libs")
        self._env["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, libraries))
        self._shared_memory = f"epp-{os.getpid()}-{self.name}-"
        return [
            home / "bin" / "tritonserver",
            f"--model-repository={repository}",
            "--model-control-mode=explicit",
            *(f"--load-model={model}" for model in models),
            f"--backend-directory={backend.parent}",
            f"--backend-config=python,shm-region-prefix-name={self._shared_memory}",
            *(f"--{protocol}-address={self.host}" for protocol in ("http", "grpc", "metrics")),
            *(f"--http-port={self.port}", f"--grpc-port={self.grpc_port}", f"--metrics-port={self.metrics_port}"),
            "--exit-timeout-secs=1",
            *flags,
        ]

    def kill(self):
        super().kill()
        for leftover in Path("/dev/shm").glob(f"{self._shared_memory}*"):
            leftover.unlink(missing_ok=True)


class TorchServe(ModelServer):
    """Serves examples/torchserve as the model `linear`. With `tokens`, its APIs want the keys in `key_file`."""

    def _prepare(self, management_port=None, tokens=False):
        self.management_port = management_port or free_port(self.host)
        self.management_url = f"http://{self.host}:{self.management_port}"
        self.labels[MANAGEMENT_PORT_LABEL] = str(self.management_port)
        self.key_file = self.folder / "key_file.json"
        self._tokens = tokens
        subprocess.run([EXAMPLE / "archive.sh", self.folder / "store"], env=os.environ | self._env, check=True)
        settings = {
            "inference_address": self.url,
            "management_address": self.management_url,
            "metrics_address": f"http://{self.host}:{self.metrics_port}",
            "grpc_inference_address": self.host,
            "grpc_inference_port": self.grpc_port,
            "grpc_management_address": self.host,
            "grpc_management_port": free_port(self.host),
            "initial_worker_port": free_port(),
            "disable_system_metrics": "true",
            "vmargs": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xmx512m",
        }
        lines = "".join(f"{name}={value}\n" for name, value in settings.items())
        (self.folder / "config.properties").write_text((EXAMPLE / "config.properties").read_text() + lines)
        # Its workers' sockets go here, and a socket's path must be short.
        self._temporary = tempfile.mkdtemp(prefix="ts-")
        self._env |= {"TEMP": self._temporary, "TMPDIR": self._temporary}
        return [
            *(self.environment / "bin" / "torchserve", "--start", "--foreground", "--ncs", "--enable-model-api"),
            *("--ts-config", "config.properties", "--model-store", "store", "--models", "linear.mar"),
            *([] if tokens else ["--disable-token-auth"]),
        ]

    def key(self, api):
        return json.loads(self.key_file.read_text())[api]["key"]

    def _models_are_ready(self):
        headers = {"authorization": f"Bearer {self.key('management')}"} if self._tokens else {}
        described = httpx.get(f"{self.management_url}/models/linear", headers=headers)
        return described.is_success and any(worker["status"] == "READY" for worker in described.json()[0]["workers"])

    def kill(self):
        super().kill()
        shutil.rmtree(self._temporary, ignore_errors=True)
