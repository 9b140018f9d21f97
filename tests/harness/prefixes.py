"""Drives a Director's prefix index in process."""

import json

from epp.config import load
from epp.config.build import build_pipeline
from epp.experimental import PrefixIndex
from epp.testing import make_request
from tests.harness.inprocess import route


def answer(director, exchange, status=200, served="", **usage):
    """`usage` is `prompt_tokens` and `cached_tokens`."""
    director.responses.headers(exchange, {":status": str(status)}, served)
    reported = {"prompt_tokens": usage.get("prompt_tokens"), "prompt_tokens_details": usage}
    director.responses.chunk(exchange, json.dumps({"usage": reported} if usage else {}).encode(), True)
    director.close(exchange)
    return exchange


def serve(director, body, path="/v1/completions", headers=None, **outcome):
    return answer(director, route(director, body, path, headers), **outcome)


def held(director, body, path="/v1/completions"):
    """The share of a prompt that each endpoint is credited with, in the pool's order."""
    match = director.pipeline.context.require(PrefixIndex).match(make_request(body, path=path))
    return [match.ratio(endpoint) for endpoint in director.pool.endpoints]


def counted(director, name, *labels):
    """The sum of a counter's series, or of those with the given labels."""
    series = director.context.metrics.counters[name].series
    return sum(count.value for values, count in series.items() if values == labels or not labels)


def gauge(director, name):
    return dict(director.context.metrics.read(name))


def reload(director, config):
    director.swap(build_pipeline(load.load_text(config), director.pool, director.context, director.pipeline))
