import asyncio
import json
from dataclasses import replace
from random import Random

import pytest

import epp
from epp.experimental import Speed
from epp.simulation import replay as replaying
from epp.simulation.baselines import named_config
from epp.simulation.engine import ENGINES
from epp.simulation.engine_files import read_engines
from epp.simulation.recordings import engine_text, trace_rows
from epp.simulation.scenario import Scenario
from epp.simulation.traces import read_trace
from epp.simulation.workloads import Agents
from epp.state.objectives import Objectives
from epp.telemetry import recording
from tests.harness.inprocess import make_director, route
from tests.harness.processes import eventually
from tests.harness.telemetry import metrics_port, run_command


def answer(director, prompt, usage=None, headers=None, status="200", path="/v1/completions"):
    exchange = route(director, {"model": "secret-model", "prompt": prompt, "input": prompt}, path, headers)
    director.responses.headers(exchange, {":status": status, "content-type": "application/json"})
    director.responses.chunk(exchange, json.dumps({"usage": usage}).encode(), True)
    director.close(exchange)


def is_recording(director):
    return any(isinstance(observer, recording.Recording) for observer in director.observers)


async def test_a_recording_has_the_shape_of_the_traffic_and_none_of_its_words(tmp_path, capsys):
    objectives = Objectives()
    objectives.priorities = {"secret-objective": -2}
    director, trace = make_director("plugins: [{type: queue-scorer}]", 2, objectives), tmp_path / "t.jsonl"
    sender = {"x-session-id": "secret-session", "x-llm-d-inference-fairness-id": "secret-tenant"}
    async with metrics_port(director) as client:
        command = asyncio.create_task(run_command(capsys, "record", trace, "--limit=3", "--url", client.base_url))
        await eventually(lambda: is_recording(director))
        assert (await client.post("/record", content="{}")).status_code == 409
        # The model has two tokens for each that the picker estimates.
        answer(director, "secret.." * 40, {"prompt_tokens": 160, "completion_tokens": 9}, sender)
        answer(director, "secret.." * 40, status="400")
        answer(director, "secret.." * 40, path="/v1/embeddings")
        answer(director, "secret.." * 24 + "x" * 128, {"prompt_tokens": 160, "completion_tokens": 5}, sender)
        answer(director, "other..." * 8, {"prompt_tokens": 32}, {"x-llm-d-inference-objective": "secret-objective"})
        status, printed = await command
    assert status == 0 and "1 had no answer whose length" in printed and "No engine was saved" in printed
    assert not is_recording(director) and "secret" not in trace.read_text()
    first, second, third = read_trace(trace)
    assert [arrival[1:4] for arrival in (first, second, third)] == [
        (160, 9, [0, 1, 2, 3, 4]),
        (160, 5, [0, 1, 2, 5, 6]),
        (32, 9, [7]),
    ]
    assert first.session == second.session != first.tenant == second.tenant != third.tenant == ""
    assert (first.block_tokens, third.priority, third.session) == (32, -2, "")


def test_a_kv_event_tag_is_not_taken_for_a_session():
    director = make_director("plugins: [{type: precise-prefix-cache-scorer}]")
    director.observers.append(made := recording.Recording(director))
    for headers in (None, {"x-session-id": "mine"}):
        answer(director, "word" * 100, headers=headers)
    assert [bool(request.session) for request in made.take().requests] == [False, True]


def test_ids_differ_between_recordings_and_long_prompts_get_larger_blocks():
    director = make_director()
    director.observers += (recordings := [recording.Recording(director), recording.Recording(director)])
    for words in (1000, 40_000):
        answer(director, "word" * words)
    one, other = (each.take().requests for each in recordings)
    assert [request.block_tokens for request in one] == [16, 64]
    assert one[0].block_ids[:6] != other[0].block_ids[:6]
    header, short, long = trace_rows(one)
    assert (header["block_size"], short["hash_ids"]) == (64, long["hash_ids"][:15])


def test_a_request_refused_for_lack_of_room_is_recorded():
    director = make_director()
    director.observers.append(under_way := recording.Recording(director))
    for status in (429, 400):
        exchange = director.open({":method": "POST", ":path": "/v1/completions"})
        director.read(exchange, b'{"model": "m", "prompt": "hello"}')
        exchange.refusal = epp.Reject("no", status)
        director.close(exchange, aborted=True)
    assert [request.served for request in under_way.take().requests] == [False]


async def test_a_recording_ends_when_its_command_has_gone(monkeypatch):
    monkeypatch.setattr(recording, "ABANDONED_AFTER_SECONDS", 0.05)
    director = make_director()
    async with metrics_port(director) as client:
        assert (await client.post("/record", content="nonsense")).status_code == 400
        started = (await client.post("/record", content="{}")).json()
        await eventually(lambda: not is_recording(director))
        assert (await client.post("/record", json={"recording": started["recording"]})).status_code == 410


@pytest.mark.parametrize(
    ("name", "message"), [("t.jsonl", "saw no request"), ("missing/t.jsonl", "cannot write"), (".", "cannot write")]
)
async def test_nothing_is_written_without_traffic_or_a_place(tmp_path, capsys, name, message):
    async with metrics_port(make_director()) as client:
        status, printed = await run_command(
            capsys, "record", tmp_path / name, "--duration=1ms", "--url", client.base_url
        )
    assert status == 1 and message in printed and not list(tmp_path.iterdir())


def test_pods_that_differ_are_saved_one_by_one(tmp_path):
    fast = Speed(
        step_seconds=0.01,
        prefill_token_seconds=5e-5,
        attention_pair_seconds=1e-9,
        context_token_seconds=2e-8,
        relative=1,
        kv_tokens=1000,
    )
    slow = replace(fast, step_seconds=0.02, relative=0.5, slots=4, stall_share=0.1)
    (tmp_path / "e.yaml").write_text(engine_text([fast, slow]))
    specs = [
        (s.step_seconds, s.attention_seconds, s.max_running, s.prefill_stalls)
        for s in read_engines(tmp_path / "e.yaml")
    ]
    assert specs == [(0.01, 1e-9, 1024, True), (0.02, 1e-9, 4, False)]
    assert "---" not in engine_text([fast, replace(fast, relative=1.1)])


@pytest.mark.parametrize("engine", [ENGINES["qwen3-14b"].at_speed(2), ENGINES["rough"].at_speed(0.6)])
def test_a_replay_on_the_learned_engine_is_close_to_what_was_recorded(tmp_path, monkeypatch, engine):
    """Neither engine is like the model's first guess, so the figures must have been learned."""
    recordings, build = [], replaying.build_director

    def build_and_record(*arguments):
        director = build(*arguments)
        recordings.append(recording.Recording(director))
        director.observers.append(recordings[-1])
        return director

    monkeypatch.setattr(replaying, "build_director", build_and_record)
    pods, config = [replace(engine, kv_tokens=100_000)] * 2, named_config("default")
    arrivals = Agents(shared_tokens=1024, turns=(4, 8)).generate(300, Random(0))
    seen = replaying.replay(Scenario(arrivals=arrivals, users=12, pods=pods), config).summary()
    batch = recordings[0].take()
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, trace_rows(batch.requests))))
    (tmp_path / "e.yaml").write_text(engine_text(batch.speeds))
    learned = Scenario(arrivals=read_trace(tmp_path / "t.jsonl"), pods=(read_engines(tmp_path / "e.yaml") * 2)[:2])
    replayed = replaying.replay(learned, config).summary()
    assert replayed["cache_hit_rate"] == pytest.approx(seen["cache_hit_rate"], abs=0.05)
    assert replayed["e2e_mean"] == pytest.approx(seen["e2e_mean"], rel=0.15)
