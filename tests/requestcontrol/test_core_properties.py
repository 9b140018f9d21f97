"""Random configs of built-in plugins, under random fallbacks, rewrites, ejections and reloads."""

import asyncio
import json
from random import Random

import pytest

import epp
from epp.config import load
from epp.config.build import build_pipeline
from epp.experimental import Health, Stage
from epp.state.objectives import Objectives, RewriteRule
from tests.harness.inprocess import make_director, make_endpoints, run_in_virtual_time
from tests.harness.spies import Ledger, spy

SCORERS = [
    *("marginal-cost-scorer", "prefix-cache-scorer", "no-hit-lru-scorer", "token-load-scorer", "queue-scorer"),
    *("active-request-scorer", "kv-cache-utilization-scorer", "lora-affinity-scorer", "session-affinity-scorer"),
]
FILTERS = ["prefix-cache-affinity-filter", "session-affinity-filter", "utilization-detector"]
PICKERS = ["max-score-picker", "weighted-random-picker", "round-robin-picker", "random-picker"]
PARAMETERS = {name: {"strategy": "session_id"} for name in ("session-affinity-scorer", "session-affinity-filter")}
PARAMETERS |= {name: {"maxNumOfEndpoints": 2} for name in PICKERS}
ROLES = ["prefill", "prefill", "decode", "decode", "decode", "both"]


def random_config(random):
    members = [*random.sample(FILTERS, random.randint(0, 2)), *random.sample(SCORERS, random.randint(1, 3))]
    members.append(random.choice(PICKERS))
    plugins = [spy("Ledger"), spy("Prefers"), *({"type": n, "parameters": PARAMETERS.get(n, {})} for n in members)]
    config, stages = {"plugins": plugins}, ["decode"]
    if random.random() < 0.5:
        stages.append("prefill")
        plugins.append({"type": "prefix-based-pd-decider", "parameters": {"nonCachedTokens": 100}})
        plugins.append(
            {"type": "disagg-profile-handler", "parameters": {"deciders": {"prefill": "prefix-based-pd-decider"}}}
        )
    if random.random() < 0.5:
        plugins.append({"type": "concurrency-detector", "parameters": {"maxConcurrency": random.randint(1, 4)}})
        config["featureGates"] = ["flowControl"]
        config["flowControl"] = {"saturationDetector": {"pluginRef": "concurrency-detector"}}
    config["schedulingProfiles"] = [
        {"name": stage, "plugins": [{"pluginRef": name} for name in (f"{stage}-filter", *members)]} for stage in stages
    ]
    return json.dumps(config)


class World:
    """The same seed gives the same events. With `idle_plans`, requests that are never booked are planned between."""

    def __init__(self, seed, idle_plans):
        self.random, self.idle_plans, self.open, self.picks = Random(seed), idle_plans, [], []
        objectives = Objectives()
        objectives.replace_rules([RewriteRule("canary", ("m",), ("m-1", "m-2"), (1, 1))])
        self.pods = make_endpoints(len(ROLES))
        for pod, role in zip(self.pods, ROLES, strict=True):
            pod.labels = {"llm-d.ai/role": role}
        now = asyncio.get_running_loop().time
        self.director = make_director(random_config(self.random), self.pods, objectives, now=now)
        self.director.observers.append(self)

    def on_routed(self, exchange):
        result = exchange.response.result
        self.picks.append({name: [each.name for each in picks] for name, picks in result.picks.items()})
        for name, (pick, *_) in result.picks.items():
            able = [pod for pod in self.pods if pod.labels["llm-d.ai/role"] in (name, "both")]
            assert pick is exchange.request.pinned or pick.health == min(pod.health for pod in able)
            assert pick is exchange.request.pinned or not pick.health or result.stages[name] is Stage.SERVE

    def on_closed(self, exchange):
        pass

    def read(self, random):
        headers = {":method": "POST", ":path": "/v1/completions", "x-session-id": str(random.randrange(8))}
        if random.random() < 0.3:
            headers["x-prefer"] = random.choice(self.pods).name
        exchange = self.director.open(headers)
        prompt = str(random.randrange(5)) * 1000 + str(random.random()) * random.randrange(60)
        model = "m" if random is self.random else "unrewritten"
        self.director.read(exchange, json.dumps({"model": model, "prompt": prompt}).encode())
        return exchange

    def arrive(self):
        self.open.append(exchange := self.read(self.random))
        self.director.dispatch(exchange)

    def answer(self):
        if routed := [each for each in self.open if each.response and not each.response.status]:
            exchange = self.random.choice(routed)
            served = self.random.choice(exchange.response.result.addresses)
            status = "500" if served == self.pods[2].address else self.random.choice(["200"] * 5 + ["400"])
            self.director.responses.headers(exchange, {":status": status}, served, bodies_on=False)

    def end(self):
        if self.open:
            exchange = self.open.pop(self.random.randrange(len(self.open)))
            self.director.close(exchange, aborted=self.random.random() < 0.2)

    def scrape(self):
        metrics = epp.ServerMetrics(
            running=self.random.randrange(3), waiting=self.random.randrange(8), kv_cache_usage=0.3
        )
        self.director.pool.record_metrics(self.random.choice(self.pods), metrics, self.director.context.now())

    def change_health(self):
        health = self.random.choice([*Health, Health.HEALTHY, Health.HEALTHY])
        self.director.pool.report_health(self.random.choice(self.pods), health, "test")

    def reload(self):
        director, config = self.director, load.load_text(random_config(self.random))
        director.swap(build_pipeline(config, director.pool, director.context, director.pipeline))

    def plan_idly(self, random):
        state = self.director.context.random.getstate()
        exchange = self.read(random)
        try:
            self.director.plan(exchange)
        except epp.Reject as refusal:
            assert refusal.status == 429
        self.director.close(exchange)
        self.director.context.random.setstate(state)

    async def run(self):
        events = [self.arrive, self.answer, self.end, self.scrape, self.change_health, self.reload]
        idle = Random(0)
        for event in self.random.choices(events, [30, 30, 25, 10, 4, 1], k=400):
            event()
            if self.idle_plans:
                self.plan_idly(idle)
            await asyncio.sleep(0.05)
        while self.open:
            self.end()
        return self

    def counts(self):
        counters = self.director.context.metrics.counters
        return {name: {labels: count.value for labels, count in each.series.items()} for name, each in counters.items()}


async def play(seed, idle_plans):
    return await World(seed, idle_plans).run()


@pytest.mark.parametrize("seed", range(25))
def test_placements_are_released_once_health_comes_first_and_planning_changes_nothing(seed):
    world, with_idle_plans = (run_in_virtual_time(play(seed, idle_plans)) for idle_plans in (False, True))
    releases = world.director.context.require(Ledger).releases
    assert len(releases) > 20 and {len(whys) for whys in releases.values()} == {1}
    assert [pod.in_flight for pod in world.pods] == [0] * len(ROLES)
    assert not world.counts()["epp_plugin_errors_total"]
    assert world.picks == with_idle_plans.picks
    assert world.counts() == with_idle_plans.counts()
