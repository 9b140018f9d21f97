import pytest

import epp
from tests.harness.inprocess import make_director, make_endpoints, route

IMAGE = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "u"}}]}]}
DECODER, PREFILLER, ENCODER = (endpoint.address for endpoint in make_endpoints(3))


def disaggregated(handler, roles=("decode", "prefill", "encode"), decider="{nonCachedTokens: 100}"):
    endpoints = make_endpoints(len(roles))
    for endpoint, role in zip(endpoints, roles, strict=True):
        endpoint.labels = {"llm-d.ai/role": role}
    config = f"""
    plugins:
    - {{type: decode-filter}}
    - {{type: prefill-filter}}
    - {{type: encode-filter}}
    - {{type: always-disagg-pd-decider, name: always}}
    - {{type: always-disagg-multimodal-decider, name: media}}
    - {{type: prefix-based-pd-decider, parameters: {decider}}}
    - {handler}
    schedulingProfiles:
    - {{name: decode, plugins: [{{pluginRef: decode-filter}}]}}
    - {{name: prefill, plugins: [{{pluginRef: prefill-filter}}]}}
    - {{name: encode, plugins: [{{pluginRef: encode-filter}}]}}
    """
    return make_director(config, endpoints)


ALWAYS = "{type: disagg-profile-handler, parameters: {deciders: {prefill: always, encode: media}}}"


def prefiller(director, tokens):
    return route(director, {"prompt": list(range(tokens))}).request.headers.get("x-prefiller-host-port")


@pytest.mark.parametrize("bodies_on", [True, False])
def test_the_prefill_pod_is_booked_until_the_answer_starts(bodies_on):
    director = disaggregated(ALWAYS)
    exchange = route(director, {"prompt": [1, 2, 3]})

    def loads():
        return [endpoint.in_flight for endpoint in director.pool.endpoints]

    assert exchange.response.result.addresses == [DECODER]
    assert (exchange.request.headers["x-prefiller-host-port"], loads()) == (PREFILLER, [1, 1, 0])
    director.responses.headers(exchange, {":status": "200"}, bodies_on=bodies_on)
    if bodies_on:
        assert loads() == [1, 1, 0]
        director.responses.chunk(exchange, b"data: 1\n\n", False)
    assert loads() == [1, 0, 0]
    director.close(exchange)
    assert loads() == [0, 0, 0]


def test_media_gets_an_encoder():
    director = disaggregated(ALWAYS)
    assert route(director, IMAGE, "/v1/chat/completions").request.headers["x-encoder-hosts-ports"] == ENCODER
    assert "x-encoder-hosts-ports" not in route(director).request.headers
    decisions = director.context.metrics.counters["llm_d_epp_disagg_decision_total"].series
    assert [labels[-1] for labels in decisions] == ["encode-prefill-decode", "prefill-decode"]


@pytest.mark.parametrize(
    "handler",
    [
        "{type: disagg-profile-handler, parameters: {deciders: {prefill: prefix-based-pd-decider}}}",
        "{type: pd-profile-handler}",
    ],
)
def test_only_enough_uncached_tokens_are_worth_a_split(handler):
    director = disaggregated(handler)
    assert [prefiller(director, tokens) for tokens in (128, 227, 292)] == [PREFILLER, None, PREFILLER]  # 128, 99, 100.
    assert prefiller(disaggregated(handler, decider="{}"), 5000) is None
    assert prefiller(disaggregated(handler, decider="{nonCachedTokens: 1, promptTokens: 500}"), 499) is None


def test_a_stage_runs_only_with_a_decider_or_prefill_first():
    assert prefiller(disaggregated("{type: disagg-profile-handler}"), 500) is None
    first = "{type: disagg-profile-handler, parameters: {stageOrder: prefill-first}}"
    assert list(route(disaggregated(first)).response.result.picks) == ["prefill", "decode"]


def test_no_prefill_pod_means_decode_only_and_no_decode_pod_is_503(caplog):
    route(disaggregated(ALWAYS))
    assert not caplog.text
    exchange = route(disaggregated(ALWAYS, ["decode"]), headers={"x-prefiller-host-port": "127.6.6.6:80"})
    assert "decode pods do its work" in caplog.text
    assert "x-prefiller-host-port" not in exchange.request.headers
    with pytest.raises(epp.Reject) as refusal:
        route(disaggregated(ALWAYS, ["prefill"]))
    assert refusal.value.status == 503


def test_data_parallel_routes_through_the_primary_port():
    data_parallel = make_director("plugins: [{type: data-parallel-profile-handler, parameters: {primaryPort: 7}}]", 1)
    for director in (data_parallel, disaggregated("{type: pd-profile-handler, parameters: {primaryPort: 7}}")):
        exchange = route(director)
        assert exchange.response.result.addresses == ["127.0.1.1:7"]
        assert exchange.request.headers["x-data-parallel-host-port"] == DECODER
