"""examples/triton-fastllm with a real model, behind the picker and a real Envoy."""

import pytest

from tests.harness.processes import wait_for
from tests.harness.servers import Triton
from tests.harness.tools import ROOT
from tests.llm import install
from tests.servers.gateway import Gateway, call, tensor

pytestmark = [pytest.mark.llm, pytest.mark.timeout(3600)]

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}


def prompt(country, limit=8):
    question = tensor("PROMPT", "BYTES", [1, 1], [f"What is the capital of {country}?"])
    return call("fastllm", question, tensor("RESPONSE_LIMIT", "INT32", [1, 1], [limit]))


def test_concurrent_prompts_share_a_batch_and_each_gets_its_own_answer(tmp_path):
    triton = Triton(
        tmp_path,
        environment=install.triton_with_ftllm(),
        source=ROOT / "examples" / "triton-fastllm" / "models",
        models=("fastllm",),
        variables={"FASTLLM_MODEL": str(install.safetensors_model()), "FASTLLM_THREADS": "1"},
    )
    with triton, Gateway(tmp_path, [triton.wait_ready()]) as gateway:
        gateway.http.timeout = 900  # fastllm's threads spin, and are very slow on a busy machine.

        def share_a_batch():
            calls = [*map(prompt, CAPITALS), prompt("France", 2), prompt("France", 0)]
            *answers, cut_short, refused = gateway.send("json", calls, at_once=len(calls))
            print(f"\nfastllm in Triton: {answers}")
            for answer, capital in zip(answers, CAPITALS.values(), strict=True):
                assert [each for each in CAPITALS.values() if each in answer["RESPONSE"][0]] == [capital]
            assert 0 < len(cut_short["RESPONSE"][0].split()) <= 2
            assert refused == {"code": "400", "error": "RESPONSE_LIMIT must be at least 1"}
            return min(answer["BATCH_SIZE"][0] for answer in answers) > 1

        wait_for(share_a_batch, timeout=900)
