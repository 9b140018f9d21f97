"""Tells a sick endpoint from one that merely attracts bad requests.

Error rates alone cannot: affinity sends one client's malformed requests to one pod, and servers answer them with
5xx. So a suspect is put on trial. Requests are assigned at random, some to it and some to its peers, and the two
failure rates are compared. The draw knows nothing of the request, so a bad client raises both rates alike.
"""

import math
from dataclasses import dataclass, field

from epp.experimental import Stage

SIGNIFICANT_G = 24.0
"""The G statistic that ejects. By chance alone it is passed a few times in a million tries."""
FEWEST_SAMPLES = 5
MOST_SAMPLES = 30


@dataclass(slots=True)
class Arm:
    """The outcomes on one side of the comparison."""

    failed: int = 0
    total: int = 0

    @property
    def rate(self) -> float:
        return self.failed / self.total

    @property
    def log_likelihood(self) -> float:
        return sum(count * math.log(count / self.total) for count in (self.failed, self.total - self.failed) if count)


@dataclass(eq=False, slots=True)
class Trial:
    began: float
    stage: Stage
    """That in which the suspect failed. Only requests that needed this stage are like its own."""
    suspect: Arm = field(default_factory=Arm)
    peers: Arm = field(default_factory=Arm)
    other_suspects: Arm = field(default_factory=Arm)
    """They stand in where no peer can serve these requests, but may all be sick together."""

    def verdict(self) -> bool | None:
        """Whether the suspect is sick, or None while it is too early to say."""
        if self.peers.total >= FEWEST_SAMPLES:
            return _fails_more(self.suspect, self.peers)
        sick = _fails_more(self.suspect, self.other_suspects)
        return sick if sick or self.other_suspects.total >= MOST_SAMPLES else None


def _fails_more(suspect: Arm, others: Arm) -> bool | None:
    samples = min(suspect.total, others.total)
    if not samples:
        return None
    if suspect.rate > others.rate:
        pooled = Arm(suspect.failed + others.failed, suspect.total + others.total)
        if 2 * (suspect.log_likelihood + others.log_likelihood - pooled.log_likelihood) >= SIGNIFICANT_G:
            return True
    # If it has failed every time, the peers may be as dead as it is, and not yet known to be.
    elif samples >= FEWEST_SAMPLES and suspect.failed < suspect.total:
        return False
    return False if samples >= MOST_SAMPLES else None
