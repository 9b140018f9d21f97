"""Formats, order and sockets, with token keys."""

import asyncio
import logging
import socket

import msgspec
import pytest

from epp.api.endpoint import Endpoint
from epp.api.errors import SetupError
from epp.plugins.prefix.events.producer import PrecisePrefixCacheProducer
from epp.testing import make_request
from tests.harness.inprocess import make_director, route
from tests.harness.kv_events import removed, stored
from tests.harness.prefixes import answer, gauge, reload, serve
from tests.harness.processes import eventually, free_port

A, B, C = (list(range(first, first + 65)) for first in (1000, 2000, 3000))
STORE_A, STORE_B, STORE_C = (stored([ids[0] + n for n in range(4)], ids[:64]) for ids in (A, B, C))


def ids(prompt, **fields):
    return {"model": "m", "prompt": prompt, **fields}


async def test_stores_removals_and_a_reset(rig):
    _, subscriber, tell = await rig.pair()
    await tell(stored([1, 2], A[:32]), stored([3, 4], A[32:64], parent=2))
    assert [subscriber.cached(each) for each in (A, A[:64], A[:40] + B, B + A)] == [[64], [48], [32], [0]]
    await tell(stored([4], A[48:64], parent=3), removed(4), removed(3))
    assert subscriber.cached(A) == [32]
    await tell({"type": "AllBlocksCleared"})
    assert subscriber.cached(A) == [0]


async def test_arrays_that_are_shorter_or_longer_than_we_know(rig):
    _, subscriber, tell = await rig.pair()
    await tell(["BlockStored", [-1, -2], None, A[:32], 16, None], ["BlockStored", [3], None, B[:16], 16, *[None] * 20])
    await tell(["BlockRemoved", [-2]])
    assert (subscriber.cached(A), subscriber.cached(B)) == ([16], [16])


async def test_adapters_and_salts_have_caches_of_their_own(rig):
    _, subscriber, tell = await rig.pair()
    await tell(
        stored([1], A[:16], lora_name="tuned", lora_id=1, extra_keys=[["tuned"]]),
        stored([2, 3], A[:32], lora_name="tuned", extra_keys=[["tuned", "salt"], ["tuned"]]),
        stored([4, 5, 6], A[:48], cache_salt="salt"),
    )
    asked = (ids(A), ids(A, model="tuned"), ids(A, model="tuned", cache_salt="salt"), ids(A, cache_salt="salt"))
    assert [subscriber.cached(each) for each in asked] == [[0], [16], [32], [48]]


async def test_each_tier_is_tracked_apart_and_weighed(rig):
    _, subscriber, tell = await rig.pair()
    await tell(STORE_A, stored([1000, 1001, 1002], [], medium="CPU"), removed(1003, 1002, 1001))
    assert subscriber.cached(A) == [16 + 26]
    assert list(subscriber.index.match(make_request(ids(A))).offloaded.values()) == [48]
    await tell(removed(1002, 1001, 1000, medium="CPU"))
    assert subscriber.cached(A) == [16]


async def test_only_a_hybrid_models_dense_groups_count(rig):
    _, subscriber, tell = await rig.pair()
    window = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window"}
    await tell(STORE_A | window, STORE_B | window, STORE_A | {"group_idx": 1}, removed(1003, group_idx=0))
    assert (subscriber.cached(A), subscriber.cached(B)) == ([64], [0])


async def test_sglangs_pages_of_one_token_and_pairs(rig):
    _, subscriber, tell = await rig.pair()
    await tell(stored(list(range(-20, 0)), [[each, each + 1] for each in A[:20]]))
    await tell(*(stored([at], A[at : at + 1], parent=at - 1 if at > 20 else -1) for at in range(20, 50)))
    await tell(STORE_B | {"ownership": "someone else"})
    assert (subscriber.cached(A), subscriber.cached(B)) == ([48], [0])
    await tell(removed(*range(40, 50)))
    assert subscriber.cached(A) == [32]


async def test_bad_frames_are_counted_and_skipped_and_never_logged(rig, caplog):
    caplog.set_level(logging.DEBUG)
    publisher, subscriber, tell = await rig.pair()
    publisher.send(b"only one frame")
    async with subscriber.hearing(2):
        publisher.send(b"", bytes(8), b"\xc1")
        publisher.send(b"", bytes(8), msgspec.msgpack.encode({"secret": 31337}))
    odd = [{"type": "BlockMoved"}, 7, STORE_B | {"block_hashes": "31337"}]
    await tell(*odd, STORE_B | {"token_ids": ["31337"]}, STORE_C | {"block_size": 0}, STORE_A | {"novelty": 1})
    assert [subscriber.cached(each) for each in (A, B, C)] == [[64], [0], [0]]
    assert [subscriber.count("skipped", why) for why in ("bad_frame", "unknown_event", "bad_event")] == [3, 3, 1]
    assert "31337" not in caplog.text


async def test_memory_is_bounded_when_no_removal_comes(rig):
    _, subscriber, tell = await rig.pair(indexerConfig={"kvBlockIndexConfig": {"inMemoryConfig": {"size": 8}}})
    await tell(STORE_A, STORE_B, STORE_C)
    assert (subscriber.cached(A), subscriber.cached(C)) == ([0], [64])


async def test_memory_is_bounded_when_a_hash_is_stored_again_with_other_tokens(rig, monkeypatch):
    monkeypatch.setattr("epp.plugins.prefix.events.blocks._MAX_KEYS", 6)
    _, subscriber, tell = await rig.pair()
    await tell(*(stored([1, 2, 3, 4], prompt[:64]) for prompt in (A, B, C)))
    assert [subscriber.cached(each) for each in (A, B, C)] == [[0], [0], [64]]


@pytest.mark.parametrize("mishap", ["gap", "restart"])
async def test_without_replay_a_gap_or_a_restart_drops_what_was_known(rig, mishap):
    publisher, subscriber, tell = await rig.pair()
    await tell(STORE_A)
    publisher.publish(removed(1000), lost=True) if mishap == "gap" else publisher.restart()
    await tell(STORE_B)
    assert (subscriber.cached(A), subscriber.cached(B), subscriber.count("resets", mishap)) == ([0], [64], 1)


@pytest.mark.parametrize("topic_in_replays", [True, False])
async def test_replay_informs_a_late_joiner_fills_a_gap_and_shows_a_restart(rig, topic_in_replays):
    publisher = rig.publisher()
    publisher.topic_in_replays, publisher.number = topic_in_replays, 20_000  # Earlier ones have left its buffer.
    publisher.publish(STORE_A, lost=True)
    subscriber = await rig.subscribe(publisher, replay=True)

    async def all_after_replay(start):
        done = subscriber.count("replays", "done")
        assert await publisher.replay() == start
        await eventually(lambda: subscriber.count("replays", "done") > done)
        return [subscriber.cached(each)[0] for each in (A, B, C)]

    assert await all_after_replay(0) == [64, 0, 0]
    publisher.publish(removed(1003), STORE_B, lost=True)
    publisher.publish(removed(2003))
    assert await all_after_replay(20_000) == [48, 48, 0]

    publisher.log, publisher.number = [], 20_002  # It restarts, and we hear nothing until it has passed the old number.
    publisher.publish(STORE_C, lost=True)
    publisher.publish(lost=True)
    publisher.publish()
    assert await publisher.replay() == 20_002
    assert await all_after_replay(0) == [0, 0, 64]


async def test_live_events_go_on_when_a_replay_is_never_answered(rig):
    _, subscriber, tell = await rig.pair(replay=True)
    await tell(STORE_A)
    subscriber.time += 3
    await eventually(lambda: subscriber.count("replays", "failed"))
    assert subscriber.cached(A) == [64]


async def test_a_late_joiner_learns_an_old_prefix_from_a_request_that_continues_it(rig):
    publisher, subscriber, tell = await rig.pair()
    publisher.number = 50_000
    await tell(STORE_C, stored([9], B[16:32], parent=8))
    exchange = route(subscriber.director, ids(A))
    await tell(stored([3, 4], A[32:64], parent=2))
    answer(subscriber.director, exchange)
    assert (subscriber.cached(A), subscriber.count("skipped", "unknown_parent")) == ([64], 1)
    await tell(removed(4), removed(3), removed(2))
    assert subscriber.cached(A) == [0]


async def test_an_orphan_of_a_few_small_pages_is_not_looked_for_in_the_prompts(rig):
    _, subscriber, tell = await rig.pair(speculativeIndexing=False)
    await tell(stored(list(range(16)), C[:16]))
    route(subscriber.director, ids(A))
    await tell(stored([101], A[32:33], parent=100), stored([201], A[20:21], parent=200))
    assert (subscriber.cached(A), subscriber.count("skipped", "unknown_parent")) == ([0], 2)


@pytest.mark.parametrize("speculative", [True, False])
async def test_a_prompt_counts_from_when_it_is_sent_until_its_events_are_overdue(rig, speculative):
    _, subscriber, tell = await rig.pair(speculativeIndexing=speculative, speculativeTTL="2s")
    await tell(STORE_C)
    sent, refused = route(subscriber.director, ids(A)), route(subscriber.director, ids(B))
    subscriber.time = 60
    answer(subscriber.director, sent)
    answer(subscriber.director, refused, 401)
    assert (subscriber.cached(A), subscriber.cached(B)) == ([65 * speculative], [0])
    subscriber.time = 63
    await eventually(lambda: subscriber.cached(A) == [0])


async def test_a_silent_publisher_gives_way_to_the_approximate_index_and_says_so(rig, caplog):
    _, subscriber, tell = await rig.pair()
    prompts = [[number] * 256 for number in range(4)]

    def live():
        return gauge(subscriber.director, "epp_kv_events_live")["pod",]

    serve(subscriber.director, ids(prompts[0]))
    assert (live(), subscriber.cached(prompts[0])) == (0, [256])
    await tell(STORE_A)
    assert live()
    for prompt in prompts[1:]:
        serve(subscriber.director, ids(prompt))
    subscriber.time = 3
    await eventually(lambda: not live())
    assert subscriber.cached(prompts[1]) == [256] and caplog.text.count("no usable KV events") == 1
    await tell(STORE_B)
    assert (live(), subscriber.cached(prompts[1]), subscriber.cached(A)) == (1, [0], [64])


def ranks(host, count):
    return [Endpoint(name=f"{host}-rank-{rank}", pod=host, host=host, port=8000 + rank) for rank in range(count)]


def two_ports(*hosts):
    port = free_port(*hosts)
    while (following := free_port(*hosts)) != port + 1:
        port = following
    return port


@pytest.mark.parametrize("behind_one_port", [False, True])
async def test_each_rank_has_its_own_port_and_sequence(rig, behind_one_port):
    port = two_ports()
    first, second = rig.publisher(port=port), rig.publisher(port=port + 1)
    config = {"podDiscoveryConfig": {"socketPort": port}, "dataParallelRanks": 1 + behind_one_port}
    subscriber = rig.subscriber({"keys": "tokens", "kvEventsConfig": config}, ranks("127.0.0.1", 2 - behind_one_port))
    await asyncio.gather(first.subscribed(), second.subscribed())
    async with subscriber.hearing(2):
        first.publish(STORE_A)
        second.publish(STORE_B, rank=1)
    assert (subscriber.cached(A), subscriber.cached(B)) == (([64], [64]) if behind_one_port else ([64, 0], [0, 64]))


async def test_engines_that_connect_to_us_are_known_by_their_topics(rig, caplog):
    port, pool = two_ports(), ranks("127.0.0.2", 2) + ranks("127.0.0.3", 1)
    config = {"zmqEndpoint": f"tcp://127.0.0.1:{port}", "discoverPods": False, "dataParallelRanks": 2}
    subscriber = rig.subscriber({"keys": "tokens", "kvEventsConfig": config | {"topicFilter": "kv@"}}, pool)
    for topic, rank, store in (("127.0.0.2:8000", 1, STORE_A), ("127.0.0.3", 0, STORE_B), ("127.0.0.9:1", 0, STORE_C)):
        publisher = rig.publisher(connect=f"tcp://127.0.0.1:{port + rank}", topic=f"kv@{topic}@m")
        await publisher.subscribed()
        async with subscriber.hearing():
            publisher.publish(store, rank=rank)
    assert [subscriber.cached(each) for each in (A, B, C)] == [[0, 64, 0], [0, 0, 64], [0, 0, 0]]
    assert subscriber.count("skipped", "unknown_topic") == 1 and "kv@POD_IP:PORT@MODEL" in caplog.text
    subscriber.director.pool.replace([])
    subscriber.director.pool.replace(ranks("127.0.0.3", 1))
    await eventually(lambda: not subscriber.index._engines.live)
    assert subscriber.cached(B) == [0], "a pod that is made again starts from nothing"


async def test_a_port_that_is_taken_is_named_and_tried_again(rig, caplog, monkeypatch):
    monkeypatch.setattr("epp.plugins.prefix.events.producer.LISTEN_AGAIN_SECONDS", 0.01)
    with socket.create_server(("127.0.0.1", port := free_port())):
        rig.subscriber({"kvEventsConfig": {"zmqEndpoint": f"tcp://127.0.0.1:{port}", "discoverPods": False}})
        await eventually(lambda: "cannot listen for KV events" in caplog.text)
    assert "in use" in caplog.records[0].cause
    await rig.publisher(connect=f"tcp://127.0.0.1:{port}").subscribed()


async def test_a_reload_keeps_the_sockets_and_what_they_brought(rig):
    _, subscriber, tell = await rig.pair()
    await tell(STORE_A)
    reload(subscriber.director, subscriber.config)
    await tell(STORE_B)
    assert (subscriber.cached(A), subscriber.cached(B), subscriber.count("resets")) == ([64], [64], 0)


def test_the_older_scorer_adds_a_producer_or_uses_the_one_that_is_there():
    scorer = (
        "{type: precise-prefix-cache-scorer, parameters: {speculativeTTL: 5s, indexerConfig: {prefixStoreConfig: {}}}}"
    )
    for plugins, seconds in ((scorer, 5), (f"{{type: precise-prefix-cache-producer}}, {scorer}", 2)):
        director = make_director(f"plugins: [{plugins}, {{type: token-load-scorer}}]")
        (index,) = [each for each in director.plugins.all if isinstance(each, PrecisePrefixCacheProducer)]
        assert index.params.speculative_ttl == seconds
        assert {each.prefixes for each in director.plugins.all if hasattr(each, "prefixes")} == {index}


def test_a_config_that_could_hear_nothing_is_refused():
    with pytest.raises(SetupError, match="no events could arrive"):
        make_director(
            "plugins: [{type: precise-prefix-cache-producer, parameters: {kvEventsConfig: {discoverPods: no}}}]"
        )
