import pytest

import epp
from epp import Reject
from epp.state.objectives import Objectives
from epp.testing import make_endpoint
from tests.harness.inprocess import make_director, route
from tests.harness.telemetry import Page

CONFIG = """
    plugins: [{type: concurrency-detector, parameters: {maxConcurrency: 10}}]
    flowControl: {saturationDetector: {pluginRef: concurrency-detector}}
    schedulingProfiles: [{name: default, plugins: [{pluginRef: max-score-picker}]}]
"""
SHEDDABLE = {"x-llm-d-inference-objective": "batch"}


def pool_of(*endpoints, config=CONFIG):
    objectives = Objectives()
    objectives.priorities = {"batch": -1}
    return make_director(config, endpoints, objectives)


def pod(role, in_flight):
    return make_endpoint(labels={"llm-d.ai/role": role} if role else {}, in_flight=in_flight)


def refusal_of(director, headers):
    with pytest.raises(Reject) as caught:
        route(director, headers=headers)
    return caught.value.status, caught.value.reason, caught.value.retry_after


def test_only_a_priority_below_zero_is_shed_and_only_when_saturated():
    director = pool_of(pod("", 9))
    route(director, headers=SHEDDABLE)
    assert refusal_of(director, SHEDDABLE) == (429, "rejected-saturated", 1)
    assert route(director).response.endpoint.in_flight == 11


def test_an_empty_pool_sheds_as_the_go_picker_does_and_is_otherwise_unavailable():
    assert refusal_of(pool_of(), SHEDDABLE) == (429, "rejected-saturated", 1)
    assert refusal_of(pool_of(), {}) == (503, "rejected-no-endpoints", 1)


def test_an_admitters_refusal_is_429():
    director = pool_of(pod("", 50), config="plugins: [{type: probabilistic-admitter}]")
    assert refusal_of(director, SHEDDABLE) == (429, "rejected-saturated", 1)


def test_the_fuller_stage_decides():
    director = pool_of(pod("prefill", 1), pod("both", 5), pod("decode", 10), pod("", 9), pod("encode", 0))
    page = Page.of(director.context.metrics)
    by_stage = {s.labels["stage"]: s.value for s in page.series("llm_d_epp_flow_control_pool_saturation")}
    assert by_stage == {"prefill": 0.3, "decode": 0.8, "effective": 0.8}
    assert page("inference_extension_flow_control_pool_saturation", inference_pool="pool", stage="effective") == 0.8


def test_a_relabelled_pod_changes_stage():
    idle, full = pod("", 0), pod("", 10)
    director = pool_of(idle, full)
    assert director.admission.saturation() == 0.5
    idle.labels = {"llm-d.ai/role": "prefill"}
    director.pool.replace([idle, full])
    assert director.admission.saturation() == 1


def test_an_ejected_pod_is_no_capacity_unless_all_are_ejected():
    failing, working = pod("", 0), pod("", 10)
    director = pool_of(failing, working)
    failing.ejected = True
    assert director.admission.saturation() == 1
    working.ejected = True
    assert director.admission.saturation() == 0.5


@pytest.mark.parametrize("config", [None, "utilization-filter", "probabilistic-admitter"])
def test_idle_pods_shed_none_of_a_burst(config):
    parameters = "{conditions: [{metric: waiting-queue, maxValue: 2}]}" if config == "utilization-filter" else "{}"
    director = burst_pool(config and f"plugins: [{{type: queue-scorer}}, {{type: {config}, parameters: {parameters}}}]")
    for _ in range(60):
        route(director, headers=SHEDDABLE)
    assert [endpoint.in_flight for endpoint in director.pool.endpoints] == [20, 20, 20]


def test_what_was_just_booked_is_a_queue_past_what_the_pod_ran_when_it_last_had_one():
    director = burst_pool(None, 1)
    (pod,) = director.pool.endpoints
    director.pool.record_metrics(pod, epp.ServerMetrics(running=8, waiting=3), 1)
    director.pool.record_metrics(pod, epp.ServerMetrics(running=2, waiting=0), 2)
    for _ in range(6 + 5):
        route(director, headers=SHEDDABLE)
    assert (pod.queued, refusal_of(director, SHEDDABLE)) == (5, (429, "rejected-saturated", 1))


def burst_pool(config, pods=3):
    objectives = Objectives()
    objectives.priorities = dict.fromkeys(SHEDDABLE.values(), -1)
    director = make_director(config, pods, objectives, now=lambda: 2.0)
    for endpoint in director.pool.endpoints:
        director.pool.record_metrics(endpoint, epp.ServerMetrics(running=0, waiting=0, kv_cache_usage=0), 0)
    return director
