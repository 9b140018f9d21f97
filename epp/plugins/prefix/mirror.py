"""What the approximate index has learned of the pool's caches. It outlives a reload."""

from collections import deque
from collections.abc import Iterator

import epp
from epp.plugins.prefix.corrections import Corrections
from epp.plugins.prefix.tree import Cache, Lease, PrefixTree

REFUSAL_SECONDS = 0.5
_LONG_PREFILL_BLOCKS = 32
HISTORY_SECONDS = 600.0
_HISTORY_BLOCKS = 2_000_000
_HISTORY_PROMPTS = 24_000


class EndpointCache(Cache[epp.Endpoint]):
    __slots__ = ("reported_tokens",)

    def __init__(self, endpoint: epp.Endpoint) -> None:
        super().__init__(endpoint, 0)
        self.reported_tokens = 0
        """Its capacity, from the last scrape that had one."""


class Mirror:
    """One endpoint's cache as it stands, in the tokens of `request.prompt_tokens`' estimate. Read it at once."""

    __slots__ = ("block_tokens", "cache", "capacity", "idle_tokens", "running")

    def __init__(self, cache: Cache[epp.Endpoint], block_tokens: int) -> None:
        self.cache, self.block_tokens = cache, block_tokens
        self.capacity = cache.capacity * block_tokens
        self.running = cache.leased * block_tokens
        """The prompts of the requests that are placed there. A block that they share counts once."""
        self.idle_tokens = (cache.idle + cache.unmatchable) * block_tokens
        """Prompts and answers that no request is using."""

    def idle(self) -> Iterator[tuple[float, float]]:
        """When each part fell idle, and its tokens, in the order of eviction."""
        return self.cache.by_age(float(self.block_tokens))


class Mirrors:
    def __init__(self) -> None:
        self.tree: PrefixTree[epp.Endpoint] = PrefixTree()
        self.caches = epp.Slot(EndpointCache)
        self.corrections = Corrections(self.tree)
        self.history: PrefixTree[None] = PrefixTree()
        """Recent prompts wherever they went, evicted or not."""
        self.history_cache = Cache(None, _HISTORY_BLOCKS, _HISTORY_PROMPTS)
        self.released_blocks = 0.0
        """All that this replica's own requests have ever left idle in the history."""
        self.keeps_history = False
        self._unanswered: deque[tuple[float, Lease[epp.Endpoint], int]] = deque()

    def place(self, digests: bytes, cache: Cache[epp.Endpoint], now: float) -> Lease[epp.Endpoint]:
        """Leases a prompt on an endpoint."""
        self.make_room_for_unanswered(now)
        held = cache.leased + cache.idle
        lease = self.tree.lease(digests, cache)
        if (new_blocks := cache.leased + cache.idle - held) >= _LONG_PREFILL_BLOCKS:
            self._unanswered.append((now + REFUSAL_SECONDS, lease, new_blocks))
        return lease

    def make_room_for_unanswered(self, now: float) -> None:
        """A server evicts when it starts a prefill, which can be long before it answers. A refusal comes at once."""
        while self._unanswered and self._unanswered[0][0] <= now:
            self.tree.make_room(*self._unanswered.popleft()[1:])

    def remember(self, digests: bytes) -> Lease[None] | None:
        """Holds a prompt in the history, if there is one."""
        return self.history.lease(digests, self.history_cache) if self.keeps_history else None

    def release_from_history(self, lease: Lease[None], now: float, served: bool) -> int:
        """Returns how many blocks fell idle."""
        fell_idle = self.history.release(lease, now, served)
        self.history.forget(self.history_cache, now - HISTORY_SECONDS)
        return fell_idle
