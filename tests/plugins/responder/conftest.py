import contextlib
import json

import pytest
from aiohttp import web

import epp
from epp.experimental import ModelInfo
from tests.harness.inprocess import make_director
from tests.plugins.responder.pods import Pod, Pool


@pytest.fixture
async def start_pool():
    """Takes a dict of `Pod`'s arguments for each pod. Returns the pool and the pods."""
    async with contextlib.AsyncExitStack() as running:

        async def start(*described, parameters=None, **context):
            pods, endpoints = [Pod(f"pod-{n}", **each) for n, each in enumerate(described)], []
            for pod in pods:
                runner = web.ServerRunner(web.Server(pod.handle, handler_cancellation=True), shutdown_timeout=0.1)
                await runner.setup()
                running.push_async_callback(runner.cleanup)
                await web.TCPSite(runner, "127.0.0.1", 0).start()
                models = dict.fromkeys(pod.models, ModelInfo()) if pod.listed else None
                port = runner.addresses[0][1]
                endpoints.append(
                    epp.Endpoint(name=pod.name, host="127.0.0.1", port=port, engine=pod.engine, models=models)
                )
            plugins = [
                {"type": "random-picker"},
                {"type": "pool-responder", "parameters": {"timeout": "60s"} | (parameters or {})},
            ]
            return Pool(make_director(json.dumps({"plugins": plugins}), endpoints, **context)), pods

        yield start
