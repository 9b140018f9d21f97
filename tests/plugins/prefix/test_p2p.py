from collections import Counter

import pytest

import epp
from epp.experimental import Health, PrefixMatch
from epp.plugins.prefix.p2p import SOURCE_HEADER, P2pSourceProducer
from epp.testing import make_endpoint, make_plugin, make_request
from tests.harness.inprocess import make_director, make_endpoints, route


def sources(held, offloaded=None, picks=None, count=1, **parameters):
    """The last of `held` serves, unless `picks` says otherwise. A block is 16 tokens."""
    plugin = make_plugin(P2pSourceProducer, parameters)
    match = PrefixMatch(blocks=10, block_tokens=16, prompt_tokens=160, held=held, offloaded=offloaded)
    plugin._index.match = lambda request: match
    request, named = make_request(), Counter()
    for number in range(count):
        request.id = f"request-{number}"
        plugin.pre_request(request, epp.SchedulingResult("decode", picks or {"decode": [list(held)[-1]]}))
        named[request.headers.pop(SOURCE_HEADER, None)] += 1
    return named


@pytest.mark.parametrize(("delta", "pulls"), [(48, True), (49, False)])
def test_a_source_must_hold_enough_more(delta, pulls):
    source, serving = make_endpoint(), make_endpoint()
    assert sources({source: 5, serving: 2}, minCachedTokenDelta=delta) == {source.address if pulls else None: 1}


def test_sources_within_one_block_are_drawn_by_their_queues():
    idle, busy, short, sick, serving = (make_endpoint(metrics=epp.ServerMetrics(waiting=n)) for n in (0, 3, 0, 0, 0))
    sick.health = Health.EJECTED
    named = sources({idle: 7, busy: 8, short: 6, sick: 10, serving: 0}, count=1000)
    assert named.keys() == {idle.address, busy.address}
    assert named[idle.address] / 1000 == pytest.approx(1 / (1 + 1 / 4), abs=0.04)


def test_only_offloaded_blocks_can_be_pulled_and_the_prefill_pod_is_the_one_that_computes():
    gpu, cpu, serving = make_endpoint(), make_endpoint(), make_endpoint()
    assert sources({gpu: 9, cpu: 4, serving: 0}, offloaded={cpu: 4}) == {cpu.address: 1}
    assert sources({gpu: 9, serving: 0}, picks={"decode": [serving], "prefill": [gpu]}) == {None: 1}


def test_with_the_approximate_index_and_a_clients_own_header():
    config = "plugins: [{type: p2p-source-producer}, {type: active-request-scorer}]"
    director, body = make_director(config, make_endpoints(2)), {"prompt": "word " * 500}
    first, second = (route(director, body, headers={SOURCE_HEADER: "127.0.0.9:1"}) for _ in range(2))
    assert SOURCE_HEADER not in first.request.headers
    assert second.request.headers[SOURCE_HEADER] == first.response.endpoint.address
