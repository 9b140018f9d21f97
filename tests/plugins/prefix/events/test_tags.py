"""Signed tags, against a block cache that evicts."""

from random import Random

import pytest

from tests.harness.inprocess import route
from tests.harness.kv_events import BlockCache, removed, stored
from tests.harness.prefixes import answer, serve


def text(seed, size=2048):
    return {"model": "m", "prompt": Random(seed).randbytes(size // 2).hex()}


async def run(cache, publisher, sender, listeners, body, headers=None):
    """Returns the request, and the tokens that the engine found cached."""
    exchange = route(sender.director, body, headers=headers)
    cached, events = cache.run(body["prompt"].encode(), exchange.request.headers.get("x-session-id"))
    async with listeners[0].hearing(), listeners[-1].hearing():
        publisher.publish(*events)
    answer(sender.director, exchange)
    return exchange.request, cached


async def test_replicas_with_no_store_predict_an_evicting_cache_though_they_joined_late(rig):
    publisher, first, _ = await rig.pair(keys="tags")
    replicas, cache, random = [first, await rig.subscribe(publisher, "tags")], BlockCache(1500), Random(0)
    chats = [text("system", 3000)["prompt"]] * 12
    cache.run(chats[0].encode())
    totals = []
    for turn in range(120):
        chat = random.randrange(12)
        chats[chat] += text(turn, random.randrange(100, 3000))["prompt"]
        body, sender = {"model": "m", "prompt": chats[chat]}, random.choice(replicas)
        (predicted,), other = (each.cached(body) for each in replicas)
        request, cached = await run(cache, publisher, sender, replicas, body)
        totals.append((request.prompt_tokens, cached, abs(predicted - cached), abs(predicted - other[0])))
    prompt, cached, error, disagreement = map(sum, zip(*totals[5:], strict=True))
    assert 0.3 < cached / prompt < 0.75, "the cache is too small for the chats"
    assert error / prompt < 0.03 and disagreement / prompt < 0.01


async def test_a_prompt_in_chunks_is_not_tied_to_the_templates_first_block_which_never_leaves(rig):
    _, subscriber, tell = await rig.pair(keys="tags", speculativeIndexing=False)
    cache, template = BlockCache(700), b"What the template puts first. " * 3
    prompts = [text(number, 20_000) for number in range(5)]
    for body in prompts:
        tag = serve(subscriber.director, body).request.headers["x-session-id"]
        await tell(*cache.run(template + body["prompt"].encode(), tag)[1])
    predicted = [subscriber.cached(body)[0] for body in prompts]
    assert predicted == pytest.approx([0, 0, 1100, 5000, 5000], abs=150)


async def test_an_answers_blocks_carry_no_keys(rig):
    _, subscriber, tell = await rig.pair(keys="tags", speculativeIndexing=False)
    tag = serve(subscriber.director, text(1)).request.headers["x-session-id"]
    await tell(stored(list(range(32)), [0] * 512, session_id=tag))
    await tell(*(stored([block], [0] * 16, block - 1, session_id=tag) for block in range(32, 64)))
    await tell(stored(list(range(32)), [], medium="CPU"), *map(removed, range(63, 31, -1)))
    assert subscriber.cached(text(1)) == [504]
    await tell(*map(removed, range(31, 15, -1)))
    assert subscriber.cached(text(1)) == [453], "half on the GPU, and half at the weight of CPU memory"
    assert subscriber.cached(text(1) | {"cache_salt": "s"}) == subscriber.cached(text(1) | {"model": "other"}) == [0]


async def test_a_tag_that_we_did_not_sign_is_ignored(rig, monkeypatch):
    publisher, subscriber, tell = await rig.pair(keys="tags")
    monkeypatch.delenv("EPP_TAG_SECRET")
    stranger = await rig.subscribe(publisher, "tags")
    await run(BlockCache(99), publisher, subscriber, [subscriber, stranger], text(1))
    request, _ = await run(BlockCache(99), publisher, stranger, [subscriber, stranger], text(2))
    await tell(*(stored([1], [0] * 16, session_id=tag) for tag in ("epp1.", "epp1.é", "epp1.AAAAA", "mine")))
    assert (subscriber.cached(text(1)), subscriber.cached(text(2))) == ([504], [0])
    assert (subscriber.count("skipped", "bad_signature"), subscriber.count("skipped", "untagged")) == (4, 1)
    assert text(2)["prompt"][:8] not in request.headers["x-session-id"]


async def test_a_clients_own_session_reaches_the_engine_and_its_prompts_are_still_matched(rig):
    publisher, subscriber, _ = await rig.pair(keys="tags")
    cache, headers = BlockCache(99), {"x-session-id": "mine"}
    await run(cache, publisher, subscriber, [subscriber], text(1))
    request, _ = await run(cache, publisher, subscriber, [subscriber], text(2), headers)
    assert request.headers["x-session-id"] == "mine" and "x-session-id" not in request._header_changes
    subscriber.time = 60
    await run(cache, publisher, subscriber, [subscriber], text(3))
    again = route(subscriber.director, text(2), headers=headers)
    assert subscriber.index.match(again.request).ratio(again.response.endpoint) == 1
    assert "x-session-id" not in route(subscriber.director, text(4) | {"session_id": "mine"}).request.headers


async def test_the_longest_prompt_has_a_tag_that_a_proxy_takes(rig):
    _, subscriber, _ = await rig.pair(keys="tags")
    assert len(route(subscriber.director, text(1, 3_000_000)).request.headers["x-session-id"]) < 1000


async def test_keys_follow_whether_most_requests_have_token_ids(rig):
    _, subscriber, tell = await rig.pair(keys="auto", speculativeIndexing=False)
    ids = {"model": "m", "prompt": list(range(65))}
    assert "x-session-id" not in serve(subscriber.director, ids).request.headers
    await tell(stored([1, 2, 3, 4], range(64)))
    for number in range(20):
        serve(subscriber.director, text(number), status=401)
    assert subscriber.cached(ids) == [64]
    tagged = ["x-session-id" in serve(subscriber.director, text(number)).request.headers for number in range(9)]
    assert (tagged[0], tagged[-1]) == (False, True)
    assert "x-session-id" in serve(subscriber.director, ids).request.headers, "one such request changes nothing"
