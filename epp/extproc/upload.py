"""The part of a request body that has arrived and is not yet forwarded, held within the limits."""

from epp.api.grpc_framing import GRPC_PREFIX
from epp.extproc.budget import Budget, Claim


class Upload:
    """Yields the body in units that can be parsed: each message for gRPC, and otherwise the whole.

    Chunks go into one buffer. Kept apart, those of concurrent uploads would leave holes in the heap as large again.
    """

    __slots__ = ("_data", "claim", "ended", "held", "is_grpc", "received")

    def __init__(self, budget: Budget, is_grpc: bool) -> None:
        self.claim = Claim(budget)
        """Covers what is held, and what has been taken until `settle` is called."""
        self.is_grpc = is_grpc
        self._data: bytes | bytearray = b""
        """A lone chunk stays as it came, and is never copied."""
        self.held = self.received = 0
        self.ended = False

    def add(self, chunk: bytes) -> None:
        if size := len(chunk):
            if not self.is_grpc:
                self.claim.budget.check_size(self.held + size)
            self.claim.take(size)
            if self.held:
                self._buffer().extend(chunk)
            else:
                self._data = chunk
            self.held += size
            self.received += size

    def next_unit_size(self) -> int:
        """The size of the next unit, or 0 until it is whole."""
        if self.is_grpc and self.held >= GRPC_PREFIX.size:
            size: int = GRPC_PREFIX.size + GRPC_PREFIX.unpack_from(self._data)[1]
            self.claim.budget.check_size(size)
            if size <= self.held:
                return size
        return self.held if self.ended else 0

    def take(self, size: int) -> bytes:
        self.held -= size
        if not self.held:
            unit, self._data = bytes(self._data), b""
            return unit
        buffer = self._buffer()
        unit = bytes(memoryview(buffer)[:size])
        del buffer[:size]
        return unit

    def settle(self) -> None:
        """Stops counting what was taken, once it has been forwarded."""
        self.claim.resize(self.held)

    def discard(self) -> None:
        self._data, self.held = b"", 0
        self.claim.resize(0)

    def _buffer(self) -> bytearray:
        if not isinstance(self._data, bytearray):
            self._data = bytearray(self._data)
        return self._data
