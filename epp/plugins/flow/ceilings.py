"""How full the pool may get before requests wait."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

import epp
from epp.experimental import UsageLimitPolicy


class StaticUsageLimit(UsageLimitPolicy):
    """Every priority band stops dispatching at the same saturation."""

    type_name = "static-usage-limit-policy"

    class Params(epp.Params):
        threshold: float = Field(1.0, gt=0)
        """The saturation at which requests wait."""

    params: Params

    def ceiling(self, priority: int) -> float:
        return self.params.threshold


class PriorityHoldback(UsageLimitPolicy):
    """Keeps room for higher priorities, by stopping each lower band at a lower saturation."""

    type_name = "priority-holdback-policy"

    class Params(epp.Params):
        min_ceiling: float = Field(ge=0, lt=1)
        """The ceiling of the lowest priority."""
        max_ceiling: float = Field(1.0, gt=0, le=1)
        """The ceiling of the highest priority, and of a band that is alone."""
        shape: Literal["linear"] = "linear"
        """How the ceilings fall in between."""
        domain: Literal["rank", "value"] = "rank"
        """`rank` gives equal steps from band to band, and `value` steps in proportion to the priorities."""

    params: Params

    def setup(self) -> None:
        if self.params.min_ceiling >= self.params.max_ceiling:
            raise ValueError("minCeiling must be below maxCeiling")

    def ceiling(self, priority: int) -> float:
        return self.params.max_ceiling

    def ceiling_among(self, priority: int, priorities: Sequence[int], saturation: float) -> float:
        if priority == priorities[0]:
            return self.ceiling(priority)
        if self.params.domain == "rank":
            depth = priorities.index(priority) / (len(priorities) - 1)
        else:
            depth = (priorities[0] - priority) / (priorities[0] - priorities[-1])
        return depth * self.params.min_ceiling + (1 - depth) * self.params.max_ceiling


class SoftReflectiveCeiling(UsageLimitPolicy):
    """Slows the lower bands as the pool fills, the lowest first, and stops them when it is full.

    At saturation `s`, band `i` of `n` (from 0, the highest) goes freely while `s < 1 - i * s / (n - 1)`. Beyond that it
    gets one turn in every `s / (1 - s)`, at a thousand turns a second. So nothing is slowed below a saturation of 0.5.
    """

    type_name = "soft-reflective-ceiling-policy"
    ask_again_in = 0.001

    def setup(self) -> None:
        self._turns = 0

    def ceiling(self, priority: int) -> float:
        return 1.0

    def ceiling_among(self, priority: int, priorities: Sequence[int], saturation: float) -> float:
        rank = priorities.index(priority)
        if not rank or saturation < 1 - rank * saturation / (len(priorities) - 1):
            return self.ceiling(priority)
        if saturation >= 1:
            return 0.0
        self._turns += 1
        return 0.0 if self._turns % round(saturation / (1 - saturation)) else self.ceiling(priority)
