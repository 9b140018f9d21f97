"""An engine's KV memory: blocks that running requests share, and idle ones that stay until their room is needed."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence


class KvCache:
    def __init__(self, capacity: int, block_tokens: int) -> None:
        self.capacity = capacity
        self.block_tokens = block_tokens
        self.used = 0
        """Tokens that running requests hold."""
        self._references: dict[Hashable, int] = {}
        self._idle: OrderedDict[Hashable, int] = OrderedDict()
        self._idle_tokens = 0

    @property
    def free(self) -> int:
        """Tokens that are unused, or that idle blocks would give up."""
        return self.capacity - self.used

    def cached_tokens(self, blocks: Sequence[Hashable]) -> int:
        """The tokens of the leading blocks that are here."""
        references, idle, hits = self._references, self._idle, 0
        for block in blocks:
            if block not in idle and block not in references:
                break
            hits += 1
        return hits * self.block_tokens

    def acquire(self, blocks: Sequence[Hashable], private_tokens: int, spare: int = 0) -> int | None:
        """Returns the tokens that were already cached, or None if there is no room with `spare` tokens left over."""
        references, idle = self._references, self._idle
        needed = private_tokens + self.block_tokens * len(set(blocks).difference(references))
        if needed + spare > self.free:
            return None
        cached, revived = self.cached_tokens(blocks), 0
        for block in blocks:
            if block in references:
                references[block] += 1
            else:
                references[block] = 1
                revived += idle.pop(block, 0)
        self._idle_tokens -= revived
        self.grow(needed)
        return cached

    def grow(self, tokens: int) -> None:
        self.used += tokens
        while self.used + self._idle_tokens > self.capacity:
            self._idle_tokens -= self._idle.popitem(last=False)[1]

    def release(self, blocks: Sequence[Hashable], private_tokens: int, computed: int | None = None) -> None:
        """A prompt's tail is evicted before its head. What no other request can match still takes its turn.

        Of a prompt that was cut off, only the first `computed` blocks stay.
        """
        references, idle, size = self._references, self._idle, self.block_tokens
        idle[object()] = freed = private_tokens
        for block in reversed(blocks):
            if (others := references.pop(block) - 1) > 0:
                references[block] = others
            else:
                idle[block] = size
                freed += size
        self.used -= freed
        self._idle_tokens += freed
        if computed is not None:
            self._idle_tokens -= sum(idle.pop(block, 0) for block in blocks[computed:])
