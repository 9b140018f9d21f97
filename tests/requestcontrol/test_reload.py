"""Swapping one pipeline for another, and a shadow config beside it."""

import asyncio
import gc
import json
import sys
import weakref
from random import Random

import pytest

import epp
from epp.api.errors import SetupError
from epp.config import load
from epp.config.build import build_pipeline, build_shadow
from epp.experimental import Forecaster, Health, PrefixIndex
from tests.harness.inprocess import make_director, open_exchange, route
from tests.harness.spies import spy
from tests.harness.telemetry import Page

SESSIONS = {"type": "session-affinity-filter", "parameters": {"strategy": "session_id"}}
EVERYTHING = [{"type": "marginal-cost-scorer"}, {"type": "token-load-scorer"}, {"type": "no-hit-lru-scorer"}, SESSIONS]


def config(*plugins, **more):
    return json.dumps({"plugins": plugins, **more})


def limited_to(concurrency):
    return config(
        {"type": "concurrency-detector", "parameters": {"maxConcurrency": concurrency}},
        schedulingProfiles=[{"name": "default"}],
        featureGates=["flowControl"],
        flowControl={"saturationDetector": {"pluginRef": "concurrency-detector"}},
    )


def reload(director, text):
    director.swap(build_pipeline(load.load_text(text), director.pool, director.context, director.pipeline))


def shadow(director, text, sample=1.0):
    director.swap_shadow(build_shadow(load.load_text(text), director, sample))


def finish(director, exchange, status="200"):
    director.responses.headers(exchange, {":status": status}, bodies_on=False)
    director.close(exchange)
    return exchange.response.endpoint.name


def verdicts(director):
    series = Page.of(director.context.metrics).series("epp_shadow_decisions_total")
    return {sample.labels["result"]: sample.value for sample in series}


def test_an_open_request_finishes_on_its_own_config_and_is_counted_by_the_next():
    director = make_director(config(spy("Pins", pod="pod-0"), {"type": "inflight-load-producer"}))
    routed = route(director, {"prompt": list(range(100))})
    reading = director.open({":method": "POST", ":path": "/v1/completions"})
    reload(director, config(spy("Pins", pod="pod-1"), {"type": "inflight-load-producer"}))
    assert Page.of(director.context.metrics)("llm_d_epp_inflight_tokens", endpoint_name="pod-0") == 100
    director.route(reading, b'{"prompt": "a"}')
    assert [finish(director, each) for each in (routed, reading, route(director))] == ["pod-0", "pod-0", "pod-1"]
    assert Page.of(director.context.metrics)("llm_d_epp_inflight_tokens", endpoint_name="pod-0") == 0


def test_prefixes_pins_and_ejections_carry_over_to_another_config():
    director = make_director(config({"type": "marginal-cost-scorer"}, SESSIONS), 16)
    by_prefix = finish(director, route(director, {"prompt": "a" * 8000}))
    by_session = finish(director, route(director, headers={"x-session-id": "s"}))
    reload(director, config({"type": "prefix-cache-scorer"}, SESSIONS))
    for number in range(5):
        assert finish(director, route(director, {"prompt": "a" * 8000})) == by_prefix
        assert finish(director, route(director, {"prompt": str(number)}, headers={"x-session-id": "s"})) == by_session

    reload(director, config(spy("Pins", pod="pod-0")))
    sick = director.pool.endpoints[0]
    for _ in range(400):
        exchange = route(director)
        finish(director, exchange, "500" if exchange.response.endpoint is sick else "200")
    reload(director, config({"type": "queue-scorer"}))
    assert sick.health is Health.EJECTED
    reload(director, config({"type": "outlier-ejection", "parameters": {"enabled": False}}))
    assert sick.health is Health.HEALTHY


def test_learned_speeds_carry_over():
    clock = [0.0]
    director = make_director(None, 1, now=lambda: clock[0])
    for _ in range(30):
        exchange = route(director, {"prompt": str(clock)})
        clock[0] += 2
        director.responses.headers(exchange, {":status": "200"})
        director.responses.chunk(exchange, b'{"usage":{"completion_tokens":50}}', True)
        director.close(exchange)
    speed = director.context.require(Forecaster).speed(director.pool.endpoints[0])
    reload(director, config({"type": "marginal-cost-scorer"}, {"type": "queue-scorer"}))
    assert speed is not None and director.context.require(Forecaster).speed(director.pool.endpoints[0]) == speed


async def test_queued_requests_keep_their_order_under_the_new_limit_and_go_when_the_queue_does():
    director = make_director(limited_to(1), 1)
    sent = [open_exchange(director) for _ in range(6)]
    await asyncio.sleep(0)
    reload(director, limited_to(3))
    await sent[2][1]
    assert [exchange.response is not None for exchange, _ in sent] == [True] * 3 + [False] * 3
    assert Page.of(director.context.metrics)("llm_d_epp_flow_control_queue_size") == 3
    reload(director, config({"type": "queue-scorer"}))
    await asyncio.gather(*(waiting for _, waiting in sent[1:]))
    assert director.queue is None and director.pool.endpoints[0].in_flight == 6


def test_a_config_that_fails_half_way_leaves_no_trace():
    director = make_director(config(*EVERYTHING))
    before = {name: len(gauge.readers) for name, gauge in director.context.metrics.gauges.items()}
    with pytest.raises(SetupError):
        reload(director, config(*EVERYTHING, {"type": "session-id-producer"}))
    assert {name: len(gauge.readers) for name, gauge in director.context.metrics.gauges.items()} == before
    assert finish(director, route(director))


def test_a_retired_pipeline_leaves_nothing_behind():
    director, retired = make_director(config(*EVERYTHING), 1), []

    def footprint():
        listeners = [len(value) for name, value in vars(director.pool).items() if name.startswith("on_")]
        readers = {name: len(gauge.readers) for name, gauge in director.context.metrics.gauges.items()}
        return listeners, readers, len(director.pool.endpoints[0]._slots)

    footprints = []
    for _ in range(6):
        still_open = route(director, headers={"x-session-id": "s"})
        retired.append(weakref.ref(director.pipeline))
        reload(director, config(*EVERYTHING))
        shadow(director, config(*EVERYTHING))
        finish(director, still_open)
        finish(director, route(director))
        footprints.append(footprint())
    del still_open
    gc.collect()
    assert footprints[1] == footprints[-1]
    assert [pipeline() for pipeline in retired] == [None] * 6


def test_a_removed_plugin_loses_its_say_over_health_even_if_it_crashes_on_closing(caplog):
    director = make_director(config(spy("Condemns")), 1)
    [endpoint] = director.pool.endpoints
    finish(director, route(director))
    reload(director, config(spy("Condemns")))
    still_open = route(director)
    assert endpoint.health is Health.EJECTED
    reload(director, config({"type": "queue-scorer"}))
    assert endpoint.health is Health.HEALTHY and "failed to close" in caplog.text
    finish(director, still_open)
    assert endpoint.health is Health.HEALTHY
    reload(director, config(spy("Condemns")))
    finish(director, route(director))
    assert endpoint.health is Health.EJECTED


def test_requests_that_fail_after_ejection_was_turned_off_leave_no_suspect():
    director = make_director(config(spy("Pins", pod="pod-0")), 4)
    still_open = [route(director) for _ in range(8)]
    reload(director, config({"type": "outlier-ejection", "parameters": {"enabled": False}}))
    for exchange in still_open:
        finish(director, exchange, "500")
    assert director.pool.endpoints[0].health is Health.HEALTHY


def test_a_modules_own_slot_outlives_the_config_that_imported_it(tmp_path, monkeypatch):
    code = "import epp\nSENT = epp.Slot(lambda _: 0)\nclass Counts(epp.PreRequest):\n"
    (tmp_path / "counts.py").write_text(code + " def pre_request(self, request, result): SENT[result.endpoint] += 1")
    monkeypatch.syspath_prepend(tmp_path)
    director = make_director(config({"type": "counts:Counts"}), 1)
    finish(director, route(director))
    reload(director, config({"type": "counts:Counts"}))
    assert sys.modules.pop("counts").SENT[director.pool.endpoints[0]] == 1


def test_peers_hear_of_a_prompt_that_was_answered_after_a_reload():
    director = make_director(config({"type": "prefix-cache-scorer"}), 1)
    director.context.require(PrefixIndex).sharing = True
    still_open = route(director, {"prompt": "a" * 8000})
    reload(director, config({"type": "prefix-cache-scorer"}))
    finish(director, still_open)
    updates = director.context.require(PrefixIndex).take_updates()
    assert [address for address, _ in updates] == [director.pool.endpoints[0].address] * 3, "placed, accepted, ended"


def traffic(director, count=200):
    """Returns where each request went, with its headers and body as sent."""
    random, sent, pending = Random(0), [], []
    for number in range(count):
        prompt = str(random.randrange(6)) * 3000 + str(number)
        exchange = route(director, {"prompt": prompt}, headers={"x-request-id": str(number)})
        sent.append((exchange.response.result.addresses, dict(exchange.request.headers), exchange.request.body))
        pending.append(exchange)
        if len(pending) > 5:
            finish(director, pending.pop(random.randrange(5)))
    return sent


@pytest.mark.parametrize("real", [None, config({"type": "weighted-random-picker"}, {"type": "prefix-cache-scorer"})])
def test_with_the_same_seed_a_shadow_changes_no_real_pick(real):
    plain, shadowed = (make_director(real, 4, now=lambda: 0.0) for _ in range(2))
    shadow(shadowed, config(spy("Meddles"), *EVERYTHING))
    assert traffic(shadowed) == traffic(plain)
    assert sum(verdicts(shadowed).values()) == 200 and verdicts(shadowed)["other-endpoint"] > 50
    assert [(e.in_flight, e.health) for e in shadowed.pool.endpoints] == [
        (e.in_flight, e.health) for e in plain.pool.endpoints
    ]
    hits = [Page.of(each.context.metrics)("llm_d_epp_prefix_indexer_hit_ratio_count") for each in (plain, shadowed)]
    assert hits[0] == hits[1]


@pytest.mark.parametrize("scorer", ["marginal-cost-scorer", "prefix-cache-scorer", "token-load-scorer"])
def test_a_shadow_of_the_same_config_agrees_even_on_a_sample(scorer):
    director = make_director(config({"type": scorer}), 4, now=lambda: 0.0)
    shadow(director, config({"type": scorer}), sample=0.25)
    traffic(director)
    assert verdicts(director) == {"same": pytest.approx(50, abs=15)}


def test_a_shadow_says_what_it_would_refuse_and_what_it_would_serve():
    strict = config({"type": "prefill-filter"})
    director = make_director()
    shadow(director, strict)
    record = route(director).record.shadow
    assert (record.verdict, record.refusal_status) == ("would-refuse", 503)
    reload(director, strict)
    shadow(director, config({"type": "queue-scorer"}))
    with pytest.raises(epp.Reject):
        route(director)
    assert verdicts(director) == {"would-refuse": 1, "would-serve": 1}


def test_a_dry_run_always_asks_the_shadow_and_is_not_counted():
    director = make_director()
    shadow(director, config({"type": "prefill-filter"}), sample=0.001)
    exchange = director.open({":method": "POST", ":path": "/v1/completions"}, dry_run=True)
    director.route(exchange, b'{"prompt": "a"}')
    assert exchange.record.shadow.verdict == "would-refuse" and not verdicts(director)
