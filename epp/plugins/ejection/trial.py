"""Tells a sick endpoint from one that merely attracts bad requests.

Error rates alone cannot: affinity sends one client's malformed requests to one pod, and servers answer them with
5xx. So a suspect is put on trial. Some requests are sent to it, and some to its peers, by lot, and the two failure
rates are compared. The lot knows nothing of the request, so a bad client raises both rates alike.
"""

import math
from dataclasses import dataclass, field

GUILTY_G = 24.0
"""The G statistic that convicts. By chance alone it is passed less than once in a million tries."""
FEWEST_SAMPLES = 5
MOST_SAMPLES = 30


@dataclass(slots=True)
class Arm:
    failed: int = 0
    total: int = 0

    def add(self, failed: bool) -> None:
        self.failed += failed
        self.total += 1

    @property
    def rate(self) -> float:
        return self.failed / self.total

    @property
    def log_likelihood(self) -> float:
        return sum(count * math.log(count / self.total) for count in (self.failed, self.total - self.failed) if count)


@dataclass(eq=False, slots=True)
class Trial:
    began: float
    suspect: Arm = field(default_factory=Arm)
    peers: Arm = field(default_factory=Arm)
    fellows: Arm = field(default_factory=Arm)
    """Other suspects. They stand in where no peer can serve these requests, but may all be sick together."""

    def verdict(self) -> bool | None:
        """Whether the suspect is sick, or None while it is too early to say."""
        if self.peers.total >= FEWEST_SAMPLES:
            return _fails_more(self.suspect, self.peers)
        sick = _fails_more(self.suspect, self.fellows)
        return sick if sick or self.fellows.total >= MOST_SAMPLES else None


def _fails_more(suspect: Arm, others: Arm) -> bool | None:
    if min(suspect.total, others.total) < FEWEST_SAMPLES:
        return None
    if suspect.rate <= others.rate:
        return False
    pooled = Arm(suspect.failed + others.failed, suspect.total + others.total)
    if 2 * (suspect.log_likelihood + others.log_likelihood - pooled.log_likelihood) >= GUILTY_G:
        return True
    return False if min(suspect.total, others.total) >= MOST_SAMPLES else None
