import asyncio
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

import epp
from epp.config import load
from epp.experimental import Preparer
from epp.simulation import replay as replaying
from epp.simulation.baselines import BASELINES, named_config
from epp.simulation.engine import ENGINES
from epp.simulation.replay import Scenario, replay
from epp.simulation.workloads import SYNTHETIC, Arrival, Synthetic

SPEC = ENGINES["qwen3-32b"]
seen = []


class Watcher(epp.Scorer, epp.ResponseComplete):
    def score(self, request, endpoints):
        seen.append(("scrape age", self.context.now() - endpoints[0].scraped_at))
        return [0] * len(endpoints)

    def on_complete(self, request, response):
        seen.append(("response", response))


class Caller(Preparer):
    async def prepare(self, request):
        await asyncio.open_connection("127.0.0.1", 9)


def scenario(workload=SYNTHETIC["no-prefix"], count=100, **more):
    return Scenario(**{"arrivals": workload.generate(count, Random(0)), "pods": [SPEC] * 8, **more})


def with_plugin(kind):
    seen.clear()
    return load.load_text(f"plugins: [{{type: '{__name__}:{kind.__name__}'}}]")


def observed(what):
    return [value for name, value in seen if name == what]


def test_the_same_seed_gives_the_same_result_and_another_does_not():
    first, again, other = (replay(scenario(seed=seed), named_config("default")) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("bodies", [True, False])
def test_plugins_see_what_a_real_picker_would(bodies):
    outcome = replay(scenario(count=20, response_bodies=bodies), with_plugin(Watcher))
    assert 0.05 < max(observed("scrape age")) <= 0.5
    for response, served in zip(observed("response"), outcome.served, strict=True):
        assert (response.headers_at, response.ended_at) == (served.arrived_at, served.ended_at)
        assert response.first_chunk_at == (served.first_token_at if bodies else None)
        assert (response.usage and response.usage.prompt_tokens) == (2000 if bodies else None)


def test_a_chosen_scrape_interval_holds_for_quiet_pods_too():
    replay(scenario(count=20, scrape_interval=0.05), with_plugin(Watcher))
    assert 0.02 < max(observed("scrape age")) <= 0.05


def test_leaving_out_the_scrapes_that_no_decision_sees_changes_nothing(monkeypatch):
    sparse = scenario(Synthetic(per_second=3, own_tokens=8000, output_tokens=200), pods=[SPEC] * 3)
    skipping = replay(sparse, named_config("llm-d-chart"))
    monkeypatch.setattr(replaying, "_LONGEST_UNSCRAPED", 0)
    assert replay(sparse, named_config("llm-d-chart")).summary() == pytest.approx(skipping.summary())


def test_requests_wait_in_the_flow_control_queue_and_expire_there():
    config = load.load_text(
        """
featureGates: [flowControl]
plugins: [{type: concurrency-detector, parameters: {maxConcurrency: 2}}, {type: marginal-cost-scorer}]
flowControl: {saturationDetector: {pluginRef: concurrency-detector}, defaultRequestTTL: 10s}
"""
    )
    outcome = replay(scenario(count=40, pods=[SPEC] * 2), config)
    waits = [request.routed_at - request.arrived_at for request in outcome.served]
    assert 2 < max(waits) <= 10
    assert outcome.refused == 40 - len(outcome.served) > 0
    assert outcome.summary()["ttft_p99"] > max(waits)


def test_requests_that_cannot_be_served_are_counted_as_refused():
    arrivals = [Arrival(0, 400_000, 1), Arrival(1, 2**31 - 1, 1), Arrival(1e7, 0, 0)]
    outcome = replay(scenario(arrivals=arrivals), named_config("default"))
    assert (outcome.refused, len(outcome.served)) == (2, 1)


def test_a_plugin_has_no_network():
    outcome = replay(scenario(count=5), with_plugin(Caller))
    assert (outcome.plugin_errors, len(outcome.served)) == (5, 5)


def test_a_hot_prefix_is_spread_where_the_affinity_baselines_pile_it_up():
    hot = scenario(SYNTHETIC["hot-prefix"], 300)
    e2e = {name: replay(hot, named_config(name)).summary()["e2e_mean"] for name in ("default", *BASELINES)}
    assert e2e["default"] <= 1.02 * e2e["least-requests"]
    assert min(e2e["llm-d-chart"], e2e["llm-d-sticky"]) > 2 * e2e["default"]


def test_prefixes_are_kept_apart_when_memory_is_short():
    workload = Synthetic(per_second=4, prefixes=20, prefix_tokens=6144, own_tokens=300, output_tokens=300)
    tight = scenario(workload, 400, pods=[replace(SPEC, kv_tokens=50_000)] * 4)
    default, least = (replay(tight, named_config(name)).summary() for name in ("default", "least-requests"))
    assert default["cache_hit_rate"] > 0.75 > 0.5 > least["cache_hit_rate"]
    assert default["e2e_mean"] < 0.8 * least["e2e_mean"]


@pytest.mark.parametrize("options", [{}, {"response_bodies": False}, {"response_bodies": False, "scrape_interval": 1}])
def test_a_slow_pod_is_learned_from_its_counters(options):
    workload = Synthetic(per_second=3, own_tokens=1000, output_tokens=100)
    uneven = scenario(workload, 300, pods=[SPEC, SPEC.at_speed(0.5)], **options)
    default, least = (replay(uneven, named_config(name)) for name in ("default", "least-requests"))
    assert Counter(request.pod for request in default.served)[1] < 60
    assert default.summary()["e2e_mean"] < 0.9 * least.summary()["e2e_mean"]
