"""The public configs of the Go picker's projects: each routes requests, or is refused for a type that we list."""

import json
import re

import pytest
import yaml

from epp.api.endpoint import Endpoint, ServerMetrics
from epp.api.errors import SetupError
from epp.config.unsupported import NEAREST_TYPE
from tests.harness.data import reference
from tests.harness.inprocess import make_director, open_exchange

OLDER, NEWER = (sorted(reference(f"upstream/{folder}").glob("*.yaml")) for folder in ("configs", "configs-newer"))
FILES = OLDER + NEWER
SET = "disaggregatedset.x-k8s.io"
ROLES = ("decode", "prefill", "encode")
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
CHAT = {"model": "m", "messages": [{"role": "user", "content": [{"type": "text", "text": "word " * 500}, IMAGE]}]}


def unsupported_types(path):
    return {plugin["type"] for plugin in yaml.safe_load(path.read_text()).get("plugins", [])} & NEAREST_TYPE.keys()


def set_labels(path, role):
    """What a DisaggregatedSet of the name that the config selects would put on its pod."""
    name = re.search(rf"{SET}/name=([\w-]+)", path.read_text())
    return {f"{SET}/name": name[1], f"{SET}/revision": "one", f"{SET}/role": role} if name else {}


SUPPORTED = [path for path in FILES if not unsupported_types(path)]


@pytest.mark.parametrize(("files", "count", "least"), [(OLDER, 125, 83), (NEWER, 20, 10)])
def test_how_many_are_supported(files, count, least):
    assert len(files) == count
    assert len(set(files) & set(SUPPORTED)) >= least


@pytest.mark.parametrize("path", SUPPORTED, ids=lambda path: path.stem)
async def test_a_supported_config_routes(path):
    endpoints = [
        Endpoint(
            name=f"{role}-{n}",
            host=f"127.0.{index + 1}.{n}",
            port=8000,
            labels={"llm-d.ai/role": role, "role": role} | set_labels(path, role),
            metrics=ServerMetrics(waiting=n, running=1, kv_cache_usage=0.1),
        )
        for index, role in enumerate(ROLES)
        for n in (1, 2)
    ]
    director = make_director(path.read_text(), endpoints)
    headers = {"test-epp-endpoint-selection": endpoints[0].host}
    exchange, waiting = open_exchange(director, json.dumps(CHAT).encode(), "/v1/chat/completions", headers)
    if waiting:
        await waiting

    result = exchange.response.result
    assert result.endpoint.in_flight >= 1
    assert all(s.scores is not None for profile in exchange.record.profiles.values() for s in profile.scorings)
    for stage, header in (("prefill", "x-prefiller-host-port"), ("encode", "x-encoder-hosts-ports")):
        assert exchange.request.headers.get(header) == (
            result.picks[stage][0].address if stage in result.picks else None
        )
    director.close(exchange)
    assert [endpoint.in_flight for endpoint in endpoints] == [0] * 6
    assert not director.context.metrics.counters["epp_plugin_errors_total"].series


@pytest.mark.parametrize("path", [path for path in FILES if path not in SUPPORTED], ids=lambda path: path.stem)
def test_any_other_is_refused_for_a_listed_type(path):
    names = "|".join(unsupported_types(path))
    with pytest.raises(SetupError, match=rf"(?m)^the config:\d+: plugins\[\d+\]\.type: '({names})' is not supported; "):
        make_director(path.read_text())
