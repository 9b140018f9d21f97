"""Installs llama.cpp, fastllm and SmolLM2-135M into the tests' cache, once."""

import subprocess
import sys
from pathlib import Path

from tests.harness.tools import CACHE, PYTHON_PACKAGES, conda_environment, python_environment

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FTLLM = "ftllm==1.9.0"
_GPU_ONLY = ("nvidia-cuda-runtime-cu12", "nvidia-cublas-cu12", "nvidia-nccl-cu12", "triton")
_DOWNLOAD = """
import sys, huggingface_hub
huggingface_hub.snapshot_download(sys.argv[1], local_dir=sys.argv[2], allow_patterns=["*.json", "model.safetensors"])
"""


def llama_cpp():
    """The folder of its programs."""
    return conda_environment("llamacpp", ["llama.cpp ==9222 cpu*"]) / "bin"


def ftllm():
    return _with_ftllm("ftllm") / "bin" / "ftllm"


def triton_with_ftllm():
    """The environment. Triton's Python backend needs an older NumPy than ftllm would choose."""
    return _with_ftllm("triton-ftllm", *PYTHON_PACKAGES["triton"])


def _with_ftllm(name, *packages):
    CACHE.mkdir(parents=True, exist_ok=True)
    overrides = CACHE / "ftllm-overrides.txt"
    overrides.write_text("".join(f'{package}; sys_platform == "never"\n' for package in _GPU_ONLY))
    return python_environment(name, [f"--override={overrides}", _FTLLM, *packages])


def safetensors_model():
    folder = CACHE / "smollm2"
    if not (folder / ".complete").exists():
        subprocess.run([_model_tools(), "-c", _DOWNLOAD, MODEL, folder], check=True)
        (folder / ".complete").touch()
    return folder


def gguf_model():
    path = CACHE / "smollm2-q8.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        converter = Path(__file__).with_name("to_gguf.py")
        subprocess.run([_model_tools(), converter, safetensors_model(), partial], check=True)
        partial.rename(path)
    return path


def _model_tools():
    return python_environment("model-tools", ["huggingface-hub", "gguf", "numpy"]) / "bin" / "python"


if __name__ == "__main__":
    print(llama_cpp(), ftllm(), gguf_model(), sep="\n", file=sys.stderr)
