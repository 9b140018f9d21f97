"""The routing rules of LMetric and Dynamo, as scorers that only a simulation can run.

Both systems hear from the engines what is cached, so these read the modelled caches themselves, with no delay. Their
accounts are kept on the pods, as if all replicas shared them at once.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import epp
from epp.experimental import Bookkeeper, Outcome, Placement, ResponseStart
from epp.simulation.fleet import POD, Pod
from epp.simulation.wire import ARRIVAL


@dataclass(slots=True)
class _Account:
    """What has been sent to one pod and has not finished."""

    requests: int = 0
    prefill_tokens: int = 0
    """Uncached tokens of the requests that have no first token yet."""
    blocks: Counter[int] = field(default_factory=Counter)
    held_tokens: int = 0
    """Of the prompts, with a shared block counted once."""


_ACCOUNTS: WeakKeyDictionary[Pod, _Account] = WeakKeyDictionary()


class _Rival(epp.Scorer, Bookkeeper, ResponseStart):
    def setup(self) -> None:
        self._account = epp.Slot(lambda endpoint: _ACCOUNTS.setdefault(POD[endpoint], _Account()))
        self._blocks = epp.Slot(_whole_blocks)
        self._prefill: epp.Slot[int] = epp.Slot()

    @abstractmethod
    def cost(self, account: _Account, uncached_tokens: int, unheld_tokens: int) -> float:
        """`unheld_tokens` are those of the prompt that no unfinished request on the pod has too."""

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        costs = [self.cost(self._account[e], *self._new_tokens(request, e)) for e in endpoints]
        least = min(costs)
        return [least / cost for cost in costs]

    def on_placed(self, request: epp.Request, placement: Placement) -> None:
        account, blocks = self._account[placement.endpoint], self._blocks[request]
        uncached, unheld = self._new_tokens(request, placement.endpoint)
        self._prefill[request] = uncached
        account.requests += 1
        account.prefill_tokens += uncached
        account.blocks.update(blocks)
        account.held_tokens += unheld

    def on_start(self, request: epp.Request, response: epp.Response) -> None:
        self._account[response.endpoint].prefill_tokens -= self._prefill.pop(request) or 0

    def on_released(self, request: epp.Request, placement: Placement, why: Outcome) -> None:
        account, blocks = self._account[placement.endpoint], self._blocks[request]
        account.prefill_tokens -= self._prefill.pop(request) or 0
        account.requests -= 1
        for block in blocks:
            if others := account.blocks.pop(block) - 1:
                account.blocks[block] = others
        account.held_tokens -= self._new_tokens(request, placement.endpoint)[1]

    def _new_tokens(self, request: epp.Request, endpoint: epp.Endpoint) -> tuple[int, int]:
        """The prompt's uncached and unheld tokens. What a waiting request will compute first counts as cached."""
        blocks, held, prompt = self._blocks[request], self._account[endpoint].blocks, request.prompt_tokens
        held_blocks = next((n for n, block in enumerate(blocks) if block not in held), len(blocks))
        held_tokens = held_blocks * ARRIVAL[request].block_tokens
        cached_tokens = max(held_tokens, POD[endpoint].engine.cache.cached_tokens(blocks))
        return max(1, prompt - cached_tokens), prompt - held_tokens


class LMetric(_Rival):
    """The product of the tokens to prefill and the batch size, both with this request (arXiv 2603.15202)."""

    def cost(self, account: _Account, uncached_tokens: int, unheld_tokens: int) -> float:
        return (account.prefill_tokens + uncached_tokens) * (account.requests + 1)


class Dynamo(_Rival):
    """The tokens to prefill plus those that unfinished prompts hold, both with this request, at its default weights."""

    def cost(self, account: _Account, uncached_tokens: int, unheld_tokens: int) -> float:
        return account.prefill_tokens + uncached_tokens + account.held_tokens + unheld_tokens


def _whole_blocks(request: epp.Request) -> Sequence[int]:
    arrival = ARRIVAL[request]
    return arrival.blocks[: request.prompt_tokens // arrival.block_tokens]
