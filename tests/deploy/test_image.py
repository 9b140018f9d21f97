"""The Dockerfile's steps, with no Docker: on conda-forge's build of its Python, and under a scratch folder."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.harness.backend import Backend
from tests.harness.envoy import AI_GATEWAY, Envoy, bootstrap
from tests.harness.processes import Process, free_port, listening
from tests.harness.tools import ROOT, conda_environment
from tests.harness.valkey import Valkey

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
            rest = re.sub(r"(?<![\w/.])/(opt|src|plugins)\b", rf"{root}/\1", rest)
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
            elif verb == "RUN" and stage == 1:  # The last stage's RUN changes the base system, which here is ours.
                subprocess.run(rest, shell=True, check=True, cwd=workdir, env=self.env)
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
