"""Ejection, on a clock that the test moves."""

import heapq
import itertools
from collections import Counter
from random import Random

import pytest

import epp
from tests.harness import oip
from tests.harness.inprocess import make_director, make_endpoints, route

LEAST_LOADED = "plugins: [{type: active-request-scorer}]"
STICKY = "plugins: [{type: prefix-cache-scorer}, {type: active-request-scorer}]"
HEALTHY, FAILS_FAST = (200, 0.2), (500, 0.001)


class Traffic:
    """100 requests a second. `answer(pod, bad)` gives the status and the delay; a status of 0 is no answer at all."""

    def __init__(self, config=LEAST_LOADED, pods=4, seed=0):
        self.now, self.random, self.order = 0.0, Random(seed), itertools.count()
        self.director = make_director(config, pods, now=lambda: self.now)
        self.director.context.random.seed(seed)
        self.due, self.ever_ejected = [], set()

    def run(self, requests, answer, bad_share=0.0, gap=0.01):
        served = Counter()
        for _ in range(requests):
            self.advance(self.now + gap)
            bad = self.random.random() < bad_share
            exchange = route(self.director, {"prompt": "malformed" if bad else str(self.random.random())})
            pod = exchange.response.endpoint.name
            served[pod] += 1 / requests
            status, delay = answer(pod, bad)
            heapq.heappush(self.due, (self.now + delay, next(self.order), exchange, status))
            self.ever_ejected |= self.ejected
        return served

    @property
    def ejected(self):
        return {endpoint.name for endpoint in self.director.pool.endpoints if endpoint.ejected}

    def advance(self, until):
        while self.due and self.due[0][0] <= until:
            self.now, _, exchange, status = heapq.heappop(self.due)
            if status:
                self.director.responses.headers(exchange, {":status": str(status)}, bodies_on=False)
            self.director.close(exchange, aborted=not status)
        self.now = until


def sick(*pods, how=FAILS_FAST):
    return lambda pod, bad: how if pod in pods else HEALTHY


@pytest.mark.parametrize("config", [None, LEAST_LOADED, "plugins: [{type: round-robin-picker}]"])
@pytest.mark.parametrize("gap", [0.01, 1.0])
def test_a_pod_that_fails_fast_loses_its_share_and_regains_it_by_degrees(config, gap):
    traffic = Traffic(config)
    assert traffic.run(1000, sick("pod-0"), gap=gap)["pod-0"] < 0.05
    assert traffic.ever_ejected == {"pod-0"}
    while traffic.ejected:
        assert traffic.now < 2000 * gap + 31
        traffic.run(1, sick(), gap=gap)
    assert traffic.run(100, sick())["pod-0"] < 0.2
    traffic.run(1000, sick())
    assert traffic.run(1000, sick())["pod-0"] == pytest.approx(0.25, abs=0.1)


def test_without_ejection_it_takes_most_requests():
    off = "plugins: [{type: active-request-scorer}, {type: outlier-ejection, parameters: {enabled: false}}]"
    assert Traffic(off).run(1000, sick("pod-0"))["pod-0"] > 0.8


@pytest.mark.parametrize("config", [LEAST_LOADED, STICKY])
@pytest.mark.parametrize("bad_share", [0.1, 0.5, 0.9, 1.0])
def test_a_bad_client_ejects_nothing(config, bad_share):
    traffic = Traffic(config)
    traffic.run(2500, lambda pod, bad: FAILS_FAST if bad else HEALTHY, bad_share, gap=0.1)
    assert traffic.ever_ejected == set()


def test_a_bad_client_does_not_hide_a_sick_pod():
    traffic = Traffic(STICKY)
    traffic.run(1500, lambda pod, bad: FAILS_FAST if bad or pod == "pod-2" else HEALTHY, 0.2)
    assert traffic.ever_ejected == {"pod-2"}


@pytest.mark.parametrize("client_gives_up_after", [0.001, 1, 10_000])
def test_a_pod_that_never_answers_is_ejected(client_gives_up_after):
    traffic = Traffic("plugins: [{type: random-picker}]")
    traffic.run(1000, sick("pod-1", how=(0, client_gives_up_after)), gap=0.05)
    assert traffic.ever_ejected == {"pod-1"}
    assert traffic.run(1000, sick("pod-1", how=(0, client_gives_up_after)), gap=0.05)["pod-1"] < 0.05


def test_long_answers_and_impatient_clients_eject_nothing():
    traffic = Traffic()
    traffic.run(3000, lambda pod, bad: (0, 0.05) if bad else (200, traffic.random.expovariate(1 / 60)), 0.3, gap=0.5)
    assert traffic.ever_ejected == set()


def test_ejection_never_empties_the_pool():
    traffic = Traffic()
    traffic.run(3000, sick("pod-0", "pod-1", "pod-2"))
    assert traffic.ejected == {"pod-0", "pod-1", "pod-2"}
    traffic.run(1000, sick("pod-0", "pod-1", "pod-2", "pod-3"))
    assert "pod-3" not in traffic.ever_ejected
    traffic.director.pool.replace(traffic.director.pool.endpoints[:1])
    assert route(traffic.director).response.endpoint.name == "pod-0"


def test_an_ejected_pod_still_serves_what_only_it_can():
    traffic = Traffic("plugins: [{type: decode-filter}, {type: active-request-scorer}]")
    traffic.run(500, sick("pod-0"))
    for endpoint in traffic.director.pool.endpoints[1:]:
        endpoint.labels = {"llm-d.ai/role": "prefill"}
    assert traffic.ejected == {"pod-0"}
    assert route(traffic.director).response.endpoint.name == "pod-0"


def test_two_suspects_with_no_other_peer_are_tried_against_each_other():
    pods = make_endpoints(4)
    for pod in pods[2:]:
        pod.labels = {"llm-d.ai/role": "prefill"}
    traffic = Traffic("plugins: [{type: decode-filter}, {type: active-request-scorer}]", pods)
    traffic.run(100, lambda pod, bad: FAILS_FAST if bad else HEALTHY, bad_share=0.5)
    traffic.run(500, sick(), gap=1)
    assert traffic.run(1000, sick("pod-0"))["pod-0"] < 0.1


def test_the_pickers_own_refusals_eject_nothing():
    traffic = Traffic(STICKY)
    director = traffic.director

    def ask(prompt, subset=None, **headers):
        traffic.now += 0.01
        exchange = director.open({":method": "POST", ":path": "/v1/completions", **headers})
        exchange.subset = subset
        try:
            director.route(exchange, b'{"prompt": "%b"}' % prompt)
            director.responses.headers(exchange, {":status": "200"}, bodies_on=False)
        except epp.Reject as refusal:
            exchange.refusal = refusal
        director.close(exchange, aborted=exchange.refusal is not None)

    for pod in director.pool.endpoints[1:]:
        ask(b"warm", {pod.address})
    for number in range(1500):
        ask(b"warm" if number % 10 else b"%d" % number, prefer="if-available")
        assert not traffic.ejected


def test_trials_and_probes_keep_their_fallbacks():
    traffic = Traffic("plugins: [{type: max-score-picker, parameters: {maxNumOfEndpoints: 3}}]")
    lists = []
    for _ in range(600):
        traffic.run(1, sick("pod-0"))
        result = max(traffic.due, key=lambda entry: entry[1])[2].response.result
        if result.endpoint.suspect or result.endpoint.ejected:
            lists.append(result.addresses)
    assert len(lists) > 5 and {len(set(addresses)) for addresses in lists} == {3}


@pytest.mark.parametrize("seed", range(6))
def test_pods_that_die_together_do_not_excuse_each_other(seed):
    traffic, dead = Traffic(pods=16, seed=seed), {"pod-0", "pod-1", "pod-2"}
    traffic.run(200, sick())
    served = traffic.run(600, sick(*dead))
    assert traffic.ejected == dead and 600 * sum(served[pod] for pod in dead) < 65


def test_a_probe_that_is_an_endless_grpc_stream_does_not_keep_a_pod_out():
    traffic, message = Traffic(), oip.frame(oip.message(oip.tensor()))
    traffic.run(300, sick("pod-0"))
    traffic.advance(traffic.now + 30)
    probe = route(traffic.director, message, f"/{oip.SERVICE}/ModelStreamInfer", oip.GRPC)
    traffic.director.responses.headers(probe, {":status": "200"}, bodies_on=False)
    assert probe.response.endpoint.ejected
    traffic.run(60, sick(), gap=1)
    assert not traffic.ejected


@pytest.mark.parametrize(
    ("config", "pods", "failing"), [(None, 40, 20), (STICKY, 40, 20), (LEAST_LOADED, 40, 35), (None, 8, 6)]
)
def test_however_many_pods_fail_at_once_their_traffic_soon_goes_to_the_rest(config, pods, failing):
    traffic, dead = Traffic(config, pods), {f"pod-{number}" for number in range(failing)}
    traffic.run(100, sick())
    traffic.run(400, sick(*dead))
    served = traffic.run(400, sick(*dead))
    assert sum(served[pod] for pod in dead) < (0.1 if failing <= 20 else 0.25)
    assert traffic.ever_ejected == dead
    traffic.run(700, sick(), gap=0.1)
    assert not traffic.ejected


@pytest.mark.parametrize("bad_share", [0.3, 0.9])
def test_a_bad_client_ejects_nothing_in_a_large_pool_either(bad_share):
    traffic = Traffic(STICKY, 40)
    served = traffic.run(3000, lambda pod, bad: FAILS_FAST if bad else HEALTHY, bad_share)
    assert traffic.ever_ejected == set() and len(served) == 40


SPLIT = """
plugins:
- {type: active-request-scorer}
- {type: prefix-based-pd-decider, parameters: {nonCachedTokens: 50}}
- {type: disagg-profile-handler, parameters: {deciders: {prefill: prefix-based-pd-decider}}}
schedulingProfiles:
- {name: prefill, plugins: [{pluginRef: prefill-filter}, {pluginRef: active-request-scorer}]}
- {name: decode, plugins: [{pluginRef: decode-filter}, {pluginRef: active-request-scorer}]}
"""


def split_traffic(prefill_pods):
    pods = make_endpoints(prefill_pods + 3)
    for number, pod in enumerate(pods):
        pod.labels = {"llm-d.ai/role": "prefill" if number < prefill_pods else "decode"}
    return Traffic(SPLIT, pods)


def send_long_and_short(traffic, requests, fails):
    """`fails(prefill_pod, is_long)` decides each request. Returns the share that failed."""
    failures = 0
    for _ in range(requests):
        traffic.advance(traffic.now + 0.05)
        is_long = traffic.random.random() < 0.6
        exchange = route(traffic.director, {"prompt": str(traffic.random.random()) * (30 if is_long else 1)})
        picks = exchange.response.result.picks
        failed = fails(picks["prefill"][0].name if "prefill" in picks else None, is_long)
        status, delay = FAILS_FAST if failed else HEALTHY
        heapq.heappush(traffic.due, (traffic.now + delay, next(traffic.order), exchange, status))
        traffic.ever_ejected |= traffic.ejected
        failures += failed
    return failures / requests


@pytest.mark.parametrize("prefill_pods", [1, 3])
def test_a_failing_prefill_pod_is_ejected_in_place_of_the_decode_pods_and_returns(prefill_pods):
    traffic = split_traffic(prefill_pods)
    send_long_and_short(traffic, 400, lambda pod, _: pod == "pod-0")
    assert send_long_and_short(traffic, 600, lambda pod, _: pod == "pod-0") < 0.05
    assert traffic.ever_ejected == {"pod-0"}
    send_long_and_short(traffic, 800, lambda *_: False)
    assert not traffic.ejected


@pytest.mark.parametrize("prefill_pods", [1, 3])
def test_a_client_whose_long_prompts_all_fail_ejects_no_prefill_pod(prefill_pods):
    traffic = split_traffic(prefill_pods)
    send_long_and_short(traffic, 2000, lambda _, is_long: is_long)
    assert traffic.ever_ejected == set()


@pytest.mark.parametrize("bodies_on", [True, False])
def test_a_pod_whose_streams_open_with_an_error_event_is_ejected_and_returns(bodies_on):
    traffic = Traffic(pods=8)
    director, streams = traffic.director, []

    def run(requests, is_sick):
        served = read = 0
        for _ in range(requests):
            traffic.now += 0.05
            while streams and streams[0][0] <= traffic.now:
                director.close(streams.pop(0)[1])
            exchange = route(director, {"prompt": str(traffic.now), "stream": True})
            is_read = bodies_on or director.responses.needs_chunks(exchange)
            headers = {":status": "200", "content-type": "text/event-stream"}
            director.responses.headers(exchange, headers, bodies_on=is_read)
            fails = is_sick and exchange.response.endpoint.name == "pod-0"
            if is_read:
                director.responses.chunk(exchange, b'data: {"error": {}}\n\n' if fails else b"data: {}\n\n", False)
            if fails:
                director.close(exchange)
            else:
                streams.append((traffic.now + 2, exchange))
            served, read = served + fails, read + is_read
        return served / requests, read / requests

    run(300, is_sick=True)
    failed, read = run(600, is_sick=True)
    assert traffic.ejected == {"pod-0"} and failed < 0.05 and (bodies_on or read < 0.05)
    run(800, is_sick=False)
    assert not traffic.ejected
