import copy
import sys
from types import SimpleNamespace

import pytest

import epp
from epp.experimental import PrefixIndex, PrefixMatch
from epp.plugins.prefix.producer import ApproxPrefixCacheProducer
from epp.testing import make_endpoint, make_request
from tests.harness.inprocess import make_director, route
from tests.harness.prefixes import answer, gauge, held, reload, serve

CHAT = {
    "model": "m",
    "messages": [
        {"role": "system", "content": "long " * 400},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}]},
    ],
}


def with_producer(parameters="{}", endpoints=1):
    director = make_director(f"plugins: [{{type: approx-prefix-cache-producer, parameters: {parameters}}}]", endpoints)
    return director, director.pipeline.context.require(ApproxPrefixCacheProducer)


def size(director):
    return sum(gauge(director, "llm_d_epp_prefix_indexer_size").values())


def text(letter, blocks=4):
    return {"model": "m", "prompt": letter * 256 * blocks}


def ratio(director, producer, body, path="/v1/completions"):
    exchange = route(director, body, path)
    return producer.match(exchange.request).ratio(exchange.response.endpoint)


def other_image(body):
    body["messages"][1]["content"][0]["image_url"]["url"] = "https://example.com/b.png"


@pytest.mark.parametrize(
    "change",
    [
        lambda body: body.update(tools=[{"type": "function", "function": {"name": "f"}}]),
        lambda body: body.update(cache_salt="pepper"),
        lambda body: body.update(model="an-adapter"),
        other_image,
    ],
)
def test_requests_that_an_engine_would_not_share_are_no_full_match(change):
    director, producer = with_producer()
    changed = copy.deepcopy(CHAT)
    change(changed)
    assert ratio(director, producer, CHAT, "/v1/chat/completions") == 0
    assert ratio(director, producer, CHAT | {"temperature": 1}, "/v1/chat/completions") == 1
    assert ratio(director, producer, changed, "/v1/chat/completions") < 1


def test_a_removed_endpoints_entries_go():
    director, producer = with_producer()
    serve(director, text("x"))
    running = route(director, text("y"))
    assert size(director) == 8
    director.pool.replace([])
    answer(director, running)
    assert (size(director), producer._tree._root.children) == (0, {})


@pytest.mark.parametrize(
    ("parameters", "blocks"),
    [
        ("{}", 5),
        ("{autoTune: false}", 20),
        ("{autoTune: false, lruCapacityPerServer: 7}", 7),
        ("{autoTune: false, blockSizeTokens: 128}", 10),
        ("{autoTune: false, maxPrefixTokensToMatch: 192}", 3),
        ("{autoTune: false, maxPrefixTokensToMatch: 0, maxPrefixBlocksToMatch: 2}", 2),
    ],
)
def test_parameters_bound_the_index(parameters, blocks):
    director, _ = with_producer(parameters)
    director.pool.record_metrics(director.pool.endpoints[0], epp.ServerMetrics(block_size=16, block_count=20), 0)
    route(director, {"prompt": list(range(1280))})
    assert size(director) == blocks


def test_prefer_if_available():
    director, _ = with_producer()
    for _ in range(2):
        exchange = director.open({":method": "POST", ":path": "/v1/completions", "prefer": "if-available"})
        with pytest.raises(epp.Reject) as refusal:
            director.route(exchange, b'{"model": "m", "prompt": "hello"}')
        exchange.refusal = refusal.value
        director.close(exchange)
        assert refusal.value.status == 412
    route(director)
    assert route(director, headers={"prefer": "if-available"}).response


@pytest.mark.parametrize("status", [401, 400, 503])
def test_requests_that_the_server_refuses_leave_nothing_and_push_nothing_out(status):
    director, _ = with_producer("{lruCapacityPerServer: 12}")
    for letter in "ab":
        serve(director, text(letter))
    junk = [route(director, {"model": "m", "prompt": f"{number:4}" * 640}) for number in range(100)]
    again = route(director, text("a"))
    serve(director, text("c"))
    for exchange in (*junk, again):
        answer(director, exchange, status)
    assert (size(director), [held(director, text(letter)) for letter in "abc"]) == (12, [[1], [1], [1]])
    serve(director, text("d"))
    assert held(director, text("a")) == [0], "the refused repeat did not make it recent"


def test_a_refused_request_leaves_nothing_with_other_replicas():
    director, producer = with_producer()
    producer.sharing = True
    serve(director, text("a"), status=401)
    serve(director, text("b"))
    other, its_producer = with_producer()
    its_producer.apply_updates(producer.take_updates(), other.pool.by_address)
    assert (held(other, text("a")), held(other, text("b"))) == ([0], [1])


def test_a_fallback_moves_the_credit():
    director, _ = with_producer(endpoints=2)
    exchange = route(director, text("a"))
    (other,) = set(director.pool.endpoints) - {exchange.response.endpoint}
    answer(director, exchange, served=other.address)
    assert held(director, text("a")) == [each is other for each in director.pool.endpoints]


def test_a_prefill_stage_is_indexed_whatever_its_profile_is_called():
    config = """
    plugins:
      - {type: approx-prefix-cache-producer}
      - {type: always-disagg-pd-decider}
      - type: disagg-profile-handler
        parameters: {profiles: {prefill: warm, decode: main}, deciders: {prefill: always-disagg-pd-decider}}
      - {type: label-selector-filter, name: first, parameters: {matchLabels: {n: "0"}}}
      - {type: label-selector-filter, name: second, parameters: {matchLabels: {n: "1"}}}
    schedulingProfiles: [{name: warm, plugins: [{pluginRef: first}]}, {name: main, plugins: [{pluginRef: second}]}]
    """
    director = make_director(config, [make_endpoint(labels={"n": str(number)}) for number in range(3)])
    serve(director, text("a"))
    assert held(director, text("a")) == [1, 1, 0]


def test_a_match_is_fresh_until_its_request_is_placed():
    director, producer = with_producer()
    waiting = director.open({":method": "POST", ":path": "/v1/completions"})
    director.read(waiting, make_request(text("a")).body)
    (endpoint,), request = director.pool.endpoints, waiting.request
    assert producer.match(request).ratio(endpoint) == 0
    serve(director, text("a", 2))
    assert producer.match(request).ratio(endpoint) == 0.5
    request.set_field("prompt", "a" * 512 + "b" * 1536)
    assert producer.match(request).ratio(endpoint) == 0.25
    director.dispatch(waiting)
    assert producer.match(request).ratio(endpoint) == 0.25


def test_the_mirror_has_ages_and_the_history_outlasts_eviction():
    clock = [0.0]
    director = make_director(
        "plugins: [{type: approx-prefix-cache-producer, parameters: {lruCapacityPerServer: 10}}]",
        1,
        now=lambda: clock[0],
    )
    producer = director.pipeline.context.require(ApproxPrefixCacheProducer)
    producer.remember_evicted()
    producer.usual_answer_tokens = 64
    for clock[0], letter in enumerate("abc", 1):
        serve(director, text(letter))
    running = route(director, text("c", 5))
    mirror = producer.mirror(*director.pool.endpoints)
    assert (mirror.capacity, mirror.running, mirror.idle_tokens) == (640, 320, 384)
    assert list(mirror.idle()) == [(2, 192), (3, 192)], "what is left of b, then the three short answers as one"
    assert producer.released_tokens == 3 * 320
    assert producer.last_used(running.request) == [(256, 3)]
    assert producer.last_used(make_request(text("a"))) == [(256, 1)] and held(director, text("a")) == [0]


class LastHoldsAll(PrefixIndex):
    def match(self, request):
        return PrefixMatch(blocks=1, block_tokens=9, prompt_tokens=9, held={self.context.endpoints[-1]: 1})


@pytest.mark.parametrize("scorer", ["prefix-cache-scorer", "token-load-scorer"])
def test_a_users_index_serves_the_built_in_scorers(scorer, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(LastHoldsAll=LastHoldsAll))
    director = make_director(f"plugins: [{{type: {scorer}}}, {{type: 'mine:LastHoldsAll'}}]", 8)
    assert {serve(director, text(letter)).response.endpoint for letter in "abcd"} == {director.pool.endpoints[-1]}


def test_the_index_outlives_a_reload():
    config = "plugins: [{type: prefix-cache-scorer}]"
    director = make_director(config, 1)
    serve(director, text("a"))
    running = route(director, text("b"))
    reload(director, config)
    answer(director, running)
    assert (held(director, text("a")), held(director, text("b")), size(director)) == ([1], [1], 8)
