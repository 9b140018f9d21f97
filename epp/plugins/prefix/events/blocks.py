"""What one engine has stored, by tier, under keys that a request can be looked up by."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from epp.plugins.prefix.events.wire import Hash, Stored

SPARE_BITS = 4
"""Dropped from each 64-bit key, since Python keeps an integer of 60 bits in two thirds of the memory."""

_MAX_TIERS = 8
_MAX_KEYS = 1_000_000
"""In one tier. A hash that is stored again with other tokens leaves its former key with nothing to remove it."""


class Tier:
    """One medium: the GPU, or somewhere that blocks are offloaded to."""

    __slots__ = ("by_hash", "keys", "name", "weight")

    def __init__(self, name: str, weight: float) -> None:
        self.name = name
        self.weight = weight
        self.by_hash: dict[Hash, Any] = {}
        """The key that goes when a block is removed, or a tuple of several."""
        self.keys: set[Any] = set()

    def add(self, block: Hash, keys: Any) -> None:
        self.by_hash[block] = keys
        self.keys.update(keys if type(keys) is tuple else (keys,))

    def remove(self, blocks: Iterable[Hash]) -> None:
        """A block that was stored twice goes at its first removal: some repeated stores are never removed."""
        pop, discard = self.by_hash.pop, self.keys.discard
        for block in blocks:
            if type(keys := pop(block, None)) is tuple:
                self.keys.difference_update(keys)
            else:
                discard(keys)


class Blocks(ABC):
    """The base of the two ways of keying."""

    def __init__(self, weights: Mapping[str, float]) -> None:
        self._weights = weights
        self._by_medium: dict[str | None, Tier] = {}
        self.tiers: list[Tier] = []
        """The most useful first."""

    def __len__(self) -> int:
        return sum(len(tier.by_hash) for tier in self.tiers)

    @abstractmethod
    def store(self, event: Stored, tier: Tier) -> str:
        """Enters the event's blocks. Returns why it could not, or nothing. A malformed event may raise."""

    @abstractmethod
    def reach(self, prompt: Any, tier: Tier, start: int) -> int:
        """How far into a prompt a tier's blocks go, given that other tiers have it up to `start`."""

    def held(self, prompt: Any) -> float:
        """How much of the start of a prompt the engine has, with each part weighed by its best tier."""
        found, weighed = 0, 0.0
        for tier in self.tiers:
            if (reach := self.reach(prompt, tier, found)) > found:
                found, weighed = reach, weighed + (reach - found) * tier.weight
        return weighed

    def in_cpu_memory(self, prompt: Any) -> int:
        return max([self.reach(prompt, tier, 0) for tier in self.tiers if tier.name == "cpu"], default=0)

    def tier(self, medium: str | None) -> Tier | None:
        if medium not in self._by_medium and len(self._by_medium) < _MAX_TIERS:
            name = (medium or "gpu").lower().removesuffix("_pinned")
            tier = self._by_medium[medium] = Tier(name, self._weights.get(name, 1.0))
            self.tiers = sorted([*self.tiers, tier], key=lambda each: -each.weight)
        return self._by_medium.get(medium)

    def find(self, block: Hash) -> Any:
        for tier in self.tiers:
            if (keys := tier.by_hash.get(block)) is not None:
                return keys
        return None

    def copy_to(self, tier: Tier, blocks: Iterable[Hash]) -> None:
        """An offload names its blocks by hash alone."""
        for block in blocks:
            if (keys := self.find(block)) is not None:
                tier.add(block, keys)

    def trim(self, tier: Tier, limit: int) -> None:
        """Removals that never arrive must not fill the memory. The oldest stores go, an eighth at a time."""
        if len(tier.by_hash) > limit:
            tier.remove(list(islice(tier.by_hash, len(tier.by_hash) - limit + limit // 8)))
        if len(tier.keys) > _MAX_KEYS:
            tier.by_hash, tier.keys = {}, set()
