"""Corrects the approximate index from the token counts that responses report."""

import math
from dataclasses import dataclass

import epp
from epp.experimental import BYTES_PER_TOKEN
from epp.plugins.prefix.tree import Lease, PrefixTree

_LEAST_TELLING_BYTES = 512
_LIKELY_BYTES_PER_TOKEN = (1, 10)
_MEMORY = 0.98
_SLACK_BLOCKS, _SLACK_SHARE = 2, 0.1
"""How far a report may fall short for other reasons: bytes are not tokens, and a template adds its own."""
_REGROWTH, _GROWTH_ON_A_SURPRISE = 1.003, 1.1


@dataclass(slots=True)
class _Evidence:
    missed: float | None = None
    """When the prompt that was last missed had fallen idle."""
    room: float = math.inf
    """The blocks that the cache has been seen to hold at most."""


class Corrections:
    def __init__(self, tree: PrefixTree[epp.Endpoint]) -> None:
        self._tree = tree
        self._bytes, self._tokens = 1000.0 * BYTES_PER_TOKEN, 1000.0
        self.scale = 1.0
        """The estimated tokens in one real token, over the pool's recent prompts."""
        self._evidence = epp.Slot(lambda _: _Evidence())

    def room(self, endpoint: epp.Endpoint) -> float:
        return self._evidence[endpoint].room

    def saw_prompt(self, size: int, tokens: int) -> bool:
        """Returns whether the count can be that of this text. It is not if the server adds a stored conversation."""
        least, most = _LIKELY_BYTES_PER_TOKEN
        if not least * tokens <= size <= most * tokens:
            return False
        if size >= _LEAST_TELLING_BYTES:
            self._bytes, self._tokens = self._bytes * _MEMORY + size, self._tokens * _MEMORY + tokens
            self.scale = self._bytes / self._tokens / BYTES_PER_TOKEN
        return True

    def saw_hit(self, lease: Lease[epp.Endpoint], blocks: float, hit: float, engine_block: float) -> None:
        """Of a prompt of so many `blocks`, the engine had `hit`. It rounds that down to `engine_block`.

        Caches evict the longest idle first, so a miss says that all that is older has gone too. One miss may be the
        template's doing, as when it drops earlier reasoning. So it takes two, with no hit on anything as old between.
        """
        evidence, slack = self._evidence[lease.cache.holder], _SLACK_BLOCKS + engine_block + _SLACK_SHARE * blocks
        depth, oldest_hit = 0, math.inf
        evidence.room *= _REGROWTH  # A miss may also come from a restart that went unnoticed.
        for size, since in lease.found:
            if since is not None and depth + size > hit + slack:
                if evidence.missed is not None:
                    self._tree.forget(lease.cache, min(since, evidence.missed))
                    evidence.room = max(lease.cache.kept + lease.cache.unmatchable, blocks)
                evidence.missed = since
                return
            if since is not None and depth + slack < hit:
                oldest_hit = since
            depth += size
        if hit > depth + slack:
            evidence.room *= _GROWTH_ON_A_SURPRISE
        if evidence.missed is not None and oldest_hit <= evidence.missed:
            evidence.missed = None
