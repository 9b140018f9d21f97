"""One plugin's stream of updates. Each has its own, so a flood of prefixes cannot push out a sequence's pin."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec

from epp.api.experimental_roles import Shared
from epp.datalayer.peers import messages
from epp.datalayer.peers.store import BEGINNING, order

HISTORY_BYTES = 16 << 20
HISTORY_MESSAGES = 50_000
LIVE_MESSAGES = 1000
"""What is kept of a stream that is not replayed, for a reader that falls behind."""
OUTBOX_BYTES = 4 << 20
# A message is applied in one step of the event loop, so it is kept small.
_MESSAGE_BYTES = 32 << 10
_MESSAGE_UPDATES = 64


class Topic:
    def __init__(self, plugin: Shared, key: str) -> None:
        self.plugin = plugin
        self.key = key
        self.cursor: bytes | None = None
        """The last entry that was read, once the reader has found where to start."""
        self.keep = HISTORY_MESSAGES if plugin.replays else LIVE_MESSAGES
        """The store trims by count, so this is the count that holds the history to its size."""
        self.outbox: deque[bytes] = deque()
        self._outbox_bytes = 0
        self._history: deque[int] = deque()
        self._history_bytes = 0

    def collect(self, sender: str) -> int:
        """Moves the plugin's news to the outbox. Returns how many messages were given up, the oldest first."""
        dropped = 0
        for batch in _batches(self.plugin.take_updates()):
            message = messages.encode(messages.Updates(sender, batch))
            if len(message) > messages.MAX_BYTES:
                dropped += 1
                continue
            self.outbox.append(message)
            self._outbox_bytes += len(message)
        while self._outbox_bytes > OUTBOX_BYTES:
            self._outbox_bytes -= len(self.outbox.popleft())
            dropped += 1
        return dropped

    def resume(self, last_id: bytes) -> bytes:
        """Finds where to read from, given the stream's last entry. A new replica reads all the history there is."""
        if not self.plugin.replays:
            self.cursor = last_id
        elif self.cursor is None or order(last_id) < order(self.cursor):  # A new store's clock may be behind.
            self.cursor = BEGINNING
        return self.cursor

    def sent(self) -> None:
        self.outbox.clear()
        self._outbox_bytes = 0

    def saw(self, size: int) -> None:
        """Told of every entry in the stream, our own included."""
        if not self.plugin.replays:
            return
        self._history.append(size)
        self._history_bytes += size
        self.keep = HISTORY_MESSAGES
        while self._history_bytes > HISTORY_BYTES or len(self._history) > HISTORY_MESSAGES:
            self._history_bytes -= self._history.popleft()
            self.keep = len(self._history)


def _batches(updates: list[Any]) -> Iterator[list[msgspec.Raw]]:
    batch: list[msgspec.Raw] = []
    size = 0
    for encoded in map(messages.encode, updates):
        if batch and (size + len(encoded) > _MESSAGE_BYTES or len(batch) == _MESSAGE_UPDATES):
            yield batch
            batch, size = [], 0
        batch.append(msgspec.Raw(encoded))
        size += len(encoded)
    if batch:
        yield batch
