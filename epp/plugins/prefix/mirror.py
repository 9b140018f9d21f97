"""What the approximate index has learned of the pool's caches. It outlives a reload."""

from collections.abc import Iterator
from dataclasses import dataclass

import epp
from epp.plugins.prefix.corrections import Corrections
from epp.plugins.prefix.tree import Cache, PrefixTree

HISTORY_SECONDS = 600.0
_HISTORY_BLOCKS = 2_000_000
_HISTORY_PROMPTS = 32_768


@dataclass(frozen=True, slots=True)
class Mirror:
    """One endpoint's cache, in the tokens of `request.prompt_tokens`' estimate."""

    cache: Cache[epp.Endpoint]
    block_tokens: int

    @property
    def capacity(self) -> int:
        return self.cache.capacity * self.block_tokens

    @property
    def running(self) -> int:
        """The prompts of the requests that are placed there. A block that they share counts once."""
        return self.cache.leased * self.block_tokens

    @property
    def idle_tokens(self) -> float:
        """Prompts and answers that no request is using."""
        return (self.cache.idle + self.cache.unmatchable) * self.block_tokens

    def idle(self) -> Iterator[tuple[float, float]]:
        """When each part fell idle, and its tokens, in the order of eviction."""
        return ((since, blocks * self.block_tokens) for since, blocks in self.cache.by_age())


class Mirrors:
    def __init__(self) -> None:
        self.tree: PrefixTree[epp.Endpoint] = PrefixTree()
        self.caches: epp.Slot[Cache[epp.Endpoint]] = epp.Slot(lambda endpoint: Cache(endpoint, 0))
        self.reported_tokens: epp.Slot[int] = epp.Slot()
        """Each endpoint's capacity, from the last scrape that had one."""
        self.corrections = Corrections(self.tree)
        self.history: PrefixTree[None] = PrefixTree()
        """Recent prompts wherever they went, evicted or not."""
        self.history_cache = Cache(None, _HISTORY_BLOCKS, _HISTORY_PROMPTS)
        self.released_blocks = 0.0
        """All that has ever fallen idle in the history."""
        self.unsent: list[tuple[str, bytes]] = []
        """The address and digests of each prompt that other replicas have yet to hear of."""
