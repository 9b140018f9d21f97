"""Plugins whose own members share a name with a hook that came after them."""

import json

import pytest

import epp
from epp.config import load
from epp.config.build import build_director
from epp.experimental import Health, PoolObserver, SaturationDetector, UsageLimitPolicy
from epp.state.pool import Pool
from epp.testing import make_endpoint, make_plugin
from tests.harness.inprocess import make_endpoints, route


class HasNamesakes(epp.Scorer, epp.ProfileHandler, PoolObserver, SaturationDetector, UsageLimitPolicy):
    default_type = "chat"
    stage_saturation = 0.5

    def setup(self):
        self.miscalled = []

    def score(self, request, endpoints):
        return [0, 1]

    def schedule(self, request, run):
        run("default")
        return "default"

    def saturation(self, endpoints):
        return 0

    def ceiling(self, priority):
        return 1

    def on_endpoint_removed(self, endpoint): ...
    def speed(self, endpoint): ...
    def forecast(self, request, endpoints): ...
    def probe(self, request, endpoints): ...
    def metadata(self, request, response): ...
    def shortlist(self, request, endpoints): ...
    async def watch_endpoint(self, endpoint): ...

    def stage_of(self, request):
        self.miscalled.append("stage_of")

    def at_capacity(self, endpoint):
        self.miscalled.append("at_capacity")

    def on_scraped(self, page):
        self.miscalled.append("on_scraped")

    def ceiling_among(self, bands): ...
    async def on_cache_emptied(self, endpoint): ...


class Asks(epp.Validator):
    def setup(self):
        self.other = self.context.require(HasNamesakes)

    def validate(self, request): ...


async def test_a_namesake_is_neither_refused_nor_called():
    config = load.load_text(
        json.dumps(
            {
                "plugins": [{"type": f"{__name__}:HasNamesakes", "name": "old"}],
                "featureGates": ["flowControl"],
                "flowControl": {"saturationDetector": {"pluginRef": "old"}, "usageLimitPolicyPluginRef": "old"},
            }
        )
    )
    director = build_director(config, pool := Pool())
    pool.replace(make_endpoints(2))
    pool.record_metrics(pool.endpoints[0], epp.ServerMetrics(), 0)
    pool.note_cache_emptied(pool.endpoints[0])
    assert route(director).response.endpoint is pool.endpoints[1]
    assert director.context.require(HasNamesakes).miscalled == []
    assert not director.context.metrics.counters["epp_plugin_errors_total"].series
    said = "\n".join(config.notices)
    assert "HasNamesakes.probe would never be called; inherit epp.experimental.Prober" in said
    assert "HasNamesakes.stage_of is not called as a hook, which would be `def stage_of(self, profile)`" in said


def test_only_a_role_has_a_default_type():
    assert isinstance(make_plugin(Asks).other, HasNamesakes)


@pytest.mark.parametrize(
    ("fields", "health"),
    [
        ({}, Health.HEALTHY),
        ({"ejected": True}, Health.EJECTED),
        ({"suspect": True, "ejected": False}, Health.SUSPECT),
        ({"health": Health.SUSPECT}, Health.SUSPECT),
        ({"health": Health.EJECTED}, Health.EJECTED),
    ],
)
def test_an_endpoint_is_made_with_a_health_or_with_its_flags(fields, health):
    assert make_endpoint(**fields).health is health
