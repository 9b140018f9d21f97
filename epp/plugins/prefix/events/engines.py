"""What KV events have told us of the pool, and which endpoints' events can be trusted. It outlives a reload."""

import logging
import os
import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import epp
from epp.plugins.prefix.events.blocks import Blocks
from epp.plugins.prefix.events.counts import EventCounts
from epp.plugins.prefix.events.params import PreciseParams
from epp.plugins.prefix.events.stream import Stream
from epp.plugins.prefix.events.tags import Signer, TagBlocks
from epp.plugins.prefix.events.token_keys import TokenBlocks, TokenPrompt
from epp.plugins.prefix.tree import Cache, Lease, PrefixTree

if TYPE_CHECKING:
    from epp.plugins.prefix.events.feed import Feed

MISSES_BEFORE_SILENT = 3
_MAX_BLOCKS_A_TIER = 500_000
_MAX_PROMPTS_IN_FLIGHT = 16
_REQUESTS_TO_JUDGE_BY = 64

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class _Engine:
    unconfirmed: Cache[epp.Endpoint]
    in_flight: list[TokenPrompt] = field(default_factory=list)
    misses: int = 0
    """New prompts that it has served since its last store."""
    stores_at_miss: int = 0


@dataclass(eq=False, slots=True)
class Sent:
    """A prompt that is on its way to an endpoint, whose events have not come yet."""

    endpoint: epp.Endpoint
    lease: Lease[epp.Endpoint] | None
    tokens: TokenPrompt | None
    should_store: bool
    stores_before: int


class Engines:
    def __init__(self, params: PreciseParams, counts: EventCounts) -> None:
        self._params = params
        self.counts = counts
        self.by_tokens = params.keys == "tokens"
        self.adapters: set[str] = set()
        """Any other model name is taken to be the base model's."""
        secret = os.environ.get(params.tag_secret_variable, "").strip()
        self.signer = Signer(secret.encode() or secrets.token_bytes(), secrets.randbits(32))
        self.live: dict[epp.Endpoint, list[Stream]] = {}
        """The endpoints whose events are arriving and usable, with a stream for each rank."""
        self.unconfirmed: PrefixTree[epp.Endpoint] = PrefixTree()
        self.version = 0
        self._engines = epp.Slot(lambda endpoint: _Engine(Cache(endpoint, _MAX_BLOCKS_A_TIER)))
        self._weights = {tier.name.lower(): tier.weight for tier in params.indexer_config.kv_cache_backend_configs}
        self._feed: Feed | None = None
        self._endpoints: Sequence[epp.Endpoint] = ()
        self._lingering: deque[tuple[float, Sent]] = deque()
        self.requests_seen, self._share_with_ids = 0, 0.0

    def open(self) -> None:
        from epp.plugins.prefix.events.feed import Feed  # Only a picker that listens loads ZMQ.

        if self._feed is None:
            feed = Feed(self._params.kv_events_config, self._new_stream, self.counts)
            try:
                feed.listen()
            except BaseException:
                feed.close()
                raise
            self._feed = feed

    def close(self) -> None:
        if self._feed is not None:
            self._feed.close()
        self._feed, self._endpoints, self.live = None, (), {}

    def catch_up(self, endpoints: Sequence[epp.Endpoint], now: float) -> Iterator[None]:
        """Applies the events that have arrived, and yields after each small lot."""
        if (feed := self._feed) is None:
            return
        if endpoints is not self._endpoints:
            self._endpoints = endpoints
            feed.follow(endpoints)
        for _ in feed.drain(now):
            self.version += 1
            yield
            if feed is not self._feed:
                return
        while self._lingering and self._lingering[0][0] <= now:
            self._give_up_on(self._lingering.popleft()[1])
        live = {e: list(streams.values()) for e, streams in feed.streams.items() if self._is_live(e)}
        if live != self.live:
            self.live, self.version = live, self.version + 1

    def saw_request(self, has_ids: bool) -> None:
        """Token keys take ten times the memory of tags, and are of use only to requests with ids."""
        self.requests_seen += 1
        self._share_with_ids += (has_ids - self._share_with_ids) / min(self.requests_seen, _REQUESTS_TO_JUDGE_BY)
        by_tokens = self._share_with_ids > (0.25 if self.by_tokens else 0.5)
        if self._params.keys == "auto" and by_tokens != self.by_tokens:
            log.info("KV events are now keyed on %s", "tokens" if by_tokens else "tags")
            self.by_tokens, self.live, self.version = by_tokens, {}, self.version + 1
            if self._feed is not None:
                self._feed.start_again()

    def send(self, endpoint: epp.Endpoint, digests: bytes, tokens: TokenPrompt | None, should_store: bool) -> Sent:
        engine = self._engines[endpoint]
        if tokens is not None:
            engine.in_flight.append(tokens)
            del engine.in_flight[:-_MAX_PROMPTS_IN_FLIGHT]
        lease = self.unconfirmed.lease(digests, engine.unconfirmed) if self._params.speculative_indexing else None
        return Sent(endpoint, lease, tokens, should_store, self._stores(endpoint))

    def settle(self, sent: Sent, served: bool, now: float) -> None:
        """The prompt has been computed, or never will be. Its events may still be on their way."""
        if served and self._feed is not None and self._stores(sent.endpoint) == sent.stores_before:
            self._lingering.append((now + self._params.speculative_ttl, sent))
        else:
            self._withdraw(sent)

    def clear(self, endpoint: epp.Endpoint) -> None:
        self.version += 1
        for stream in self._streams(endpoint):
            stream.clear("emptied")

    def _give_up_on(self, sent: Sent) -> None:
        self._withdraw(sent)
        engine, stores = self._engines[sent.endpoint], self._stores(sent.endpoint)
        if sent.should_store and stores == sent.stores_before:
            engine.misses = engine.misses + 1 if stores == engine.stores_at_miss else 1
            engine.stores_at_miss = stores
            if engine.misses == MISSES_BEFORE_SILENT:
                facts = {"endpoint": sent.endpoint.name, "keys": "tokens" if self.by_tokens else "tags"}
                log.warning("no usable KV events come from an endpoint; using the approximate index", extra=facts)

    def _withdraw(self, sent: Sent) -> None:
        if sent.lease is not None:
            self.unconfirmed.release(sent.lease, 0, served=False)
        if sent.tokens in (in_flight := self._engines[sent.endpoint].in_flight):
            in_flight.remove(sent.tokens)

    def _is_live(self, endpoint: epp.Endpoint) -> bool:
        engine, stores = self._engines[endpoint], self._stores(endpoint)
        return stores > 0 and (engine.misses < MISSES_BEFORE_SILENT or stores != engine.stores_at_miss)

    def _stores(self, endpoint: epp.Endpoint) -> int:
        return sum([stream.stores for stream in self._streams(endpoint)])

    def _streams(self, endpoint: epp.Endpoint) -> list[Stream]:
        return list(self._feed.streams.get(endpoint, {}).values()) if self._feed else []

    def _new_stream(self, endpoint: epp.Endpoint) -> Stream:
        params = self._params
        share = params.indexer_config.kv_block_index_config.in_memory_config.size // len(self._endpoints)
        can_replay = bool(params.kv_events_config.pod_discovery_config.replay_socket_port)
        return Stream(partial(self._new_blocks, endpoint), self.counts, min(share, _MAX_BLOCKS_A_TIER), can_replay)

    def _new_blocks(self, endpoint: epp.Endpoint) -> Blocks:
        if self.by_tokens:
            return TokenBlocks(self._weights, self.adapters, self._engines[endpoint].in_flight)
        return TagBlocks(self._weights, self.signer)
