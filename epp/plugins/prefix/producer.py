"""Guesses what each endpoint has cached from where earlier prompts were sent."""

import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import xxhash
from pydantic import Field

import epp
from epp.experimental import BYTES_PER_TOKEN, Booked, Legacy, PoolObserver, PrefixIndex, PrefixMatch, Shared
from epp.plugins.prefix.tree import DIGEST_BYTES, PrefixTree

MIN_BLOCK_TOKENS = 64
_MAX_UNSENT_UPDATES = 10_000


class ApproxPrefixCacheProducer(PrefixIndex, Booked, epp.PreRequest, PoolObserver, Shared):
    """Remembers which prompts went where. Other plugins ask it how much of a request each endpoint holds."""

    type_name = "approx-prefix-cache-producer"

    class Params(epp.Params):
        auto_tune: bool = True
        """Take each endpoint's capacity from its metrics, where it reports one."""
        block_size_tokens: int = Field(16, ge=0)
        """Matching is in blocks of this many tokens, and of at least 64."""
        max_prefix_blocks_to_match: int = Field(2048, ge=0)
        """Used when maxPrefixTokensToMatch is 0."""
        max_prefix_tokens_to_match: int = Field(131072, ge=0)
        """Longer prompts are matched on their start."""
        lru_capacity_per_server: int = Field(31250, ge=0)
        """Blocks remembered for each endpoint."""

    params: Params

    def setup(self) -> None:
        params = self.params
        self._block_tokens = max(MIN_BLOCK_TOKENS, params.block_size_tokens)
        by_tokens = -(-params.max_prefix_tokens_to_match // self._block_tokens)
        self._max_blocks = by_tokens or params.max_prefix_blocks_to_match or 2048
        self._tree: PrefixTree[epp.Endpoint] = PrefixTree()
        self._digests = epp.Slot(self._hash)
        self._matches = epp.Slot(self._look_up)
        self._capacities: epp.Slot[int] = epp.Slot()
        self._updates: list[Any] = []
        self._declare_metrics()

    def match(self, request: epp.Request) -> PrefixMatch:
        """As things stood before this request was booked."""
        return self._matches[request]

    def on_booked(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        match, digests = self._matches[request], self._digests.pop(request)
        if not digests or self._misses_condition(request, result):
            return
        endpoint = result.endpoint
        self._hit_ratio.observe(match.ratio(endpoint))
        self._hit_bytes.observe(match.cached_tokens(endpoint) * BYTES_PER_TOKEN)
        for profile, picks in result.picks.items():
            if profile in (result.primary, "prefill"):
                self._insert(digests, picks[0])
                if self.sharing and len(self._updates) < _MAX_UNSENT_UPDATES:
                    self._updates.append((picks[0].address, digests))

    def pre_request(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        if self._misses_condition(request, result):
            raise epp.Reject("no decode worker has the requested KV cache", 412)

    def on_endpoint_removed(self, endpoint: epp.Endpoint) -> None:
        self._tree.remove(endpoint)

    def take_updates(self) -> list[Any]:
        updates, self._updates = self._updates, []
        return updates

    def apply_updates(self, updates: list[Any], endpoints: Mapping[str, epp.Endpoint]) -> None:
        for address, digests in updates:
            if address in endpoints and isinstance(digests, bytes) and len(digests) % DIGEST_BYTES == 0:
                self._insert(digests, endpoints[address])

    def _misses_condition(self, request: epp.Request, result: epp.SchedulingResult) -> bool:
        """`Prefer: if-available` asks to be served only by an endpoint that has some of the prompt cached."""
        conditional = "prefer" in request.headers and "if-available" in request.headers["prefer"].lower()
        return conditional and result.endpoint not in self._matches[request].held

    def _insert(self, digests: bytes, endpoint: epp.Endpoint) -> None:
        metrics = endpoint.metrics
        if self.params.auto_tune and metrics is not None and metrics.block_count and metrics.block_size:
            self._capacities[endpoint] = metrics.block_count * metrics.block_size // self._block_tokens
        capacity = self._capacities.get(endpoint) or self.params.lru_capacity_per_server or 31250
        self._tree.insert(digests, endpoint, capacity)

    def _hash(self, request: epp.Request) -> bytes:
        """A block's place in the tree stands for all that came before it, so digests need no chaining."""
        prompt, size = request.prompt, self._block_tokens * BYTES_PER_TOKEN
        if not prompt:
            return b""
        whole = min(len(prompt) // size, self._max_blocks)
        blocks = list(_splitter(size, whole).unpack_from(prompt))
        if whole < self._max_blocks and len(prompt) > whole * size:
            blocks.append(prompt[whole * size :])
        # Engines keep separate caches for each adapter and salt.
        blocks[0] += repr((request.target_model, request.model_version, request.cache_salt)).encode()
        return b"".join(map(xxhash.xxh3_64_digest, blocks))

    def _look_up(self, request: epp.Request) -> PrefixMatch:
        digests = self._digests[request]
        blocks = len(digests) // DIGEST_BYTES
        held = self._tree.match(digests)
        return PrefixMatch(
            blocks=blocks, block_tokens=self._block_tokens, prompt_tokens=request.prompt_tokens, held=held
        )

    def _declare_metrics(self) -> None:
        metrics, labels, values = self.context.metrics, ("plugin_name", "plugin_type"), (self.name, self.type_name)
        new, old = "llm_d_epp_prefix_indexer_", "inference_extension_prefix_indexer_"
        ratios, sizes = [tenth / 10 for tenth in range(11)], [0, *(2**power for power in range(4, 21))]
        metrics.gauge(
            f"{new}size", "Blocks in the index.", lambda: [(values, self._tree.blocks)], labels, Legacy(f"{old}size")
        )
        self._hit_ratio = metrics.histogram(
            f"{new}hit_ratio", "Share of the prompt that the pick holds.", ratios, labels, Legacy(f"{old}hit_ratio")
        )[values]
        self._hit_bytes = metrics.histogram(
            f"{new}hit_bytes", "Bytes of the prompt that the pick holds.", sizes, labels, Legacy(f"{old}hit_bytes")
        )[values]


@lru_cache(maxsize=128)
def _splitter(size: int, count: int) -> struct.Struct:
    """Cuts blocks in C, several times faster than slicing in a loop."""
    return struct.Struct(f"{size}s" * count)
