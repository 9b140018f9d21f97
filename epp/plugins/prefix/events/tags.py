"""Learns what an engine holds with no tokenizer, from tags that it repeats in its events.

A tag is a signed sample of a prompt's keys, sent as `X-Session-ID`. A key is the hash of the prompt's bytes up to some
depth. vLLM names the tag in each store that the request causes, so every subscriber can spread the keys over the
engine's own hashes, and drop them when those are removed. An engine's match is the deepest key that it has.
"""

import hmac
import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import count, islice

import xxhash

import epp
from epp.experimental import BYTES_PER_TOKEN
from epp.plugins.prefix.events.blocks import SPARE_BITS, Blocks, Tier
from epp.plugins.prefix.events.wire import Hash, Stored

HEADER = "x-session-id"
STEP_BYTES = 64
"""Depths are counted in these."""

_MARK = "epp1."
_SIGNATURE_BYTES = 9
_MAX_TAG_LENGTH = 1200
_MAX_DEPTH = 2**14
_SAMPLES = [2, 4, 6, *(depth for depth in range(8, _MAX_DEPTH + 1, 4) if depth % (1 << depth.bit_length() - 4) == 0)]
"""Every 128 bytes at first, then every 256, and from 2 KB on never further apart than an eighth of the depth."""
_LEAST_TOKENS_A_STEP = 10
_MAX_PREFILLING = 4
_MAX_FINISHED = 256


def _key(hasher: xxhash.xxh3_64, depth: int) -> int:
    """44 bits of hash, then the depth."""
    return hasher.intdigest() >> SPARE_BITS & ~0xFFFF | depth


def _depth(key: int) -> int:
    return key & 0xFFFF


class TextPrompt:
    """A request's keys: at the sampled depths, and on demand between two of them, where an earlier prompt ended."""

    __slots__ = ("_between", "_hashers", "_text", "depth", "sampled")

    def __init__(self, request: epp.Request) -> None:
        self._text = memoryview(request.prompt)
        self.depth = min(len(self._text) // STEP_BYTES, _MAX_DEPTH)
        # Engines keep separate caches for each adapter and salt.
        hasher, start = xxhash.xxh3_64(repr((request.target_model, request.cache_salt)).encode()), 0
        self._hashers = {0: hasher.copy()}
        self._between: dict[int, list[int]] = {}
        self.sampled: list[int] = []
        """Deepest first, from the prompt's last whole step."""
        for depth in (*(depth for depth in _SAMPLES if depth < self.depth), self.depth) if self.depth else ():
            hasher.update(self._text[start * STEP_BYTES : depth * STEP_BYTES])
            self.sampled.append(_key(hasher, depth))
            self._hashers[depth], start = hasher.copy(), depth
        self.sampled.reverse()

    def deepest_in(self, keys: set[int]) -> int:
        depth = _depth(next(filter(keys.__contains__, self.sampled), 0))
        return _depth(next(filter(keys.__contains__, self._after(depth)), depth))

    def _after(self, sample: int) -> list[int]:
        if sample not in self._between:
            hasher, keys = self._hashers[sample].copy(), []
            for depth in range(sample + 1, self.depth):
                if depth in self._hashers:
                    break
                hasher.update(self._text[(depth - 1) * STEP_BYTES : depth * STEP_BYTES])
                keys.append(_key(hasher, depth))
            self._between[sample] = keys[::-1]
        return self._between[sample]


class Signer:
    """Makes and reads tags. A client can name any session in its request, so an unsigned one could poison the index."""

    def __init__(self, secret: bytes, first_serial: int) -> None:
        self._secret = blake2b(secret).digest()
        self._serials = count(first_serial)

    def tag(self, prompt: TextPrompt) -> str:
        keys = prompt.sampled[::-1]
        content = struct.pack(f"<I{len(keys)}Q", next(self._serials) % 2**32, *keys)
        return _MARK + urlsafe_b64encode(self._sign(content) + content).decode()

    def keys(self, tag: str) -> tuple[int, ...]:
        """Shallowest first. None if the tag is not one of ours."""
        try:
            data = urlsafe_b64decode(tag[len(_MARK) : _MAX_TAG_LENGTH])
        except ValueError:
            return ()
        signature, content = data[:_SIGNATURE_BYTES], data[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._sign(content)):
            return ()
        return struct.unpack_from(f"<{len(content) // 8}Q", content, 4)

    def _sign(self, content: bytes) -> bytes:
        return blake2b(content, key=self._secret, digest_size=_SIGNATURE_BYTES).digest()


@dataclass(slots=True)
class _Prefill:
    """A tagged prompt whose blocks are being stored, perhaps in several chunks."""

    keys: list[int]
    """Those that the engine lacked."""
    start: int
    """The depth that it had already."""
    unplaced_parent: Hash | None
    """The block that it continues, if no key tells how far into the prompt that is."""
    hashes: list[Hash] = field(default_factory=list)
    anchors: list[Hash] = field(default_factory=list)


class TagBlocks(Blocks):
    def __init__(self, weights: Mapping[str, float], signer: Signer) -> None:
        super().__init__(weights)
        self._signer = signer
        self._prefilling: dict[int, _Prefill] = {}
        self._finished: dict[int, None] = {}
        self._block_steps = 0.0

    def held(self, prompt: TextPrompt) -> float:
        """An engine reuses only whole blocks, so on average half of one is lost."""
        return max(0, super().held(prompt) - self._block_steps / 2)

    def reach(self, prompt: TextPrompt, tier: Tier, start: int) -> int:
        """In steps."""
        return prompt.deepest_in(tier.keys)

    def store(self, event: Stored, tier: Tier) -> str:
        tag, hashes = event.session_id, event.block_hashes
        if not tag or not tag.startswith(_MARK):
            if len(self.tiers) > 1:
                self.copy_to(tier, hashes)
            return "untagged"
        if (name := hash(tag)) in self._finished or not hashes:
            return ""
        prefill = self._prefilling.get(name)
        if prefill is None:
            if not (keys := self._signer.keys(tag)):
                return "bad_signature"
            prefill = self._prefilling[name] = self._begin(keys, event, tier)
            if len(self._prefilling) > _MAX_PREFILLING:
                self._finish(next(iter(self._prefilling)))
        elif len(hashes) == 1:  # An answer is stored a block at a time.
            self._finish(name)
            return ""
        prefill.hashes += hashes
        _spread(prefill, tier, event.block_size)
        return ""

    def _begin(self, keys: tuple[int, ...], event: Stored, tier: Tier) -> _Prefill:
        self._block_steps = event.block_size * BYTES_PER_TOKEN / STEP_BYTES
        if (parent := event.parent_block_hash) is None:
            return _Prefill(list(keys), 0, None)
        start = _depth(next(filter(tier.keys.__contains__, reversed(keys)), 0))
        return _Prefill([key for key in keys if _depth(key) > start], start, None if start else parent)

    def _finish(self, name: int) -> None:
        del self._prefilling[name]
        self._finished[name] = None
        if len(self._finished) > _MAX_FINISHED:
            self._finished = dict.fromkeys(islice(self._finished, _MAX_FINISHED // 2, None))


def _spread(prefill: _Prefill, tier: Tier, block_size: int) -> None:
    """Gives each key to the block at the same share of the way through, anew with each chunk.

    Keys that the stored blocks are too few to cover go to an unplaced parent, as a start that the engine had before we
    listened. It may be only a template's first block, which is never evicted, so they replace the keys that it had, and
    later chunks take them back.
    """
    if not (keys := prefill.keys):
        return
    tier.remove(prefill.anchors)
    hashes, start, end, parent = prefill.hashes, prefill.start, _depth(keys[-1]), prefill.unplaced_parent
    prefill.anchors = []
    if parent is not None:
        uncovered = end - len(hashes) * block_size // _LEAST_TOKENS_A_STEP
        if earlier := tuple(key for key in keys if _depth(key) <= uncovered):
            prefill.anchors.append(parent)
            tier.remove(prefill.anchors)
            tier.add(parent, earlier)
            keys, start = keys[len(earlier) :], _depth(earlier[-1])
    last, by_hash = len(hashes) - 1, tier.by_hash
    blocks = [hashes[((key & 0xFFFF) - start) * last // (end - start)] for key in keys]
    prefill.anchors += blocks
    tier.keys.update(keys)
    for block, key in zip(blocks, keys, strict=True):
        if (known := by_hash.setdefault(block, key)) != key:
            by_hash[block] = tuple({*(known if type(known) is tuple else (known,)), key})
