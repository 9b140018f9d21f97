"""Places together the requests of a burst that share a prompt, which no cache holds yet."""

import asyncio
import math
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import Field, model_validator

import epp
from epp.experimental import BYTES_PER_TOKEN, PrefixIndex, PrefixMatch, Preparer
from epp.plugins.prefix.keys import block_digests

_DIGEST_BYTES = 8
_DEFAULT_BLOCKS = 2048
_UNLIMITED = -1
_PLACING_SECONDS = 0.3


class BurstParams(epp.Params):
    window_duration_ms: int = Field(100, ge=1, le=10_000)
    """How long the first request of a window waits for others."""
    max_per_replica: int = _UNLIMITED
    """How many requests with one prompt go to a pod before the next pod gets some; -1 for all."""
    block_size_tokens: int = Field(64, gt=0)
    """The unit in which prompts are compared."""
    max_prefix_tokens_to_match: int = Field(0, ge=0)
    """How far they are compared; 0 means 2,048 blocks."""
    min_colocate_blocks: int = Field(0, ge=0)
    """If set, prompts that share this many leading blocks go together too, while a pod is under its fair share."""
    max_batch_size: int = 1000
    """Requests in one window, past which they go on at once with no match; -1 for any number."""
    balance_by: Literal["requests", "tokens"] = "requests"
    """What is spread evenly over the pods: requests, or the prompt blocks that each must compute."""

    @model_validator(mode="after")
    def _limits_make_sense(self) -> Self:
        if any(limit < 1 and limit != _UNLIMITED for limit in (self.max_per_replica, self.max_batch_size)):
            raise ValueError("maxPerReplica and maxBatchSize are at least 1, or -1 for no limit")
        if 0 < self.max_prefix_tokens_to_match < self.block_size_tokens:
            raise ValueError("maxPrefixTokensToMatch is 0, or at least blockSizeTokens")
        return self


@dataclass(eq=False)
class _Member:
    prompt: bytes
    """Its blocks' digests."""
    endpoint: epp.Endpoint | None = None


@dataclass
class _Window:
    members: list[_Member] = field(default_factory=list)
    closing: asyncio.Task[None] = field(init=False)


class BurstPrefixProducer(PrefixIndex, Preparer):
    """Holds requests for a window, and gives those with the same prompt a full match on one pod. Meant for RL rollouts.

    `prefix-cache-scorer` reads the match. A request that shares nothing gets none, and nothing outlives a window.
    """

    type_name = "burst-prefix-cache-producer"

    class Params(BurstParams):
        pass

    params: Params

    def setup(self) -> None:
        self._seconds = self.params.window_duration_ms / 1000
        self.deadline = self._seconds + _PLACING_SECONDS
        self._max_blocks = self.params.max_prefix_tokens_to_match // self.params.block_size_tokens or _DEFAULT_BLOCKS
        self._window: _Window | None = None
        self._member = epp.Slot[_Member]()

    def wants(self, request: epp.Request) -> bool:
        return request.does_inference and bool(request.prompt) and not request.dry_run

    async def prepare(self, request: epp.Request) -> None:
        if (window := self._window) is None:
            window = self._window = _Window()
            window.closing = asyncio.create_task(self._close(window))
        if len(window.members) != self.params.max_batch_size:
            block_bytes = self.params.block_size_tokens * BYTES_PER_TOKEN
            member = self._member[request] = _Member(block_digests(request, block_bytes, self._max_blocks))
            window.members.append(member)
            await asyncio.shield(window.closing)

    def match(self, request: epp.Request) -> PrefixMatch:
        member = self._member.get(request) or _Member(b"")
        blocks, size = _blocks(member.prompt), self.params.block_size_tokens
        held = {member.endpoint: blocks} if member.endpoint else {}
        return PrefixMatch(blocks=blocks, block_tokens=size, prompt_tokens=request.prompt_tokens, held=held)

    async def _close(self, window: _Window) -> None:
        await asyncio.sleep(self._seconds)
        self._window = None
        groups = _groups_to_place(window.members, self.params.min_colocate_blocks)
        if endpoints := [each for each in self.context.endpoints if not each.health] or self.context.endpoints:
            placing = _Placing(self.params, endpoints, groups)
            for group in groups:
                placing.place(group)
                await asyncio.sleep(0)


def _groups_to_place(members: Sequence[_Member], min_blocks: int) -> list[list[_Member]]:
    """Those with one prompt and then the lone ones that share an opening, each from the longest prompt down."""
    groups: dict[bytes, list[_Member]] = defaultdict(list)
    for member in members:
        groups[member.prompt].append(member)
    cut = min_blocks * _DIGEST_BYTES
    openings = Counter(member.prompt[:cut] for member in members if 0 < cut <= len(member.prompt))
    shared = [group for prompt, group in groups.items() if len(group) > 1 or openings[prompt[:cut]] > 1]
    return sorted(shared, key=lambda group: (len(group) == 1, -len(group[0].prompt)))


class _Placing:
    """The assignment of one window's groups to endpoints."""

    def __init__(self, params: BurstParams, endpoints: Sequence[epp.Endpoint], groups: list[list[_Member]]) -> None:
        self._by_tokens, self._min_blocks = params.balance_by == "tokens", params.min_colocate_blocks
        self._most_each = math.inf if params.max_per_replica == _UNLIMITED else params.max_per_replica
        total = sum(_blocks(group[0].prompt) if self._by_tokens else len(group) for group in groups)
        self._fair_share = math.ceil(total / len(endpoints))
        # Of equally loaded endpoints `min` takes the first, which is then the least busy.
        self._load = dict.fromkeys(sorted(endpoints, key=lambda endpoint: (endpoint.load, endpoint.name)), 0)
        self._prompts: dict[epp.Endpoint, list[bytes]] = defaultdict(list)
        """Sorted, so that the one that shares most with another prompt is next to its place."""

    def place(self, group: list[_Member]) -> None:
        prompt, load = group[0].prompt, self._load
        compared = self._prompts if self._min_blocks or self._by_tokens else {}
        shared = Counter({endpoint: _longest_shared(prompt, prompts) for endpoint, prompts in compared.items()})
        near = [each for each in load if 0 < self._min_blocks <= shared[each] and load[each] < self._fair_share]
        target = min(near or load, key=lambda each: (-shared[each] if near else 0, load[each]))
        given: Counter[epp.Endpoint] = Counter()
        for member in group:
            if given[target] >= self._most_each:
                target = min([each for each in load if given[each] < self._most_each] or load, key=load.__getitem__)
            if not given[target]:
                insort(self._prompts[target], prompt)
            if not self._by_tokens:
                load[target] += 1
            elif not given[target]:
                load[target] += _blocks(prompt) - shared[target]
            given[target] += 1
            member.endpoint = target


def _longest_shared(prompt: bytes, prompts: list[bytes]) -> int:
    """The most leading blocks that `prompt` shares with any of `prompts`, which are sorted."""
    place = bisect_left(prompts, prompt)
    neighbours = prompts[max(0, place - 1) : place + 1]

    def is_unshared(blocks: int) -> bool:
        opening = prompt[: blocks * _DIGEST_BYTES]
        return not any(other.startswith(opening) for other in neighbours)

    return bisect_left(range(1, _blocks(prompt) + 1), True, key=is_unshared)


def _blocks(prompt: bytes) -> int:
    return len(prompt) // _DIGEST_BYTES
