"""The real Director and plugins, with no network."""

import asyncio
import json
from random import Random

from epp.api.context import Context
from epp.api.endpoint import Endpoint
from epp.config import load
from epp.config.build import build_director
from epp.simulation.virtual_time import VirtualTimeLoop
from epp.state.pool import Pool


def make_endpoints(count, **fields):
    return [
        Endpoint(name=f"pod-{n}", pod=f"pod-{n}", host=f"127.0.1.{n + 1}", port=8000, **fields) for n in range(count)
    ]


def make_director(config=None, endpoints=2, objectives=None, **context):
    """`config` is YAML, or None for the default. `context` may give `now` or `limits`."""
    pool = Pool("pool")
    parsed = load.load_text(config) if config else load.default_config()
    director = build_director(parsed, pool, Context(pool, random=Random(1), **context), objectives)
    pool.replace(make_endpoints(endpoints) if isinstance(endpoints, int) else endpoints)
    return director


def open_exchange(director, body=None, path="/v1/completions", headers=None, method="POST"):
    """Returns the exchange, and the task that it waits in, if any. `body` is bytes, or a value to send as JSON."""
    exchange = director.open({":method": method, ":path": path, **(headers or {})})
    if not isinstance(body, bytes):
        body = json.dumps({"model": "m", "prompt": "hello"} if body is None else body).encode()
    return exchange, director.route(exchange, body)


def route(director, *args, **kwargs):
    """Routes a request that need not wait. The pick is `exchange.response.endpoint`."""
    exchange, waiting = open_exchange(director, *args, **kwargs)
    assert waiting is None
    return exchange


def run_in_virtual_time(coroutine):
    """Returns its result. An exception in any of the loop's callbacks fails the test."""
    errors = []
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))
        result = runner.run(coroutine)
    assert not errors
    return result
