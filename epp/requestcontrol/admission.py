"""Decides whether the pool has room."""

from collections.abc import Collection, Mapping, Sequence
from itertools import starmap

from epp.api.endpoint import Endpoint
from epp.api.errors import busy
from epp.api.experimental_roles import SaturationDetector
from epp.api.later_hooks import later_hook
from epp.api.metrics import LabelValues
from epp.api.request import Request
from epp.requestcontrol.labels import pool_label
from epp.scheduling.hooks import Hooks
from epp.state.pool import Pool

ROLE_LABEL = "llm-d.ai/role"
_ROLES_BY_STAGE = {
    "prefill": {"prefill", "encode-prefill", "prefill-decode", "both", "encode-prefill-decode"},
    "decode": {"decode", "prefill-decode", "both", "encode-prefill-decode", ""},
}


class Admission:
    def __init__(self, pool: Pool, detector: SaturationDetector, hooks: Hooks) -> None:
        self._pool = pool
        self.detector = detector
        self._hooks = hooks
        self._at_capacity = later_hook(detector, SaturationDetector.at_capacity)
        self._stage_saturation = later_hook(detector, SaturationDetector.stage_saturation)
        self._members: Sequence[Endpoint] = ()
        self._stages: Mapping[str, Sequence[Endpoint]] = {}

        metrics, about = detector.context.metrics, "How full the pool is. From 1 it is saturated."
        for prefix in ("llm_d_epp", "inference_extension"):
            metrics.gauge(f"{prefix}_flow_control_pool_saturation", about, self._by_stage, ("inference_pool", "stage"))

    def saturation(self) -> float:
        """That of the fuller stage, since idle prefill pods are no help to full decode pods. An empty pool is full."""
        return max(starmap(self._saturation_of, self._current_stages().items()), default=1.0)

    def shed(self, request: Request) -> None:
        """Without flow control nothing waits, and only a request with a priority below 0 is ever dropped."""
        if request.priority < 0 and self.saturation() >= 1:
            self._pool.note_pressure()
            raise busy("system saturated, sheddable request dropped")

    def at_capacity(self, endpoints: Sequence[Endpoint]) -> Collection[Endpoint]:
        return self._hooks.optional("Saturation", self.detector, self._full, endpoints) or ()

    def _full(self, endpoints: Sequence[Endpoint]) -> Collection[Endpoint]:
        return set(self._at_capacity(endpoints))

    def _saturation_of(self, stage: str, endpoints: Sequence[Endpoint]) -> float:
        """A failing pod only looks idle. If its room counted, the queue would drain into it."""
        best = min(endpoint.health for endpoint in endpoints)
        counted = [endpoint for endpoint in endpoints if endpoint.health is best]
        return self._hooks.optional("Saturation", self.detector, self._measure, stage, counted) or 0.0

    def _measure(self, stage: str, endpoints: Sequence[Endpoint]) -> float:
        return max(0.0, float(self._stage_saturation(stage, endpoints)))

    def _current_stages(self) -> Mapping[str, Sequence[Endpoint]]:
        members = self._pool.endpoints
        if members is not self._members:
            stages = {
                stage: group
                for stage, roles in _ROLES_BY_STAGE.items()
                if (group := [endpoint for endpoint in members if endpoint.labels.get(ROLE_LABEL, "") in roles])
            }
            self._members, self._stages = members, stages or ({"decode": members} if members else {})
        return self._stages

    def _by_stage(self) -> list[tuple[LabelValues, float]]:
        figures = {stage: self._saturation_of(stage, group) for stage, group in self._current_stages().items()}
        figures["effective"] = max(figures.values(), default=1.0)
        return [((pool_label(self._pool), stage), figure) for stage, figure in figures.items()]
