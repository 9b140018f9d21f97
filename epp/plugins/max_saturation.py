"""A saturation detector made of others."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

import epp
from epp.experimental import SaturationDetector
from epp.plugins.filters.labels import ROLE_LABEL, DecodeFilter, PrefillFilter

_ROLES = {"prefill": PrefillFilter.roles, "decode": DecodeFilter.roles}


class MaxSaturationDetector(SaturationDetector):
    """Saturation is the largest that any of its detectors reports. An endpoint that any of them finds full is full."""

    type_name = "max-saturation-detector"

    class Params(epp.Params):
        detectors: tuple[str, ...] = Field(min_length=1)
        """The names of other saturation detectors."""
        stages: dict[str, Annotated[tuple[Literal["prefill", "decode"], ...], Field(min_length=1)]] = Field(
            default_factory=dict
        )
        """Limits a detector, by its name, to the `prefill` or `decode` pods. Any other judges both."""

    params: Params

    def setup(self) -> None:
        for name in self.params.stages.keys() - set(self.params.detectors):
            raise ValueError(f"stages names {name!r}, which is not one of its detectors")
        require, stages = self.context.require, self.params.stages
        self._detectors = [(require(SaturationDetector, name), stages.get(name)) for name in self.params.detectors]  # type: ignore[type-abstract]

    def saturation(self, endpoints: Sequence[epp.Endpoint]) -> float:
        return max(detector.saturation(endpoints) for detector, _ in self._detectors)

    def stage_saturation(self, stage: str, endpoints: Sequence[epp.Endpoint]) -> float:
        judges = [detector for detector, stages in self._detectors if stages is None or stage in stages]
        return max((detector.stage_saturation(stage, endpoints) for detector in judges), default=0.0)

    def at_capacity(self, endpoints: Sequence[epp.Endpoint]) -> set[epp.Endpoint]:
        full: set[epp.Endpoint] = set()
        for detector, stages in self._detectors:
            roles = {role for stage in stages or () for role in _ROLES[stage]}
            full.update(detector.at_capacity([e for e in endpoints if not stages or e.labels.get(ROLE_LABEL) in roles]))
        return full
