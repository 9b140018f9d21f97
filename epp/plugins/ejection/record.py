"""One endpoint's health record: trusted, on trial, ejected, then trusted again by degrees."""

import math
from dataclasses import dataclass

from epp.experimental import Health, Stage
from epp.plugins.ejection.trial import Trial

HISTORY_LENGTH = 16
_SUSPICIOUS_FAILURES = 4
_SUSPICIOUS_RUN = 0b111
_PROBES_TO_RETURN = 3
_RETRIAL_SECONDS = 10.0
LONGEST_WAIT_SECONDS = 30.0


@dataclass(eq=False, slots=True)
class HealthRecord:
    history: int = 0
    """The latest outcomes, one a bit, with 1 for a failure."""
    answered_at: float = -math.inf
    succeeded_at: float = -math.inf
    failed_stage: Stage = Stage.SERVE
    streams_to_read: int = 0
    """How many of its next streams to search for an error event, where response bodies are otherwise off."""
    trial: Trial | None = None
    no_trial_until: float = -math.inf
    probe_interval: float = 0.0
    """0 unless it is ejected."""
    probe_at: float = 0.0
    probing: bool = False
    good_probes: int = 0
    returned_at: float = -math.inf

    @property
    def health(self) -> Health:
        return Health.EJECTED if self.probe_interval else Health.SUSPECT if self.trial else Health.HEALTHY

    @property
    def fails_often(self) -> bool:
        return self.history.bit_count() >= _SUSPICIOUS_FAILURES or self.history & _SUSPICIOUS_RUN == _SUSPICIOUS_RUN

    def add(self, failed: bool, stage: Stage, now: float) -> None:
        self.history = (self.history << 1 | failed) & ((1 << HISTORY_LENGTH) - 1)
        if failed:
            self.failed_stage = stage
        else:
            self.succeeded_at = now

    def needs_trial(self, now: float) -> bool:
        return self.fails_often and not self.health and now >= self.no_trial_until

    def clear(self, now: float) -> None:
        self.trial, self.history, self.no_trial_until = None, 0, now + _RETRIAL_SECONDS

    def eject(self, now: float, probe_interval: float) -> None:
        self.trial, self.history, self.good_probes = None, 0, 0
        self.probe_interval, self.probe_at = probe_interval, now + probe_interval

    def add_probe(self, failed: bool, now: float) -> None:
        if failed:
            self.eject(now, min(2 * self.probe_interval, LONGEST_WAIT_SECONDS))
            return
        self.good_probes += 1
        if self.good_probes >= _PROBES_TO_RETURN:
            self.probe_interval, self.returned_at = 0.0, now
