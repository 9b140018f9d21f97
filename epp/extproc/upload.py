"""The part of a request body that has arrived and is not yet forwarded, held within the limits."""

from collections import deque

from epp.api.grpc_framing import GRPC_PREFIX
from epp.extproc.budget import Budget, Claim


class Upload:
    """Yields the body in units that can be parsed: each message for gRPC, and otherwise the whole."""

    __slots__ = ("_chunks", "claim", "ended", "held", "is_grpc", "received")

    def __init__(self, budget: Budget, is_grpc: bool) -> None:
        self.claim = Claim(budget)
        """Covers what is held, and what has been taken until `settle` is called."""
        self.is_grpc = is_grpc
        self._chunks: deque[bytes | memoryview] = deque()
        self.held = self.received = 0
        self.ended = False

    def add(self, chunk: bytes) -> None:
        if size := len(chunk):
            if not self.is_grpc:
                self.claim.budget.check_size(self.held + size)
            self.claim.take(size)
            self._chunks.append(chunk)
            self.held += size
            self.received += size

    def next_unit_size(self) -> int:
        """The size of the next unit, or 0 until it is whole."""
        if self.is_grpc and self.held >= GRPC_PREFIX.size and (size := self._message_size()) <= self.held:
            return size
        return self.held if self.ended else 0

    def take(self, size: int) -> bytes:
        self.held -= size
        return self._cut(size)

    def settle(self) -> None:
        """Stops counting what was taken, once it has been forwarded."""
        self.claim.resize(self.held)

    def discard(self) -> None:
        self._chunks.clear()
        self.held = 0
        self.claim.resize(0)

    def _cut(self, size: int) -> bytes:
        parts = []
        while size:
            chunk = self._chunks.popleft()
            if len(chunk) > size:
                self._chunks.appendleft(memoryview(chunk)[size:])
                chunk = memoryview(chunk)[:size]
            parts.append(chunk)
            size -= len(chunk)
        return b"".join(parts)

    def _message_size(self) -> int:
        if len(self._chunks[0]) < GRPC_PREFIX.size:
            self._chunks.appendleft(self._cut(GRPC_PREFIX.size))
        size: int = GRPC_PREFIX.size + GRPC_PREFIX.unpack_from(self._chunks[0])[1]
        self.claim.budget.check_size(size)
        return size
