"""Which endpoint holds which prompt prefix: a radix tree over block digests, with a mirror of each one's cache.

A node is a run of blocks, so a long prompt costs eight bytes a block and a few comparisons, not an entry a block.

The mirror works as an engine's cache does. A request takes a *lease* on its prompt's blocks, which then match but
displace nothing. Once the server accepts the request, the blocks are *kept*, and count against the capacity. When it
ends they fall idle, and the longest idle are evicted first, from the tail of their prompt. A lease that was never
accepted leaves the mirror exactly as it found it, unless room was made for it.
"""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from typing import Generic, TypeVar

from epp.plugins.prefix.holders import Holders

DIGEST_BYTES = 8
MAX_PROMPTS_PER_HOLDER = 2048
"""Bounds the nodes, which tiny prompts would otherwise make one of for each block."""

_FEW_HOLDERS = 32
_LEAST_ANSWER_BLOCKS = 4

H = TypeVar("H", bound=Hashable)
Run = tuple[int, float | None]
"""Some blocks in a row, and when they fell idle; None while a request is using them."""


class _Node(Generic[H]):
    __slots__ = ("children", "holders", "leases", "parent", "run")

    def __init__(self, run: bytes, parent: "_Node[H] | None") -> None:
        self.run = run
        self.parent = parent
        self.children: dict[bytes, _Node[H]] = {}
        self.holders: dict[H, _Prompt[H] | None] = {}
        """Each one's latest accepted prompt through the node, with which it will be evicted. None if only leased."""
        self.leases: dict[H, int] = {}
        """Of the holders that have any."""

    def idle_since(self, holder: H) -> float | None:
        keeper = self.holders[holder]
        return None if keeper is None or holder in self.leases else keeper.since


class _Prompt(Generic[H]):
    """An accepted prompt. It keeps the nodes from `end` upwards, as far as one that a later prompt has taken over."""

    __slots__ = ("end", "idle", "newer", "older", "since")

    def __init__(self, end: _Node[H], since: float) -> None:
        self.end = end
        self.since = since
        self.idle = 0
        self.older: _Prompt[H] | None = None
        self.newer: _Prompt[H] | None = None


class _Prompts(Generic[H]):
    """A linked list. An OrderedDict takes several times the room, and doubles that again as its entries turn over."""

    __slots__ = ("count", "newest", "oldest")

    def __init__(self) -> None:
        self.oldest: _Prompt[H] | None = None
        self.newest: _Prompt[H] | None = None
        self.count = 0

    def append(self, prompt: _Prompt[H]) -> None:
        if self.newest is None:
            self.oldest = prompt
        else:
            self.newest.newer, prompt.older = prompt, self.newest
        self.newest = prompt
        self.count += 1

    def discard(self, prompt: _Prompt[H]) -> None:
        older, newer = prompt.older, prompt.newer
        if older is not None:
            older.newer = newer
        elif prompt is self.oldest:
            self.oldest = newer
        else:
            return
        if newer is not None:
            newer.older = older
        else:
            self.newest = older
        prompt.older = prompt.newer = None
        self.count -= 1


class Cache(Generic[H]):
    """One holder's mirror. Sizes are in blocks."""

    __slots__ = (
        "answers",
        "capacity",
        "holder",
        "idle",
        "kept",
        "leased",
        "max_prompts",
        "presumed",
        "prompts",
        "unmatchable",
    )

    def __init__(self, holder: H, capacity: int, max_prompts: int = 0) -> None:
        self.holder = holder
        self.capacity = capacity
        self.max_prompts = max_prompts or MAX_PROMPTS_PER_HOLDER
        self.prompts: _Prompts[H] = _Prompts()
        """Those whose requests have ended."""
        self.answers: deque[list[float]] = deque()
        """When each ended, and its size. They take room, and nothing can match them."""
        self.kept = self.leased = self.idle = self.presumed = 0
        self.unmatchable = 0.0

    def by_age(self, block_size: float = 1.0) -> Iterator[tuple[float, float]]:
        """When each idle part fell idle, and its blocks times `block_size`, in the order of eviction."""
        answers = iter(self.answers)
        answer, prompt = next(answers, None), self.prompts.oldest
        while prompt:
            if prompt.idle:
                while answer and answer[0] <= prompt.since:
                    yield answer[0], answer[1] * block_size
                    answer = next(answers, None)
                yield prompt.since, prompt.idle * block_size
            prompt = prompt.newer
        while answer:
            yield answer[0], answer[1] * block_size
            answer = next(answers, None)


class Lease(Generic[H]):
    """A running request's hold on its prompt."""

    __slots__ = ("accepted", "cache", "end", "found", "is_open", "presumed")

    def __init__(self, cache: Cache[H], end: _Node[H], found: list[Run]) -> None:
        self.cache = cache
        self.end = end
        self.found = found
        """What the holder had of the prompt already, from its start."""
        self.accepted = False
        self.is_open = True
        self.presumed = 0
        """The blocks that room has been made for, while it is not yet accepted."""


class PrefixTree(Generic[H]):
    def __init__(self) -> None:
        self._root: _Node[H] = _Node(b"", None)
        self.version = 0
        """Changes whenever a match may."""

    def match(self, digests: bytes) -> Mapping[H, int]:
        """How many leading blocks each holder has. Those with none are left out."""
        few: dict[H, int] = {}
        many: list[tuple[Mapping[H, object], int]] = []
        below = 0
        for node, _, position in reversed(self._walk(digests)):
            if (count := len(node.holders)) == below:
                continue
            if count > _FEW_HOLDERS:
                many.append((node.holders, position // DIGEST_BYTES))
            else:
                deeper, few = few, dict.fromkeys(node.holders, position // DIGEST_BYTES)
                few.update(deeper)
            below = count
        return Holders(few, many) if many else few

    def runs(self, digests: bytes, holder: H) -> list[Run]:
        """What one holder has of a prompt, from its start."""
        return [
            (shared // DIGEST_BYTES, node.idle_since(holder))
            for node, shared, _ in self._walk(digests)
            if holder in node.holders
        ]

    def lease(self, digests: bytes, cache: Cache[H]) -> Lease[H]:
        """Holds a prompt for a request, or as much of it as the cache could."""
        self.version += 1
        digests = digests[: cache.capacity * DIGEST_BYTES]
        end, position = self._root, 0
        for node, shared, position in self._walk(digests):  # noqa: B007 - the last position is used below.
            end = self._split(node, shared) if shared < len(node.run) else node
        if position < len(digests):
            leaf = _Node(digests[position:], end)
            end.children[leaf.run[:DIGEST_BYTES]] = leaf
            end = leaf
        return self._lease(end, cache)

    def make_room(self, lease: Lease[H], blocks: int) -> None:
        """The server has not refused the request, so it is probably computing the prompt's new blocks."""
        if lease.is_open and not lease.accepted:
            lease.presumed += blocks
            lease.cache.presumed += blocks
            self._evict(lease.cache)

    def accept(self, lease: Lease[H], now: float) -> None:
        """The server has taken the request, so its prompt displaces others."""
        if not lease.accepted:
            lease.accepted = True
            lease.cache.presumed, lease.presumed = lease.cache.presumed - lease.presumed, 0
            self._keep(lease, now)
            self._evict(lease.cache)

    def release(self, lease: Lease[H], now: float, served: bool, answer_blocks: float = 0) -> int:
        """Returns how many blocks fell idle."""
        self.version += 1
        cache, node, holder, fell_idle = lease.cache, lease.end, lease.cache.holder, 0
        lease.is_open = False
        cache.presumed -= lease.presumed
        if served or lease.accepted:
            prompt = self._keep(lease, now)
            if node is not self._root:
                cache.prompts.append(prompt)
            self._add_answer(cache, answer_blocks, now)
        while (parent := node.parent) is not None:
            if (leases := node.leases.pop(holder)) > 1:
                node.leases[holder] = leases - 1
            else:
                if not node.leases:
                    node.leases.clear()  # Only this frees a dict's table, and most nodes are idle.
                blocks = len(node.run) // DIGEST_BYTES
                cache.leased -= blocks
                if keeper := node.holders[holder]:
                    keeper.idle += blocks
                    fell_idle += blocks
                else:
                    self._leave(node, holder)
            self._merge_down(node)
            node = parent
        cache.idle += fell_idle
        self._evict(cache)
        return fell_idle

    def forget(self, cache: Cache[H], until: float = float("inf")) -> None:
        """Evicts all that fell idle at or before a time."""
        while (oldest := cache.prompts.oldest) and oldest.since <= until:
            self._trim(cache, oldest, cache.kept)
        while cache.answers and cache.answers[0][0] <= until:
            cache.unmatchable -= cache.answers.popleft()[1]

    def _walk(self, digests: bytes) -> list[tuple[_Node[H], int, int]]:
        """Each node on the path, the bytes of it that are shared, and the position reached."""
        path, node, position = [], self._root, 0
        while child := node.children.get(digests[position : position + DIGEST_BYTES]):
            whole = digests.startswith(child.run, position)
            shared = len(child.run) if whole else _shared_bytes(child.run, digests, position)
            position += shared
            path.append((child, shared, position))
            if not whole:
                break
            node = child
        return path

    def _split(self, node: _Node[H], at: int) -> _Node[H]:
        """Returns the upper part. `node` stays the lower one, so the leases and prompts that end there stay true."""
        assert node.parent is not None
        upper = _Node(node.run[:at], node.parent)
        upper.holders, upper.leases = dict(node.holders), dict(node.leases)
        node.parent.children[upper.run[:DIGEST_BYTES]] = upper
        node.run, node.parent = node.run[at:], upper
        upper.children[node.run[:DIGEST_BYTES]] = node
        return upper

    def _lease(self, end: _Node[H], cache: Cache[H]) -> Lease[H]:
        node, holder = end, cache.holder
        found: list[Run] = []
        while node.parent is not None:
            leases, blocks = node.leases.get(holder, 0), len(node.run) // DIGEST_BYTES
            if leases:
                found.append((blocks, None))
            else:
                cache.leased += blocks
                if keeper := node.holders.setdefault(holder, None):
                    found.append((blocks, keeper.since))
                    keeper.idle -= blocks
                    cache.idle -= blocks
            node.leases[holder] = leases + 1
            node = node.parent
        found.reverse()
        return Lease(cache, end, found)

    def _keep(self, lease: Lease[H], now: float) -> _Prompt[H]:
        cache, node, holder, prompt = lease.cache, lease.end, lease.cache.holder, _Prompt(lease.end, now)
        while node.parent is not None:
            earlier = node.holders[holder]
            if earlier is None:
                cache.kept += len(node.run) // DIGEST_BYTES
            elif earlier.end is node:
                cache.prompts.discard(earlier)
            node.holders[holder] = prompt
            node = node.parent
        return prompt

    def _add_answer(self, cache: Cache[H], blocks: float, now: float) -> None:
        cache.unmatchable += blocks
        if cache.answers and cache.answers[-1][1] < _LEAST_ANSWER_BLOCKS:  # Bounds their number.
            blocks += cache.answers.pop()[1]
        if blocks:
            cache.answers.append([now, blocks])

    def _evict(self, cache: Cache[H]) -> None:
        while cache.prompts.count > cache.max_prompts and (oldest := cache.prompts.oldest):
            self._trim(cache, oldest, cache.kept)
        while (excess := int(cache.kept + cache.presumed + cache.unmatchable - cache.capacity)) > 0:
            oldest = cache.prompts.oldest
            if cache.answers and (oldest is None or cache.answers[0][0] <= oldest.since):
                answer = cache.answers[0]
                cache.unmatchable -= min(excess, answer[1])
                answer[1] -= excess
                if answer[1] <= 0:
                    cache.answers.popleft()
            elif oldest is not None:
                self._trim(cache, oldest, excess)
            else:
                return

    def _trim(self, cache: Cache[H], prompt: _Prompt[H], blocks: int) -> None:
        """Evicts so many blocks from a prompt's tail, or all that it keeps."""
        self.version += 1
        holder, node = cache.holder, prompt.end
        while blocks and node.holders.get(holder) is prompt:
            if len(node.run) > blocks * DIGEST_BYTES:
                self._split(node, len(node.run) - blocks * DIGEST_BYTES)
            size, parent = len(node.run) // DIGEST_BYTES, node.parent
            assert parent is not None
            cache.kept -= size
            blocks -= size
            if holder in node.leases:
                node.holders[holder] = None
            else:
                prompt.idle -= size
                cache.idle -= size
                self._leave(node, holder)
            self._merge_down(node)
            node = parent
        prompt.end = node
        if node.holders.get(holder) is not prompt:
            cache.prompts.discard(prompt)
            self._merge_down(node)

    def _leave(self, node: _Node[H], holder: H) -> None:
        assert node.parent is not None
        del node.holders[holder]
        if not node.holders:
            del node.parent.children[node.run[:DIGEST_BYTES]]

    def _merge_down(self, node: _Node[H]) -> None:
        """Joins a node that nothing ends or forks at any more to its child, so that old splits do not pile up."""
        if len(node.children) == 1 and node.parent is not None:
            (child,) = node.children.values()
            if child.holders == node.holders and child.leases == node.leases:
                child.run, child.parent = node.run + child.run, node.parent
                node.parent.children[child.run[:DIGEST_BYTES]] = child


def _shared_bytes(run: bytes, digests: bytes, position: int) -> int:
    low, high = 1, len(run) // DIGEST_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        if digests.startswith(run[: middle * DIGEST_BYTES], position):
            low = middle
        else:
            high = middle - 1
    return low * DIGEST_BYTES
