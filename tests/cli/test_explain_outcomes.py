"""Costs, forecasts, outcomes and the shadow in `epp explain`."""

import json

import pytest

from epp.config.build import build_shadow
from epp.config.load import load_text
from epp.telemetry.history import DECISIONS_KEPT, reference
from epp.testing import make_endpoint
from tests.harness.inprocess import make_director, route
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


@pytest.mark.parametrize("prefill_scorer", ["marginal-cost-scorer", "queue-scorer"])
async def test_a_split_requests_first_token_is_forecast_from_its_prefill_pod(prefill_scorer, capsys):
    config = f"""
    plugins:
    - type: always-disagg-pd-decider
    - {{type: disagg-profile-handler, parameters: {{deciders: {{prefill: always-disagg-pd-decider}}}}}}
    schedulingProfiles:
    - {{name: prefill, plugins: [{{pluginRef: prefill-filter}}, {{pluginRef: {prefill_scorer}}}]}}
    - {{name: decode, plugins: [{{pluginRef: decode-filter}}, {{pluginRef: marginal-cost-scorer}}]}}
    """
    director = make_director(config, [make_endpoint(labels={"llm-d.ai/role": role}) for role in ("prefill", "decode")])
    async with metrics_port(director) as client:
        for name in ("ahead", "mine"):
            route(director, {"model": "m", "prompt": f"{name} " * 20_000}, headers={"x-request-id": name})
        _, as_json = await run_command(capsys, "explain", "mine", "--json", "--url", client.base_url)
        _, text = await run_command(capsys, "explain", "mine", "--url", client.base_url)
    forecasts = {each["name"]: each["endpoints"][0].get("forecast") for each in json.loads(as_json)["profiles"]}
    (shown,) = [line.split()[2:] for line in text.splitlines() if line.split()[:2] == ["first", "token"]]
    if prefill_scorer == "queue-scorer":
        assert shown == []
    else:
        seconds = forecasts["prefill"]["first_token_seconds"] + forecasts["decode"]["token_seconds"]
        assert shown == [f"{seconds * 1000:.1f}ms"]
        assert seconds > 1.5 * forecasts["decode"]["first_token_seconds"]  # It waits for the one ahead.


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
