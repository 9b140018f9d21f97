"""The part of a request body that has arrived and is not yet forwarded, held within the limits."""

from collections import deque

from epp.api.errors import Reject, busy
from epp.api.limits import Limits

GRPC_PREFIX_BYTES = 5
SMALL_BODY_BYTES = 64 * 1024


class Budget:
    """The bytes that all streams hold together. The last eighth is kept for small requests."""

    def __init__(self, limits: Limits) -> None:
        self.body_limit = limits.body_bytes
        self.total_limit = limits.buffered_bytes
        self.used = 0

    def check_size(self, size: int) -> None:
        if size > self.body_limit:
            raise Reject(f"the request body is larger than the limit of {self.body_limit} bytes", 413)

    def check_backlog(self, size: int) -> None:
        """Of a gRPC stream, whose messages gather while it is queued or one of them is being read."""
        if size > self.body_limit + self.total_limit // 16:
            raise busy("this stream's messages come faster than the picker can check them")

    def take(self, amount: int, already_held: int) -> None:
        small = already_held + amount <= SMALL_BODY_BYTES
        if self.used + amount > (self.total_limit if small else self.total_limit * 7 // 8):
            raise busy("too many request bytes are waiting in the picker")
        self.used += amount


class Upload:
    """Yields the body in units that can be parsed: each message for gRPC, and otherwise the whole."""

    __slots__ = ("_budget", "_charged", "_chunks", "_size", "ended", "is_grpc", "received")

    def __init__(self, budget: Budget, grpc: bool) -> None:
        self._budget = budget
        self.is_grpc = grpc
        self._chunks: deque[bytes | memoryview] = deque()
        self._size = 0
        self._charged = 0
        self.received = 0
        self.ended = False

    @property
    def held(self) -> int:
        return self._size

    def add(self, chunk: bytes) -> None:
        check = self._budget.check_backlog if self.is_grpc else self._budget.check_size
        check(self._size + len(chunk))
        self._budget.take(len(chunk), self._charged)
        if chunk:
            self._chunks.append(chunk)
        self._size += len(chunk)
        self._charged += len(chunk)
        self.received += len(chunk)

    def charge(self, amount: int) -> None:
        """Counts bytes that are held beside the body, until it is forwarded."""
        self._budget.take(amount, self._charged)
        self._charged += amount

    def take_unit(self) -> bytes | None:
        size = self._message_size() if self.is_grpc else None
        if size is None or size > self._size:
            return self.take_all() if self.ended and self._size else None
        self._size -= size
        return self._cut(size)

    def take_all(self) -> bytes:
        joined = b"".join(self._chunks)
        self._chunks.clear()
        self._size = 0
        return joined

    def settle(self) -> None:
        """What was taken has been forwarded, and no longer counts against the budget."""
        self._budget.used -= self._charged - self._size
        self._charged = self._size

    def discard(self) -> None:
        self._chunks.clear()
        self._size = 0
        self.settle()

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

    def _message_size(self) -> int | None:
        if self._size < GRPC_PREFIX_BYTES:
            return None
        if len(self._chunks[0]) < GRPC_PREFIX_BYTES:
            self._chunks.appendleft(self._cut(GRPC_PREFIX_BYTES))
        size = GRPC_PREFIX_BYTES + int.from_bytes(self._chunks[0][1:GRPC_PREFIX_BYTES])
        self._budget.check_size(size)
        return size
