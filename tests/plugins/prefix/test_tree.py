import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epp.plugins.prefix import tree as tree_module
from epp.plugins.prefix.holders import Holders
from epp.plugins.prefix.tree import Cache, PrefixTree


def digests(blocks):
    return b"".join(bytes([block]) * 8 for block in blocks)


def prefixes(prompt):
    return [tuple(prompt[:length]) for length in range(1, len(prompt) + 1)]


def nodes(node):
    return 1 + sum(map(nodes, node.children.values()))


def serve(tree, cache, prompt, now=0, answer=0):
    return tree.release(tree.lease(digests(prompt), cache), now, True, answer)


PROMPTS = st.lists(st.integers(0, 2), min_size=1, max_size=7)
HOLDERS = st.sampled_from("abc")


@pytest.mark.parametrize("few", [1, 32])
@settings(max_examples=150, deadline=None)
@given(
    st.lists(st.tuples(HOLDERS, st.sampled_from(["serve", "serve", "hold", "refuse", "forget"]), PROMPTS), max_size=40),
    st.integers(1, 14),
    PROMPTS,
)
def test_the_tree_is_a_block_lru_that_unaccepted_leases_never_disturb(few, steps, capacity, probe):
    tree, caches = PrefixTree(), {holder: Cache(holder, capacity) for holder in "abc"}
    lrus, unaccepted = {holder: {} for holder in "abc"}, []
    for now, (holder, action, prompt) in enumerate(steps):
        lru, cache = lrus[holder], caches[holder]
        if action == "forget":
            tree.forget(cache)
            lru.clear()
        elif action == "hold":
            unaccepted.append((tree.lease(digests(prompt), cache), prompt[:capacity]))
        elif action == "refuse" and unaccepted:
            tree.release(unaccepted.pop(0)[0], now, served=False)
        elif action == "serve":
            serve(tree, cache, prompt, now)
            for key in reversed(prefixes(prompt)):  # The tail is the first to go.
                lru.pop(key, None)
                lru[key] = now
            while len(lru) > capacity:
                del lru[next(iter(lru))]
        leased = {h: {k for each, p in unaccepted if each.cache.holder == h for k in prefixes(p)} for h in lrus}
        for wanted in (probe, prompt):
            held = {h: sum(key in lrus[h] or key in leased[h] for key in prefixes(wanted)) for h in lrus}
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(tree_module, "_FEW_HOLDERS", few)
                assert dict(tree.match(digests(wanted))) == {h: count for h, count in held.items() if count}
        for h, each in caches.items():
            idle = sorted(since for key, since in lrus[h].items() if key not in leased[h])
            assert [since for since, blocks in each.by_age() for _ in range(int(blocks))] == idle
            assert (each.kept, each.leased, each.idle) == (len(lrus[h]), len(leased[h]), len(idle))
        assert nodes(tree._root) <= 1 + 2 * (sum(each.prompts.count for each in caches.values()) + len(unaccepted))


@settings(max_examples=150, deadline=None)
@given(st.lists(st.tuples(HOLDERS, PROMPTS, st.integers(0, 5)), max_size=40), st.integers(1, 14))
def test_running_requests_keep_their_prompts_and_nothing_is_left_behind(steps, capacity):
    tree, caches, running = PrefixTree(), {holder: Cache(holder, capacity) for holder in "abc"}, []
    for now, (holder, prompt, chance) in enumerate(steps):
        running.append((lease := tree.lease(digests(prompt), caches[holder]), prompt))
        if chance % 2:
            tree.accept(lease, now)
        if chance < len(running):
            tree.release(running.pop(chance)[0], now, served=chance < 2, answer_blocks=chance / 2)
        for lease, prompt in running:
            assert tree.match(digests(prompt))[lease.cache.holder] >= min(len(prompt), capacity)
    for lease, _ in running:
        tree.release(lease, len(steps), served=False)
    for cache in caches.values():
        assert cache.idle + cache.unmatchable == sum(blocks for _, blocks in cache.by_age()) < capacity + 1
        tree.forget(cache)
        assert (cache.kept, cache.leased, cache.idle, cache.unmatchable) == (0, 0, 0, 0)
    assert nodes(tree._root) == 1


def test_answers_take_room_and_leave_in_their_turn():
    tree, cache = PrefixTree(), Cache("a", 12)
    serve(tree, cache, [1, 2, 3], now=1, answer=5)
    serve(tree, cache, [4, 5, 6], now=2, answer=4)
    assert list(cache.by_age()) == [(1, 2), (1, 3), (2, 4), (2, 3)]
    serve(tree, cache, [7, 8, 9], now=3)
    assert tree.runs(digests([1, 2, 3]), "a") == [(2, 1)]


def test_tiny_prompts_cannot_grow_the_tree_without_bound():
    tree, cache = PrefixTree(), Cache("a", 10_000, max_prompts=10)
    for number in range(200):
        serve(tree, cache, [255, number])
    assert (cache.kept, nodes(tree._root)) == (11, 12)


def test_a_prefix_that_a_whole_large_pool_holds_is_matched_without_visiting_each():
    tree, caches = PrefixTree(), [Cache(number, 100) for number in range(100)]
    for cache in caches[1:]:
        serve(tree, cache, [1, 2, 3] if cache.holder == 70 else [1, 2])
    held = tree.match(digests([1, 2, 3, 4]))
    assert isinstance(held, Holders) and (next(iter(held)), held[70], held[5], len(held)) == (70, 3, 2, 99)
    held.pin([0])
    serve(tree, caches[0], [1, 2])
    assert 0 not in held and len(held) == 99
