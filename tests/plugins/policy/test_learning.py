"""Each learned figure, from a simulated engine that is unlike the priors, through the real Director."""

import json
import math
from dataclasses import replace
from random import Random

import pytest

import epp
from epp.config import load
from epp.plugins.policy import model
from epp.plugins.policy.fleet import Fleet
from epp.plugins.policy.meter import CounterMeter
from epp.plugins.policy.reuse import Reuse, age_bin
from epp.simulation.engine import ENGINES
from epp.simulation.replay import replay
from epp.simulation.scenario import Scenario
from epp.simulation.workloads import Arrival
from epp.testing import make_endpoint
from tests.harness.policy import CONFIG, INFER, SPLIT, STREAM, Rig, completion, kv
from tests.harness.prefixes import reload

SPEC = replace(ENGINES["linear"], step_seconds=6e-3, prefill_token_seconds=100e-6, context_token_seconds=400e-9)


@pytest.fixture
def learn(monkeypatch):
    def play(spec, gap=1.0, longest=4000, config=CONFIG, prefill_pods=0, requests=160, **options):
        fleet, random, at, arrivals = Fleet(), Random(0), 0.0, []
        monkeypatch.setattr(model, "Fleet", lambda: fleet)
        for _ in range(requests):
            arrivals.append(Arrival(at, random.randint(100, longest), random.randint(50, 150)))
            at += random.expovariate(1 / gap)
        scenario = Scenario(arrivals=arrivals, pods=[spec] * (1 + prefill_pods), prefill_pods=prefill_pods, **options)
        assert not replay(scenario, load.load_text(config)).plugin_errors
        return fleet, fleet.speed(fleet.ledgers_of(fleet.ranking.members)[-1].endpoint, at)

    return play


@pytest.mark.parametrize(("counts_steps", "bodies"), [(True, False), (False, True)], ids=["counters", "responses"])
def test_prices_capacity_and_answer_length_are_learned(learn, counts_steps, bodies):
    fleet, speed = learn(replace(SPEC, counts_steps=counts_steps), gap=0.9, response_bodies=bodies)
    assert speed.step_seconds == pytest.approx(6e-3, rel=0.3)
    assert speed.prefill_token_seconds == pytest.approx(100e-6, rel=0.2)
    assert speed.context_token_seconds == pytest.approx(400e-9, rel=0.5)
    assert (speed.kv_tokens, speed.slots) == (SPEC.kv_tokens, None)
    assert speed.stall_share > 0.7
    assert fleet.traffic.output_tokens == pytest.approx(100, rel=0.2)
    assert fleet.traffic.prompt_tokens == fleet.traffic.uncached_tokens == pytest.approx(2050, rel=0.15)


def test_the_price_of_attention_is_learned(learn):
    _, speed = learn(replace(SPEC, attention_seconds=5e-9), gap=8, longest=30_000)
    assert speed.attention_pair_seconds == pytest.approx(5e-9, rel=0.4)


@pytest.mark.parametrize(("counts_steps", "bodies"), [(True, False), (False, True)], ids=["counters", "responses"])
def test_the_price_of_a_decoding_request_is_learned(learn, counts_steps, bodies):
    spec = replace(SPEC, context_token_seconds=0, decoding_request_seconds=1e-3, counts_steps=counts_steps)
    _, speed = learn(spec, gap=0.3, longest=1000, requests=600, response_bodies=bodies)
    assert speed.decoding_request_seconds == pytest.approx(1e-3, rel=0.4)


def test_slots_are_learned_and_that_prefill_stalls_nothing(learn):
    _, speed = learn(replace(ENGINES["slots"], max_running=3), gap=0.7)
    assert speed.slots == 3
    assert speed.stall_share < 0.3
    assert speed.prefill_token_seconds == pytest.approx(63e-6, rel=0.3)


@pytest.mark.parametrize(("booked", "counted"), [((500, 0), 500), ((500, 9000), 10_500)])
def test_tokens_that_a_decode_pod_fetches_are_not_taken_for_computed_ones(booked, counted):
    def page(steps, prompt_tokens):
        totals = {"steps_total": steps, "generation_tokens_total": steps, "prompt_tokens_total": prompt_tokens}
        return epp.ServerMetrics(running=1, waiting=0, extra=totals | {"prefix_hit_tokens_total": 0})

    meter = CounterMeter()
    meter.read(page(0, 0), 0, prefilling=False, shared=False)
    for tokens in booked:
        meter.saw_prefill(tokens, 0)
    meter.advance(1, 1, 1000)
    assert meter.read(page(50, 10_500), 1, prefilling=False, shared=False).work.prefill_tokens == counted


def test_the_price_of_prefill_is_learned_on_a_decode_pod(learn):
    by_length = "{name: decider, type: prefix-based-pd-decider, parameters: {nonCachedTokens: 2500}}"
    config = SPLIT.replace("type: cost-based-pd-decider", by_length).replace("cost-based-pd-decider", "decider")
    _, speed = learn(SPEC, gap=0.9, config=config, prefill_pods=1)
    assert (speed.prefill_token_seconds, speed.relative) == (pytest.approx(100e-6, rel=0.3), 1)


def test_the_usual_request_is_learned():
    rig = Rig(1)
    for _ in range(2):
        exchange = rig.send({"body": {"model": "m", "prompt": "word" * 6400}})
        rig.now += 3
        rig.answer(exchange, output=16)
    traffic = rig.model.fleet.traffic
    assert (traffic.prompt_tokens, traffic.uncached_tokens, traffic.seconds) == (6400, 3200.5, 3)
    assert traffic.prefill_share(rig.now) == pytest.approx(0.39 / 20 * math.exp(-6 / 20), rel=0.02)
    assert rig.model.mirrors.usual_answer_tokens == pytest.approx((10 * 256 + 16) / 11)


def test_the_share_of_prefill_that_other_pods_take_is_learned():
    rig = Rig([make_endpoint(labels={"llm-d.ai/role": role}) for role in ("prefill", "decode")], SPLIT)
    rig.scrape(rig.pods[1], kv(0.1, running=10))
    for tokens in (40, 3960):
        rig.send(completion(tokens))
    assert rig.model.fleet.traffic.local_prefill == pytest.approx(0.01)


def test_slowness_fades_as_requests_are_placed_though_nothing_new_is_measured():
    rig = Rig(3)
    rig.serve(completion, [0.1, 0.1, 0.3], rounds=4)
    rig.now += 130
    assert rig.scores(completion())[2] < 0.5
    rig.answer(rig.send(completion()))
    assert rig.scores(completion()) == [1, 1, 1]


def test_a_success_ends_the_count_of_failures():
    rig, loads = Rig(1), []
    for status in ("500", "500", "200"):
        rig.answer(rig.send(completion()), status)
        loads.append(rig.model.fleet.ledgers[rig.pods[0]].load(rig.now))
    assert loads == [1, 2, 0]


def test_capacity_is_learned_from_the_share_in_use_where_no_size_is_reported():
    rig = Rig(1)
    rig.send(completion(9872))  # With half an answer, 10,000 tokens.
    rig.scrape(rig.pods[0], epp.ServerMetrics(running=1, waiting=0, kv_cache_usage=0.5))
    assert rig.model.fleet.ledgers[rig.pods[0]].kv_capacity == 20_000


def test_bookings_and_a_servers_own_queue_take_kv_space_and_time():
    rig = Rig(1)
    ledger = rig.model.fleet.ledgers[rig.pods[0]]
    rig.scrape(rig.pods[0], kv(0.5, running=1, waiting=10))
    assert (ledger.kv_tokens, ledger.free_at - rig.now) == pytest.approx((80_000 + 10 * (1000 + 256), 0.6))
    rig.send(completion(2000))
    assert ledger.kv_tokens == 80_000 + 10 * (1000 + 256) + 2000 + 256


def test_the_servers_own_count_of_steps_corrects_the_forecast_one():
    rig = Rig(1)
    rig.send(completion())
    for steps in (1000, 1007):
        rig.scrape(rig.pods[0], epp.ServerMetrics(running=1, waiting=0, extra={"steps_total": steps}))
        counted = rig.model.fleet.ledgers[rig.pods[0]].steps(rig.now)
        rig.now += 5
    assert counted == 7


def test_slots_are_remembered_once_a_queue_has_formed_twice_at_the_same_count():
    rig, slots = Rig(1), []
    for _ in range(2):
        rig.answer(rig.send(completion()))
        for waiting in (2, 0):
            rig.now += 1
            rig.scrape(rig.pods[0], kv(0.1, running=4, waiting=waiting))
            slots.append(rig.model.fleet.ledgers[rig.pods[0]].slots)
    assert slots == [4, math.inf, 4, 4]


def test_slots_are_learned_more_slowly_on_a_server_that_is_always_prefilling():
    rig, slots = Rig(1), []
    for _ in range(4):
        rig.answer(rig.send(completion()))
        rig.send(completion(10_000))
        rig.scrape(rig.pods[0], kv(0.1, running=4, waiting=2))
        slots.append(rig.model.fleet.ledgers[rig.pods[0]].slots)
    assert slots == [math.inf, math.inf, math.inf, 4]


def test_the_time_that_a_request_is_held_is_not_taken_for_its_sessions_pause():
    rig = Rig(1)
    for _ in range(10):
        exchange = rig.director.open({":method": "POST", ":path": "/v1/completions"})
        rig.now += 100
        rig.director.route(exchange, json.dumps(completion(4, "session " * 2000)["body"]).encode())
        rig.answer(exchange)
    assert rig.model.fleet.reuse.chances[0] > 0.7


def test_old_reuse_fades():
    reuse = reused_after(3)
    for turn in range(41, 1041):
        reuse.saw_release(turn * 1000)
    assert reuse.chances[0] < 0.6 * 0.9 * 40 / 1040


def reused_after(seconds, share=0.9):
    reuse = Reuse()
    for turn in range(1, 41):
        reuse.saw_prompt([(share * 1000, 0.0)], share * 1000, seconds)
        reuse.saw_release(turn * 1000)
    return reuse


def test_the_chance_of_reuse_is_learned_by_age():
    chances = reused_after(3).chances
    assert chances[age_bin(1)] == pytest.approx(0.9)
    assert 0 < chances[age_bin(5)] < 0.02


@pytest.mark.parametrize(("pause", "share", "lease"), [(3, 0.9, 4), (100, 0.9, 0), (3, 0.1, 0)])
def test_a_lease_covers_the_pauses_unless_reuse_is_too_late_or_too_rare(pause, share, lease):
    assert reused_after(pause, share).lease(token_price=60e-6, capacity=300_000) == lease


def test_the_forecasts_error_is_published():
    rig = Rig()
    rig.serve(completion, [0.1, 0.1], rounds=3)
    exchange = rig.send(completion())
    forecast = rig.model.bookings[exchange.request].forecast
    rig.director.responses.headers(exchange, STREAM)
    rig.now += 2 * forecast.first_token_seconds
    rig.director.responses.chunk(exchange, b"data: {}\n\n", False)
    rig.now += 10 * forecast.token_seconds / 2
    rig.director.responses.chunk(exchange, b'data: {"usage":{"completion_tokens":11}}\n\n', True)
    rig.director.close(exchange)
    errors = rig.director.context.metrics.histograms["epp_forecast_error_ratio"]
    assert (errors["first_token",].total, errors["token",].total) == pytest.approx((0.5, 1.0))


def test_what_was_learned_outlives_a_reload():
    rig = Rig(3)
    rig.serve(completion, [0.1, 0.1, 0.3])
    running = rig.send(completion(), rig.pods[0])
    before = rig.scores(completion())
    reload(rig.director, CONFIG)
    assert rig.scores(completion()) == before
    rig.answer(running)
    assert rig.scores(completion()) == [1, 1, pytest.approx(1 / 3, rel=0.05)]


def test_a_long_websocket_does_not_make_its_pod_look_slow():
    def scores_after(status):
        rig = Rig()
        rig.serve(lambda: INFER, (1, 10), status=status)
        return rig.scores(INFER)

    assert scores_after("101") == [1, 1] != scores_after("200")
