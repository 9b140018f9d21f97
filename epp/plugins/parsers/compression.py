"""Compressed request bodies and gRPC messages."""

import zlib
from collections.abc import Iterator

import epp
from epp.experimental import give_way

_GZIP, _ZLIB = 16 + zlib.MAX_WBITS, zlib.MAX_WBITS
CODINGS = ("gzip", "x-gzip", "deflate")
_PIECE_BYTES = 1 << 15
_BYTES_A_STEP = 32


class Corrupt(epp.Reject):
    pass


def is_compressed(body: bytes, content_encoding: str) -> bool:
    """The header alone does not tell: servers ignore codings that they do not know, and read the body as it is."""
    if content_encoding.strip().lower() not in CODINGS or len(body) < 2:
        return False
    return _format(body) == _GZIP or (body[0] & 0x8F == 8 and int.from_bytes(body[:2]) % 31 == 0)


def inflate(data: bytes, limit: int) -> bytes:
    inflater, pieces, size = zlib.decompressobj(_format(data)), [], 0
    for pending in _pieces(data):
        if inflater.eof:
            raise _overlong()
        while not inflater.eof:
            try:
                piece = inflater.decompress(pending, min(4 * _PIECE_BYTES, limit + 1 - size))
            except zlib.error as error:
                raise Corrupt(f"the compressed request is corrupt: {str(error).rpartition(': ')[2]}") from None
            pieces.append(piece)
            if (size := size + len(piece)) > limit:
                raise epp.Reject(f"the request inflates to more than the limit of {limit} bytes", 413)
            give_way(max(len(piece), len(pending)) // _BYTES_A_STEP, len(piece))
            if not (pending := memoryview(inflater.unconsumed_tail)) and not piece:
                break
    if not inflater.eof:
        raise Corrupt("the compressed request is cut short")
    if inflater.unused_data:
        raise _overlong()
    return b"".join(pieces)


def compress_like(original: bytes, content: bytes) -> bytes:
    deflater, pieces = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_format(original)), []
    for piece in _pieces(content):
        pieces.append(deflater.compress(piece))
        give_way(4 * len(piece) // _BYTES_A_STEP)
    return b"".join([*pieces, deflater.flush()])


def _pieces(data: bytes) -> Iterator[memoryview]:
    return (memoryview(data)[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))


def _overlong() -> Corrupt:
    """Some servers would read on, and others stop."""
    return Corrupt("the compressed request has data after its end")


def _format(data: bytes) -> int:
    return _GZIP if data.startswith(b"\x1f\x8b") else _ZLIB
