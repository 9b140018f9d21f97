"""One publisher's messages, applied in order. It does no I/O: it says when it wants a replay, and is given one.

A message has a sequence number. One that steps back means that the engine has restarted. One that skips means that
removals may be lost, so the gap is refilled by replay, and failing that all that is known is dropped.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from epp.plugins.prefix.events.blocks import Blocks
from epp.plugins.prefix.events.counts import EventCounts
from epp.plugins.prefix.events.wire import Batch, Hash, Removed, Stored

_DENSE_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")
_MAX_WAITING = 1000
_MAX_GROUPS = 256


@dataclass(eq=False, slots=True)
class Stream:
    new_blocks: Callable[[], Blocks]
    counts: EventCounts
    max_blocks: int
    can_replay: bool
    blocks: Blocks = field(init=False)
    stores: int = 0
    """How many stores have been understood, which shows that the publisher is alive and its keys are usable."""
    replay_from: int | None = None
    """Set from when a replay is wanted until it ends. Live messages wait meanwhile."""
    _last: tuple[int, float] = (-1, 0.0)
    """The number and the time of the last batch applied."""
    _last_live: int = -1
    _waiting: list[tuple[int, Batch]] = field(default_factory=list)
    _sparse_groups: set[int | None] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.start_again()

    def start_again(self) -> None:
        """Forgets everything, and asks for whatever the engine can replay."""
        self.blocks, self.stores, self._last = self.new_blocks(), 0, (-1, 0.0)
        self.replay_from = 0 if self.can_replay else None

    def clear(self, reason: str) -> None:
        if len(self.blocks):
            self.counts.resets[reason,].add()
        self.blocks = self.new_blocks()

    def on_live(self, number: int, batch: Batch) -> None:
        if number <= self._last_live or self._is_from_a_new_engine(number, batch):
            self.clear("restart")
            self._last = (-1, 0.0)
            self._waiting.clear()
        self._last_live = number
        if self.replay_from is None and self.can_replay and number > self._last[0] + 1:
            self.replay_from = max(0, self._last[0])  # The last one again, to see that it is still the same engine.
        if self.replay_from is None:
            self._apply(number, batch)
        else:
            self._waiting.append((number, batch))
            del self._waiting[:-_MAX_WAITING]

    def on_replayed(self, number: int, batch: Batch) -> bool:
        """Returns false if the replay shows a restart, and so must begin again."""
        if self._is_from_a_new_engine(number, batch):
            self.clear("restart")
            self.start_again()
            return False
        self._apply(number, batch)
        return True

    def end_replay(self) -> None:
        self.replay_from = None
        for number, batch in self._waiting:
            self._apply(number, batch)
        self._waiting.clear()

    def _is_from_a_new_engine(self, number: int, batch: Batch) -> bool:
        """A number that we have had comes again after a replay too, but then not with a later time."""
        return number <= self._last[0] and batch.time > self._last[1]

    def _apply(self, number: int, batch: Batch) -> None:
        if number <= self._last[0]:
            return
        if number > self._last[0] + 1:
            self.clear("gap")
        self._last = (number, batch.time)
        # Each evicted block is its own event, so those in a row are taken together.
        removed: list[Hash] = []
        medium, sparse = None, self._sparse_groups
        for event in batch.events:
            if isinstance(event, Removed):
                if event.group_idx not in sparse and event.ownership is None:
                    if event.medium != medium:
                        self._remove(removed, medium)
                        medium = event.medium
                    removed += event.block_hashes
                continue
            self._remove(removed, medium)
            if not isinstance(event, Stored):
                self.clear("cleared")
            elif reason := self._store(event):
                self.counts.skipped[reason,].add()
        self._remove(removed, medium)

    def _remove(self, hashes: list[Hash], medium: str | None) -> None:
        if hashes and (tier := self.blocks.tier(medium)):
            tier.remove(hashes)
            self.counts.removed.add(len(hashes))
        hashes.clear()

    def _store(self, event: Stored) -> str:
        """A hybrid model stores each block in several groups, of which only the dense ones hold whole prefixes."""
        if event.ownership is not None:
            return "not_owned"
        tier = self.blocks.tier(event.medium)
        if tier is None:
            return "unknown_tier"
        try:
            reason = self.blocks.store(event, tier) if event.kv_cache_spec_kind in _DENSE_KINDS else "sparse"
        except (ValueError, TypeError):
            return "bad_event"
        if reason == "sparse" and event.group_idx is not None and len(self._sparse_groups) < _MAX_GROUPS:
            self._sparse_groups.add(event.group_idx)
        if not reason:
            self.stores += 1
            self.counts.stored.add(len(event.block_hashes))
        self.blocks.trim(tier, self.max_blocks)
        return reason
