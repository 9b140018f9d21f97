"""Flow control through the real Director, in virtual time."""

import asyncio
import functools
import json

import epp
from epp.api.limits import Limits
from epp.simulation.virtual_time import VirtualTimeLoop
from epp.state.objectives import Objectives
from tests.harness.inprocess import make_director
from tests.harness.telemetry import Page


def in_virtual_time(test):
    @functools.wraps(test)
    def run(**arguments):
        errors = []
        with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
            runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))
            runner.run(test(**arguments))
        assert not errors

    return run


async def settle():
    await asyncio.sleep(0.001)


class LovesPodZero(epp.Scorer):
    def score(self, request, endpoints):
        return [float(endpoint.name == "pod-0") for endpoint in endpoints]


class Rig:
    """By default one endpoint that takes one request at a time."""

    def __init__(self, endpoints=1, detector=None, plugins=(), limits=None, **flow_control):
        detector = detector or {"type": "concurrency-detector", "parameters": {"maxConcurrency": 1}}
        config = {
            "featureGates": ["flowControl"],
            "plugins": [
                {"name": "detector", **detector},
                {"type": "tests.harness.flow_control:LovesPodZero", "name": "biased"},
                *plugins,
            ],
            "schedulingProfiles": [{"name": "default", "plugins": [{"pluginRef": "biased"}]}],
            "flowControl": {"saturationDetector": {"pluginRef": "detector"}, **flow_control},
        }
        objectives = Objectives()
        objectives.priorities = {str(priority): priority for priority in range(-200, 200)}
        now = asyncio.get_running_loop().time
        self.director = make_director(json.dumps(config), endpoints, objectives, now=now, limits=limits or Limits())
        self.pool = self.director.pool
        self.exchanges, self.tasks, self.evicted = {}, {}, []

    async def send(self, *names, priority=0, tenant="", size=0, headers=(), body=None):
        path = "/v1/completions"
        for name in names:
            sent = {"x-request-id": name, "x-llm-d-inference-objective": str(priority), **dict(headers)}
            sent["x-llm-d-inference-fairness-id"] = tenant or name[0]
            content = json.dumps(body or {"model": "m", "prompt": ""}).encode().ljust(size)
            exchange = self.exchanges[name] = self.director.open({":method": "POST", ":path": path, **sent})
            exchange.interrupt = functools.partial(self._evict, name)
            if task := self.director.route(exchange, content):
                self.tasks[name] = task
        await settle()

    def _evict(self, name, refusal):
        self.evicted.append(name)
        self.exchanges[name].refusal = refusal
        self.director.close(self.exchanges[name], aborted=True)

    def running(self):
        return [name for name, exchange in self.exchanges.items() if exchange.response and not exchange.closed]

    def waiting(self):
        return [name for name, task in self.tasks.items() if not task.done()]

    def refused(self):
        errors = {name: task.exception() for name, task in self.tasks.items() if task.done() and not task.cancelled()}
        return {name: (error.status, error.reason, error.retry_after) for name, error in errors.items() if error}

    async def finish(self, *names):
        for name in names:
            self.director.close(self.exchanges[name])
        await settle()

    async def drain(self):
        """Finishes requests until none is left, and returns the order in which they ran."""
        order = []
        while running := self.running():
            order += running
            await self.finish(*running)
        return " ".join(order)

    def page(self):
        return Page.of(self.director.context.metrics)

    def outcomes(self):
        return {s.labels["outcome"]: s.value for s in self.page().series("llm_d_epp_flow_control_requests_total")}
