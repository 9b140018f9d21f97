"""What a config says about the queue."""

from collections.abc import Mapping
from dataclasses import dataclass

from epp.api.experimental_roles import UsageLimitPolicy
from epp.requestcontrol.admission import Admission
from epp.requestcontrol.flowcontrol.band import BandSettings, Capacity
from epp.scheduling.hooks import Hooks


@dataclass(frozen=True, slots=True, kw_only=True)
class FlowSettings:
    admission: Admission
    hooks: Hooks
    capacity: Capacity
    bands: Mapping[int, BandSettings]
    default_band: BandSettings
    negative_band: BandSettings
    usage_limit: UsageLimitPolicy
    ttl: float
    """Seconds, or infinity."""
    empty_pool_ttl: float | None
    """If set, it applies while the pool is empty, and `ttl` runs from when the pool gains an endpoint."""
    eviction_grace: float | None
    """If set, running requests may be evicted, and this is how long the detector needs to show what that freed."""

    def band(self, priority: int) -> BandSettings:
        return self.bands.get(priority) or (self.negative_band if priority < 0 else self.default_band)
