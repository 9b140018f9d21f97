"""Cuts a prompt into blocks, and names each by a digest."""

import struct
from functools import lru_cache

import xxhash

import epp


def block_digests(request: epp.Request, block_bytes: int, max_blocks: int) -> bytes:
    """Eight bytes a block, the last of which may be short. They are not chained: a block's place stands for that."""
    prompt = request.prompt
    if not prompt:
        return b""
    whole = min(len(prompt) // block_bytes, max_blocks)
    blocks = list(splitter(block_bytes, whole).unpack_from(prompt))
    if whole < max_blocks and len(prompt) > whole * block_bytes:
        blocks.append(prompt[whole * block_bytes :])
    # Engines keep separate caches for each adapter and salt.
    blocks[0] += repr((request.target_model, request.model_version, request.cache_salt)).encode()
    return b"".join(map(xxhash.xxh3_64_digest, blocks))


@lru_cache(maxsize=128)
def splitter(size: int, count: int) -> struct.Struct:
    """Cuts blocks in C, several times faster than slicing in a loop."""
    return struct.Struct(f"{size}s" * count)
