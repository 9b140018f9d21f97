"""What a client can and cannot make the picker do."""

import pytest

import epp
from epp.api.client_labels import MAX_UNDECIDED
from epp.requestcontrol.trust import HeaderTrust, parse_gateway_headers
from epp.state.objectives import Objectives
from tests.harness.inprocess import make_director, route
from tests.harness.telemetry import Page, metrics_port

STEERING = {
    "x-llm-d-inference-objective": "urgent",
    "x-gateway-inference-objective": "urgent",
    "x-llm-d-inference-fairness-id": "someone-else",
    "x-gateway-inference-fairness-id": "someone-else",
    "x-llm-d-model-name-rewrite": "costly",
    "x-gateway-model-name-rewrite": "costly",
    "x-llm-d-slo-ttft-ms": "1",
    "x-slo-tpot-ms": "1",
    "prefer": "return=minimal, If-Available",
}


def director_with(trust):
    objectives = Objectives()
    objectives.priorities = {"urgent": 9, "batch": -1}
    director = make_director(objectives=objectives)
    director.trust = trust
    return director


def test_by_default_a_client_steers():
    request = route(director_with(HeaderTrust()), headers=STEERING | {"prefer": ""}).request
    assert (request.priority, request.fairness_id, request.target_model) == (9, "someone-else", "costly")


def test_an_untrusted_client_steers_nothing_and_its_headers_go_no_further():
    request = route(director_with(HeaderTrust(trusts_clients=False)), headers=STEERING).request
    assert (request.priority, request.fairness_id, request.target_model) == (0, "default-flow", "m")
    assert request._header_changes.items() >= (dict.fromkeys(STEERING) | {"prefer": "return=minimal"}).items()


@pytest.mark.parametrize("trusts_clients", [True, False])
def test_the_gateways_headers_take_the_place_of_the_clients(trusts_clients):
    director = director_with(HeaderTrust(trusts_clients, parse_gateway_headers("tenant=X-Client-ID, objective=x-plan")))
    sent = STEERING | {"prefer": ""}
    request = route(director, headers=sent | {"x-client-id": "acme", "x-plan": "batch"}).request
    assert (request.priority, request.fairness_id) == (-1, "acme")
    request = route(director, headers=sent).request
    assert (request.priority, request.fairness_id) == (0, "default-flow")


@pytest.mark.parametrize("text", ["tenant", "priority=x-plan", "tenant="])
def test_a_mistyped_gateway_header_names_the_settings(text):
    with pytest.raises(ValueError, match="objective, tenant"):
        parse_gateway_headers(text)


def send(director, model, status=None, tenant=None):
    exchange = route(
        director, {"model": model, "prompt": "a"}, headers={"x-gateway-inference-fairness-id": tenant or model}
    )
    if status:
        end(director, exchange, status)
    return exchange


def end(director, exchange, status):
    director.responses.headers(exchange, {":status": status})
    director.close(exchange)


@pytest.mark.parametrize("config", [None, "{featureGates: [flowControl], plugins: [{type: queue-scorer}]}"])
async def test_requests_that_a_server_refuses_leave_no_label_and_are_still_counted(config):
    director = make_director(config)
    async with metrics_port(director) as client:
        send(director, "real", "200")
        for number in range(1100):
            send(director, f"junk-{number}", "404")
        send(director, "real", "401", tenant="junk")
        send(director, "real", "400")
        send(director, "newcomer", "200")
        text = (await client.get("/metrics")).text
    page = Page.of(director.context.metrics)
    assert "junk" not in text
    totals = [page("llm_d_epp_request_total", model_name=name) for name in ("real", "newcomer", "other")]
    assert totals == [3, 1, 1100]


async def test_one_bad_request_does_not_take_the_label_of_one_that_is_still_running():
    director = make_director()
    async with metrics_port(director):
        running = send(director, "real")
        send(director, "real", "400")
        assert Page.of(director.context.metrics)("llm_d_epp_request_running", model_name="real") == 1
        end(director, running, "200")
    assert Page.of(director.context.metrics)("llm_d_epp_request_total", model_name="real") == 2


async def test_requests_that_no_server_saw_keep_only_a_few_labels():
    director = make_director(endpoints=0)
    async with metrics_port(director):
        for number in range(200):
            exchange = director.open({":method": "POST", ":path": "/v1/completions"})
            with pytest.raises(epp.Reject) as refusal:
                director.route(exchange, b'{"model": "%d", "prompt": "a"}' % number)
            exchange.refusal = refusal.value
            director.close(exchange)
    errors = Page.of(director.context.metrics).series("llm_d_epp_request_error_total")
    assert (len(errors), sum(sample.value for sample in errors)) == (MAX_UNDECIDED + 1, 200)
