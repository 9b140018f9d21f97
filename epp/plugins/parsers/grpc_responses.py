"""Finds the whole messages in a gRPC response, wherever its chunks are cut."""

from collections.abc import Callable

import epp
from epp.experimental import GRPC_PREFIX
from epp.plugins.parsers import compression

MAX_MESSAGE_BYTES = 4 << 20
"""gRPC's usual limit. A larger message passes unread."""


class MessageReader:
    """A response filter that shows each message to `read`, and changes nothing."""

    def __init__(self, read: Callable[[bytes], object]) -> None:
        self._read = read
        self._pending = bytearray()
        self._to_skip = 0

    def feed(self, chunk: bytes, last: bool) -> bytes:
        pending = self._pending
        pending += chunk
        while True:
            skipped = min(self._to_skip, len(pending))
            del pending[:skipped]
            self._to_skip -= skipped
            if len(pending) < GRPC_PREFIX.size:
                return chunk
            compressed, size = GRPC_PREFIX.unpack_from(pending)
            end = GRPC_PREFIX.size + size
            if size <= MAX_MESSAGE_BYTES:
                if len(pending) < end:
                    return chunk
                self._show(bytes(pending[GRPC_PREFIX.size : end]), compressed)
            self._to_skip = end

    def _show(self, message: bytes, compressed: int) -> None:
        try:
            self._read(compression.inflate(message, MAX_MESSAGE_BYTES) if compressed else message)
        except epp.Reject:
            return  # What we cannot read is still the client's to judge.
