"""Adaptive admission, through the real Director. With no queue, a request that would be held raises `NotNow`."""

import json
from pathlib import Path

import pytest

import epp
from epp.config import load
from epp.experimental import NotNow
from epp.plugins.policy.admission import AdaptiveAdmission
from epp.plugins.policy.leases import Leases
from epp.plugins.policy.speeds import Work
from epp.simulation.baselines import named_config
from epp.simulation.replay import replay
from epp.testing import make_request
from tests.harness.policy import STREAM, Rig, completion, kv, too_many_agents
from tests.harness.prefixes import gauge

SESSIONS = [f"session {n} " * 14_000 for n in range(4)]
"""35,000 tokens each, so that four of them lease all the usable part of a cache of 160,000."""
TPOT = {"x-llm-d-slo-tpot-ms": "25"}


def admitting(parameters="{}", pods=1, learned=True):
    rig = Rig(
        pods, f"plugins: [{{type: adaptive-admission, parameters: {parameters}}}, {{type: marginal-cost-scorer}}]"
    )
    for pod in rig.pods:
        rig.scrape(pod, kv(0))
    rig.learn = lambda: [rig.model.fleet.speeds.observe(rig.pods[0], Work(1), 0.015, rig.now) for _ in range(5)]
    if learned:
        rig.learn()
    return rig


def with_sessions(parameters="{}", learned=True, pods=1):
    rig = admitting(parameters, pods, learned=False)
    for _ in range(10):
        for session in SESSIONS:
            for number, pod in enumerate(rig.pods):
                rig.answer(rig.send(completion(40, "again " * number + session), pod))
            rig.now += 0.7
    if learned:
        rig.learn()
    return rig


def planned_again(rig, request, after, priority=0, dry_run=False):
    parsed = make_request(request["body"], headers=request.get("headers"))
    parsed.received_at, parsed.priority, parsed.dry_run = rig.now - after, priority, dry_run
    return rig.plugin(AdaptiveAdmission).filter(parsed, rig.pods)


def test_a_cold_request_is_held_until_its_patience_ends_or_a_lease_does():
    rig = with_sessions()
    with pytest.raises(NotNow) as held:
        planned_again(rig, completion(20_000), after=5)
    assert held.value.retry_in == pytest.approx(15)
    assert planned_again(rig, completion(20_000), after=20)
    assert planned_again(rig, completion(20_000, SESSIONS[0]), after=0), "it is warm"
    rig.now += 3
    assert planned_again(rig, completion(20_000), after=0)


def test_a_warm_request_does_not_move_to_a_cache_with_no_room():
    rig = with_sessions(pods=2)
    assert list(planned_again(rig, completion(400, "again " + SESSIONS[0]), after=0)) == [rig.pods[1]]


def test_requests_that_outwait_their_patience_fill_one_pod_before_they_break_anothers_leases():
    rig = with_sessions(pods=3)
    first, second, third = sorted(rig.pods, key=lambda pod: pod.address)
    ledgers = rig.model.fleet.ledgers
    for backlog, expected in ((4.5, first), (5.5, second)):
        ledgers[first].free_at = rig.now + backlog
        assert list(planned_again(rig, completion(20_000), after=20)) == [expected]
    ledgers[second].saw_failure(rig.now)
    assert list(planned_again(rig, completion(20_000), after=20)) == [third]


def test_with_a_deadline_a_request_waits_here_for_a_slot_and_gives_way_once_it_is_late():
    rig = admitting("{ttft: 5s}")
    rig.scrape(rig.pods[0], kv(0.1, running=4, waiting=1))
    with pytest.raises(NotNow, match="slot"):
        planned_again(rig, completion(), after=0)
    assert planned_again(rig, completion(), after=20)
    rig.scrape(rig.pods[0], kv(0.1, running=4))
    assert planned_again(rig, completion(), after=1)
    with pytest.raises(NotNow, match="slot"):
        planned_again(rig, completion(), after=6)
    assert planned_again(rig, completion(), after=6, priority=1)
    rig.now += 1.1
    assert planned_again(rig, completion(), after=7)


def test_with_no_deadline_a_request_queues_on_the_pod_unless_one_with_a_deadline_is_waiting():
    rig, urgent = admitting(), completion() | {"headers": {"x-llm-d-slo-ttft-ms": "5000"}}
    rig.scrape(rig.pods[0], kv(0.1, running=4, waiting=1))
    with pytest.raises(NotNow):
        planned_again(rig, urgent, after=0, dry_run=True)
    assert planned_again(rig, completion(), after=0), "explaining a request changes nothing"
    for priority in (1, 0):
        with pytest.raises(NotNow):
            planned_again(rig, urgent, after=0, priority=priority)
    with pytest.raises(NotNow):
        planned_again(rig, completion(), after=0, priority=1)
    assert planned_again(rig, completion(), after=0, priority=2)


def test_bad_requests_take_no_slots():
    rig = admitting("{ttft: 5s}")
    rig.scrape(rig.pods[0], kv(0.1, running=2, waiting=1))
    rig.model.fleet.ledgers[rig.pods[0]].bypassing = 0
    for _ in range(10):
        rig.answer(rig.send(completion()), "400")
    assert planned_again(rig, completion(), after=0)


def test_spills_keep_to_a_few_pods_in_a_large_pool(monkeypatch):
    monkeypatch.setattr(Leases, "with_room", lambda *_: [])
    rig, used = admitting(pods=200), set()
    for _ in range(10):
        exchange = rig.director.open({":method": "POST", ":path": "/v1/completions"})
        exchange.request.received_at -= 20
        rig.director.route(exchange, json.dumps(completion(2000)["body"]).encode())
        used.add(exchange.response.endpoint)
    assert len(used) == 1


def test_nothing_is_held_before_anything_is_learned_or_without_metrics():
    rig = with_sessions("{tpot: 1ms}", learned=False)
    assert planned_again(rig, completion(20_000), after=0)
    rig.learn()
    rig.director.pool.expire_metrics(rig.pods[0])
    assert planned_again(rig, completion(20_000), after=0)


def test_prompts_that_never_return_lease_nothing():
    rig = admitting()
    for _ in range(30):
        rig.answer(rig.send(completion(30_000)))
    assert planned_again(rig, completion(30_000), after=0)


def decoding(parameters="{}", pods=1):
    """The first pod has two requests that have only just started, and answers are 100 tokens long."""
    rig = admitting(parameters, pods)
    rig.plugin(AdaptiveAdmission)._lengths.add(100)
    for _ in range(2):
        exchange = rig.send(completion(40) | {"headers": TPOT}, rig.pods[0])
        rig.director.responses.headers(exchange, STREAM)
        rig.director.responses.chunk(exchange, b"data: {}\n\n", False)
    return rig


def test_a_long_prefill_waits_until_the_running_requests_have_the_slack_for_it():
    rig = decoding()
    assert planned_again(rig, completion(2000), after=0)
    with pytest.raises(NotNow):
        planned_again(rig, completion(30_000), after=0)
    rig.now += 5
    assert planned_again(rig, completion(30_000), after=0)


def test_it_is_sent_regardless_in_time_for_its_own_first_token():
    rig = decoding("{ttft: 5s}")
    with pytest.raises(NotNow) as held:
        planned_again(rig, completion(30_000), after=0)
    assert held.value.retry_in == pytest.approx(5 - 0.5 - 1.1 * 1.96, abs=0.05)
    assert planned_again(rig, completion(30_000), after=held.value.retry_in + 1e-6)


def test_it_prefers_a_busier_pod_where_nobody_would_miss():
    rig = decoding(pods=2)
    for _ in range(3):
        rig.send(completion(40), rig.pods[1])
    assert rig.scores(completion(30_000))[0] == 1
    assert rig.send(completion(30_000)).response.endpoint is rig.pods[1]


def test_only_when_asked_does_it_refuse_what_would_be_late_or_harmful():
    assert planned_again(admitting("{ttft: 1s}"), completion(30_000), after=0)
    for rig, waited in ((admitting("{ttft: 1s, refuse: true}"), 0), (decoding("{ttft: 5s, refuse: true}"), 3)):
        with pytest.raises(epp.Reject) as refusal:
            planned_again(rig, completion(30_000), after=waited)
        assert (type(refusal.value), refusal.value.status) == (epp.Reject, 429)


def test_a_long_prompt_may_have_longer_and_headers_beat_the_config():
    rig = admitting("{ttft: 1s, ttftPerToken: 200us, refuse: true}")
    assert planned_again(rig, completion(30_000), after=0)
    with pytest.raises(epp.Reject):
        planned_again(rig, completion(30_000) | {"headers": {"x-llm-d-slo-ttft-ms": "1000"}}, after=0)


@pytest.mark.parametrize(("parameters", "long_goes_first"), [("", True), ("refuse: true", False), ("ttft: 9s", False)])
def test_with_a_deadline_or_refusals_short_prompts_go_first(parameters, long_goes_first):
    class Item:
        def __init__(self, tokens, at):
            self.request, self.enqueued_at = make_request(completion(tokens)["body"]), at

    key = admitting(f"{{{parameters}}}").plugin(AdaptiveAdmission).sort_key
    assert (key(Item(30_000, 0)) < key(Item(100, 3))) == long_goes_first


def test_headroom_falls_with_the_scarcest_resource():
    def headroom(rig):
        return gauge(rig.director, "epp_fleet_headroom")[()]

    assert headroom(admitting()) == pytest.approx(1)
    assert headroom(decoding()) == pytest.approx(1 - 15 / 25, abs=0.02)
    assert headroom(rig := with_sessions()) < 0
    assert rig.plugin(AdaptiveAdmission).saturation(rig.pods) == 0.99


def test_a_limit_that_no_pod_could_meet_takes_no_headroom():
    rig = admitting()
    rig.send(completion(40) | {"headers": {"x-llm-d-slo-tpot-ms": "0.01"}}, rig.pods[0])
    assert gauge(rig.director, "epp_fleet_headroom")[()] > 0.9


def test_under_flow_control_it_serves_more_agents_than_the_caches_hold_and_starves_none():
    scenario = too_many_agents(turns=30)
    adaptive = replay(scenario, load.load_file(Path(__file__).parents[3] / "config/adaptive.yaml"))
    assert (len(adaptive.served), adaptive.plugin_errors) == (240, 0)
    assert 1 < max(request.routed_at - request.arrived_at for request in adaptive.served) < 20.1
    assert adaptive.seconds < 0.7 * replay(scenario, named_config("default")).seconds
