"""A real vLLM on the CPU: built once from its published source package, or found at `$EPP_TEST_VLLM`."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.harness.data import reference
from tests.harness.processes import Process
from tests.harness.tools import python_environment
from tests.llm.install import safetensors_model

VERSION = "0.35.0"
_BASE = ["torch==2.13.0", "numba==0.65.0", "setuptools>=77", "setuptools-scm", "setuptools-rust", "wheel"]
_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ENABLE_RESPONSES_API_STORE": "1",
}


def serve(folder, host, port, blocks, events):
    """Starts SmolLM2 as `smol`, with so many blocks of 32 tokens. `events` is more of its `--kv-events-config`.

    The tokenizer, template, scheduler and cache are real. The model is cut to two layers of random weights, which
    makes it quick and its answers nonsense.
    """
    flags = {
        "host": host,
        "port": port,
        "served-model-name": "smol",
        "load-format": "dummy",
        "hf-overrides": json.dumps({"num_hidden_layers": 2}),
        "block-size": 32,
        "max-model-len": 2048,
        "max-num-batched-tokens": 256,
        "max-num-seqs": 8,
        "kv-cache-memory-bytes": 100_000_000,
        "num-gpu-blocks-override": blocks + 1,
        "kv-events-config": json.dumps({"enable_kv_cache_events": True, **events}),
    }
    command = [python(), "-m", "vllm.entrypoints.cli.main", "serve", safetensors_model()]
    command += [f"--{name}={value}" for name, value in flags.items()]
    command += ["--enforce-eager", "--enable-prompt-tokens-details", "--enable-scale-out"]
    return Process(command, folder / f"vllm-{host}.log", cwd=folder, env=_ENVIRONMENT)


def python():
    """The interpreter of an environment that has vLLM."""
    if built := os.environ.get("EPP_TEST_VLLM"):
        return Path(built) / "bin" / "python"
    folder = python_environment("vllm", _BASE)
    if not (folder / ".built").exists():
        subprocess.run(["bash", reference("build-vllm-cpu.sh"), _source(folder), folder], check=True)
        (folder / ".built").touch()
    return folder / "bin" / "python"


def _source(folder):
    """Unpacks the source package in the environment, and installs what it needs."""
    source, pip = folder / f"vllm-{VERSION}", [folder / "bin" / "python", "-m", "pip", "--quiet"]
    if not (source / ".ready").exists():
        download = ["download", "--no-deps", "--no-binary=vllm", "--no-build-isolation", "--dest", folder]
        unbuilt = {"VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": VERSION}
        subprocess.run([*pip, *download, f"vllm=={VERSION}"], check=True, env=os.environ | unbuilt)
        with tarfile.open(folder / f"vllm-{VERSION}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        needs = ["--requirement", source / "requirements" / "common.txt", *_BASE]
        subprocess.run([*pip, "install", "--no-compile", *needs], check=True)
        (source / ".ready").touch()
    return source


if __name__ == "__main__":
    print(python(), file=sys.stderr)
