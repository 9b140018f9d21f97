"""The Dockerfile's steps, with no Docker: on conda-forge's build of its Python, and under a scratch folder."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from tests.harness.backend import Backend
from tests.harness.envoy import AI_GATEWAY, Envoy, bootstrap
from tests.harness.kube import LLM_D_GROUP, OLD_GROUP, POOL_GROUP, rule
from tests.harness.picker import health
from tests.harness.processes import Process, free_port, listening
from tests.harness.tools import ROOT, conda_environment
from tests.harness.valkey import Valkey, write_certificate

# Settings that say how to reach the package index stay. Nothing else of this environment does.
KEPT = re.compile(r"HOME|(PIP|UV|SSL)_.*|.*_(CA_BUNDLE|PROXY)", re.IGNORECASE)


def instructions():
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    return [line.split(maxsplit=1) for line in text.splitlines() if line and not line.startswith("#")]


def base_python():
    version = re.search(r"python:([\d.]+)", instructions()[0][1])[1]
    return conda_environment("image-python", [f"python={version}", "pip"]) / "bin" / "python"


class Image:
    def __init__(self, root):
        self.root = root
        (root / "bin").mkdir()
        (root / "bin" / "python").symlink_to(base_python())
        self.env = {name: value for name, value in os.environ.items() if KEPT.fullmatch(name)}
        self.env["PATH"] = f"{root}/bin:{os.defpath}"
        context = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line.startswith("!")}
        stage = 0
        for verb, rest in instructions():
            stage += verb == "FROM"
            rest = re.sub(r"(?<![\w/.])/(opt|src|plugins|app)\b", rf"{root}/\1", rest)
            if verb == "WORKDIR":
                (workdir := Path(rest)).mkdir()
            elif verb == "COPY" and stage == 1:
                *sources, target = rest.split()
                assert set(sources) <= context, ".dockerignore leaves it out"
                for source in (ROOT / name for name in sources):
                    if source.is_dir():
                        shutil.copytree(source, workdir / target, ignore=shutil.ignore_patterns("__pycache__"))
                    else:
                        shutil.copy(source, workdir / target)
            elif verb == "RUN" and "useradd" not in rest:  # That one changes the base system, which here is ours.
                subprocess.run(rest, shell=True, check=True, cwd=workdir if stage == 1 else root, env=self.env)
            elif verb == "COPY":
                self._keep_only(Path(rest.split()[-1]), workdir)
            elif verb == "ENV":
                self.env |= dict(pair.replace("$PATH", self.env["PATH"]).split("=") for pair in rest.split())
            elif verb == "ENTRYPOINT":
                self.entrypoint = json.loads(rest)

    def _keep_only(self, installed, workdir):
        for folder in (workdir, *installed.parent.iterdir()):
            if folder != installed:
                shutil.rmtree(folder)

    def run(self, *command):
        return subprocess.run(
            command, env=self.env, cwd=self.root, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def bytecode(self):
        return {path: path.stat().st_mtime_ns for path in (self.root / "opt").rglob("*.pyc")}


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Image(tmp_path_factory.mktemp("image"))


def test_every_package_in_the_image_is_pinned(image):
    def normal(lines):
        return {re.sub(r"[_.](?=.*==)", "-", line.lower()) for line in lines}

    installed = normal(line for line in image.run("python", "-m", "pip", "freeze").splitlines() if " @ " not in line)
    assert len(installed) > 10
    assert installed <= normal((ROOT / "constraints.txt").read_text().split())


async def test_the_image_serves_with_a_plugin_and_compiles_nothing(image, tmp_path):
    # What `COPY my_plugins.py /plugins/` does in a derived image.
    (image.root / "plugins").mkdir()
    plugin = (
        "import epp\nclass Even(epp.Scorer):\n    def score(self, request, endpoints): return [1.0] * len(endpoints)"
    )
    (image.root / "plugins" / "my_plugins.py").write_text(plugin)
    compiled = image.bytecode()
    image.run("python", "-c", "import kubernetes.aio, opentelemetry.sdk.trace")

    async with Backend() as backend:
        with Valkey(tmp_path) as store:
            grpc_port, health_port, metrics_port = free_port(), free_port(), free_port()
            command = [
                *("env", "-i", *(f"{name}={image.env[name]}" for name in ("PATH", "PYTHONPATH")), *image.entrypoint),
                *("--bind-address=127.0.0.1", f"--endpoints={backend.address}", f"--state-url={store.url}"),
                *(f"--grpc-port={grpc_port}", f"--grpc-health-port={health_port}", f"--metrics-port={metrics_port}"),
                "--config-text=plugins: [{type: 'my_plugins:Even'}]",
            ]
            with Process(command, tmp_path / "epp.log", cwd=tmp_path) as picker:
                picker.wait_until(lambda: listening(health_port) and "sharing state" in picker.log, "the picker")
                with Envoy(tmp_path, bootstrap(port := free_port(), [grpc_port], AI_GATEWAY), port) as envoy:
                    async with httpx.AsyncClient(timeout=60) as client:
                        answer = await client.post(f"{envoy.url}/v1/completions", json={"model": "m", "prompt": "hi"})
                assert answer.json()["served_by"] == backend.address
    assert compiled
    assert image.bytecode() == compiled


# In a mount namespace of its own: the service account where a pod has it, and nowhere to write.
AS_IN_A_POD = """
set -e
mount -t tmpfs none /var/run
mkdir -p /var/run/secrets/kubernetes.io
cp -r "$0" /var/run/secrets/kubernetes.io/serviceaccount
for folder in /tmp /var/tmp; do mount --rbind $folder $folder; mount -o remount,bind,ro $folder; done
mount -o remount,bind,ro /
cd /
if python -c 'import tempfile; tempfile.gettempdir()' 2>/dev/null; then echo 'a temporary folder is left'; exit 1; fi
exec "$@"
"""


@pytest.mark.parametrize("tls", [False, True])
def test_the_image_starts_as_kserve_starts_it_and_passes_both_probes(image, cluster, namespace, tmp_path, tls):
    if os.geteuid() and not os.environ.get("CI"):
        pytest.skip("a mount namespace needs root")
    rules = [
        rule("", "pods", "get list watch"),
        *(rule(group, "inferencepools inferenceobjectives", "get list watch") for group in (POOL_GROUP, OLD_GROUP)),
        rule(LLM_D_GROUP, "inferenceobjectives inferencemodelrewrites", "get list watch"),
    ]
    (account := tmp_path / "account").mkdir()
    (account / "token").write_text(namespace.account("scheduler", rules))
    shutil.copy(cluster.ca_path, account / "ca.crt")
    certificates, grpc_port, health_port = write_certificate(tmp_path / "tls"), free_port(), free_port()
    tls_flags = ["--enable-cert-reload=true", "--secure-serving=true", "--model-server-metrics-scheme=https"]
    config = re.search(r"inline:\n(.*?)```", (ROOT / "docs" / "migrating.md").read_text(), re.DOTALL)[1]
    command = [
        *("unshare", "--mount", "sh", "-c", AS_IN_A_POD, account, image.root / "app" / "epp"),
        *("--pool-name", "my-pool", "--pool-namespace", namespace.name, "--zap-encoder", "json"),
        *("--grpc-port", grpc_port, "--grpc-health-port", health_port),
        *([*tls_flags, f"--cert-path={certificates}"] if tls else [""] * 4),
        *("--config-text", json.dumps(yaml.safe_load(config))),
        *("--bind-address=127.0.0.1", f"--metrics-port={free_port()}", "--drain-timeout=0"),
    ]
    environment = {
        "PATH": f"{image.env['PATH']}:/usr/sbin:/sbin",
        "SSL_CERT_DIR": f"{certificates}:/var/run/secrets/kubernetes.io/serviceaccount:/etc/pki/tls/certs",
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": str(cluster.port),
    }
    cleared = ["env", "-i", *(f"{name}={value}" for name, value in environment.items())]
    with Process([*cleared, *command], tmp_path / "epp.log") as picker:
        picker.wait_until(lambda: listening(health_port), "the picker")
        assert (health(health_port, "liveness"), health(health_port, "readiness")) == ("SERVING", "NOT_SERVING")
        namespace.pool(8000)
        picker.wait_until(lambda: health(health_port, "readiness") == "SERVING", "readiness")
        assert "is ignored" not in picker.log
