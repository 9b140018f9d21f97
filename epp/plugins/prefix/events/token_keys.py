"""Keys blocks by a hash chained over their tokens, which a request with token ids can compute too."""

from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from epp.plugins.prefix.events.blocks import SPARE_BITS, Blocks, Tier
from epp.plugins.prefix.events.wire import Stored
from epp.plugins.prefix.keys import splitter

MAX_TOKENS = 2**18
"""A longer prompt is matched on its start."""

_ID_BYTES = 4
_LEAST_KEY_TOKENS = 16
_MAX_ADAPTERS = 10_000
_decode_ids = msgspec.msgpack.Decoder(list[int | tuple[int, int]] | None).decode
_decode_extra_keys = msgspec.msgpack.Decoder(list[list[Any] | None] | None).decode


class TokenPrompt:
    """A request's tokens, and their keys for each block size that an engine uses."""

    __slots__ = ("_keys", "last_found", "packed", "root")

    def __init__(self, token_ids: Sequence[int], adapter: str, salt: str) -> None:
        self.packed = array("I", token_ids[:MAX_TOKENS]).tobytes()
        self.root = _root(adapter, salt)
        self.last_found = 0
        """How many keys the last engine had, which the next often has too."""
        self._keys: dict[int, list[int]] = {}

    def keys(self, tokens: int) -> list[int]:
        if tokens not in self._keys:
            self._keys[tokens] = _chain(self.root, self.packed, tokens)
        return self._keys[tokens]


class TokenBlocks(Blocks):
    def __init__(self, weights: Mapping[str, float], adapters: set[str], in_flight: list[TokenPrompt]) -> None:
        """It adds to `adapters` those that it sees. `in_flight` are the prompts lately sent to this engine."""
        super().__init__(weights)
        self._adapters = adapters
        self._in_flight = in_flight
        self._key_tokens = 0

    def reach(self, prompt: TokenPrompt, tier: Tier, start: int) -> int:
        """In tokens. Engines evict from the tail, so what they have of a prompt is one run."""
        if not (size := self._key_tokens):
            return 0
        keys, stored, first, found = prompt.keys(size), tier.keys, start // size, prompt.last_found
        usable = (len(prompt.packed) // _ID_BYTES - 1) // size  # The last token is always computed.
        if first >= usable or keys[first] not in stored:
            return 0
        if not (first < found < usable and keys[found - 1] in stored and keys[found] not in stored):
            found = prompt.last_found = bisect_left(keys, True, first, usable, key=lambda key: key not in stored)
        return found * size

    def store(self, event: Stored, tier: Tier) -> str:
        hashes, size, packed = event.block_hashes, event.block_size, _pack(_decode_ids(event.token_ids) or [])
        if not packed:
            self.copy_to(tier, hashes)
            return ""
        if len(packed) != len(hashes) * size * _ID_BYTES:
            return "sparse"
        self._key_tokens = size * -(-_LEAST_KEY_TOKENS // size)
        if event.lora_name and len(self._adapters) < _MAX_ADAPTERS:
            self._adapters.add(event.lora_name)
        if event.parent_block_hash is None:
            parent: Any = _root_of(event)
        elif (parent := self.find(event.parent_block_hash) or self._adopt(event, packed, tier)) is None:
            return "unknown_parent"
        if type(parent) is tuple:
            parent = parent[-1]
        if size < _LEAST_KEY_TOKENS:
            self._store_pages(event, packed, parent, tier)
        else:
            keys = _chain(parent, packed, size)
            tier.by_hash.update(zip(hashes, keys, strict=True))
            tier.keys.update(keys)
        return ""

    def _store_pages(self, event: Stored, packed: bytes, state: Any, tier: Tier) -> None:
        """SGLang's pages can be one token. Several make one key, and the others have the tokens so far as bytes."""
        key, tokens = (state, b"") if type(state) is int else (int.from_bytes(state[:8]), state[8:])
        pages = splitter(event.block_size * _ID_BYTES, len(event.block_hashes)).unpack(packed)
        for block, page in zip(event.block_hashes, pages, strict=True):
            tokens += page
            if len(tokens) < self._key_tokens * _ID_BYTES:
                tier.by_hash[block] = key.to_bytes(8) + tokens
            else:
                key, tokens = xxh3_64_intdigest(tokens, key) >> SPARE_BITS, b""
                tier.add(block, key)

    def _adopt(self, event: Stored, packed: bytes, tier: Tier) -> Any:
        """Finds a parent that was stored before we listened, from a prompt in flight that the event continues.

        The hashes of the blocks before it stay unknown, so their keys go when the parent does.
        """
        assert event.parent_block_hash is not None
        step = self._key_tokens * _ID_BYTES
        for prompt in self._in_flight:
            at = _aligned_place(prompt.packed, packed, step)
            if at > 0:
                tier.add(event.parent_block_hash, keys := tuple(prompt.keys(self._key_tokens)[: at // step]))
                return keys
        return None


def _aligned_place(prompt: bytes, stored: bytes, step: int) -> int:
    """The block of `prompt` at which `stored` starts, in bytes, or 0. It may run on into the answer."""
    if len(stored) < step:  # A few of SGLang's small pages, which could stand anywhere.
        return 0
    at = prompt.rfind(stored[:step])
    while at > 0 and at % step:
        at = prompt.rfind(stored[:step], 0, at - at % step + step)
    if at > 0 and prompt.startswith(stored[: len(prompt) - at], at):
        return at
    tail = len(prompt) % step
    return len(prompt) - tail if tail >= 4 * _ID_BYTES and prompt.endswith(stored[:tail]) else 0


def _chain(key: int, packed: bytes, tokens: int) -> list[int]:
    step = tokens * _ID_BYTES
    blocks = splitter(step, len(packed) // step).unpack_from(packed)
    return [key := xxh3_64_intdigest(block, key) >> SPARE_BITS for block in blocks]


def _pack(ids: list[Any]) -> bytes:
    try:
        return array("I", ids).tobytes()
    except (TypeError, OverflowError):  # EAGLE's pairs, or the placeholders of media.
        return array("I", [(each if type(each) is int else each[0]) % 2**32 for each in ids]).tobytes()


def _root(adapter: str, salt: str) -> int:
    return xxh3_64_intdigest(repr((adapter, salt)).encode())


def _root_of(event: Stored) -> int:
    """vLLM lists the adapter's name and then the salt, as bare strings, among the first block's extra keys."""
    extra = (_decode_extra_keys(event.extra_keys) or [None])[0] or []
    texts = [each for each in extra if isinstance(each, str)]
    if event.lora_name in texts:
        texts.remove(event.lora_name)
    unnamed = "" if event.lora_id is None else f"\0{event.lora_id}"  # Before vLLM 0.14. No request can match it.
    return _root(event.lora_name or unnamed, event.cache_salt or "".join(texts))
