"""The index that engines' own KV events keep up to date."""

import asyncio
import logging
import math
from dataclasses import dataclass

import epp
from epp.experimental import (
    Background,
    Bookkeeper,
    Outcome,
    Placement,
    PoolObserver,
    PrefixIndex,
    PrefixMatch,
    ResponseStart,
    SparseLog,
    Stage,
)
from epp.plugins.prefix.events import tags
from epp.plugins.prefix.events.counts import EventCounts
from epp.plugins.prefix.events.engines import Engines, Sent
from epp.plugins.prefix.events.params import PreciseParams
from epp.plugins.prefix.events.tags import TextPrompt
from epp.plugins.prefix.events.token_keys import TokenPrompt
from epp.plugins.prefix.producer import CACHING_STAGES, ApproxPrefixCacheProducer

DRAIN_SECONDS = 0.05
LISTEN_AGAIN_SECONDS = 1.0
_LOTS_A_PAUSE = 4
_TOKENS_SURE_TO_BE_STORED = 128

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Lookup:
    """What the index knows of one request."""

    basis: tuple[object, ...]
    """What `prompt` was made from."""
    prompt: TokenPrompt | TextPrompt | None
    """None if events can say nothing of the request, and once it has been sent."""
    match: PrefixMatch | None = None
    version: tuple[int, ...] = ()
    placed: bool = False
    has_ids: bool | None = None
    """Set from when it is placed until that has been counted."""
    serving: Placement | None = None


class PrecisePrefixCacheProducer(PrefixIndex, Bookkeeper, epp.PreRequest, ResponseStart, PoolObserver, Background):
    """Knows what each endpoint has cached from the KV events that vLLM and SGLang publish over ZMQ.

    For an endpoint whose events do not arrive, the approximate index answers.
    """

    type_name = "precise-prefix-cache-producer"
    Params = PreciseParams
    params: PreciseParams

    def setup(self) -> None:
        config = self.params.kv_events_config
        if not (config.discover_pods or config.zmq_endpoint):
            raise ValueError("no events could arrive; set kvEventsConfig.zmqEndpoint, or leave discoverPods on")
        self._guesses = self.context.require(ApproxPrefixCacheProducer)
        self._guesses.stand_behind(self)
        self._engines = self.context.keep(
            (self.type_name, self.name, self.params.model_dump_json()),
            lambda: Engines(self.params, EventCounts(self.context)),
            Engines.close,
        )
        self._lookups: epp.Slot[_Lookup] = epp.Slot()
        self._sent: epp.Slot[Sent] = epp.Slot()
        self.context.metrics.gauge(
            "epp_kv_events_live",
            "1 while an endpoint's KV events are in use, and 0 while the approximate index answers for it.",
            lambda: [((each.name,), each in self._engines.live) for each in self.context.endpoints],
            ["endpoint_name"],
        )

    async def run(self) -> None:
        for name in self.params.ignored():
            log.warning("a setting of the precise prefix cache is ignored", extra={"setting": name})
        await self._open()
        while True:
            for lot, _ in enumerate(self._engines.catch_up(self.context.endpoints, self.context.now()), 1):
                if not lot % _LOTS_A_PAUSE:
                    await asyncio.sleep(0)
            await asyncio.sleep(DRAIN_SECONDS)

    def match(self, request: epp.Request) -> PrefixMatch:
        lookup, engines = self._look_up(request), self._engines
        version = (engines.version, engines.unconfirmed.version, self._guesses.version)
        if lookup.match is None or (not lookup.placed and lookup.version != version):
            lookup.match, lookup.version = self._match(request, lookup.prompt), version
        return lookup.match

    def on_placed(self, request: epp.Request, placement: Placement) -> None:
        match, lookup, engines = self.match(request), self._lookups[request], self._engines
        if not lookup.placed and request.prompt and request.does_inference:
            engines.counts.lookups.add()
            lookup.has_ids = request.token_ids is not None
            if not engines.requests_seen:  # After the first, only those that a server takes have a say.
                engines.saw_request(lookup.has_ids)
                self._look_up(request)
        lookup.placed = True
        if placement.stage is Stage.SERVE:
            lookup.serving = placement
        if placement.stage in CACHING_STAGES and lookup.prompt is not None:
            tokens = lookup.prompt if isinstance(lookup.prompt, TokenPrompt) else None
            new = request.prompt_tokens - match.cached_tokens(placement.endpoint)
            should_store = new >= _TOKENS_SURE_TO_BE_STORED and (tokens is not None or _may_tag(request))
            digests = self._guesses.digests(request)
            self._sent[placement] = engines.send(placement.endpoint, digests, tokens, should_store)

    def pre_request(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        if (lookup := self._lookups.get(request)) and lookup.placed:
            if isinstance(lookup.prompt, TextPrompt) and _may_tag(request):
                request.set_header(tags.HEADER, self._engines.signer.tag(lookup.prompt))
            lookup.basis, lookup.prompt = (), None  # A long stream must not hold its prompt.

    def on_start(self, request: epp.Request, response: epp.Response) -> None:
        if (lookup := self._lookups.get(request)) and lookup.serving:
            self.on_released(request, lookup.serving, response.outcome)

    def on_released(self, request: epp.Request, placement: Placement, why: Outcome) -> None:
        if sent := self._sent.pop(placement):
            self._engines.settle(sent, why is Outcome.SUCCEEDED, self.context.now())
        if why is Outcome.SUCCEEDED and (lookup := self._lookups.get(request)) and lookup.has_ids is not None:
            self._engines.saw_request(lookup.has_ids)
            lookup.has_ids = None

    def on_endpoint_removed(self, endpoint: epp.Endpoint) -> None:
        """Its sockets close at the next drain."""

    def on_cache_emptied(self, endpoint: epp.Endpoint) -> None:
        self._engines.clear(endpoint)

    async def _open(self) -> None:
        """After a reload, the former config may have the port for a while yet."""
        sparse = SparseLog(log)
        while True:
            try:
                return self._engines.open()
            except OSError as error:
                advice = "cannot listen for KV events, and will keep trying; check kvEventsConfig.zmqEndpoint"
                sparse.log(logging.ERROR, advice, cause=error.strerror)
            await asyncio.sleep(LISTEN_AGAIN_SECONDS)

    def _look_up(self, request: epp.Request) -> _Lookup:
        lookup = self._lookups.get(request)
        if lookup is None:
            lookup = self._lookups[request] = _Lookup((), None)
        basis = (request.prompt, request.token_ids, request.target_model, self._engines.by_tokens)
        if not lookup.placed and lookup.basis != basis:
            lookup.basis, lookup.prompt, lookup.version = basis, self._prompt(request), ()
        return lookup

    def _prompt(self, request: epp.Request) -> TokenPrompt | TextPrompt | None:
        if not request.does_inference:
            return None
        if not self._engines.by_tokens:
            return TextPrompt(request) if len(request.prompt) >= tags.STEP_BYTES else None
        if not request.token_ids:
            return None
        adapter = request.target_model if request.target_model in self._engines.adapters else ""
        return TokenPrompt(request.token_ids, adapter, request.cache_salt)

    def _match(self, request: epp.Request, prompt: TokenPrompt | TextPrompt | None) -> PrefixMatch:
        """In single tokens, since engines' block sizes and the approximate index's need not agree."""
        guess, live = self._guesses.match(request), self._engines.live
        if prompt is None or not live:
            return guess
        # Prompts that are sent without a tag leave no trace in the events.
        by_events = isinstance(prompt, TokenPrompt) or _may_tag(request)
        guessed = (endpoint for endpoint in self.context.endpoints if not (by_events and endpoint in live))
        held = {endpoint: tokens for endpoint in guessed if (tokens := guess.cached_tokens(endpoint))}
        for endpoint, blocks in self._engines.unconfirmed.match(self._guesses.digests(request)).items():
            held[endpoint] = max(held.get(endpoint, 0), blocks * guess.block_tokens)
        scale = 1 if isinstance(prompt, TokenPrompt) else tags.STEP_BYTES * request.prompt_tokens / len(request.prompt)
        offloaded = {}
        for endpoint, streams in live.items():
            for stream in streams:
                if len(stream.blocks.tiers) > 1 and (reach := stream.blocks.in_cpu_memory(prompt)):
                    offloaded[endpoint] = int(reach * scale)
                if (tokens := math.ceil(stream.blocks.held(prompt) * scale)) > held.get(endpoint, 0):
                    held[endpoint] = tokens
        total = request.prompt_tokens
        held = {endpoint: min(tokens, total) for endpoint, tokens in held.items()}
        return PrefixMatch(blocks=total, block_tokens=1, prompt_tokens=total, held=held, offloaded=offloaded)


def _may_tag(request: epp.Request) -> bool:
    """A client's own session goes to the engine untouched. One in the body would win over the header anyway."""
    return tags.HEADER not in request.headers and "session_id" not in request.raw_fields
