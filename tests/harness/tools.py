"""Installs the programs that tests need into an ignored folder, once."""

import asyncio
import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("EPP_TEST_CACHE", ROOT / ".cache")).resolve()

CONDA_PACKAGES = {
    "kubernetes": ["kubernetes-server=1.34", "etcd"],
    "helm": ["kubernetes-helm"],
    "valkey": ["valkey-server"],
    "prometheus": ["prometheus"],
    "linters": ["actionlint", "shellcheck"],
}
CONDA_PROGRAMS = {
    "kube-apiserver": "kubernetes",
    "etcd": "kubernetes",
    "helm": "helm",
    "valkey-server": "valkey",
    "prometheus": "prometheus",
    "promtool": "prometheus",
}

# Model servers disagree about their dependencies, so each has its own environment.
PYTHON_PACKAGES = {
    "mlserver": ["mlserver==1.7.1", "uvloop==0.21.0"],
    "kserve": ["kserve==0.21.0"],
    "triton": ["nvidia-pytriton==0.7.0"],
    "torchserve": ["torch==2.13.0", "torchserve==0.12.0", "torch-model-archiver==0.12.0", "numpy", "pyyaml"],
}


@contextlib.contextmanager
def _installing(name, packages):
    """Yields the folder and whether it still has to be filled. Parallel test workers wait for one another."""
    folder = CACHE / name
    stamp = folder / ".installed"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        missing = not stamp.exists() or stamp.read_text() != repr(packages)
        if missing:
            print(f"installing {name}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
        yield folder, missing
        stamp.write_text(repr(packages))


def conda_environment(name, packages):
    with _installing(name, packages) as (folder, missing):
        if missing:
            # In a process of its own, since the caller may be inside an event loop.
            command = [sys.executable, "-m", "tests.harness.tools", "--conda", str(folder), *packages]
            subprocess.run(command, check=True, cwd=ROOT)
    return folder


def python_environment(name, packages=None):
    packages = packages or PYTHON_PACKAGES[name]
    with _installing(name, packages) as (folder, missing):
        if missing:
            python = folder / "bin" / "python"
            if any(package.startswith("torch==") for package in packages):
                # pip's own settings may point at a CPU build of torch; uv does not read them.
                subprocess.run([sys.executable, "-m", "venv", folder], check=True)
                subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *packages], check=True)
            else:
                uv = [sys.executable, "-m", "uv", "--quiet"]
                subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
                subprocess.run([*uv, "pip", "install", "--python", python, *packages], check=True)
    return folder


def program(name):
    """The path of one of `CONDA_PROGRAMS`."""
    environment = CONDA_PROGRAMS[name]
    return conda_environment(environment, CONDA_PACKAGES[environment]) / "bin" / name


def system_program(name):
    """One that conda-forge lacks. `.ci/run` installs it; elsewhere, a test that needs it says so and is skipped."""
    import pytest

    if not shutil.which(name):
        assert not os.environ.get("CI"), f"{name} is missing"
        pytest.skip(f"{name} is not installed")
    return name


async def _install_from_conda_forge(folder, packages):
    import rattler

    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=folder, show_progress=False)


if __name__ == "__main__":
    if sys.argv[1] == "--conda":
        asyncio.run(_install_from_conda_forge(sys.argv[2], sys.argv[3:]))
        os._exit(0)  # rattler's threads can abort an interpreter that shuts down in the usual way.
    else:
        for wanted in sys.argv[1:]:
            if wanted in CONDA_PACKAGES:
                conda_environment(wanted, CONDA_PACKAGES[wanted])
            else:
                python_environment(wanted)
