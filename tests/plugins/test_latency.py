"""llm-d's latency types, on forecasts that each endpoint's labels dictate."""

import json

import pytest

import epp
from epp.experimental import Forecast, Forecaster, Speed
from epp.state.objectives import Objectives
from epp.testing import make_endpoint
from tests.harness.inprocess import make_director, route
from tests.harness.telemetry import Page

BUSY = epp.ServerMetrics(waiting=0, running=3, kv_cache_usage=0.5)
SPEED = Speed(
    step_seconds=1, prefill_token_seconds=1, attention_pair_seconds=0, context_token_seconds=0, relative=1, kv_tokens=1
)


class Dictated(Forecaster):
    def forecast(self, request, endpoints):
        return [Forecast(*json.loads(e.labels.get("ms", "[0, 0]"))) for e in endpoints]

    def speed(self, endpoint):
        return SPEED if "ms" in endpoint.labels else None


@pytest.fixture(autouse=True)
def importable_plugin(monkeypatch):
    monkeypatch.setattr("tests.harness.inprocess.Dictated", Dictated, raising=False)


def pod(ttft_ms, tpot_ms, in_flight=1, metrics=BUSY, **labels):
    return make_endpoint(
        labels={"ms": json.dumps([ttft_ms / 1000, tpot_ms / 1000]), **labels}, in_flight=in_flight, metrics=metrics
    )


class Rig:
    def __init__(self, endpoints, kind, parameters=None, **producer):
        plugins = [
            {"type": "tests.harness.inprocess:Dictated"},
            {"type": "predicted-latency-producer", "parameters": {"streamingMode": True, **producer}},
            {"type": kind, "name": "it", "parameters": parameters or {}},
        ]
        self.endpoints, self.time, objectives = endpoints, 0.0, Objectives()
        objectives.priorities = {"batch": -1}
        self.director = make_director(json.dumps({"plugins": plugins}), endpoints, objectives, now=lambda: self.time)
        self.plugin = next(plugin for plugin in self.director.plugins.all if plugin.name == "it")

    def headers(self, ttft=None, tpot=None, objective=""):
        targets = {"x-llm-d-slo-ttft-ms": ttft, "x-slo-tpot-ms": tpot, "x-llm-d-inference-objective": objective}
        return {":method": "POST", ":path": "/v1/completions"} | {k: str(v) for k, v in targets.items() if v}

    def request(self, *targets, body=None, **more):
        exchange = self.director.open(self.headers(*targets, **more))
        self.director.read(exchange, json.dumps(body or {"model": "m", "prompt": "hello"}).encode())
        return exchange.request

    def scores(self, *targets, **more):
        return self.plugin.score(self.request(*targets, **more), self.endpoints)

    def kept(self, *targets, **more):
        return [self.endpoints.index(e) for e in self.plugin.filter(self.request(*targets, **more), self.endpoints)]


# Targets of 1,000 and 50 ms. The headrooms are (900, 30), (585, 10) and (100, 40), so the second is 0.8 * 485 / 800.
MEETING = [(100, 20), (415, 40), (900, 10), (1200, 10)]


@pytest.mark.parametrize(
    ("pods", "parameters", "scores"),
    [
        (MEETING, {}, [0.07, 0.52, 0.81, 0]),
        (MEETING, {"headroomSelectionStrategy": "most"}, [0.94, 0.49, 0.21, 0]),
        (MEETING, {"ttftWeight": 0, "tpotWeight": 3}, [0.34, 1, 0.01, 0]),
        ([(100, 20), (100, 40)], {}, [0.01, 1]),  # A flat figure gives up its weight.
        ([(100, 20), (100, 20)], {}, [0.51, 0.51]),
        ([(100, 60), (5000, 90, 0)], {}, [0, 0.51]),  # None meets them, so an idle one.
        ([(100, 60), (100, 90), (1001, 10)], {"headroomSelectionStrategy": "most"}, [1, 0.01, 0]),
        ([(1001, 51), (9000, 10)], {}, [0, 0.51]),
    ],
)
def test_the_scorer_ranks_the_best_group_by_headroom(pods, parameters, scores):
    assert Rig([pod(*each) for each in pods], "latency-scorer", parameters).scores(1000, 50) == scores


@pytest.mark.parametrize("target", [None, "soon", "-5", "nan", "inf"])
def test_with_no_targets_the_lowest_prediction_wins(target):
    assert Rig([pod(300, 20), pod(100, 20), pod(215, 20)], "latency-scorer").scores(target) == [0.01, 1, 0.43]


def test_without_streaming_the_target_is_for_the_whole_answer():
    rig = Rig([pod(100, 50), pod(400, 10)], "slo-headroom-tier-filter", {"epsilonExploreNeg": 0}, streamingMode=False)
    short, long = ({"model": "m", "prompt": "", "max_tokens": tokens} for tokens in (3, 21))
    assert (rig.kept(300, 1, body=short), rig.kept(700, 1, body=long)) == ([0], [1])


def test_with_no_predictions_the_score_is_a_mean_of_cache_queue_and_prefix():
    pages = [epp.ServerMetrics(waiting=4, kv_cache_usage=0.2), epp.ServerMetrics(waiting=1, kv_cache_usage=0.9)]
    assert Rig([make_endpoint(metrics=page) for page in pages], "latency-scorer").scores() == [0.27, 0.28]
    rig = Rig(
        [pod(1, 1, metrics=page) for page in pages], "latency-scorer", {"compositeKVWeight": 8}, predictInProduce=False
    )
    assert rig.scores() == [0.64, 0.15]


@pytest.mark.parametrize(
    ("epsilon", "targets", "producer", "kept"),
    [
        (0, (1000, 50), {}, [0, 1, 2]),
        (1, (1000, 50), {}, [3]),
        (0, (10, 50), {}, [0, 1, 2, 3]),
        (0, (1000, 50), {"sloBufferFactor": 0.5}, [0, 2]),
    ],
)
def test_the_tier_filter_keeps_those_with_headroom(epsilon, targets, producer, kept):
    rig = Rig([pod(*each) for each in MEETING], "slo-headroom-tier-filter", {"epsilonExploreNeg": epsilon}, **producer)
    assert rig.kept(*targets) == kept


def test_the_strictest_running_request_sets_a_pods_target_until_it_ends():
    rig = Rig([pod(100, 20), pod(100, 40)], "slo-headroom-tier-filter", {"epsilonExploreNeg": 0})
    strict = route(rig.director, headers=rig.headers(1000, 25))
    rig.endpoints[0].labels = pod(100, 30).labels
    assert rig.kept(1000, 50) == [1]
    rig.director.close(strict)
    assert rig.kept(1000, 50) == [0, 1]


def test_the_time_per_token_does_not_count_on_a_prefill_pod():
    pods = [pod(100, 90, role="prefill"), pod(100, 90, role="decode")]
    assert Rig(pods, "slo-headroom-tier-filter", {"epsilonExploreNeg": 0}, endpointRoleLabel="role").kept(200, 50) == [
        0
    ]


@pytest.mark.parametrize(
    ("endpoint", "targets", "admitted"),
    [
        (pod(500, 20), (400, 50, "batch"), False),
        (pod(500, 20), (600, 10, "batch"), False),
        (pod(500, 20), (600, 50, "batch"), True),
        (pod(500, 20), (600, None, "batch"), True),
        (pod(500, 20), (None, None, "batch"), True),
        (pod(500, 20), (400, 50), True),
        (pod(500, 20, metrics=epp.ServerMetrics(running=0, kv_cache_usage=0.5)), (400, 50, "batch"), True),
        (pod(500, 20, metrics=epp.ServerMetrics(running=3, kv_cache_usage=0.01)), (400, 50, "batch"), True),
        (make_endpoint(metrics=BUSY), (400, 50, "batch"), True),
    ],
)
def test_the_admitter_refuses_only_a_sheddable_request_that_would_miss(endpoint, targets, admitted):
    rig = Rig([endpoint], "latency-slo-admitter")
    assert rig.plugin.admit(rig.request(*targets), [endpoint]) == admitted


@pytest.mark.parametrize(("holders_ttft", "kept"), [(5000, [0]), (5200, [0, 1])])
def test_affinity_gives_way_by_predicted_first_tokens(holders_ttft, kept):
    parameters = {"ttftSource": "latencyPredictor", "maxTTFTPenaltyMs": 5000}
    rig = Rig([pod(holders_ttft, 10), pod(100, 10)], "prefix-cache-affinity-filter", parameters)
    body = {"model": "m", "prompt": "word " * 500}
    rig.director.pool.replace(rig.endpoints[:1])
    route(rig.director, body)
    rig.director.pool.replace(rig.endpoints)
    assert rig.kept(body=body) == kept


def test_predictions_and_misses_are_published():
    rig = Rig([pod(250, 20)], "latency-scorer")
    exchange, responses = route(rig.director, headers=rig.headers(1000, 50)), rig.director.responses
    responses.headers(exchange, {":status": "200", "content-type": "text/event-stream"})
    for rig.time, event in ((0.5, b"{}"), (1.5, b'{"usage": {"completion_tokens": 11}}')):
        responses.chunk(exchange, b"data: %b\n\n" % event, False)
    rig.director.close(exchange)
    page = Page.of(rig.director.context.metrics)
    for family in ("llm_d_epp_", "inference_objective_"):
        assert [page(f"{family}request_predicted_{each}_seconds_sum") for each in ("ttft", "tpot")] == [0.25, 0.02]
        assert [page(f"{family}request_slo_violation_total", type=each) for each in ("ttft", "tpot")] == [0, 1]
        assert page(f"{family}inference_request_metric", type="tpot") == 0.1
        assert page(f"{family}request_ttft_prediction_duration_seconds_count") == 1
