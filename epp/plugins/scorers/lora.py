"""Scores by LoRA adapter."""

from collections.abc import Sequence

import epp
from epp.experimental import Bookkeeper, Outcome, Placement, PoolObserver

_NAMES_KEPT = 64
"""On each endpoint, beyond its adapter slots: enough that names which the server then refuses displace no adapter."""


class LoraAffinityScorer(epp.Scorer, Bookkeeper, PoolObserver):
    """Scores 1 where the adapter is running, and 0.9 where it last ran and should still be loaded.

    Otherwise it scores 0.8 where there is room for it, 0.7 where an idle adapter would have to make room, 0.6 where it
    is waiting, and else 0.
    """

    type_name = "lora-affinity-scorer"

    def setup(self) -> None:
        # A server's page names an adapter only while a request uses it, so the idle ones are remembered here.
        self._used = self.context.keep((self.name, "adapters"), lambda: epp.Slot[list[str]](lambda _: []))
        """Each endpoint's adapters, least recently used first."""
        self._introduced = epp.Slot[bool]()

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        return [self._affinity(request.target_model, endpoint) for endpoint in endpoints]

    def on_placed(self, request: epp.Request, placement: Placement) -> None:
        adapter, metrics, used = request.target_model, placement.endpoint.metrics, self._used[placement.endpoint]
        if metrics is None or not metrics.max_adapters or adapter in ("", metrics.base_model):
            return
        self._introduced[placement] = adapter not in used
        used[:] = [*(other for other in used if other != adapter), adapter][-metrics.max_adapters - _NAMES_KEPT :]

    def on_released(self, request: epp.Request, placement: Placement, why: Outcome) -> None:
        used, never_ran = self._used[placement.endpoint], why not in (Outcome.SUCCEEDED, Outcome.ABORTED)
        if never_ran and self._introduced.get(placement) and request.target_model in used:
            used.remove(request.target_model)

    def on_cache_emptied(self, endpoint: epp.Endpoint) -> None:
        self._used.pop(endpoint)

    def on_endpoint_removed(self, endpoint: epp.Endpoint) -> None:
        self._used.pop(endpoint)

    def _affinity(self, adapter: str, endpoint: epp.Endpoint) -> float:
        metrics = endpoint.metrics
        if metrics is None:
            return 0.0
        if adapter in metrics.running_adapters:
            return 1.0
        # vLLM can list one adapter as both running and waiting.
        busy = metrics.running_adapters | metrics.waiting_adapters
        free_slots = metrics.max_adapters - len(busy)
        if free_slots <= 0:
            return 0.6 if adapter in busy else 0.0
        idle = [other for other in self._used[endpoint] if other not in busy][-free_slots:]
        if adapter in idle:
            return 0.9
        return 0.8 if len(idle) < free_slots or adapter in busy or adapter == metrics.base_model else 0.7
