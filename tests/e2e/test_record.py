"""Traffic recorded from the demo, and replayed on the engine that its picker learned."""

import asyncio
import json
import re
import shlex
import subprocess
import sys
from random import Random
from statistics import fmean
from time import monotonic

import aiohttp
import pytest

from tests.harness.processes import Process, free_port
from tests.harness.tools import ROOT

EPP = [sys.executable, "-m", "epp"]


async def converse(session, url, number, answers):
    """A chat whose every text, and whose headers, have the word that must not be recorded."""
    random = Random(number)
    messages = [{"role": "system", "content": f"Zanzibar rule {number % 3}. " * 200}]
    headers = {"x-session-id": f"zanzibar-{number}", "x-llm-d-inference-fairness-id": "zanzibar"}
    await asyncio.sleep(number / 5)
    for _ in range(4):
        messages.append({"role": "user", "content": f"Zanzibar {random.random()}. " * random.randint(20, 150)})
        body = {"model": "simulated", "messages": messages, "max_tokens": random.randint(80, 200)}
        sent_at = monotonic()
        async with session.post(f"{url}/v1/chat/completions", json=body, headers=headers) as response:
            answer = await response.json()
        answers.append((monotonic() - sent_at, answer["usage"]))
        messages.append(answer["choices"][0]["message"])


async def test_a_replay_of_the_demo_has_its_hit_rate_and_latency(tmp_path):
    trace, answers = tmp_path / "demo.jsonl", []
    with Process([*EPP, "demo", "--port", free_port()], tmp_path / "demo.log", cwd=ROOT) as demo:
        demo.wait_until(lambda: "Ctrl-C" in demo.log)
        url, metrics_url = re.search(r"Envoy +(\S+)", demo.log)[1], re.search(r"status --url (\S+)", demo.log)[1]
        with Process([*EPP, "record", trace, "--limit=48", "--url", metrics_url], tmp_path / "record.log") as record:
            record.wait_until(lambda: "Recording" in record.log)
            async with aiohttp.ClientSession() as session:
                await asyncio.gather(*(converse(session, url, number, answers) for number in range(12)))
            assert record.popen.wait(60) == 0, record.log

    assert "zanzibar" not in (trace.read_text() + (tmp_path / "demo.engine.yaml").read_text()).lower()
    command = [*EPP, *shlex.split(record.log.partition("To replay them: epp ")[2]), "--policy=default", "--json"]
    [replayed] = json.loads(await asyncio.to_thread(subprocess.check_output, command))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for _, usage in answers)
    hit_rate = cached / sum(usage["prompt_tokens"] for _, usage in answers)
    assert replayed["served"] == len(answers)
    assert replayed["cache_hit_rate"] == pytest.approx(hit_rate, abs=0.05)
    assert replayed["e2e_mean"] == pytest.approx(fmean(seconds for seconds, _ in answers), rel=0.15)
