"""Flow control through the real Director, in virtual time."""

import asyncio
import math
import random

import pytest

import epp
from epp.api.limits import Limits
from epp.experimental import FairnessPolicy, OrderingPolicy, UsageLimitPolicy
from epp.requestcontrol.flowcontrol.band import MAX_FLOWS
from epp.requestcontrol.flowcontrol.controller import MAX_UNLISTED_BANDS
from tests.harness.flow_control import LovesPodZero, Rig, in_virtual_time, settle
from tests.harness.inprocess import make_endpoints, open_exchange

ROUND_ROBIN = {"fairnessPolicyRef": "round-robin-fairness-policy"}
FULL = (429, "rejected-saturated", 1)
EXPIRED = (429, "rejected-ttl-expired", 1)
NO_ENDPOINTS = (503, "rejected-no-endpoints", 1)
SHUTTING_DOWN = (503, "rejected-shutting-down", 1)


class Broken(OrderingPolicy, FairnessPolicy, UsageLimitPolicy, epp.PreRequest):
    def ceiling(self, priority):
        return math.nan

    def sort_key(self, item):
        return math.nan

    def next_flow(self, heads):
        return "nobody"

    def pre_request(self, request, result):
        if request.id == "cursed":
            raise KeyError


@pytest.fixture(autouse=True)
def importable_plugins(monkeypatch):
    """Test modules cannot be imported by name, so the configs here find these classes on the harness."""
    for plugin in (LovesPodZero, Broken):
        monkeypatch.setattr(f"tests.harness.inprocess.{plugin.__name__}", plugin, raising=False)


@in_virtual_time
async def test_a_freed_slot_admits_exactly_one_request():
    rig = Rig()
    await rig.send("a1", "a2", "a3")
    assert (rig.running(), rig.waiting()) == (["a1"], ["a2", "a3"])
    await rig.finish("a1")
    assert (rig.running(), rig.waiting()) == (["a2"], ["a3"])


@in_virtual_time
async def test_an_arrival_does_not_take_the_slot_that_was_freed_for_a_waiter():
    rig = Rig()
    await rig.send("a1", "a2")
    rig.director.close(rig.exchanges["a1"])
    assert not rig.director.queue.dispatch_at_once(epp.Request(), pytest.fail)
    await rig.send("a3")
    assert await rig.drain() == "a2 a3"


@in_virtual_time
async def test_higher_priorities_go_first():
    rig = Rig()
    await rig.send("first", "low", priority=-5)
    await rig.send("usual")
    await rig.send("high", priority=7)
    assert await rig.drain() == "first high usual low"


@pytest.mark.parametrize(("band", "order"), [({}, "x a1 a2 a3 b1 b2 c1"), (ROUND_ROBIN, "x a1 b1 c1 a2 b2 a3")])
@in_virtual_time
async def test_fairness(band, order):
    rig = Rig(defaultPriorityBand=band)
    await rig.send("x", "a1", "a2", "a3", "b1", "b2", "c1")
    assert await rig.drain() == order


@in_virtual_time
async def test_slo_deadlines_order_a_band():
    rig = Rig(defaultPriorityBand={"orderingPolicyRef": "slo-deadline-ordering-policy"})
    await rig.send("x", "none")
    await rig.send("nonsense", headers={"x-slo-ttft-ms": "-5"})
    await rig.send("at-5.0", headers={"x-slo-ttft-ms": "5000"})
    await asyncio.sleep(2)
    await rig.send("at-5.5", headers={"x-llm-d-slo-ttft-ms": "3500", "x-slo-ttft-ms": "1"})
    await rig.send("at-2.1", headers={"x-llm-d-slo-ttft-ms": "100"})
    assert await rig.drain() == "x at-2.1 at-5.0 at-5.5 none nonsense"


@pytest.mark.parametrize(("policy", "order"), [("fcfs", "a1 patient hurried"), ("edf", "a1 hurried patient")])
@in_virtual_time
async def test_edf_puts_the_earliest_expiry_first(policy, order):
    band = {"orderingPolicyRef": f"{policy}-ordering-policy"}
    rig = Rig(0, defaultPriorityBand=band, defaultRequestTTL="10s", noEndpointRequestTTL="10m")
    await rig.send("a1", "patient")
    rig.pool.replace(make_endpoints(1))
    await rig.send("hurried")
    assert await rig.drain() == order


@in_virtual_time
async def test_no_pod_passes_its_limit_whatever_the_scorers_prefer():
    rig = Rig(3, {"type": "concurrency-detector", "parameters": {"maxConcurrency": 2}})
    await rig.send("a1", "a2")
    assert [endpoint.in_flight for endpoint in rig.pool.endpoints] == [2, 0, 0]
    await rig.send(*(f"b{n}" for n in range(10)))
    assert [endpoint.in_flight for endpoint in rig.pool.endpoints] == [2, 2, 2]


@in_virtual_time
async def test_the_usage_limit_holds_part_of_the_pool_back():
    limit = {"type": "static-usage-limit-policy", "name": "half", "parameters": {"threshold": 0.5}}
    rig = Rig(4, plugins=[limit], usageLimitPolicyPluginRef="half")
    await rig.send("a1", "a2", "a3")
    assert rig.waiting() == ["a3"]


@in_virtual_time
async def test_a_scrape_or_its_expiry_wakes_the_queue():
    rig = Rig(detector={"type": "utilization-detector"})
    (endpoint,) = rig.pool.endpoints
    rig.pool.record_metrics(endpoint, epp.ServerMetrics(waiting=3), 0)
    await rig.send(*(f"a{n}" for n in range(20)))
    assert len(rig.running()) == 2
    rig.pool.record_metrics(endpoint, epp.ServerMetrics(waiting=0), 0)
    await settle()
    assert len(rig.running()) == 7
    rig.pool.expire_metrics(endpoint)
    await settle()
    assert len(rig.running()) == 20


@in_virtual_time
async def test_the_end_of_a_prefill_wakes_a_queue_that_counts_tokens():
    parameters = {"concurrencyMode": "tokens", "maxTokenConcurrency": 50}
    rig = Rig(detector={"type": "concurrency-detector", "parameters": parameters})
    await rig.send("a1", "a2", body={"model": "m", "prompt": [7] * 50})
    assert rig.waiting() == ["a2"]
    rig.director.responses.headers(rig.exchanges["a1"], {":status": "200"}, bodies_on=False)
    await settle()
    assert rig.running() == ["a1", "a2"]


@in_virtual_time
async def test_nothing_runs_while_requests_wait():
    rig = Rig(defaultRequestTTL="0s")
    await rig.send("a1", "a2")
    await asyncio.sleep(86_400)
    assert rig.waiting() == ["a2"]
    assert rig.page()("llm_d_epp_flow_control_dispatch_cycle_duration_seconds_count") == 0


@in_virtual_time
async def test_a_request_expires_after_a_minute_by_default():
    rig = Rig()
    await rig.send("a1", "a2")
    await asyncio.sleep(59.9)
    assert not rig.refused()
    await asyncio.sleep(0.2)
    assert rig.refused() == {"a2": EXPIRED}
    waited = rig.page()("inference_extension_flow_control_request_queue_duration_seconds_sum", outcome="EvictedTTL")
    assert waited == pytest.approx(60)


@in_virtual_time
async def test_an_empty_pool_queues_until_it_scales_up():
    rig = Rig(0, {"type": "utilization-detector"}, maxRequests=90)
    await rig.send("early")
    await asyncio.sleep(61)
    await rig.send(*(f"a{n}" for n in range(91)))
    assert rig.refused() == {"early": NO_ENDPOINTS, "a90": NO_ENDPOINTS}
    rig.pool.replace(make_endpoints(1))
    await settle()
    assert rig.outcomes() == {"EvictedNoEndpoints": 1, "RejectedNoEndpoints": 1, "Dispatched": 90}


@in_virtual_time
async def test_a_cold_start_does_not_use_up_the_ordinary_ttl():
    rig = Rig(0, defaultRequestTTL="10s", noEndpointRequestTTL="5m")
    await rig.send("a1", "a2")
    await asyncio.sleep(200)
    rig.pool.replace(make_endpoints(1))
    await asyncio.sleep(9)
    assert (rig.running(), rig.waiting()) == (["a1"], ["a2"])
    await asyncio.sleep(2)
    assert rig.refused() == {"a2": EXPIRED}


@pytest.mark.parametrize("limit", [{"maxRequests": 2}, {"maxBytes": "2k"}])
@pytest.mark.parametrize("scope", ["overall", "listed", "default", "negative"])
@in_virtual_time
async def test_limits_count_only_what_waits(scope, limit):
    settings = {
        "overall": limit,
        "listed": {"priorityBands": [{"priority": -1, **limit}]},
        "default": {"defaultPriorityBand": limit},
        "negative": {"defaultNegativePriorityBand": limit},
    }
    rig = Rig(**settings[scope])
    await rig.send("large", priority=-1, size=5000)
    await rig.send("a1", "a2", "b1", priority=-1, size=1000)
    assert rig.refused() == {"b1": FULL}
    assert rig.page()("inference_extension_flow_control_queue_bytes", fairness_id="a", priority="-1") == 2000


@in_virtual_time
async def test_by_default_the_queue_holds_half_of_the_buffered_size():
    rig = Rig(limits=Limits(buffered_bytes=4000))
    await rig.send("x", "a1", "a2", "a3", size=1000)
    assert rig.refused() == {"a3": FULL}
    page = rig.page()
    assert page("llm_d_epp_flow_control_capacity_utilization_requests", priority="0") == 2 / 5000
    assert page("llm_d_epp_flow_control_capacity_utilization_bytes", priority="0") == 2000 / 1e9
    arrivals = "inference_extension_flow_control_request_enqueue_duration_seconds_count"
    assert (page(arrivals) - page(arrivals, outcome="NotYetFinalized"), page(arrivals, outcome="RejectedCapacity")) == (
        1,
        1,
    )


@in_virtual_time
async def test_a_full_queue_gives_way_to_a_higher_priority():
    rig = Rig(maxBytes=3000)
    await rig.send("x", "a1", "a2", "a3", priority=-1, size=1000)
    await rig.send("hopeless", priority=1, size=3001)
    await rig.send("high", priority=1, size=2000)
    await rig.send("lowest", priority=-2)
    assert rig.refused() == dict.fromkeys(["hopeless", "a3", "a2", "lowest"], FULL)
    assert await rig.drain() == "x high a1"


@in_virtual_time
async def test_under_round_robin_one_tenant_cannot_keep_the_band_to_itself():
    rig = Rig(defaultPriorityBand={"maxRequests": 4, **ROUND_ROBIN})
    await rig.send("x", "a1", "a2", "a3", "a4", "b1", "b2", "b3", "a5")
    assert rig.refused() == dict.fromkeys(["a4", "a3", "b3", "a5"], FULL)
    assert await rig.drain() == "x a1 b1 a2 b2"


@in_virtual_time
async def test_a_few_large_requests_do_not_push_out_many_small_ones():
    rig = Rig(defaultPriorityBand={"maxBytes": 2500, **ROUND_ROBIN})
    await rig.send("x", "a1", "a2", "a3", "a4", "a5", size=100)
    await rig.send("b1", "b2", "b3", size=1000)
    await rig.send("a6", size=100)
    assert rig.refused() == {"b3": FULL, "b2": FULL}


@in_virtual_time
async def test_a_client_that_leaves_is_never_dispatched():
    rig = Rig()
    await rig.send("a1", "a2", "a3", "a4")
    await rig.finish("a4")
    assert rig.page()("llm_d_epp_flow_control_queue_size") == 2
    await rig.finish("a1", "a2")  # The dispatcher runs before a2's task hears that it was cancelled.
    assert rig.exchanges["a2"].response is None
    assert await rig.drain() == "a3"
    assert rig.outcomes() == {"Dispatched": 2, "EvictedContextCancelled": 2}


@in_virtual_time
async def test_closing_answers_all_that_wait_and_still_serves_what_need_not():
    rig = Rig()
    await rig.send("a1", "a2")
    rig.director.queue.close()
    await rig.send("a3")
    assert rig.refused() == {"a2": SHUTTING_DOWN, "a3": SHUTTING_DOWN}
    await rig.finish("a1")
    await rig.send("a4")
    assert rig.running() == ["a4"]


@in_virtual_time
async def test_broken_plugins_do_not_stop_the_queue():
    band = {"orderingPolicyRef": "broken", "fairnessPolicyRef": "broken"}
    rig = Rig(plugins=[{"type": "tests.harness.inprocess:Broken", "name": "broken"}], defaultPriorityBand=band)
    await rig.send("a1", "cursed", "a2", tenant="a")
    assert await rig.drain() == "a1 cursed a2"
    assert rig.refused() == {"cursed": (500, "", None)}
    assert rig.page()("epp_plugin_errors_total", plugin_name="broken") == 5


@in_virtual_time
async def test_the_number_of_flows_and_of_series_is_capped():
    rig = Rig(0, defaultPriorityBand={"maxRequests": "10k", **ROUND_ROBIN})
    for number in range(10_000):
        await rig.send(f"r{number}", tenant=f"tenant-{number}")
    (band,) = rig.director.queue.status()
    assert (band.requests, band.flows) == (10_000, MAX_FLOWS + 1)
    assert len(rig.director.context.metrics.gauges["llm_d_epp_flow_control_queue_size"].readers[0]()) == 1001
    await rig.finish(*rig.exchanges)
    assert rig.director.queue.status()[0].flows == 0


@in_virtual_time
async def test_the_number_of_bands_is_capped():
    rig = Rig(0, priorityBands=[{"priority": -1}])
    for priority in (*range(MAX_UNLISTED_BANDS + 1), -1):
        await rig.send(f"p{priority}", priority=priority)
    assert list(rig.refused()) == [f"p{MAX_UNLISTED_BANDS}"]


@pytest.mark.parametrize("seed", range(5))
@in_virtual_time
async def test_the_accounts_balance_whatever_happens(seed):
    chance, members = random.Random(seed), make_endpoints(2)
    band = {"maxRequests": 6, "maxBytes": 2000, **ROUND_ROBIN}
    trusting = [{"type": "outlier-ejection", "parameters": {"enabled": False}}]  # These pods never answer.
    ttls = {"defaultRequestTTL": "2s", "noEndpointRequestTTL": "3s"}
    rig = Rig(members, plugins=trusting, defaultPriorityBand=band, maxBytes=3000, **ttls)
    for number in range(500):
        name = f"{chance.choice('aaabc')}{number}"
        await rig.send(name, priority=chance.randint(-1, 1), size=chance.choice((50, 900)))
        if chance.random() < 0.5 and (live := rig.running() + rig.waiting()[:2]):
            await rig.finish(chance.choice(live))
        if chance.random() < 0.05:
            rig.pool.replace(members[: chance.randint(0, 2)])
        await asyncio.sleep(chance.random() / 5)
        bands = rig.director.queue.status()
        assert sum(band.bytes for band in bands) <= 3000
        assert all(band.requests <= 6 and band.bytes <= 2000 for band in bands)
        anyone_waits = any(band.requests for band in bands)
        assert all(e.in_flight == 1 if anyone_waits else e.in_flight <= 1 for e in rig.pool.endpoints)
    await rig.finish(*rig.exchanges)
    page = rig.page()
    assert page("llm_d_epp_flow_control_requests_total") == 500
    assert {s.value for s in page.samples if s.name.endswith(("queue_size", "queue_bytes"))} == {0}


@in_virtual_time
async def test_an_overloaded_pool_ejects_a_failing_pod_and_takes_it_back_within_the_limits():
    rig = Rig(4, {"type": "concurrency-detector", "parameters": {"maxConcurrency": 2}})
    sick, is_sick, outcomes = rig.pool.endpoints[0], True, []

    async def client():
        while True:
            exchange, waiting = open_exchange(rig.director)
            try:
                await (waiting or settle())
                assert max(endpoint.in_flight for endpoint in rig.pool.endpoints) <= 2
                fails = is_sick and exchange.response.endpoint is sick
                await asyncio.sleep(0.01 if fails else rig.director.context.random.uniform(0.1, 0.3))
                rig.director.responses.headers(exchange, {":status": "500" if fails else "200"}, bodies_on=False)
                outcomes.append(fails)
            finally:
                rig.director.close(exchange)

    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(client()) for _ in range(24)]
        await asyncio.sleep(10)
        assert sick.ejected and sum(outcomes) < 40
        outcomes.clear()
        await asyncio.sleep(15)
        assert len(outcomes) > 0.9 * 15 * 6 / 0.2 and 0 < sum(outcomes) < 0.03 * len(outcomes)
        is_sick = False
        await asyncio.sleep(30)
        assert not sick.ejected and [endpoint.in_flight for endpoint in rig.pool.endpoints] == [2] * 4
        for task in clients:
            task.cancel()


@in_virtual_time
async def test_a_full_pod_is_better_than_an_ejected_one():
    rig = Rig(3)
    full, ejected, _ = rig.pool.endpoints
    await rig.send("a1")
    ejected.ejected = True
    exchange = rig.director.open({":method": "GET", ":path": "/"})
    exchange.subset = {full.address, ejected.address}
    rig.director.route(exchange, b"")
    assert exchange.response.endpoint is full


@in_virtual_time
async def test_a_broken_usage_limit_counts_as_the_default():
    broken = {"type": "tests.harness.inprocess:Broken", "name": "broken"}
    rig = Rig(plugins=[broken], usageLimitPolicyPluginRef="broken")
    await rig.send("a1", "a2")
    assert (rig.running(), rig.waiting()) == (["a1"], ["a2"])


@pytest.mark.parametrize("band", [{}, ROUND_ROBIN])
@in_virtual_time
async def test_a_request_that_is_refused_displaces_no_lower_priority(band):
    rig = Rig(maxBytes=3000, defaultPriorityBand=band)
    await rig.send("x", "low", priority=-1, size=1000)
    await rig.send("a1", size=2000)
    await rig.send("a2", size=1500)
    assert rig.refused() == {"a2": FULL}


@in_virtual_time
async def test_a_queue_limit_beyond_the_buffered_size_leaves_room_for_arrivals():
    rig = Rig(limits=Limits(buffered_bytes=4000), maxBytes="10Gi")
    await rig.send("x", "a1", "a2", "a3", size=1000)
    assert rig.refused() == {"a3": FULL}
