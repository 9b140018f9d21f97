"""What `epp status` finds, on traffic of our own making. tests/e2e/test_incidents.py stages the real thing."""

import json
import logging
from random import Random

import pytest

import epp
from epp.experimental import Forecaster, Health, Speed
from epp.telemetry import findings
from tests.harness.inprocess import make_director, route
from tests.harness.processes import eventually
from tests.harness.telemetry import Page, metrics_port, run_command
from tests.telemetry.test_docs import OBSERVABILITY, blocks

PLAIN = "plugins: [{type: random-picker}]"


class Traffic:
    def __init__(self, config=PLAIN, pods=3):
        self.time = 0.0
        self.director = make_director(config, pods, now=lambda: self.time)
        self.pods = self.director.pool.endpoints

    def serve(self, pod, seconds=0.2, status=200, prompt="hello", cached=75, name=""):
        """The clock is put back afterwards, as if all requests ran side by side."""
        director, started = self.director, self.time
        exchange = director.open({":method": "POST", ":path": "/v1/completions", "x-request-id": name})
        exchange.subset = [self.pods[pod].address]
        director.route(exchange, json.dumps({"model": "m", "prompt": prompt, "stream": True}).encode())
        director.responses.headers(exchange, {":status": str(status), "content-type": "text/event-stream"})
        self.time += seconds / 4
        director.responses.chunk(exchange, b"data: {}\n\n", False)
        self.time = started + seconds
        usage = {"prompt_tokens": 100, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": cached}}
        director.responses.chunk(exchange, b"data: %b\n\n" % json.dumps({"usage": usage}).encode(), True)
        director.close(exchange)
        self.time = started

    def page(self):
        return Page.of(self.director.context.metrics)

    def found(self):
        return {(each.labels["kind"], each.labels["endpoint_name"]) for each in self.page().series("epp_finding")}


@pytest.fixture
async def traffic():
    made = Traffic()
    async with metrics_port(made.director) as made.client:
        yield made


async def test_a_slow_pod_is_named_as_the_manual_shows_and_is_forgiven_in_time(traffic, capsys):
    for pod, seconds in [(0, 0.2), (1, 0.2)] * 10 + [(2, 3)] * 2:
        traffic.serve(pod, seconds)
    assert await run_command(capsys, "status", "--url", traffic.client.base_url) == (
        0,
        blocks(OBSERVABILITY, "text")[0],
    )
    page, slow = traffic.page(), {"endpoint_name": "pod-2"}
    assert traffic.found() == {("slow-endpoint", "pod-2")}
    assert page("epp_endpoint_requests_total", outcome="succeeded", **slow) == 2
    assert [page(f"epp_endpoint_{name}_seconds_sum", **slow) for name in ("request_duration", "ttft")] == [6, 1.5]
    assert [page(f"epp_endpoint_{name}_tokens_total", **slow) for name in ("prompt", "cached")] == [200, 150]
    traffic.time = 60
    assert traffic.found() == set()
    assert (await run_command(capsys, "status", "--url", traffic.client.base_url))[1].endswith("\nNo findings.\n")


async def test_status_shows_the_hits_that_the_index_predicted_beside_those_reported(capsys):
    traffic = Traffic("plugins: [{type: prefix-cache-scorer}]", pods=2)
    async with metrics_port(traffic.director) as client:
        for _ in range(2):
            traffic.serve(0, prompt="x" * 1024, cached=0)
        used, unused = (await client.get("/status")).json()["endpoints"]
        assert (used["cache_hit_share"], used["predicted_hit_share"], unused["predicted_hit_share"]) == (0, 0.5, None)
        _, printed = await run_command(capsys, "status", "--url", client.base_url)
        assert "CACHE HITS  PREDICTED" in printed and "0%        50%" in printed


async def test_a_busy_pod_that_turns_slow_is_named_within_a_few_requests(traffic):
    for pod in [0, 1, 2] * 200:
        traffic.serve(pod)
    traffic.serve(1, seconds=30), traffic.serve(1), traffic.serve(1, seconds=3), traffic.serve(1, seconds=3)
    assert traffic.found() == set()
    traffic.serve(1, seconds=3)
    assert traffic.found() == {("slow-endpoint", "pod-1")}


async def test_answers_of_very_different_lengths_make_no_pod_slow(traffic):
    random = Random(1)
    for _ in range(400):
        traffic.time += random.expovariate(0.5)
        traffic.serve(random.randrange(3), random.lognormvariate(1, 1.2))
        assert not (await traffic.client.get("/status")).json()["findings"]


async def test_a_slow_pod_is_found_among_them_all_the_same(traffic):
    random = Random(1)
    for pod in [0, 1, 2] * 20:
        traffic.serve(pod, random.lognormvariate(1, 1.2) * (15 if pod == 2 else 1))
    assert traffic.found() == {("slow-endpoint", "pod-2")}


async def test_a_pod_is_compared_only_with_those_of_its_role(traffic):
    traffic.pods[2].labels = {"llm-d.ai/role": "decode"}
    for pod, seconds in [(0, 0.2), (1, 0.2), (2, 3)] * 10:
        traffic.serve(pod, seconds)
    assert traffic.found() == set()


class KnowsSpeeds(Forecaster):
    def forecast(self, request, endpoints):
        return []

    def speed(self, endpoint):
        times = ("step_seconds", "prefill_token_seconds", "attention_pair_seconds", "context_token_seconds")
        return Speed(**dict.fromkeys(times, 1), relative=0.07 if endpoint.name == "pod-1" else 1, kv_tokens=None)


async def test_a_slow_pod_that_gets_no_traffic_is_known_by_its_learned_speed():
    traffic = Traffic(f"plugins: [{{type: '{__name__}:KnowsSpeeds'}}]")
    async with metrics_port(traffic.director):
        assert traffic.found() == {("slow-endpoint", "pod-1")}
        assert traffic.page()("epp_endpoint_relative_speed", endpoint_name="pod-1") == 0.07


async def test_failing_sleeping_and_stale_pods(traffic, monkeypatch):
    pool = traffic.director.pool
    for status in (400, 404, 400, 500, 200):
        traffic.serve(0, status=status)
    assert traffic.found() == set()
    traffic.serve(0, status=500), traffic.serve(0, status=503)
    pool.record_metrics(traffic.pods[1], epp.ServerMetrics(asleep=True), 0)
    pool.report_health(traffic.pods[1], Health.EJECTED, "asleep")
    traffic.pods[2].scrape_error = "port 8000 answered 500"
    found = (await traffic.client.get("/status")).json()["findings"]
    assert [each["kind"] for each in found] == ["failing-endpoint", "sleeping-endpoint", "stale-metrics"]
    assert "3 of its last 4 requests" in found[0]["message"] and "answered 500" in found[2]["message"]
    assert traffic.page()("epp_endpoint_health", endpoint_name="pod-1") == 2


@pytest.mark.parametrize(
    ("documents", "cached", "thrashing"),
    [(10, 2, True), (10, 70, False), (40, 0, False)],
    ids=["repeats that miss", "repeats that hit", "no repeats"],
)
@pytest.mark.parametrize("counters", [False, True], ids=["from usage", "from counters"])
async def test_caches_thrash_when_repeated_prompts_miss(traffic, documents, cached, thrashing, counters):
    for number in range(40):
        if counters:
            totals = {"prompt_tokens_total": 9000 + 100 * number, "prefix_hit_tokens_total": 8000 + cached * number}
            traffic.director.pool.record_metrics(traffic.pods[0], epp.ServerMetrics(extra=totals), 0)
            await traffic.client.get("/status")
        traffic.serve(0, prompt=f"document {number % documents} " * 200, cached=None if counters else cached)
    assert traffic.found() == ({("cache-thrashing", "")} if thrashing else set())


@pytest.mark.parametrize("status", [None, 400])
async def test_repeats_that_are_still_running_or_were_refused_are_not_misses(traffic, status):
    prompt = "document " * 300
    traffic.serve(0, prompt=prompt, cached=0)
    for _ in range(40):
        if status:
            traffic.serve(0, prompt=prompt, status=status)
        else:
            exchange = traffic.director.open({":method": "POST", ":path": "/v1/completions"})
            traffic.director.route(exchange, json.dumps({"model": "m", "prompt": prompt}).encode())
    assert traffic.found() == set()


class Crashes(epp.Scorer):
    def score(self, request, endpoints):
        raise KeyError


async def test_a_crashing_plugin_is_named_and_logged_until_it_stops(monkeypatch, caplog):
    monkeypatch.setattr(findings, "REVIEW_SECONDS", 0.01)
    caplog.set_level(logging.INFO)
    traffic = Traffic(f"plugins: [{{type: '{__name__}:Crashes', name: mine}}]")
    async with metrics_port(traffic.director):
        for _ in range(3):
            route(traffic.director)
        await eventually(lambda: "The plugin mine is failing" in caplog.text)
        traffic.time = 60
        await eventually(lambda: "a finding has cleared" in caplog.text)
    assert caplog.text.count("The plugin mine is failing") == 1


async def test_a_picker_that_stays_busy_is_near_its_limit(monkeypatch):
    monkeypatch.setattr(findings, "REVIEW_SECONDS", 0.01)
    traffic = Traffic()
    traffic.director.context.metrics.gauge("epp_busy_ratio", "", lambda: [((), 0.9)])
    async with metrics_port(traffic.director):
        await eventually(lambda: traffic.found() == {("picker-overloaded", "")})
