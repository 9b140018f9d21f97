"""Each term of the formula, worked out by hand at the prior prices."""

import pytest

from epp.experimental import Stage
from epp.plugins.policy.costs import split_costs
from epp.plugins.policy.reuse import AGES
from epp.testing import make_endpoint, make_request
from tests.harness.policy import SPLIT, Rig, completion, kv

STEP, TOKEN, CONTEXT, REQUEST = 15e-3, 60e-6, 40e-9, 50e-6
HISTORY = "sixteen bytes.. " * 1600
"""6,400 tokens."""


def prefill_seconds(new, prompt):
    return new * TOKEN * (1 + 5e-6 * (prompt - new / 2))


def costs_of(rig, request, stage=Stage.SERVE):
    return rig.model.costs(make_request(request["body"]), rig.pods, stage)


@pytest.fixture
def rig():
    """The first pod holds HISTORY and is idle. The second has five requests of others', and its cache is 90% in use."""
    rig = Rig()
    rig.answer(rig.send(completion(4, HISTORY), rig.pods[0]))
    rig.now += 100
    rig.scrape(rig.pods[0], kv(0.1))
    rig.scrape(rig.pods[1], kv(0.9, running=5))
    rig.model.fleet.traffic.prompt_tokens = rig.model.fleet.traffic.uncached_tokens = 4000
    return rig


def test_the_parts_of_a_serving_cost(rig):
    rig.model.fleet.ledgers[rig.pods[1]].free_at = rig.now + 2
    costs = costs_of(rig, completion(12_000, HISTORY, max_tokens=100))
    new, least, weight = prefill_seconds(18_400, 18_400), prefill_seconds(12_000, 18_400), 1 + 0.3 * 2.5
    those_there, its_own = 5 * (REQUEST + CONTEXT * (4000 + 128)), REQUEST + CONTEXT * (18_400 + 50)
    expected = {
        "wait": 2 * weight * 3,
        "prefill": new * (1 + 5) + least * weight,
        "decode": 100 * (0.7 * STEP + 3 * those_there + 5 * its_own),
        "overflow": 8 * TOKEN * (144_000 + 18_400 + 100 - 160_000),
        "eviction": (new - least) * 2 * 0.5 * 5,
    }
    assert costs.parts(1) == pytest.approx(expected)
    assert costs.total(1) == pytest.approx(sum(expected.values()))
    assert costs == [1, pytest.approx(costs.total(0) / costs.total(1))]
    assert costs.forecast(1) == pytest.approx((2 + new, STEP + those_there + its_own), rel=0.01)


def test_a_long_prompts_wait_counts_at_most_four_times(rig):
    rig.model.fleet.ledgers[rig.pods[1]].free_at = rig.now + 1
    assert costs_of(rig, completion(40_000)).parts(1)["wait"] == pytest.approx((1 + 0.3 * 2.5) * 4)


def test_a_prefill_that_stalls_nothing_costs_only_its_own_time(rig):
    speeds = rig.model.fleet.speeds
    speeds.parameters = speeds.parameters._replace(stall=0.0)
    rig.model.fleet.ledgers[rig.pods[1]].free_at = rig.now + 1
    parts = costs_of(rig, completion(4000)).parts(1)
    assert (parts["wait"], parts["prefill"]) == pytest.approx((1, 2 * prefill_seconds(4000, 4000)))


def test_all_but_a_known_wait_takes_longer_on_slower_pods(rig):
    request = completion(12_000, HISTORY, max_tokens=100)
    usual = costs_of(rig, request).parts(1)
    rig.model.fleet.speeds.typical = 3
    assert costs_of(rig, request).parts(1) == pytest.approx({name: 3 * seconds for name, seconds in usual.items()})


def test_only_the_prefill_that_is_left_to_decode_pods_counts(rig):
    whole = costs_of(rig, completion(4000)).parts(1)["prefill"]
    rig.model.fleet.traffic.local_prefill = 0.25
    assert costs_of(rig, completion(4000)).parts(1)["prefill"] == pytest.approx(whole / 4)


def test_later_tokens_are_forecast_to_wait_for_the_fleets_usual_prefill(rig):
    alone = costs_of(rig, completion(4000)).forecast(0).token_seconds
    rig.model.fleet.traffic.saw_stall(10, rig.now)  # Half of the last 20 s.
    assert costs_of(rig, completion(4000)).forecast(0).token_seconds == pytest.approx(2 * alone, rel=0.01)


def test_each_of_several_answers_is_decoded(rig):
    one, three = (costs_of(rig, completion(4000, max_tokens=10, n=n)).parts(0)["decode"] for n in (1, 3))
    assert three == pytest.approx(3 * one)


@pytest.mark.parametrize(("held", "uncached"), [(192, 1192), (320, 1000)])
def test_a_hit_that_saves_less_than_a_step_counts_for_nothing(rig, held, uncached):
    request = make_request(completion(1000, HISTORY[: 4 * held])["body"])
    assert rig.model.uncached_tokens(request, rig.pods)[0] == uncached


def test_an_evicted_token_counts_by_its_age_and_running_answers_take_room():
    rig = Rig(1)
    rig.scrape(rig.pods[0], kv(0, tokens=16_000))
    for pause in (100, 1):
        rig.answer(rig.send(completion(6400)), output=1)
        rig.now += pause
    order = rig.model.fleet.ledgers[rig.pods[0]].eviction_order
    chances = [0.1 if age > 10 else 0.9 for age in AGES]
    assert order.expected_loss(3200 + 6400 + 1000, chances, rig.now) == pytest.approx(640 + 900, abs=5)
    rig.send(completion(640))
    assert order.free_tokens == pytest.approx(3200 - 640 - rig.model.fleet.traffic.output_tokens, abs=5)


def test_the_parts_of_a_split(rig):
    fleet, (prefiller, decoder), seconds = rig.model.fleet, rig.pods, prefill_seconds(4000, 4000)
    fleet.ledgers[prefiller].free_at, fleet.ledgers[decoder].free_at = rig.now + 1 - STEP, rig.now + 2
    local, remote = split_costs(fleet, (decoder, 4000), ([prefiller], [4000]), 4000, 0.5, rig.now)
    assert local == pytest.approx((2 + seconds) * (1 + 0.3 * 5) + seconds * (1 + 5))
    assert remote == pytest.approx((1 + seconds * (1 + 0.3 / (4000 * TOKEN)) + 0.5) * (1 + 0.3 * 5))


@pytest.mark.parametrize("stall", [1, 0.2])
def test_copies_and_evictions_cost_as_much_as_they_are_likely_to_be_missed(rig, stall):
    rig.model.fleet.speeds.parameters = rig.model.fleet.speeds.parameters._replace(stall=stall)
    for _ in range(20):  # With their answers, these fill the first pod's cache.
        rig.answer(rig.send(completion(8000), rig.pods[0]))
    rig.answer(rig.send(completion(4, HISTORY), rig.pods[0]))
    rig.model.fleet.ledgers[rig.pods[1]].eviction_order.free_tokens = 0
    request, crowd = completion(12_000, HISTORY, max_tokens=100), 1 + 2.5 * stall
    reuse = rig.model.fleet.reuse
    reuse.chances = [0.0] * len(reuse.chances)
    unreused = costs_of(rig, request)
    reuse.chances = [0.5] * len(reuse.chances)
    added = [costs_of(rig, request).parts(n)["eviction"] - unreused.parts(n)["eviction"] for n in (0, 1)]
    evicted = 2 * crowd * 0.5 * 12_100 * prefill_seconds(18_400, 18_400) / 18_400
    copied = 4 * crowd * 0.5 * (prefill_seconds(18_400, 18_400) - prefill_seconds(12_000, 18_400))
    assert added == pytest.approx([evicted, copied], rel=0.01)


def test_a_prefill_pod_counts_the_prefill_twice_and_no_decoding(rig):
    parts = costs_of(rig, completion(4000), Stage.PREFILL).parts(1)
    assert parts == pytest.approx({"wait": 6 * STEP + 5 * 4000 * TOKEN, "prefill": 2 * prefill_seconds(4000, 4000)})


def test_scoring_changes_nothing(rig):
    request = completion(12_000, HISTORY)
    before = costs_of(rig, request).total(1)
    for _ in range(3):
        rig.scores(completion(30_000))
    assert costs_of(rig, request).total(1) == before


@pytest.mark.parametrize(("shared", "own", "settled"), [(2000, 9000, 1), (10_000, 9000, 2), (30_000, 6000, 4)])
def test_sessions_that_share_a_system_prompt_and_never_overlap_use_every_cache(shared, own, settled):
    rig, cached = Rig(4), []
    for pod in rig.pods:
        rig.scrape(pod, kv(0, tokens=100_000))
    for _ in range(settled + 1):
        for session in range(16):
            exchange = rig.send(completion(40, "rule" * shared + f"{session:4}" * own, max_tokens=64))
            cached.append(rig.model.prefixes.match(exchange.request).ratio(exchange.response.endpoint))
            rig.now += 0.05
            rig.answer(exchange)
    assert min(cached[-16:]) > 0.95


@pytest.mark.parametrize("status", ["500", "404"])
def test_a_pod_that_fails_at_once_gets_less_than_its_share_with_no_help_from_ejection(status):
    config = "plugins: [{type: marginal-cost-scorer}, {type: outlier-ejection, parameters: {enabled: false}}]"
    rig, running, failed = Rig(4, config), [], 0
    for _ in range(400):
        rig.now += 0.05
        while running and running[0].response.routed_at < rig.now - 1:
            rig.answer(running.pop(0))
        exchange = rig.send(completion())
        if exchange.response.endpoint is rig.pods[0]:
            rig.answer(exchange, status)
            failed += 1
        else:
            running.append(exchange)
    assert failed < 400 / 5


def test_a_decode_pod_is_not_taken_to_prefill_faster_than_the_prefill_pods(rig, monkeypatch):
    fleet, (prefiller, decoder) = rig.model.fleet, rig.pods
    usual, _ = split_costs(fleet, (decoder, 4000), ([prefiller], [4000]), 4000, 0, rig.now)
    monkeypatch.setattr(fleet.speeds, "slowness", lambda endpoint, now: 10 if endpoint is prefiller else 1)
    local, _ = split_costs(fleet, (decoder, 4000), ([prefiller], [4000]), 4000, 0, rig.now)
    assert local == pytest.approx(10 * usual)


def test_a_long_prefill_evicts_before_it_is_answered_but_a_prompt_refusal_evicts_nothing():
    def idle_after(seconds, status):
        rig = Rig(1)
        rig.scrape(pod := rig.pods[0], kv(0))
        rig.answer(rig.send(completion(100_000, "first")), output=0)
        exchange = rig.send(completion(100_000))
        rig.now += seconds
        rig.scrape(pod, kv(0))
        during = rig.model.mirrors.mirror(pod).idle_tokens
        rig.answer(exchange, status, output=0)
        rig.now += 1
        rig.scrape(pod, kv(0))
        return pytest.approx((during, rig.model.mirrors.mirror(pod).idle_tokens), abs=700)

    assert idle_after(0.1, "400") == (100_000, 100_000)
    assert idle_after(1, "200") == (60_000, 160_000)


def test_a_prefill_pod_is_used_while_its_queue_costs_less_than_the_stall():
    rig = Rig([make_endpoint(labels={"llm-d.ai/role": role}) for role in ("prefill", "decode")], SPLIT)

    def splits(tokens):
        return "prefill" in rig.send(completion(tokens)).response.result.picks

    rig.scrape(rig.pods[1], kv(0.1, running=10))
    assert not splits(40), "the transfer would take longer"
    assert [splits(10_000) for _ in range(4)] == [True, True, False, True]
    rig.director.pool.replace(rig.pods[1:])
    assert not splits(10_000)
