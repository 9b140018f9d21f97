"""Named numbers about endpoints, which `endpoint-attribute-scorer` and `endpoint-attribute-filter` route by."""

from epp.api.endpoint import Endpoint
from epp.api.slot import Slot

_ATTRIBUTES: Slot[dict[str, tuple[float, float]]] = Slot(lambda _: {})


def set_attribute(endpoint: Endpoint, key: str, value: float, *, until: float) -> None:
    """For a data source. The value lapses at `until`, on the `Context.now` clock, so a dead source leaves none."""
    _ATTRIBUTES[endpoint][key] = (value, until)


def get_attribute(endpoint: Endpoint, key: str, now: float) -> float | None:
    """What a source has set under `key`, or else the custom metric with that key."""
    value, until = _ATTRIBUTES[endpoint].get(key, (None, now))
    if now < until:
        return value
    return endpoint.metrics.extra.get(key) if endpoint.metrics else None
