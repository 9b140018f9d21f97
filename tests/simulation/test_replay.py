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
from epp.simulation.capacity import find_capacity
from epp.simulation.engine import ENGINES, EngineSpec
from epp.simulation.replay import replay
from epp.simulation.scenario import Scenario, Slo
from epp.simulation.workloads import SYNTHETIC, Arrival, Synthetic
from tests.harness.tools import ROOT

SPEC = ENGINES["qwen3-32b"]
seen = []


class Watcher(epp.Scorer, epp.ResponseComplete):
    def score(self, request, endpoints):
        seen.append(("scrape age", self.context.now() - endpoints[0].scraped_at))
        seen.append(("pages", [(e.scraped_at, e.metrics, e.booked_since_scrape) for e in endpoints]))
        seen.append(("in flight", sum(e.in_flight for e in endpoints)))
        seen.append(("headers", request.headers))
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


@pytest.mark.parametrize("options", [{}, {"scrape_interval": 0.05}, {"replicas": 2}])
def test_putting_off_scrapes_changes_no_page_that_a_decision_sees(monkeypatch, options):
    workload, pods = (
        Synthetic(per_second=1.5, own_tokens=8000, output_tokens=200),
        [replace(SPEC, kv_tokens=50_000)] * 3,
    )

    def pages():
        replay(scenario(workload, 60, pods=pods, **options), with_plugin(Watcher))
        return observed("pages")

    put_off = pages()
    monkeypatch.setattr(replaying, "_LONGEST_UNSCRAPED", 0)
    assert pages() == put_off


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


def turn(session, pause=0.0, blocks=(), **more):
    return Arrival(0, 2048, 10, blocks, session, pause, **{"timed": False, **more})


def test_a_turn_is_sent_its_pause_after_the_answer_before_it():
    arrivals = [turn("a", timed=True), turn("a", 5), turn("a", 0.5), turn("b", 9, timed=True)._replace(at=2)]
    first, other, second, third = replay(scenario(arrivals=arrivals), named_config("default")).served
    assert (other.arrived_at, second.arrived_at - first.ended_at) == pytest.approx((2, 5))
    assert third.arrived_at - second.ended_at == pytest.approx(0.5)


def test_users_bound_the_requests_in_flight():
    outcome = replay(scenario(SYNTHETIC["no-prefix"], 40, users=3), with_plugin(Watcher))
    assert (len(outcome.served), max(observed("in flight"))) == (40, 2)


def test_a_session_played_again_keeps_only_the_blocks_that_sessions_share():
    arrivals = [turn("a", 0, [0, 1, 2, 3]), turn("a", 1, [0, 1, 2, 3]), turn("b", 0, [0, 4, 5, 6])]
    outcome = replay(scenario(arrivals=arrivals, users=1, limit=6, pods=[SPEC]), named_config("default"))
    assert [request.cached_tokens for request in outcome.served] == [0, 2047, 512, 512, 2047, 512]


@pytest.mark.parametrize("parameters", ["{}", "{strategy: session_id}"])
def test_session_affinity_keeps_a_session_on_its_pod(parameters):
    config = load.load_text(f"plugins: [{{type: session-affinity-filter, parameters: {parameters}}}]")
    outcome = replay(scenario(SYNTHETIC["agents"], 200, users=3, limit=90), config)
    homes = {(request.arrival.session, request.pod) for request in outcome.served}
    assert len(homes) == len(dict(homes)) > 2
    assert not outcome.not_modelled


def test_a_split_request_is_prefilled_on_one_pod_and_fetched_by_another():
    config = load.load_file(ROOT / "config/prefill-decode.yaml")
    arrivals = [Arrival(0, 100, 1000), Arrival(1, 8000, 1)]
    outcome = replay(scenario(arrivals=arrivals, pods=[SPEC] * 2, prefill_pods=1), config)
    split, local = outcome.served
    assert (split.pod, local.pod, outcome.not_modelled) == (1, 1, [])
    prefill, transfer, step = 0.013 + 8000 * 63e-6, 0.01 + 8000 * 5e-6, 0.0132
    assert prefill + transfer + 0.013 < split.ttft < prefill + transfer + 2 * step
    assert local.tpot < step  # The prefill did not stall it.


def test_priorities_and_tenants_reach_flow_control():
    config = load.load_text(
        """
featureGates: [flowControl]
plugins: [{type: concurrency-detector, parameters: {maxConcurrency: 1}}, {type: round-robin-fairness-policy}]
flowControl:
  saturationDetector: {pluginRef: concurrency-detector}
  defaultPriorityBand: {fairnessPolicyRef: round-robin-fairness-policy}
"""
    )
    senders = [(0, "a"), (-1, "low"), (0, "a"), (0, "a"), (0, "b"), (5, "high")]
    arrivals = [Arrival(n / 100, 100, 50, priority=each[0], tenant=each[1]) for n, each in enumerate(senders)]
    outcome = replay(scenario(arrivals=arrivals, pods=[SPEC]), config)
    assert [request.arrival.tenant for request in outcome.served] == ["a", "high", "a", "b", "a", "low"]


def test_the_slo_reaches_the_policy_and_judges_each_request():
    arrivals = [Arrival(0, 1000, 10), Arrival(5, 8000, 10), Arrival(10, 100_000, 10), Arrival(30, 400_000, 1)]
    slo = Slo(ttft=0.1, ttft_per_token=70e-6, tpot=0.015)
    outcome = replay(scenario(arrivals=arrivals, slo=slo), with_plugin(Watcher))
    assert [headers["x-llm-d-slo-ttft-ms"] for headers in observed("headers")] == ["100", "560", "7000", "28000"]
    assert {headers["x-llm-d-slo-tpot-ms"] for headers in observed("headers")} == {"15"}
    figures = [outcome.summary()[name] for name in ("slo_met", "throughput", "goodput", "tpot_p99")]
    assert figures == pytest.approx([2 / 4, 3 / 30, 2 / 30, 0.013 + 100_005 * 50e-9], abs=1e-6)


def test_a_cap_refuses_what_every_pod_is_too_full_for():
    arrivals = [Arrival(n / 1000, 100, 100) for n in range(10)]
    outcome = replay(scenario(arrivals=arrivals, pods=[SPEC] * 2), named_config("cap-3"))
    assert (Counter(request.pod for request in outcome.served), outcome.refused) == ({0: 3, 1: 3}, 4)


def test_replicas_know_each_others_prompts_only_with_shared_state():
    arrivals = [Arrival(n, 2048, 1, range(n // 2 * 4, n // 2 * 4 + 4)) for n in range(60)]
    config = load.load_text("plugins: [{type: prefix-cache-scorer}]")
    shared, apart = (
        replay(scenario(arrivals=arrivals, replicas=3, shared_state=state), config).summary()["cache_hit_rate"]
        for state in (True, False)
    )
    assert shared == pytest.approx(0.5, abs=1e-3) and apart < 0.35


@pytest.mark.parametrize(
    ("policy", "own_tokens", "follows_the_cache"),
    [("lmetric", 4000, True), ("lmetric", 4200, False), ("dynamo", 40_000, True)],
)
def test_a_rival_weighs_a_cached_prefix_against_load(policy, own_tokens, follows_the_cache):
    """LMetric: own * 2 against (4096 + own) * 1. Dynamo counts the shared blocks once, so it always stays."""
    arrivals = [Arrival(0, 4096, 1000, range(8)), Arrival(2, 4096 + own_tokens, 1, range(8))]
    second, first = replay(scenario(arrivals=arrivals, pods=[SPEC] * 2), named_config(policy)).served
    assert (first.pod == second.pod) == follows_the_cache


@pytest.mark.parametrize(("held_tokens", "follows_the_cache"), [(8000, True), (8400, False)])
def test_dynamo_leaves_a_cached_prefix_for_a_pod_that_holds_less(held_tokens, follows_the_cache):
    """Staying costs all that the first prompt holds. Leaving costs the prefix twice, to prefill and to hold: 8,192."""
    arrivals = [Arrival(0, held_tokens, 1000, range(8)), Arrival(2, 5000, 1, range(8))]
    second, first = replay(scenario(arrivals=arrivals, pods=[SPEC] * 2), named_config("dynamo")).served
    assert (first.pod == second.pod) == follows_the_cache


@pytest.mark.parametrize("speed", [0.02, 1, 50])
def test_the_capacity_of_one_slot_is_one_request_for_each_service_time(speed):
    """With even arrivals nothing waits up to 1 / 0.1 s, and the 90th of 100 waits 0.1 s at 1.011 times that."""
    spec = EngineSpec(step_seconds=0.1, prefill_token_seconds=0, kv_tokens=10_000, max_running=1)
    even = scenario(arrivals=[Arrival(n / speed, 10, 1) for n in range(100)], pods=[spec], slo=Slo(ttft=0.2))
    assert 10.11 / 1.02 < find_capacity(even, named_config("round-robin")).requests_a_second < 10.12


def test_capacity_in_users_and_its_two_ends():
    spec = EngineSpec(step_seconds=0.1, prefill_token_seconds=0, kv_tokens=10_000, max_running=1)

    def users(ttft):
        closed = scenario(arrivals=[Arrival(0, 10, 1)] * 80, users=2, pods=[spec], slo=Slo(ttft=ttft))
        found = find_capacity(closed, named_config("round-robin"))
        return found.load, found.is_bounded

    assert [users(0.75), users(0.05), users(100)] == [(7, True), (0, True), (80, False)]


def test_an_evicted_request_frees_its_pod_and_counts_as_refused():
    config = load.load_text(
        """
featureGates: [flowControl]
plugins: [{type: concurrency-detector, parameters: {maxConcurrency: 1}}]
flowControl: {saturationDetector: {pluginRef: concurrency-detector}, enableEviction: true}
"""
    )
    arrivals = [Arrival(0, 100, 9000, priority=-1), Arrival(1, 100, 1)]
    outcome = replay(scenario(arrivals=arrivals, pods=[replace(SPEC, max_running=1)]), config)
    assert outcome.refusals == arrivals[:1] and outcome.served[0].ttft < 0.05


def test_the_latency_scorer_finds_the_fast_pod_once_the_model_has_measured_it():
    workload = Synthetic(per_second=2, own_tokens=1000, output_tokens=100)
    uneven = scenario(workload, 150, pods=[SPEC, SPEC.at_speed(0.3)])
    predicting, blind = (
        replay(uneven, load.load_text(f"plugins: [{{type: latency-scorer}}, {producer}]"))
        for producer in ("", "{type: predicted-latency-producer, parameters: {predictInProduce: false}}")
    )
    assert not predicting.plugin_errors
    assert predicting.summary()["e2e_mean"] < 0.8 * blind.summary()["e2e_mean"]


def test_tenants_share_by_tokens_where_taking_turns_would_favour_large_requests():
    senders = enumerate([("large", 4000), *[("small", 1000)] * 3] * 20)
    arrivals = [Arrival(n / 1000, tokens, 1, tenant=tenant) for n, (tenant, tokens) in senders]

    def token_ratio(policy):
        config = load.load_text(
            f"""
featureGates: [flowControl]
plugins: [{{type: concurrency-detector, parameters: {{maxConcurrency: 1}}}}, {{type: {policy}}}]
flowControl:
  saturationDetector: {{pluginRef: concurrency-detector}}
  defaultPriorityBand: {{fairnessPolicyRef: {policy}}}
"""
        )
        tokens = Counter()
        for request in replay(scenario(arrivals=arrivals, pods=[SPEC]), config).served[:40]:
            tokens[request.arrival.tenant] += request.arrival.prompt_tokens
        return tokens["large"] / tokens["small"]

    assert token_ratio("round-robin-fairness-policy") == 4
    assert token_ratio("program-aware-fairness") == pytest.approx(1, abs=0.15)
