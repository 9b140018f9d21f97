"""Which caches have room for a cold request, once idle sessions that are likely to return have been allowed for."""

import math
from collections.abc import Sequence
from heapq import nsmallest
from operator import attrgetter

import epp
from epp.experimental import Stage
from epp.plugins.policy.ledger import Ledger
from epp.plugins.policy.model import FleetModel

USABLE_SHARE = 0.85
"""The rest of a cache is left for the sessions on it to grow into."""
WARM_SHARE = 0.6
_SPILL_CANDIDATES = 4

_address = attrgetter("address")


class Leases:
    """A token is leased while its request runs, and after that for as long as its chance of reuse pays for its room."""

    def __init__(self, model: FleetModel) -> None:
        self._model, self._fleet, self._now = model, model.fleet, model.context.now

    def with_room(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        """Those that have room for the request, and those where it is warm, since holding it would let it cool."""
        ledgers, uncached = self._fleet.ledgers_of(endpoints), self._model.uncached_tokens(request, endpoints)
        if not (lease := self._seconds(min([ledger.kv_capacity for ledger in ledgers]))):
            return endpoints
        output, expired_at = self._fleet.traffic.expected_output(request), self._now() - lease
        roomy = []
        for ledger, tokens in zip(ledgers, uncached, strict=True):
            room = max(0.0, USABLE_SHARE * ledger.kv_capacity - tokens - output)
            if (
                ledger.kv_capacity == math.inf
                or self._is_warm(request, ledger, tokens)
                or self._leased_tokens(ledger, expired_at, room) <= room
            ):
                roomy.append(ledger.endpoint)
        return roomy

    def to_spill_on(
        self, request: epp.Request, offered: Sequence[epp.Endpoint], listed: Sequence[epp.Endpoint], extra_wait: float
    ) -> Sequence[epp.Endpoint]:
        """For a request that must go although no cache has room, and so will break leases.

        Spread evenly, such requests would make every cache thrash. So they fill a few pods, in an order that all
        replicas agree on, for as long as that costs each no more than `extra_wait` seconds.
        """
        endpoints = listed
        if len(listed) < len(offered):  # A pod drops off the short list as soon as it has work.
            ledgers, soon = self._fleet.ledgers, self._now() + extra_wait
            unfilled = (endpoint for endpoint in offered if ledgers[endpoint].free_at < soon)
            endpoints = [*listed, *nsmallest(_SPILL_CANDIDATES, unfilled, key=_address)]
        costs = self._model.costs(request, endpoints, Stage.SERVE)
        first_tokens = [costs.forecast(position).first_token_seconds for position in range(len(endpoints))]
        latest = min(first_tokens) + extra_wait
        able = [
            ledger.endpoint
            for position, ledger in enumerate(self._fleet.ledgers_of(endpoints))
            if first_tokens[position] <= latest and not ledger.failures
        ]
        return (min(able, key=_address),) if able else listed

    def share_in_use(self, ledger: Ledger) -> float:
        """How much of an endpoint's usable cache is leased, or wanted by requests that are queued there."""
        if ledger.kv_capacity == math.inf:
            return ledger.kv_usage / USABLE_SHARE
        leased = self._leased_tokens(ledger, self._now() - self._seconds(ledger.kv_capacity), 0)
        return max(leased, ledger.kv_tokens) / (USABLE_SHARE * ledger.kv_capacity)

    def _is_warm(self, request: epp.Request, ledger: Ledger, uncached: int) -> bool:
        prompt = request.prompt_tokens
        if uncached > (1 - WARM_SHARE) * prompt:
            return False
        # A prompt that had to queue for KV space would be evicted while it waited.
        running = self._model.mirrors.mirror(ledger.endpoint).running
        return not running or running + prompt <= ledger.kv_capacity

    def _seconds(self, capacity: float) -> float:
        speeds, prompt = self._fleet.speeds, self._fleet.traffic.prompt_tokens
        token_price = speeds.typical * speeds.prices.prefill_tokens * speeds.prefill_work(prompt, prompt) / prompt
        return self._fleet.reuse.lease(token_price, capacity) if capacity < math.inf else 0.0

    def _leased_tokens(self, ledger: Ledger, expired_at: float, few_enough: float) -> float:
        mirror = self._model.mirrors.mirror(ledger.endpoint)
        leased = mirror.running + mirror.idle_tokens
        for since, tokens in mirror.idle():
            if since > expired_at or leased <= few_enough:
                break
            leased -= tokens
        return leased - 1e-3  # Rounding must not keep an empty cache from a request that needs all of it.
