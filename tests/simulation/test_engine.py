import asyncio
from dataclasses import astuple, replace
from random import Random
from statistics import stdev

import pytest

from epp.simulation.engine import ENGINES, Engine, Job
from epp.simulation.virtual_time import VirtualTimeLoop

SPEC = ENGINES["qwen3-32b"]


def play(arrivals, spec=SPEC, cancels=(), **options):
    """`arrivals` are (time, prompt, output, blocks). Returns the engine, and each job with its progress reports."""

    async def run():
        engine, loop, jobs = Engine(spec, **options), asyncio.get_running_loop(), {}

        def report(job):
            jobs[job].append((loop.time(), job.generated))

        for at, prompt, output, blocks in arrivals:
            job = Job(prompt_tokens=prompt, output_tokens=output, blocks=blocks, on_progress=report)
            jobs[job] = []
            loop.call_at(at, engine.submit, job)
        for at, index in cancels:
            loop.call_at(at, engine.cancel, list(jobs)[index])
        for tick in range(100):
            loop.call_at(tick * 0.37, engine.counters)
        await asyncio.sleep(10_000)
        return engine, list(jobs.items())

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(run())


def test_a_lone_request_takes_what_the_step_formula_says():
    _, [(_, reports)] = play([(0, 10_000, 3, ())])
    first = 2 * 0.013 + 10_000 * 63e-6
    assert reports == [(pytest.approx(first), 1), (pytest.approx(first + 2 * 0.013 + (10_001 + 10_002) * 50e-9), 3)]


@pytest.mark.parametrize("name", ENGINES)
def test_skipping_steps_gives_the_same_times_as_taking_each(name):
    random = Random(1)
    arrivals = [
        (random.uniform(0, 30), random.randint(1, 20_000), random.randint(1, 300), [(n % 5, b) for b in range(8)])
        for n in range(120)
    ]
    spec = replace(ENGINES[name], kv_tokens=60_000, noise=0)
    (fast_engine, fast), (slow_engine, slow) = play(arrivals, spec), play(arrivals, spec, every_token=True)
    for (job, skipped), (_, stepped) in zip(fast, slow, strict=True):
        assert [count for _, count in stepped] == list(range(1, job.output_tokens + 1))
        assert (skipped[0][0], skipped[-1][0]) == pytest.approx((stepped[0][0], stepped[-1][0]))
        assert len(skipped) == min(2, job.output_tokens)
    assert astuple(fast_engine.counters()) == pytest.approx(astuple(slow_engine.counters()))
    assert fast_engine.counters().generation_tokens == sum(output for _, _, output, _ in arrivals)
    assert fast_engine.kv_cache_usage == 0


def test_the_cache_evicts_the_tail_of_the_oldest_prompt():
    spec = replace(SPEC, kv_tokens=3100)
    _, jobs = play([(0, 2050, 1, "abcd"), (1, 2050, 1, "abcd"), (2, 2050, 1, "wxyz"), (3, 2050, 1, "abcd")], spec)
    assert [job.cached_tokens for job, _ in jobs] == [0, 2048, 0, 1024]


def test_a_request_waits_for_kv_space_unless_it_shares_the_blocks():
    spec = replace(SPEC, kv_tokens=3000)
    _, [(_, first), (sharer, _), (stranger, _)] = play(
        [(0, 2048, 100, "abcd"), (0.2, 2048, 10, "abcd"), (0.3, 2048, 10, "wxyz")], spec
    )
    assert sharer.scheduled_at < 0.22
    assert stranger.scheduled_at == pytest.approx(first[-1][0])


def test_cancelling_frees_a_request_wherever_it_stands():
    arrivals = [(0, 100, 5000, ()), (1, 100_000, 10, ()), (1.1, 100, 10, ())]
    engine, jobs = play(arrivals, cancels=[(2, 0), (2, 1), (2, 2)])
    assert [len(reports) for _, reports in jobs] == [1, 0, 0]
    assert (engine.running, engine.waiting, engine.kv_cache_usage) == (0, 0, 0)


async def test_a_request_that_could_never_fit_is_refused():
    with pytest.raises(ValueError, match="307328"):
        Engine(SPEC).submit(Job(prompt_tokens=307_328, output_tokens=1, on_progress=print))


def test_the_rough_engine_takes_the_larger_of_memory_and_compute_with_attention():
    _, [(_, reports)] = play([(0, 20_000, 2, ())], replace(ENGINES["rough"], noise=0))
    first = 20_000 * (56e-6 + 1.8e-9 * 10_000)
    assert reports == [(pytest.approx(first), 1), (pytest.approx(first + 0.013 + 20_001 * 50e-9), 2)]


def test_noise_spreads_a_steps_time_by_its_share():
    _, jobs = play([(n, 10, 1, ()) for n in range(400)], ENGINES["rough"])
    assert stdev(job.first_token_at - job.submitted_at for job, _ in jobs) / 0.013 == pytest.approx(0.15, abs=0.02)


def test_the_newest_request_is_preempted_when_answers_outgrow_the_cache():
    spec = replace(ENGINES["rough"], kv_tokens=3000, noise=0)
    engine, [(_, older), (newer, reports)] = play([(0, 1024, 1000, "ab"), (1, 1024, 1000, "xy")], spec)
    assert newer.first_token_at < 1.1  # Nothing is reserved, so it starts at once.
    assert older[-1][0] < 13.3 and reports[-1][0] > older[-1][0] + 7
    assert [count for _, count in reports] == [1, 1000]
    counters = engine.counters()
    assert (counters.preemptions, counters.generation_tokens, engine.kv_cache_usage) == (1, 2000, 0)


def test_slots_make_a_queue_and_their_prefill_stalls_nobody():
    spec = replace(ENGINES["slots"], max_running=2)
    _, [(_, decoder), (long, _), (third, _)] = play([(0, 1, 1001, ()), (1, 100_000, 1, ()), (2, 1, 1, ())], spec)
    assert decoder[-1][0] == pytest.approx(0.013 + 1000 * 0.0135, abs=1e-3)
    assert long.first_token_at == pytest.approx(1 + 6.3, abs=0.05)
    assert third.scheduled_at == long.first_token_at


def test_a_prompt_that_was_cut_off_is_cached_only_as_far_as_it_got():
    _, [_, (again, _)] = play([(0, 20_480, 1, range(40)), (5, 20_480, 1, range(40))], cancels=[(0.1, 0)])
    assert again.cached_tokens == 8192
