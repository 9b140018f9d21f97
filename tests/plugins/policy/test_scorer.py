"""The default policy, through the real Director, on a clock that the tests move."""

import heapq
from collections import Counter
from random import Random

import pytest

import epp
from epp.experimental import Stage
from epp.plugins.policy.scorer import MarginalCostScorer
from epp.plugins.policy.speeds import Work
from epp.testing import make_endpoint, make_plugin
from tests.harness.inprocess import make_endpoints
from tests.harness.policy import INFER, STREAM, Rig, completion, kv


@pytest.fixture(params=[completion, lambda: INFER], ids=["llm", "oip"])
def make(request):
    return request.param


def spread_of(rig, requests, gap=0.0):
    for request in requests:
        rig.send(request)
        rig.now += gap
    counts = [pod.in_flight for pod in rig.pods]
    return max(counts) - min(counts)


@pytest.mark.parametrize("metrics", [None, kv(0.0), kv(0.5, running=4, waiting=2), kv(0.7, running=10)])
@pytest.mark.parametrize("gap", [0, 0.002])
@pytest.mark.parametrize(
    "requests",
    [
        [completion() for _ in range(64)],
        [completion(40, max_tokens=1)] * 64,
        [{"body": {"model": "m", "prompt": "hello"}}] * 64,
        [INFER] * 64,
    ],
    ids=["distinct", "one-token", "tiny", "oip"],
)
def test_a_burst_is_spread_evenly_though_metrics_are_frozen(requests, gap, metrics):
    rig = Rig(8)
    for pod in rig.pods if metrics else ():
        rig.scrape(pod, metrics)
    assert spread_of(rig, requests, gap) <= 1


def test_a_burst_of_one_long_prompt_is_spread_too():
    assert spread_of(Rig(8), [completion(2000)] * 64) <= 1


def test_a_new_pod_takes_on_a_hot_prefix_from_a_full_fleet():
    rig, prefix = Rig(), "a long history " * 2000
    for _ in range(60):
        rig.send(completion(40, prefix, max_tokens=100), rig.pods[0])
    rig.now += 10
    rig.scrape(rig.pods[0], kv(0.9, running=60))
    assert rig.scores(completion(40, prefix, max_tokens=100))[1] == 1


def test_noise_in_the_timings_of_equal_pods_does_not_tilt_a_burst(make):
    rig, random = Rig(8), Random(0)
    for _ in range(60):
        rig.serve(make, [0.02 * random.lognormvariate(0, 0.4) for _ in rig.pods], rounds=1)
    assert spread_of(rig, [make() for _ in range(64)]) <= 1


def test_a_prompt_returns_to_the_pod_that_holds_it_until_that_pod_is_too_busy():
    rig, history = Rig(4), "a long history " * 1000
    first = rig.send(completion(prefix=history))
    home = first.response.endpoint
    rig.now += 5
    rig.answer(first)
    assert rig.send(completion(prefix=history)).response.endpoint is home
    home.in_flight += 50
    assert rig.send(completion(prefix=history)).response.endpoint is not home


def test_load_from_other_replicas_and_from_elsewhere_counts(make):
    rig = Rig(3)
    rig.pods[0].in_flight += 3
    rig.scrape(rig.pods[1], epp.ServerMetrics(running=6))
    replicated, bypassed, idle = rig.scores(make())
    assert bypassed < replicated < idle == 1


def test_a_request_goes_where_it_fits():
    rig = Rig()
    rig.scrape(rig.pods[0], kv(0.99, running=4))
    rig.scrape(rig.pods[1], kv(0.5, running=6))
    assert rig.scores(completion(100))[0] == 1
    assert rig.scores(completion(8000))[1] == 1


def test_a_server_that_is_out_of_slots_is_worse_than_one_that_runs_them_all():
    rig = Rig()
    rig.scrape(rig.pods[0], epp.ServerMetrics(running=2, waiting=3))
    rig.scrape(rig.pods[1], epp.ServerMetrics(running=8, waiting=0))
    assert rig.scores(completion())[0] < 0.9


def test_a_slow_pod_is_learned_from_responses_and_is_tried_again_later(make):
    rig = Rig(3)
    rig.serve(make, [0.1, 0.1, 0.3])
    assert rig.scores(make()) == [1, 1, pytest.approx(1 / 3, rel=0.05)]
    rig.now += 600
    assert rig.scores(make()) == [1, 1, 1]


@pytest.mark.parametrize("outcome", [{"status": "503"}, {"status": "400"}, {"aborted": True}])
def test_failures_and_disconnects_do_not_make_a_pod_look_fast(make, outcome):
    rig = Rig(3)
    rig.serve(make, [0.1, 0.1, 0.001], **outcome)
    assert rig.scores(make()) == [1, 1, 1]


@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"], ids=["unstreamed", "buffered"])
def test_a_pod_that_answers_whole_looks_no_slower_than_one_that_streams(content_type):
    rig = Rig()
    for _ in range(40):
        streamed, whole = (rig.send(completion(), pod) for pod in rig.pods)
        rig.director.responses.headers(streamed, STREAM)
        rig.now += 0.055
        rig.director.responses.chunk(streamed, b"data: {}\n\n", False)
        rig.now += 99 * 0.015
        rig.director.responses.chunk(streamed, b'data: {"usage":{"completion_tokens":100}}\n\n', True)
        rig.director.close(streamed)
        rig.director.responses.headers(whole, {":status": "200", "content-type": content_type})
        rig.director.responses.chunk(whole, b'{"usage":{"completion_tokens":100}}', True)
        rig.director.close(whole)
    assert rig.scores(completion()) == [1, 1]


def test_the_first_token_ends_the_wait_behind_a_prefill():
    rig = Rig()
    exchanges = [rig.send(completion(20_000), pod) for pod in rig.pods]
    assert rig.scores(completion()) == [1, 1]
    rig.director.responses.headers(exchanges[1], STREAM)
    rig.director.responses.chunk(exchanges[1], b"data: {}\n\n", False)
    assert rig.scores(completion())[0] < 0.9


def test_with_bodies_off_the_wait_drains_on_the_clock_and_not_at_the_headers():
    rig = Rig()
    exchanges = [rig.send(completion(20_000), pod) for pod in rig.pods]
    rig.director.responses.headers(exchanges[1], STREAM, bodies_on=False)
    assert rig.scores(completion()) == [1, 1]


def test_load_follows_a_fallback_and_leaves_nothing_behind():
    rig = Rig()
    picked, fallback = rig.pods
    exchange = rig.send(completion(20_000), picked)
    rig.director.responses.headers(exchange, STREAM, fallback.address, bodies_on=False)
    assert rig.scores(completion())[0] == 1 > rig.scores(completion())[1]
    rig.director.close(exchange)
    rig.now += 10  # Until then the failure counts against the pick.
    assert rig.scores(completion()) == [1, 1]


def test_pods_that_have_left_do_not_set_the_typical_speed():
    rig = Rig(3)
    speeds, (stays, *leave) = rig.model.fleet.speeds, rig.pods
    for pod in rig.pods:
        speeds.observe(pod, Work(1), 0.015 if pod is stays else 0.15, rig.now)
    speeds.review(rig.now + 5)
    with_slow_pods = speeds.typical
    for pod in leave:
        rig.model.on_endpoint_removed(pod)
    speeds.review(rig.now + 10)
    assert speeds.typical == pytest.approx(with_slow_pods / 10)


def test_a_new_pod_gets_traffic_but_not_all(make):
    rig, endings, served = Rig(3), [], Counter()
    for number in range(600):
        if number == 400:
            rig.director.pool.replace(make_endpoints(4))
            served.clear()
        rig.now += 0.05
        while endings and endings[0][0] <= rig.now:
            rig.answer(heapq.heappop(endings)[2], output=50)
        exchange = rig.send(make())
        heapq.heappush(endings, (rig.now + 1, number, exchange))
        served[exchange.response.endpoint.name] += 1
    assert 30 <= served["pod-3"] <= 80


@pytest.mark.parametrize("first_stage", ["prefill", "warm-up"])
def test_prefill_is_booked_on_the_pod_that_does_it_whatever_its_profile_is_called(first_stage):
    config = f"""
        plugins:
        - {{type: marginal-cost-scorer}}
        - {{type: prefill-filter}}
        - {{type: decode-filter}}
        - type: disagg-profile-handler
          parameters: {{stageOrder: prefill-first, profiles: {{prefill: {first_stage}}}}}
        schedulingProfiles:
        - {{name: {first_stage}, plugins: [{{pluginRef: prefill-filter}}, {{pluginRef: marginal-cost-scorer}}]}}
        - {{name: decode, plugins: [{{pluginRef: decode-filter}}, {{pluginRef: marginal-cost-scorer}}]}}
    """
    roles = ["prefill", "prefill", "decode", "decode"]
    rig = Rig([make_endpoint(labels={"llm-d.ai/role": role}) for role in roles], config.rstrip())
    long = rig.send(completion(50_000))
    [busy] = long.response.result.picks[first_stage]
    shorts = [rig.send(completion(500)) for _ in range(10)]
    assert all(busy not in short.response.result.picks[first_stage] for short in shorts)

    # The decode pod has the long context to carry, but no prefill to wait for.
    index = rig.pods.index(long.response.endpoint)
    before = rig.scores(completion())
    rig.now += 60
    assert before[index] / max(before[2:]) == pytest.approx((after := rig.scores(completion()))[index] / max(after[2:]))

    for exchange in (long, *shorts):
        rig.director.responses.headers(exchange, STREAM, bodies_on=False)
    assert rig.scores(completion(), Stage.PREFILL)[:2] == [1, 1]


@pytest.mark.parametrize("value", [0, -1, 1e300])
def test_absurd_metrics_leave_scores_in_range(value):
    counters = dict.fromkeys(["steps_total", "prompt_tokens_total", "generation_tokens_total"], value)
    rig = Rig()
    for factor in (1, 2, 0, 3):
        rig.send(completion(), rig.pods[0])
        rig.now += 20
        extra = {name: total * factor for name, total in counters.items()}
        rig.scrape(rig.pods[0], epp.ServerMetrics(waiting=value, running=value, kv_cache_usage=value, extra=extra))
        assert all(0 <= score <= 1 for score in rig.scores(completion()))


def test_it_has_nothing_to_tune():
    assert list(type(make_plugin(MarginalCostScorer).params).model_fields) == ["prefix_match_info_producer_name"]
