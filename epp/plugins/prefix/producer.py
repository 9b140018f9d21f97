"""Guesses what each endpoint has cached from where earlier prompts were sent."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from pydantic import Field

import epp
from epp.experimental import (
    BYTES_PER_TOKEN,
    Bookkeeper,
    Legacy,
    Outcome,
    Placement,
    PoolObserver,
    PrefixIndex,
    PrefixMatch,
    ResponseStart,
    Shared,
    Stage,
)
from epp.plugins.prefix.hit_metrics import HitMetrics
from epp.plugins.prefix.holders import Holders
from epp.plugins.prefix.keys import block_digests
from epp.plugins.prefix.mirror import Mirror, Mirrors
from epp.plugins.prefix.peers import PeerPrompts
from epp.plugins.prefix.tree import DIGEST_BYTES, Cache, Lease, Run

MIN_BLOCK_TOKENS = 64
CACHING_STAGES = (Stage.SERVE, Stage.PREFILL)


def is_split(result: epp.SchedulingResult | None) -> bool:
    """Whether a prefill pod computes the prompt for the endpoint that serves the request."""
    return result is not None and Stage.PREFILL in map(result.stages.get, result.picks)


class _WideMatch(PrefixMatch):
    """One whose `held` is a `Holders`, and so in order already."""

    __slots__ = ()

    def longest(self, count: int) -> list[epp.Endpoint]:
        return list(islice(self.held, count))


@dataclass(slots=True)
class _Lookup:
    """What the index knows of one request."""

    source: tuple[bytes, str] | None
    """The prompt and model that the digests were made from. None once the request is placed, which fixes them."""
    digests: bytes
    size: int
    """Of the prompt, in bytes."""
    match: PrefixMatch | None = None
    version: int = -1
    serving: Lease[epp.Endpoint] | None = None
    in_history: Lease[None] | None = None
    answer_tokens: float = 0


class ApproxPrefixCacheProducer(
    PrefixIndex, Bookkeeper, epp.PreRequest, ResponseStart, epp.ResponseComplete, PoolObserver, Shared
):
    """Remembers which prompts went where. Other plugins ask it how much of a request each endpoint holds."""

    type_name = "approx-prefix-cache-producer"

    class Params(epp.Params):
        auto_tune: bool = True
        """Take each endpoint's capacity from its metrics, or else learn it from the cache hits that it reports."""
        block_size_tokens: int = Field(16, ge=0)
        """Matching is in blocks of this many tokens, and of at least 64."""
        max_prefix_blocks_to_match: int = Field(2048, ge=0)
        """Used when maxPrefixTokensToMatch is 0."""
        max_prefix_tokens_to_match: int = Field(131072, ge=0)
        """Longer prompts are matched on their start."""
        lru_capacity_per_server: int = Field(31250, ge=0)
        """Blocks remembered for each endpoint."""

    params: Params

    usual_answer_tokens = 0.0
    """The room that an answer is taken to need when its response does not show its length."""

    def setup(self) -> None:
        params = self.params
        self._block_tokens = max(MIN_BLOCK_TOKENS, params.block_size_tokens)
        by_tokens = -(-params.max_prefix_tokens_to_match // self._block_tokens)
        self._max_blocks = by_tokens or params.max_prefix_blocks_to_match or 2048
        self._auto_tune, self._most_blocks = params.auto_tune, params.lru_capacity_per_server or 31250
        key = (self.type_name, self.name, self._block_tokens)
        self._mirrors = mirrors = self.context.keep(key, Mirrors)
        self._peers = self.context.keep((*key, "peers"), lambda: PeerPrompts(mirrors))
        self._tree = mirrors.tree
        self._lookups: epp.Slot[_Lookup] = epp.Slot()
        self._leases: epp.Slot[Lease[epp.Endpoint]] = epp.Slot()
        self._front: PrefixIndex = self
        self._hits = HitMetrics(self)
        self.context.metrics.gauge(
            "llm_d_epp_prefix_indexer_size",
            "Blocks in the index.",
            lambda: [((self.name, self.type_name), self._size())],
            ("plugin_name", "plugin_type"),
            Legacy("inference_extension_prefix_indexer_size"),
        )

    def stand_behind(self, index: PrefixIndex) -> None:
        """For the `setup` of an index that falls back to this one. Its matches are then those judged and reported."""
        self._front = index

    @property
    def version(self) -> int:
        """Changes whenever a match may."""
        return self._tree.version

    def digests(self, request: epp.Request) -> bytes:
        return self._look_up(request).digests

    def match(self, request: epp.Request) -> PrefixMatch:
        lookup = self._look_up(request)
        if lookup.match is None or (lookup.source and lookup.version != self._tree.version):
            held = self._tree.match(lookup.digests)
            lookup.version = self._tree.version
            lookup.match = (_WideMatch if type(held) is Holders else PrefixMatch)(
                blocks=len(lookup.digests) // DIGEST_BYTES,
                block_tokens=self._tokens_a_block(request),
                prompt_tokens=request.prompt_tokens,
                held=held,
            )
        return lookup.match

    def mirror(self, endpoint: epp.Endpoint) -> Mirror:
        return Mirror(self._cache(endpoint), self._block_tokens)

    def runs(self, request: epp.Request, endpoint: epp.Endpoint) -> list[Run]:
        """What an endpoint has of the prompt, from its start: tokens, and when they fell idle, if they are idle."""
        return self._in_tokens(self._tree.runs(self._look_up(request).digests, endpoint))

    def remember_evicted(self) -> None:
        """For the `setup` of a plugin that reads `last_used` or `released_tokens`."""
        self._mirrors.keeps_history = True

    def last_used(self, request: epp.Request) -> list[Run]:
        """As `runs`, for anywhere in the pool and whether or not evicted since, as it stood before placing."""
        lookup = self._look_up(request)
        lease = lookup.in_history
        return self._in_tokens(lease.found if lease else self._mirrors.history.runs(lookup.digests, None))

    @property
    def released_tokens(self) -> float:
        """A running total of the prompts that have lost their last request, and of answers."""
        return self._mirrors.released_blocks * self._block_tokens

    def on_placed(self, request: epp.Request, placement: Placement) -> None:
        match, lookup = self.match(request), self._lookups[request]
        judged = match if self._front is self else self._front.match(request)
        if lookup.source and type(match.held) is Holders and request.result:
            match.held.pin(chain.from_iterable(request.result.picks.values()))
        lookup.source = None
        if placement.stage not in CACHING_STAGES or not lookup.digests or not request.does_inference:
            return
        cache = self._cache(placement.endpoint)
        lease = self._leases[placement] = self._mirrors.place(lookup.digests, cache, placement.placed_at)
        self._hits.placed(judged, placement.endpoint, placement.stage is Stage.SERVE and lookup.serving is None)
        if self.sharing:
            self._peers.placed(placement.endpoint, lookup.digests)
        if placement.stage is Stage.SERVE:
            lookup.serving = lease
            lookup.in_history = lookup.in_history or self._mirrors.remember(lookup.digests)

    def pre_request(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        """`Prefer: if-available` asks to be served only by an endpoint that has some of the prompt cached."""
        conditional = "prefer" in request.headers and "if-available" in request.headers["prefer"].lower()
        if conditional and result.endpoint not in self._front.match(request).held:
            raise epp.Reject("no decode worker has the requested KV cache", 412)

    def on_start(self, request: epp.Request, response: epp.Response) -> None:
        lookup = self._lookups.get(request)
        if lookup and lookup.serving and response.outcome is Outcome.SUCCEEDED:
            self._tree.accept(lookup.serving, self.context.now())
            if self.sharing:
                self._peers.accepted(lookup.serving.cache.holder, lookup.digests)

    def on_complete(self, request: epp.Request, response: epp.Response) -> None:
        lookup, usage = self._lookups.get(request), response.usage
        if lookup is None or lookup.serving is None:
            return
        if request.generates_text:
            counted = response.chunks if response.is_event_stream else 0
            tokens = (usage and usage.output_tokens) or counted or self.usual_answer_tokens
            lookup.answer_tokens = tokens * self._mirrors.corrections.scale
        if usage and usage.prompt_tokens and response.outcome is Outcome.SUCCEEDED and lookup.serving.cache.capacity:
            self._learn(request, response, lookup, usage.prompt_tokens, usage.cached_tokens)

    def on_released(self, request: epp.Request, placement: Placement, why: Outcome) -> None:
        if (lease := self._leases.pop(placement)) is None:
            return
        lookup, mirrors, now = self._lookups[request], self._mirrors, self.context.now()
        served = lease.accepted or why is Outcome.SUCCEEDED
        answer = lookup.answer_tokens / self._block_tokens if served and placement.stage is Stage.SERVE else 0
        if self.sharing:
            self._peers.released(placement.endpoint, lookup.digests, served, answer)
        self._tree.release(lease, now, served, answer)
        if lookup.in_history and placement.stage is Stage.SERVE and why is not Outcome.FELL_BACK:
            fell_idle = mirrors.release_from_history(lookup.in_history, now, served)
            mirrors.released_blocks += fell_idle + answer if served else 0

    def on_scraped(self, endpoint: epp.Endpoint) -> None:
        self._mirrors.make_room_for_unanswered(self.context.now())

    def on_endpoint_removed(self, endpoint: epp.Endpoint) -> None:
        self.on_cache_emptied(endpoint)
        self._mirrors.caches[endpoint].capacity = 0  # Requests that are still there will leave nothing.
        self._mirrors.caches.pop(endpoint)  # Each holds the other, and would wait for a full garbage collection.
        self._hits.forget(endpoint)

    def on_cache_emptied(self, endpoint: epp.Endpoint) -> None:
        self._tree.forget(self._mirrors.caches[endpoint])

    def take_updates(self) -> list[Any]:
        self._peers.give_up(self.context.now())
        return self._peers.take_updates()

    def apply_updates(self, updates: list[Any], endpoints: Mapping[str, epp.Endpoint]) -> None:
        self._peers.apply_updates(updates, endpoints, self._cache, self.context.now())

    def _learn(
        self, request: epp.Request, response: epp.Response, lookup: _Lookup, tokens: int, cached: int | None
    ) -> None:
        corrections, endpoint = self._mirrors.corrections, response.endpoint
        plain = not request.has_media and request.choices == 1 and corrections.saw_prompt(lookup.size, tokens)
        # After a prefill elsewhere, the report may be either pod's, or count all that was transferred.
        if cached is None or is_split(response.result):
            return
        self._hits.reported(self._front.match(request), endpoint, tokens, cached)
        if plain and lookup.serving is not None:
            blocks = lookup.size / BYTES_PER_TOKEN / self._block_tokens
            engine_block = (endpoint.metrics and endpoint.metrics.block_size) or 0
            corrections.saw_hit(lookup.serving, blocks, blocks * cached / tokens, blocks * engine_block / tokens)

    def _look_up(self, request: epp.Request) -> _Lookup:
        lookup = self._lookups.get(request)
        if lookup is not None and lookup.source is None:
            return lookup
        source = (request.prompt, request.target_model)
        if lookup is None or lookup.source != source:
            digests = block_digests(request, self._block_tokens * BYTES_PER_TOKEN, self._max_blocks)
            lookup = self._lookups[request] = _Lookup(source, digests, len(request.prompt))
        return lookup

    def _tokens_a_block(self, request: epp.Request) -> int:
        """A block is so many bytes, which are more or fewer tokens once a producer has corrected the estimate."""
        if request.token_counts is None or not request.prompt:
            return self._block_tokens
        estimate = -(-len(request.prompt) // BYTES_PER_TOKEN)
        return -(-self._block_tokens * request.prompt_tokens // estimate)

    def _in_tokens(self, runs: list[Run]) -> list[Run]:
        return [(blocks * self._block_tokens, since) for blocks, since in runs]

    def _cache(self, endpoint: epp.Endpoint) -> Cache[epp.Endpoint]:
        cache, metrics, corrections = self._mirrors.caches[endpoint], endpoint.metrics, self._mirrors.corrections
        if metrics is not None and metrics.block_count and metrics.block_size:
            cache.reported_tokens = metrics.block_count * metrics.block_size
        if not self._auto_tune:
            cache.capacity = self._most_blocks
        elif cache.reported_tokens:
            cache.capacity = max(1, int(cache.reported_tokens * corrections.scale / self._block_tokens))
        else:
            cache.capacity = math.ceil(min(self._most_blocks, corrections.room(endpoint)))
        return cache

    def _size(self) -> int:
        caches = (self._mirrors.caches[endpoint] for endpoint in self.context.endpoints)
        return sum(cache.leased + cache.idle for cache in caches)
