"""Decodes a batch of events: maps since vLLM 0.24 and SGLang 1.0, and arrays before."""

from collections.abc import Callable
from typing import Any

import msgspec

Hash = int | bytes
"""An engine's own name for a block, which means nothing to any other engine."""

_NIL = msgspec.Raw(b"\xc0")


class Stored(msgspec.Struct, tag="BlockStored", gc=False):
    """The fields are in the order of vLLM's arrays. The large ones are decoded only by those who need them."""

    block_hashes: list[Hash]
    parent_block_hash: Hash | None = None
    token_ids: msgspec.Raw = _NIL
    block_size: int = 0
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: msgspec.Raw = _NIL
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    locality: str | None = None
    ownership: str | None = None
    session_id: str | None = None
    cache_salt: str | None = None


class Removed(msgspec.Struct, tag="BlockRemoved", gc=False):
    block_hashes: list[Hash]
    medium: str | None = None
    group_idx: int | None = None
    locality: str | None = None
    ownership: str | None = None


class Cleared(msgspec.Struct, tag="AllBlocksCleared", gc=False):
    pass


class _StoredArray(Stored, tag="BlockStored", array_like=True):
    pass


class _RemovedArray(Removed, tag="BlockRemoved", array_like=True):
    pass


class _ClearedArray(Cleared, tag="AllBlocksCleared", array_like=True):
    pass


Event = Stored | Removed | Cleared
_ArrayEvent = _StoredArray | _RemovedArray | _ClearedArray


class Batch(msgspec.Struct, array_like=True, gc=False):
    time: float
    events: list[Event]
    rank: int | None = None


class _ArrayBatch(Batch):
    events: list[_ArrayEvent]  # type: ignore[assignment]


class _RawBatch(Batch):
    events: list[msgspec.Raw]  # type: ignore[assignment]


_BATCH_DECODERS = [msgspec.msgpack.Decoder(kind).decode for kind in (Batch, _ArrayBatch)]
_EVENT_DECODERS = [msgspec.msgpack.Decoder(kind).decode for kind in (Event, _ArrayEvent)]
_decode_raw_batch = msgspec.msgpack.Decoder(_RawBatch).decode


def decode(payload: bytes) -> tuple[Batch | None, int]:
    """The batch, if it is one, and how many events were left out of it as unknown or malformed."""
    if batch := _first_that_fits(_BATCH_DECODERS, payload):
        return batch, 0
    if not (raw := _first_that_fits([_decode_raw_batch], payload)):
        return None, 0
    events = [event for each in raw.events if (event := _first_that_fits(_EVENT_DECODERS, each))]
    return Batch(raw.time, events, raw.rank), len(raw.events) - len(events)


def _first_that_fits(decoders: list[Callable[[Any], Any]], data: bytes | msgspec.Raw) -> Any:
    for decoder in decoders:
        try:
            return decoder(data)
        except (ValueError, RecursionError):
            continue
    return None
