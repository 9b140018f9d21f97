"""A pick in a large pool scores a few endpoints, and they are the right ones."""

import sys
from collections import Counter

import pytest

from epp.experimental import Health
from epp.testing import make_endpoint
from tests.harness.policy import INFER, Rig, completion, kv

RULES = "rules that every prompt shares " * 200


def large(size=200):
    return Rig([make_endpoint() for _ in range(size)])


def lines_run(function):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


def test_a_request_takes_about_as_many_steps_in_a_large_pool_as_in_a_small_one():
    def steps(size):
        rig = large(size)
        for pod in rig.pods:
            rig.answer(rig.send(completion(40, RULES), pod))
        rig.answer(rig.send(completion(40, RULES)))
        return lines_run(lambda: rig.answer(rig.send(completion(40, RULES))))

    assert steps(400) < 1.5 * steps(16)


@pytest.mark.parametrize("make", [completion, lambda: INFER], ids=["llm", "oip"])
def test_a_burst_is_spread_evenly(make):
    rig = large(50)
    for _ in range(150):
        assert len(rig.send(make()).record.profiles["default"].scored) <= 15
    assert {pod.in_flight for pod in rig.pods} == {3}


def test_the_pod_that_holds_the_prompt_is_listed_though_others_are_idle():
    rig, history = large(), "a long history " * 3000
    rig.answer(rig.send(completion(prefix=history), home := rig.pods[137]))
    rig.send(completion(40), home)
    rig.now += 1
    assert rig.send(completion(prefix=history)).response.endpoint is home


def test_load_that_only_a_scrape_shows_moves_a_pod_down_the_list():
    rig = large()
    rig.answer(rig.send(completion()))
    for pod in rig.pods:
        rig.scrape(pod, kv(0.1, running=0 if pod is rig.pods[150] else 5))
    assert rig.send(completion()).response.endpoint is rig.pods[150]


def test_idle_pods_that_are_ejected_or_gone_take_no_place_on_the_list():
    rig = large()
    rig.answer(rig.send(completion()))
    rig.director.pool.replace(rig.pods[50:])
    for pod in rig.pods[50:100]:
        rig.director.pool.report_health(pod, Health.EJECTED, "test")
    picks = Counter(rig.send(completion()).response.endpoint for _ in range(100))
    assert picks == Counter(rig.pods[100:])
