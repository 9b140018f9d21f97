"""Drives the default policy through the real Director, on a clock that the test moves."""

import itertools
import json
from dataclasses import replace

import epp
from epp.experimental import Stage
from epp.plugins.policy.scorer import MarginalCostScorer
from epp.simulation.engine import ENGINES
from epp.simulation.scenario import Scenario
from epp.simulation.workloads import Arrival
from epp.testing import make_request
from tests.harness.inprocess import make_director, route

CONFIG = "plugins: [{type: marginal-cost-scorer}]"
SPLIT = """
plugins:
- type: prefill-filter
- type: decode-filter
- type: marginal-cost-scorer
- type: cost-based-pd-decider
- {type: disagg-profile-handler, parameters: {deciders: {prefill: cost-based-pd-decider}}}
schedulingProfiles:
- {name: prefill, plugins: [{pluginRef: prefill-filter}, {pluginRef: marginal-cost-scorer}]}
- {name: decode, plugins: [{pluginRef: decode-filter}, {pluginRef: marginal-cost-scorer}]}
"""
INFER = {
    "path": "/v2/models/m/infer",
    "body": {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]},
}
STREAM = {":status": "200", "content-type": "text/event-stream"}
_serial = itertools.count()


def completion(tokens=500, prefix="", **fields):
    return {"body": {"model": "m", "prompt": prefix + f"{next(_serial):015} " * (tokens // 4), **fields}}


def kv(usage, running=0, waiting=0, tokens=160_000):
    size = {"block_size": 16, "block_count": tokens // 16}
    return epp.ServerMetrics(waiting=waiting, running=running, kv_cache_usage=usage, **size)


def too_many_agents(turns, **options):
    """Eight sessions on a pod whose cache holds four."""
    arrivals = [
        Arrival(turn, 10_240, 30, range(20 * user, 20 * user + 20), str(user), pause=0.5, timed=False)
        for turn in range(turns)
        for user in range(8)
    ]
    pod = replace(ENGINES["linear"], kv_tokens=50_000)
    return Scenario(arrivals=arrivals, users=8, pods=[pod], scrape_interval=0.25, **options)


class Rig:
    def __init__(self, endpoints=2, config=CONFIG):
        self.now = 100.0
        self.director = make_director(config, endpoints, now=lambda: self.now)
        self.pods = list(self.director.pool.endpoints)
        self.model = self.plugin(MarginalCostScorer).model

    def plugin(self, kind):
        return next(plugin for plugin in self.director.plugins.all if isinstance(plugin, kind))

    def send(self, request, to=None):
        if to is None:
            return route(self.director, **request)
        headers = {":method": "POST", ":path": request.get("path", "/v1/completions"), **request.get("headers", {})}
        exchange = self.director.open(headers)
        exchange.subset = {to.address}
        self.director.route(exchange, json.dumps(request["body"]).encode())
        return exchange

    def answer(self, exchange, status="200", output=None, served="", aborted=False):
        self.director.responses.headers(exchange, {":status": status}, served)
        body = json.dumps({"usage": {"completion_tokens": output}}).encode()
        self.director.responses.chunk(exchange, body, True)
        self.director.close(exchange, aborted=aborted)

    def scrape(self, pod, metrics):
        self.director.pool.record_metrics(pod, metrics, self.now)

    def scores(self, request, stage=Stage.SERVE):
        """From the scorer itself, so that ejection has no say."""
        parsed = make_request(request["body"], path=request.get("path", "/v1/completions"))
        parsed.stage = stage
        return self.plugin(MarginalCostScorer).score(parsed, self.pods)

    def serve(self, make, seconds, rounds=40, **outcomes):
        """Each pod in turn answers one request in its own time. `outcomes` are for the last pod's answers."""
        for _ in range(rounds):
            for pod, duration in zip(self.pods, seconds, strict=True):
                exchange = self.send(make(), pod)
                self.now += duration
                self.answer(exchange, output=20, **(outcomes if pod is self.pods[-1] else {}))
        self.now += 1
