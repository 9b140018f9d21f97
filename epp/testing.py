"""Unit-test a plugin with no cluster, proxy or config file. These names are as stable as those of `epp` itself.

def test_prefers_the_callers_zone():
    scorer = make_plugin(SameZone, {"zoneLabel": "zone"})
    endpoints = [make_endpoint(labels={"zone": "a"}), make_endpoint(labels={"zone": "b"})]
    assert scorer.score(make_request(headers={"x-zone": "b"}), endpoints) == [0.0, 1.0]
"""

import itertools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from ipaddress import IPv4Address
from random import Random
from typing import Any, TypeVar

from epp.api.context import Context
from epp.api.endpoint import Endpoint
from epp.api.experimental_roles import Parser
from epp.api.placement import Stage
from epp.api.plugin import Plugin
from epp.api.request import Request
from epp.api.response import Response, SchedulingResult
from epp.config import registry
from epp.config.plugins import Plugins
from epp.config.schema import PickerConfig, ProfileSpec
from epp.requestcontrol.resolution import Resolver, may_do_inference
from epp.state.objectives import Objectives
from epp.state.pool import Pool

__all__ = ["make_endpoint", "make_plugin", "make_request", "make_response"]

P = TypeVar("P", bound=Plugin)

_numbers = itertools.count(1)


def make_plugin(
    kind: type[P],
    parameters: Mapping[str, Any] | None = None,
    *,
    endpoints: Sequence[Endpoint] = (),
    profiles: Sequence[str] = ("default",),
    now: Callable[[], float] = time.monotonic,
) -> P:
    """Builds a plugin, and any that it requires, with the checks of start-up. Its `context.random` is seeded.

    `parameters` are as in YAML. `endpoints`, `profiles` and `now` are what its context reports.
    """
    pool = Pool()
    pool.replace(endpoints)
    config = PickerConfig(scheduling_profiles=[ProfileSpec(name=name) for name in profiles])
    return Plugins(config, Context(pool, now, Random(0))).add(kind, dict(parameters or {}))


def make_endpoint(name: str = "", **fields: Any) -> Endpoint:
    """An endpoint with an address of its own. `fields` are those of `epp.Endpoint`, such as `labels` or `metrics`."""
    number = next(_numbers)
    name = name or f"pod-{number}"
    defaults: dict[str, Any] = {"pod": name, "host": str(IPv4Address("127.1.0.0") + number), "port": 8000}
    endpoint = Endpoint(name=name, **defaults | fields)
    if endpoint.metrics is not None:
        endpoint._in_flight_at_scrape = endpoint.in_flight
    return endpoint


def make_request(
    body: Any = None, *, path: str = "/v1/completions", headers: Mapping[str, str] | None = None, method: str = "POST"
) -> Request:
    """A request as the built-in parsers read it, which may raise `epp.Reject`.

    `body` is bytes, or a value to send as JSON. By default a POST has a short completion, and other methods nothing.
    """
    if body is None:
        body = {"model": "model", "prompt": "Hello"} if method == "POST" else b""
    sent = {":method": method, ":path": path} | {name.lower(): value for name, value in (headers or {}).items()}
    request = Request(id=f"request-{next(_numbers)}", method=method, path=path.partition("?")[0], headers=sent)
    request.does_inference = may_do_inference(method, sent)
    request.body = body if isinstance(body, bytes) else json.dumps(body).encode()
    parsers: list[Parser] = [make_plugin(kind) for kind in registry.implicit() if issubclass(kind, Parser)]
    parser = max(parsers, key=lambda parser: parser.claim(request))
    if parser.claim(request):
        request._parse(parser)
    Resolver(Objectives(), parser.context).resolve(request)
    return request


def make_response(
    endpoint: Endpoint | None = None, *, status: int = 200, headers: Mapping[str, str] | None = None, **fields: Any
) -> Response:
    """A response from `endpoint` that was routed at time 0 and ended at 1.

    `fields` are those of `epp.Response`, such as `usage=epp.Usage(output_tokens=7)` or `aborted=True`.
    """
    endpoint = endpoint or make_endpoint()
    sent = {":status": str(status)} | {name.lower(): value for name, value in (headers or {}).items()}
    result = SchedulingResult("default", {"default": [endpoint]}, {"default": Stage.SERVE})
    defaults: dict[str, Any] = {"result": result, "headers_at": 1.0, "ended_at": 1.0}
    return Response(endpoint=endpoint, status=status, headers=sent, **defaults | fields)
