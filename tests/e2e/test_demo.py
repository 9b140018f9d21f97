import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import httpx
import openai
import psutil
import pytest

from tests.harness.processes import Process, free_port
from tests.harness.tools import ROOT, system_program

EPP = [sys.executable, "-m", "epp"]


def run(*command, **more):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=280, **more)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_serves_the_official_client_and_leaves_nothing_behind(tmp_path, transport):
    command = [*EPP, "demo", "--port", free_port(), "--transport", transport]
    with Process(command, tmp_path / "demo.log", cwd=ROOT) as demo:
        demo.wait_until(lambda: "Ctrl-C" in demo.log)
        assert "SIMULATED" in demo.log
        rows = re.findall(r"^  (\w+) +\d +(127\S+)", demo.log, re.MULTILINE)
        assert (len(rows), len(set(rows))) == (9, 3), "each chat stays on one server"

        prefiller, tensor_server = (
            re.search(rf"^{name} +(\S+)", demo.log, re.MULTILINE)[1] for name in ("prefill", "OIP")
        )
        short, long = re.findall(r"tokens +prefill (\S+) +decode (\S+)", demo.log)
        assert short[0] == short[1] and long[0] == prefiller != long[1]
        assert f'"shape": [1], "data": ["hello world"]}} by {tensor_server}' in demo.log
        assert re.search(r"GET /v1/models +simulated, simulated-lora\n.*index +mirror\n", demo.log)

        url = re.search(r"Envoy +(\S+)", demo.log)[1]
        with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
            stream = client.chat.completions.create(
                model=client.models.list().data[0].id,
                messages=[{"role": "user", "content": "Hello"}],
                max_tokens=4,
                stream=True,
                stream_options={"include_usage": True},
            )
            *pieces, last = stream
            assert "".join(piece.choices[0].delta.content for piece in pieces) == "This answer is simulated: "
            assert last.usage.completion_tokens == 4
            with client.responses.stream(model="any", input="Hello", max_output_tokens=2) as events:
                assert events.get_final_response().output_text == "This answer "
            assert client.responses.create(model="any", input="Hello").usage.output_tokens == 8
            first, second = client.embeddings.create(model="simulated", input=["a", "b"]).data
            assert math.hypot(*first.embedding) == pytest.approx(1) and first.embedding != second.embedding
            asked = {"model": "simulated", "max_tokens": 2, "messages": [{"role": "user", "content": "Hello"}]}
            assert client.post("/messages", body=asked, cast_to=object)["content"][0]["text"] == "This answer "
            streamed = httpx.post(f"{url}/v1/messages", json=asked | {"stream": True}, timeout=60).text
            assert re.findall(r"event: \w+_(\w+)", streamed) == [
                "start",
                "start",
                "delta",
                "delta",
                "stop",
                "delta",
                "stop",
            ]
            with pytest.raises(openai.BadRequestError, match="must have the field 'messages'"):
                client.post("/chat/completions", body={}, cast_to=object)

        if shutil.which("curl") or os.environ.get("CI"):
            assert "x-served-by: 127.0.0.1" in run(*shlex.split(re.search(r"curl .*", demo.log)[0]))
        servers = re.search(r"servers +(.*)", demo.log)[1].split(", ")
        assert f"the adapter   went to {servers[-1]}" in demo.log
        assert servers[0] in run(*re.search(r".*epp status.*", demo.log)[0].split(), cwd=ROOT)
        own = run(*EPP, "demo", "--once", "--port", free_port(), "--endpoints", servers[0], cwd=ROOT)
        assert own.count(servers[0]) == 1 + 9 and "SIMULATED" not in own

        children = psutil.Process(demo.pid).children(recursive=True)
        assert len(children) == 2
        demo.popen.send_signal(signal.SIGINT)
        assert demo.popen.wait(60) == 0
        assert not any(child.is_running() for child in children)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_the_demo(tmp_path, source):
    uv, checkout, environment = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "checkout", tmp_path / "venv"
    shutil.copytree(ROOT / "epp", checkout / "epp", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    if source == "wheel":
        run(*uv, "build", "--wheel", "--out-dir", tmp_path / "dist", checkout)
        url = next((tmp_path / "dist").glob("inference_epp-*.whl")).as_uri()
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m snapshot"):
            run(system_program("git"), *command.split(), cwd=checkout)
        url = f"git+{checkout.as_uri()}"
    run(*uv, "venv", "--python", sys.executable, environment)
    run(*uv, "pip", "install", "--python", environment, "-c", ROOT / "constraints.txt", f"inference-epp[demo] @ {url}")

    output = run(environment / "bin" / "epp", "demo", "--once", "--port", free_port(), cwd=tmp_path, env={})
    assert "SIMULATED" in output and "chess      3" in output
    assert list(environment.glob("lib/*/site-packages/epp/py.typed"))
