"""Each scorer's, filter's and picker's arithmetic, with worked numbers."""

from collections import Counter

import pytest
from pytest import approx

import epp
from epp.config import registry
from epp.experimental import Bookkeeper, Outcome, Placement, Stage
from epp.testing import make_endpoint, make_plugin, make_request


def plugin(type_name, endpoints=(), **parameters):
    return make_plugin(registry.resolve(type_name), parameters, endpoints=endpoints)


def reporting(name, *values):
    return [make_endpoint(metrics=epp.ServerMetrics(**{name: value})) for value in values]


def labelled(key, *values):
    return [make_endpoint(value or "none", labels={key: value} if value else {}) for value in values]


def tokens(count, first=0, **fields):
    return make_request({"model": "m", "prompt": list(range(first, first + count)), **fields})


def book(request, endpoint, *plugins):
    placement = Placement(endpoint, Stage.SERVE)
    request.result = epp.SchedulingResult("", {"": [endpoint]}, {"": Stage.SERVE})
    for each in plugins:
        if isinstance(each, Bookkeeper):
            each.on_placed(request, placement)
        else:
            each.on_booked(request, request.result)
    return placement


def kept(filter_, endpoints, request=None):
    return [endpoints.index(endpoint) for endpoint in filter_.filter(request or make_request(), endpoints)]


@pytest.mark.parametrize(
    ("type_name", "parameters", "metric", "values", "scores"),
    [
        ("queue-scorer", {}, "waiting", (2, 4, 10), [1, 0.75, 0]),
        ("queue-scorer", {}, "waiting", (3, 3), [1, 1]),
        ("running-requests-size-scorer", {}, "running", (0, 1, 4), [1, 0.75, 0]),
        ("kv-cache-utilization-scorer", {}, "kv_cache_usage", (0.2, 0.6, None), [0.8, 0.4, 0.6]),
        ("load-aware-scorer", {}, "waiting", (0, 32, 200), [0.5, 0.375, 0]),
        ("load-aware-scorer", {"threshold": 10}, "waiting", (5,), [0.25]),
    ],
)
def test_metric_scorers(type_name, parameters, metric, values, scores):
    assert plugin(type_name, **parameters).score(make_request(), reporting(metric, *values)) == approx(scores)


@pytest.mark.parametrize("type_name", ["queue-scorer", "running-requests-size-scorer", "kv-cache-utilization-scorer"])
def test_without_metrics_our_own_counts_decide(type_name):
    endpoints = [make_endpoint(in_flight=count) for count in (0, 1, 4)]
    assert plugin(type_name).score(make_request(), endpoints) == [1, 0.75, 0]


def test_the_queue_counts_what_was_booked_since_the_scrape():
    endpoints = reporting("waiting", 0, 1, 4)
    endpoints[0].in_flight += 3
    assert plugin("queue-scorer").score(make_request(), endpoints) == approx([1 / 3, 1, 0])


def test_active_requests():
    endpoints = [make_endpoint(in_flight=count) for count in (0, 2, 4, 8)]
    assert plugin("active-request-scorer").score(make_request(), endpoints) == [1, 0.75, 0.5, 0]
    tuned = plugin("active-request-scorer", idleThreshold=2, maxBusyScore=0.5)
    assert tuned.score(make_request(), endpoints) == [1, 1, 0.25, 0]


def test_active_requests_include_those_that_only_the_server_sees():
    assert plugin("active-request-scorer").score(make_request(), reporting("running", 0, 3, 4)) == [1, 0.25, 0]


def test_lora_affinity():
    def holding(running, waiting):
        adapters = {"running_adapters": frozenset(running), "waiting_adapters": frozenset(waiting)}
        return make_endpoint(metrics=epp.ServerMetrics(max_adapters=2, **adapters))

    endpoints = [holding("mx", ""), holding("x", ""), holding("x", "m"), holding("xy", ""), make_endpoint()]
    assert plugin("lora-affinity-scorer").score(tokens(1), endpoints) == [1, 0.8, 0.6, 0, 0]


def test_prefix_cache():
    a, b, c = endpoints = [make_endpoint() for _ in range(3)]
    for weight, scores in ((0, [0.25, 0.5, 0]), (0.5, [0.25 / 2 + 0.125**2 / 2, 0.5 / 2 + 0.25**2 / 2, 0])):
        scorer = plugin("prefix-cache-scorer", matchLengthWeight=weight, matchLengthScaleTokens=512)
        book(tokens(64), a, scorer.prefixes)
        book(tokens(128), b, scorer.prefixes)
        book(tokens(256, first=1), c, scorer.prefixes)
        assert scorer.score(tokens(256), endpoints) == approx(scores)


def test_token_load_counts_uncached_tokens_until_the_answer_starts():
    a, _ = endpoints = [make_endpoint(), make_endpoint()]
    scorer = plugin("token-load-scorer", queueThresholdTokens=1000)
    first = tokens(128)
    book(first, a, scorer.prefixes, scorer.load)
    assert scorer.score(tokens(200), endpoints) == approx([1 - (128 + 72) / 1000, 1 - 200 / 1000])
    scorer.load.on_start(first, epp.Response(result=epp.SchedulingResult("", {"": [a]}), endpoint=a))
    assert scorer.score(tokens(200), endpoints) == approx([1 - 72 / 1000, 1 - 200 / 1000])


@pytest.mark.parametrize(("cap", "limit", "output"), [(None, None, 150), (120, None, 120), (120, 7, 7)])
def test_estimated_output_is_held_to_the_end_and_follows_a_fallback(cap, limit, output):
    a, b = make_endpoint(), make_endpoint()
    load = plugin("inflight-load-producer", addEstimatedOutputTokens=True, maxEstimatedOutputTokens=cap)
    request, response = (
        tokens(100, max_tokens=limit),
        epp.Response(result=epp.SchedulingResult("", {"": [a]}), endpoint=b),
    )
    missed = book(request, a, load)
    assert load.tokens(a) == 100 + output
    load.on_released(request, missed, Outcome.FELL_BACK)
    served = book(request, b, load)
    load.on_start(request, response)
    assert (load.tokens(a), load.tokens(b)) == (0, output)
    load.on_released(request, served, Outcome.SUCCEEDED)
    assert (load.tokens(a), load.tokens(b)) == (0, 0)


def test_no_hit_lru():
    a, b, _ = endpoints = [make_endpoint() for _ in range(3)]
    scorer = plugin("no-hit-lru-scorer")
    for first, endpoint in ((1000, b), (2000, a), (1000, b)):  # The third is a hit, which must not refresh b.
        scorer.score(request := tokens(64, first), endpoints)
        book(request, endpoint, scorer.prefixes, scorer)
    assert scorer.score(tokens(64), endpoints) == [0, 0.5, 1]
    assert scorer.score(tokens(64, 1000), endpoints) == [0.5] * 3
    assert scorer.score(tokens(64), [a]) == [1]


def test_context_length():
    ranges = ("0-2500", "0-10000", None, "0-1000", "5000-9000", "junk")
    endpoints = labelled("llm-d.ai/context-length-range", *ranges)
    scores = plugin("context-length-aware").score(tokens(2000), endpoints)
    assert scores == approx([0.3 + 0.7 / 1.25, 0.3 + 0.7 / 2, 0.5, 0.3 / 2, 0.3 / 4, 0])
    assert kept(plugin("context-length-aware"), endpoints, tokens(2000)) == list(range(6))
    assert kept(plugin("context-length-aware", enableFiltering=True), endpoints, tokens(2000)) == [0, 1, 2]


def test_role_filters():
    roles = ("decode", "prefill", "encode", "both", "prefill-decode", "encode-prefill", "encode-prefill-decode", None)
    endpoints = labelled("llm-d.ai/role", *roles)
    assert kept(plugin("decode-filter"), endpoints) == [0, 3, 4, 6, 7]
    assert kept(plugin("prefill-filter"), endpoints) == [1, 3, 4, 5, 6]
    assert kept(plugin("encode-filter"), endpoints) == [2, 5, 6]


@pytest.mark.parametrize(
    ("type_name", "parameters", "expected"),
    [
        ("label-selector-filter", {"matchLabels": {"k": "a"}}, [0]),
        ("label-selector-filter", {"matchExpressions": [{"key": "k", "operator": "In", "values": ["a", "b"]}]}, [0, 1]),
        ("label-selector-filter", {"matchExpressions": [{"key": "k", "operator": "NotIn", "values": ["a"]}]}, [1, 2]),
        ("label-selector-filter", {"matchExpressions": [{"key": "k", "operator": "Exists"}]}, [0, 1]),
        ("label-selector-filter", {"matchExpressions": [{"key": "k", "operator": "DoesNotExist"}]}, [2]),
        ("by-label", {"label": "k", "validValues": ["b"]}, [1]),
        ("by-label", {"label": "k", "validValues": ["b"], "allowsNoLabel": True}, [1, 2]),
    ],
)
def test_label_filters(type_name, parameters, expected):
    assert kept(plugin(type_name, **parameters), labelled("k", "a", "b", None)) == expected


def test_prefix_affinity():
    a, _ = endpoints = [make_endpoint(), make_endpoint()]

    def after_booking(**parameters):
        filter_ = plugin("prefix-cache-affinity-filter", peakPrefillThroughput=1000, **parameters)
        book(tokens(256), a, filter_.prefixes, filter_.load)  # 256 ms of work.
        return filter_

    assert kept(after_booking(), endpoints, tokens(320)) == [0]  # Four blocks of five.
    assert kept(after_booking(), endpoints, tokens(384)) == [0, 1]
    assert kept(after_booking(maxTTFTPenaltyMs=256), endpoints, tokens(320)) == [0]
    assert kept(after_booking(maxTTFTPenaltyMs=255), endpoints, tokens(320)) == [0, 1]
    assert kept(after_booking(explorationProbability=1), endpoints, tokens(320)) == [0, 1]


def test_utilization_filter():
    endpoints = [
        make_endpoint(in_flight=n, metrics=epp.ServerMetrics(waiting=n, running=n, kv_cache_usage=n / 10))
        for n in (1, 2, 3)
    ]
    limits = {"active-requests": 2, "running-requests": 2, "waiting-queue": 2, "kv-cache-utilization": 0.2}
    for metric, limit in limits.items():
        assert kept(plugin("utilization-filter", conditions=[{"metric": metric, "maxValue": limit}]), endpoints) == [
            0,
            1,
        ]
    both = [{"metric": "waiting-queue", "maxValue": 9}, {"metric": "active-requests", "maxValue": 0}]
    assert kept(plugin("utilization-filter", conditions=both), endpoints) == []
    assert kept(plugin("utilization-filter", conditions=both, fallbackOnEmpty=True), endpoints) == [0, 1, 2]


def test_the_testing_filter_selects_only_within_the_pool():
    endpoints = [make_endpoint() for _ in range(3)]
    wanted = f"{endpoints[0].host}, {endpoints[2].address},{endpoints[1].host}:1,127.9.9.9"
    request = make_request(headers={"test-epp-endpoint-selection": wanted})
    assert kept(plugin("header-based-testing-filter"), endpoints, request) == [0, 2]


@pytest.mark.parametrize(
    ("type_name", "scores", "shares"),
    [
        ("max-score-picker", [1, 3, 3], [0, 0.5, 0.5]),
        ("random-picker", [0, 0, 9], [1 / 3] * 3),
        ("round-robin-picker", [0, 0, 9], [1 / 3] * 3),
        ("weighted-random-picker", [0, 1e-9, 3e-9], [0, 0.25, 0.75]),
        ("weighted-random-picker", [0, 0, 0], [1 / 3] * 3),
    ],
)
@pytest.mark.parametrize("most", [0, 2])
def test_pickers(type_name, scores, shares, most):
    picker, endpoints, request = plugin(type_name, maxNumOfEndpoints=most), labelled("k", *"abc"), make_request()
    picks = [picker.pick(request, endpoints, scores) for _ in range(1500)]
    assert {len(set(each)) for each in picks} == {max(1, most)}
    firsts = Counter(each[0] for each in picks)
    assert [firsts[endpoint] / 1500 for endpoint in endpoints] == approx(shares, abs=0.04)
