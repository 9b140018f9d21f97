"""What one decision saw. Recording keeps references and copies nothing, so it is always on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from epp.api.endpoint import Endpoint


@dataclass(slots=True)
class Narrowing:
    by: str
    before: Sequence[Endpoint]
    after: Sequence[Endpoint]


@dataclass(slots=True)
class Scoring:
    by: str
    weight: float
    scores: Sequence[float] | None
    """None if the scorer failed and was skipped."""


@dataclass(slots=True)
class ProfileRecord:
    narrowings: list[Narrowing] = field(default_factory=list)
    scored: Sequence[Endpoint] = ()
    scorings: list[Scoring] = field(default_factory=list)
    totals: Sequence[float] = ()
    picks: Sequence[Endpoint] = ()


@dataclass(slots=True)
class Record:
    narrowings: list[Narrowing] = field(default_factory=list)
    """Before any profile: the subset hint and the screeners."""
    profiles: dict[str, ProfileRecord] = field(default_factory=dict)
    shadow: "ShadowRecord | None" = None


@dataclass(slots=True)
class ShadowRecord:
    """What the shadow config would have done with the same request."""

    verdict: str
    record: Record
    endpoint: Endpoint | None
    refusal_status: int | None
