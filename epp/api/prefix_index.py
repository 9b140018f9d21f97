"""The prefix index role: what any prefix-aware plugin may ask of any index."""

import heapq
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from epp.api.endpoint import Endpoint
from epp.api.plugin import Plugin
from epp.api.request import Request


@dataclass(slots=True, kw_only=True)
class PrefixMatch:
    """How much of one prompt each endpoint has cached."""

    blocks: int
    """The prompt's length, as far as the index looked."""
    block_tokens: int
    prompt_tokens: int
    """`request.prompt_tokens`, which no endpoint can hold more than."""
    held: Mapping[Endpoint, int]
    """The leading blocks that each endpoint holds. Those that hold none are left out."""
    offloaded: Mapping[Endpoint, int] | None = None
    """The same for blocks in CPU memory, which another pod can pull. None where the index knows no tiers."""

    def ratio(self, endpoint: Endpoint) -> float:
        """The share of the prompt that the endpoint holds, from 0 to 1."""
        return self.held.get(endpoint, 0) / self.blocks if self.blocks else 0.0

    def cached_tokens(self, endpoint: Endpoint) -> int:
        """The tokens that the endpoint need not compute again."""
        return min(self.held.get(endpoint, 0) * self.block_tokens, self.prompt_tokens)

    def longest(self, count: int) -> list[Endpoint]:
        """Up to `count` endpoints, from the one that holds the most."""
        return heapq.nlargest(count, self.held, key=self.held.__getitem__)


class PrefixIndex(Plugin):
    """Knows which endpoints have cached which prompts.

    `context.require(PrefixIndex)` gives the config's index, and adds the approximate one if it has none.
    """

    default_type: ClassVar[str] = "approx-prefix-cache-producer"

    @abstractmethod
    def match(self, request: Request) -> PrefixMatch:
        """What each endpoint holds now or, once the request is placed, what it held just before.

        Several plugins may ask for each plan, so it should be quick, and it must change nothing.
        """
