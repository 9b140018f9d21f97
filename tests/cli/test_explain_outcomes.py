"""Costs, forecasts, outcomes and the shadow in `epp explain`."""

import json

import pytest

from epp.config.build import build_shadow
from epp.config.load import load_text
from epp.telemetry.history import DECISIONS_KEPT, reference
from tests.harness.inprocess import route
from tests.harness.telemetry import metrics_port, run_command
from tests.telemetry.test_findings import Traffic


@pytest.fixture
async def traffic(capsys):
    made = Traffic(config=None)
    async with metrics_port(made.director) as made.client:

        async def explain(*arguments):
            status, printed = await run_command(capsys, "explain", *arguments, "--url", made.client.base_url)
            assert status == 0, printed
            return printed

        made.explain = explain
        yield made


async def test_a_cost_is_shown_in_parts_and_the_forecast_beside_what_happened(traffic):
    traffic.serve(1, seconds=0.4, prompt="word " * 2000, name="mine")
    (endpoint,) = json.loads(await traffic.explain("mine", "--json"))["profiles"][0]["endpoints"]
    cost, forecast = endpoint["cost"], endpoint["forecast"]
    assert len(cost["parts"]) > 1 and cost["seconds"] > 0
    rows = [line.split() for line in (await traffic.explain("mine")).splitlines()]
    assert ["pod-1", *(f"{seconds:.3f}" for seconds in (*cost["parts"].values(), cost["seconds"]))] in rows
    assert ["first", "token", f"{forecast['first_token_seconds'] * 1000:.1f}ms", "100.0ms"] in rows
    assert ["each", "later", "token", f"{forecast['token_seconds'] * 1000:.1f}ms", "100.0ms"] in rows
    assert ["ended", "after", "400ms:", "succeeded", "(200)"] in rows


async def test_slow_and_failed_requests_are_listed_and_outlast_the_history(traffic):
    assert "No recent request" in await traffic.explain("--failed")
    traffic.serve(0), traffic.serve(1, seconds=3, name="slow")
    traffic.serve(2, status=500, name="failed"), traffic.serve(0, status=400)
    for _ in range(DECISIONS_KEPT):
        traffic.serve(0)
    for name, ending in (("slow", "pod-1 3.0s succeeded (200)"), ("failed", "pod-2 200ms server-error (500)")):
        _, row = (await traffic.explain(f"--{name}")).splitlines()
        assert (row.split()[0], " ".join(row.split()[-4:])) == (reference(name), ending)
        assert (await traffic.explain(name)).startswith(f"Request {reference(name)} went to")


async def test_the_shadows_disagreements_are_listed_with_its_scores(traffic):
    director = traffic.director
    config = load_text(
        "plugins: [{type: label-selector-filter, parameters: {matchLabels: {a: b}}}, {type: queue-scorer}]"
    )
    director.swap_shadow(build_shadow(config, director, 1))
    traffic.pods[2].labels, traffic.pods[2].in_flight = {"a": "b"}, 500
    traffic.serve(2, name="agreed"), traffic.serve(0, name="refused")
    route(director, headers={"x-request-id": "other"})
    _, other, refused = (await traffic.explain("--shadow-differs")).splitlines()
    assert other.endswith("pick pod-2") and refused.endswith("refuse it with 503")
    assert (await traffic.explain()).splitlines()[-1].endswith("do the same")
    shadow = (await traffic.explain("other")).partition("The shadow config would pick pod-2\n")[2]
    assert "label-selector-filter removed pod-0, pod-1" in shadow and "queue-scorer x1" in shadow
