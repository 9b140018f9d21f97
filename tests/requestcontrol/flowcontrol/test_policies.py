"""Eviction, fairness by tokens and the ceiling policies, with worked numbers."""

import asyncio

import pytest

import epp
from epp.api.errors import SetupError
from epp.plugins.flow.ceilings import PriorityHoldback, SoftReflectiveCeiling
from epp.testing import make_plugin
from tests.harness.flow_control import Rig, in_virtual_time, settle

FLOW = "llm_d_epp_flow_control_"


def slots(count):
    return {"type": "concurrency-detector", "parameters": {"maxConcurrency": count}}


@in_virtual_time
async def test_the_lowest_priority_is_evicted_first_and_then_the_newest():
    rig = Rig(detector=slots(4), enableEviction=True)
    for name, priority in (("lowest", -5), ("older", -1), ("newer", -1), ("normal", 0)):
        await rig.send(name, priority=priority)
    await rig.send("peer", priority=-5)
    assert rig.evicted == []
    await rig.send("a", "b", "c", "d", priority=9)
    assert (rig.evicted, rig.page()(f"{FLOW}pending_reclaim")) == (["lowest"], 0.25)
    await asyncio.sleep(1)
    assert (rig.evicted, rig.running()) == (["lowest", "newer", "older"], ["normal", "a", "b", "c"])
    page = rig.page()
    assert page(f"{FLOW}revocations_issued_total", priority="9") == 3
    assert page(f"{FLOW}revocations_total", outcome="confirmed") == page(f"{FLOW}revocation_confirmation_seconds_count")
    assert page(f"{FLOW}pending_reclaim") == 0


@pytest.mark.parametrize(("cache_usage", "victims"), [(0.84, 1), (0.92, 2), (1.0, 2)])
@in_virtual_time
async def test_evictions_match_the_excess_and_then_wait_for_new_metrics(cache_usage, victims):
    """Saturation is 1.05, 1.15 or 1.25, and each of ten requests is taken to free a tenth of it."""
    rig = Rig(detector={"type": "utilization-detector", "parameters": {"queueDepthThreshold": 99}}, enableEviction=True)
    await rig.send(*"abcdefghij", priority=-1)
    rig.pool.record_metrics(rig.pool.endpoints[0], epp.ServerMetrics(waiting=0, kv_cache_usage=cache_usage), 0)
    await rig.send("urgent")
    await asyncio.sleep(2.2)
    assert (len(rig.evicted), rig.page()(f"{FLOW}reclaim_target")) == (victims, pytest.approx(cache_usage / 0.8 - 1))
    await asyncio.sleep(0.2)
    assert len(rig.evicted) > victims


@pytest.mark.parametrize("enabled", [False, True])
@in_virtual_time
async def test_only_the_field_turns_eviction_on_and_a_finished_request_is_no_victim(enabled):
    named = [{"type": "sheddable-eviction-filter"}, {"type": "priority-then-time-eviction-order-policy"}]
    rig = Rig(detector=slots(2), plugins=named, enableEviction=enabled)
    await rig.send("running", "finished", priority=-1)
    await rig.finish("finished")
    await rig.send("a", "b")
    assert rig.evicted == ["running"] * enabled


def by_tokens(**parameters):
    plugins = [{"type": "program-aware-fairness", "parameters": parameters}]
    return Rig(
        plugins=plugins, defaultRequestTTL="0s", defaultPriorityBand={"fairnessPolicyRef": "program-aware-fairness"}
    )


async def serve(rig, name, prompt_tokens, output_tokens):
    await rig.send(name)
    rig.exchanges[name].response.usage = epp.Usage(prompt_tokens=prompt_tokens, output_tokens=output_tokens)
    await rig.finish(name)


@pytest.mark.parametrize(("b_tokens", "first"), [(1240, "b1"), (1260, "c1")])
@in_virtual_time
async def test_few_tokens_and_a_long_wait_are_weighed_four_to_one(b_tokens, first):
    """c has the least service and wait, and scores 0.8. b has the longest wait: 0.8 * (1 - 0.24 or 0.26) + 0.2."""
    rig = by_tokens(lasHalfLifeSeconds=0)
    for name, usage in (("a0", (1000, 500)), ("b0", (b_tokens, 0)), ("c0", (0, 500))):
        await serve(rig, name, *usage)
    for name in ("x", "b1", "a1", "c1"):
        await rig.send(name)
    await rig.finish("x")
    assert rig.running() == [first]


@in_virtual_time
async def test_charges_halve_and_idle_tenants_are_forgotten():
    rig, name = by_tokens(evictionTtlSeconds=200), "llm_d_epp_program_aware_"
    await serve(rig, "a0", 600, 100)
    await rig.send("b0", "c0")
    await asyncio.sleep(120)
    await rig.finish("b0")
    page = rig.page()
    assert page(f"{name}attained_service_tokens", program_id="a") == pytest.approx(200, rel=1e-3)
    assert page(f"{name}avg_wait_time_milliseconds", program_id="c") == pytest.approx(120_000, rel=1e-3)
    assert page(f"{name}jains_fairness_index") == pytest.approx(1 / 3)
    await asyncio.sleep(300)
    await rig.finish("c0")
    await rig.send("d0")
    assert {each.labels["program_id"] for each in rig.page().series(f"{name}attained_service_tokens")} == {"c", "d"}


@pytest.mark.parametrize(("limit", "named"), [(0, set()), (1, {"b"})])
@in_virtual_time
async def test_no_more_programs_are_named_than_the_limit_on_tenant_labels_allows(limit, named):
    rig = by_tokens()
    rig.director.context.metrics.limit_values("tenant", limit)
    await serve(rig, "a0", 1, 1)
    await serve(rig, "b0", 1, 1)
    assert {each.labels["program_id"] for each in rig.page().samples if "program_id" in each.labels} == named


@in_virtual_time
async def test_a_client_that_leaves_before_the_usage_is_charged_an_estimate():
    rig = by_tokens(lasHalfLifeSeconds=0)
    await rig.send("a0", body={"model": "m", "prompt": "word" * 100, "stream": True})
    exchange, responses = rig.exchanges["a0"], rig.director.responses
    responses.headers(exchange, {":status": "200", "content-type": "text/event-stream"})
    for _ in range(7):
        responses.chunk(exchange, b"data: {}\n\n", False)
    rig.director.close(exchange, aborted=True)
    assert rig.page()("llm_d_epp_program_aware_attained_service_tokens") == exchange.request.prompt_tokens + 14 > 110


@pytest.mark.parametrize(("domain", "ceilings"), [("rank", [0.9, 0.7, 0.5]), ("value", [0.9, 0.58, 0.5])])
def test_holdback_ceilings_fall_by_rank_or_by_value(domain, ceilings):
    policy, priorities = (
        make_plugin(PriorityHoldback, {"minCeiling": 0.5, "maxCeiling": 0.9, "domain": domain}),
        [8, 0, -2],
    )
    assert [policy.ceiling_among(each, priorities, 0) for each in priorities] == pytest.approx(ceilings)
    assert policy.ceiling_among(0, [0], 0) == 0.9


@pytest.mark.parametrize("parameters", [{}, {"minCeiling": 0.8, "maxCeiling": 0.8}])
def test_holdback_needs_a_minimum_below_its_maximum(parameters):
    with pytest.raises(SetupError, match="minCeiling"):
        make_plugin(PriorityHoldback, parameters)


@in_virtual_time
async def test_holdback_keeps_room_for_a_priority_that_was_seen_lately():
    plugins = [{"type": "priority-holdback-policy", "parameters": {"minCeiling": 0.5}}]
    rig = Rig(detector=slots(4), plugins=plugins, usageLimitPolicyPluginRef="priority-holdback-policy")
    await rig.send("urgent", priority=5)
    await rig.send("a", "b")
    assert rig.waiting() == ["b"]
    await rig.finish("urgent")
    await asyncio.sleep(601)
    await rig.send("c", "d")
    assert rig.running() == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("saturation", "turns"), [(0.49, [12, 12, 12]), (0.65, [12, 12, 6]), (0.75, [12, 4, 4]), (1, [12, 0, 0])]
)
def test_the_soft_ceiling_opens_a_band_for_a_share_of_its_turns(saturation, turns):
    policy, priorities = make_plugin(SoftReflectiveCeiling), [1, 0, -1]
    assert [sum(policy.ceiling_among(each, priorities, saturation) for _ in range(12)) for each in priorities] == turns


@in_virtual_time
async def test_a_slowed_band_gets_its_turn_with_no_change_in_the_pool():
    name = "soft-reflective-ceiling-policy"
    rig = Rig(detector=slots(10), plugins=[{"type": name}], usageLimitPolicyPluginRef=name)
    await rig.send(*"abcdefghi")
    await rig.send("low", priority=-1)
    await settle()
    assert rig.waiting() == ["low"]
    await asyncio.sleep(0.009)
    assert rig.waiting() == []
