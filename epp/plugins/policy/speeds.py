"""Speed estimates: what each kind of work costs, and how slow each endpoint is beside its peers."""

import math
from operator import mul
from statistics import median_low
from typing import NamedTuple

import epp

MEMORY_SECONDS = 30.0
"""Evidence fades at this rate, so an endpoint that was shunned for being slow is tried again."""

_REVIEW_SECONDS = 0.5
_REVIEWED_PER_SECOND = 200
_SAMPLE_SECONDS = 1.0
_FIRST_SAMPLES = 300
"""These are taken ten times as often."""
_SAME_SPEED = 0.15
_STANDARD_ERRORS = 4
_LEAST_NOISE = 0.05**2
_FORGOTTEN = 0.1
_LONGEST_RATIO = 10.0


class Work(NamedTuple):
    """Either an amount of each kind of work, or what one unit of each costs."""

    steps: float
    prefill_tokens: float = 0.0
    context_tokens: float = 0.0
    """Summed over the steps."""
    attention_pairs: float = 0.0
    """Each prefilled token, with each token before it."""
    stalling_tokens: float = 0.0
    """Tokens prefilled for other requests while this one was decoding."""
    decoding_requests: float = 0.0
    """Summed over the steps."""

    def cost(self, prices: "Work") -> float:
        total: float = sum(map(mul, self, prices))
        return total


def attention_pairs(new_tokens: float, prompt_tokens: float) -> float:
    return new_tokens * (prompt_tokens - new_tokens / 2)


class _Tally:
    """One endpoint's recent work and the time that it took, both fading."""

    __slots__ = ("at", "samples", "seconds", "work")

    def __init__(self, now: float) -> None:
        self.at = now
        self.samples = self.seconds = 0.0
        self.work = Work(0.0)

    def fading(self, now: float) -> float:
        return math.exp(min(0.0, self.at - now) / MEMORY_SECONDS)

    def add(self, work: Work, seconds: float, now: float) -> None:
        kept = self.fading(now)
        self.at = now
        self.samples = self.samples * kept + 1
        self.seconds = self.seconds * kept + seconds
        self.work = Work(*[old * kept + new for old, new in zip(self.work, work, strict=True)])


class SpeedEstimates:
    """Each endpoint's slowness: the seconds that its work took, over that work's cost at `prices`.

    An endpoint counts as `typical` unless it differs by more than noise could explain. Equal endpoints are thus
    treated as exactly equal, and a new one as one of them.
    """

    def __init__(self, prices: Work) -> None:
        self.prices = prices
        self.typical = 1.0
        self.samples = 0
        self._unusual: dict[epp.Endpoint, float] = {}
        self._tallies: dict[epp.Endpoint, _Tally] = {}
        self._noise = 0.25
        self._review_at = -math.inf

    def unusual(self, now: float) -> dict[epp.Endpoint, float]:
        """The slowness of those that are not typical."""
        return self._unusual if now < self._review_at + 5 * MEMORY_SECONDS else {}

    def slowness(self, endpoint: epp.Endpoint, now: float) -> float:
        return self.unusual(now).get(endpoint, self.typical) if self._unusual else self.typical

    def wants(self, endpoint: epp.Endpoint, now: float) -> bool:
        """Whether another sample is due. A few of a busy endpoint's responses tell as much as all of them."""
        tally = self._tallies.get(endpoint)
        return tally is None or now >= tally.at + (_SAMPLE_SECONDS if self.samples > _FIRST_SAMPLES else 0.1)

    def observe(self, endpoint: epp.Endpoint, work: Work, seconds: float, now: float) -> None:
        if seconds <= 0:
            return
        self.samples += 1
        tally = self._tallies.get(endpoint)
        if tally is None:
            tally = self._tallies[endpoint] = _Tally(now)
        else:
            expected = work.cost(self.prices) * tally.seconds / tally.work.cost(self.prices)
            seconds = min(seconds, expected * _LONGEST_RATIO)  # One hung request says little about the next.
            limit = _STANDARD_ERRORS * math.sqrt(max(self._noise, _LEAST_NOISE))
            self._learn(work, tally.work, max(-limit, min(limit, math.log(seconds / expected))))
        tally.add(work, seconds, now)
        self.review(now)

    def forget(self, endpoint: epp.Endpoint) -> None:
        self._tallies.pop(endpoint, None)

    def review(self, now: float) -> None:
        """Works out again which endpoints are typical, if that is due."""
        if now < self._review_at:
            return
        self._review_at = now + max(_REVIEW_SECONDS, len(self._tallies) / _REVIEWED_PER_SECOND)
        self._tallies = {
            e: tally for e, tally in self._tallies.items() if tally.samples * tally.fading(now) > _FORGOTTEN
        }
        self._unusual = {}
        slowness = {e: tally.seconds / tally.work.cost(self.prices) for e, tally in self._tallies.items()}
        if slowness:
            self.typical = median_low(slowness.values())
        for endpoint, tally in self._tallies.items():
            error = math.sqrt(max(self._noise, _LEAST_NOISE) / (tally.samples * tally.fading(now)))
            if abs(math.log(slowness[endpoint] / self.typical)) > max(_SAME_SPEED, _STANDARD_ERRORS * error):
                self._unusual[endpoint] = slowness[endpoint]

    def _learn(self, work: Work, usual_work: Work, residual: float) -> None:
        """Takes in a residual: the log of the time taken over the time that the endpoint's past foretold."""
        self._noise += (residual * residual - self._noise) / min(self.samples, 50)


class _Parameters(NamedTuple):
    prefill: float
    context: float
    attention: float
    """An attention pair's price, over a prefilled token's."""
    stall: float
    """The share of a prefill's time for which it holds up the endpoint's other requests."""
    request: float
    """What each decoding request adds to a step, whatever its context."""


_STEP_SECONDS = 15e-3
_PRIOR = _Parameters(prefill=60e-6, context=40e-9, attention=5e-6, stall=1.0, request=50e-6)
"""A mid-sized model on a data-centre GPU, in seconds. It serves until the first measurements."""
_LEAST = _Parameters(*(value / 1000 for value in _PRIOR))
_MOST = _Parameters(*(value * 1000 for value in _PRIOR))._replace(attention=1e-3, stall=1.0)
_PRIOR_VARIANCE = 1.0
_DRIFT = 1e-4


class StepModel(SpeedEstimates):
    """Speed estimates for language models, which also learn the prices: what each kind of work costs beside a step.

    The prices are shared by the fleet, and tracked by a Kalman filter over their logarithms, which keeps them positive
    whatever the hardware. It learns only from how an endpoint's time varies with its own mix of work, so a slow
    endpoint does not bend them.
    """

    def __init__(self) -> None:
        super().__init__(_prices(_PRIOR))
        self.parameters = _PRIOR
        size = range(len(_PRIOR))
        self._covariance = [[_PRIOR_VARIANCE * (row == column) for column in size] for row in size]

    def prefill_work(self, new_tokens: float, prompt_tokens: float) -> float:
        """A prefill's size with its attention counted, in tokens at the plain price."""
        return new_tokens * (1 + self.parameters.attention * (prompt_tokens - new_tokens / 2))

    def _learn(self, work: Work, usual_work: Work, residual: float) -> None:
        super()._learn(work, usual_work, residual)
        prices, covariance = self.prices, self._covariance
        cost, usual_cost = work.cost(prices), usual_work.cost(prices)
        # How much more of this work than usual is of each kind.
        _, prefill, context, attention, stall, request = [
            price * (amount / cost - usual / usual_cost)
            for price, amount, usual in zip(prices, work, usual_work, strict=True)
        ]
        slopes = _Parameters(prefill + attention + stall, context, attention, stall, request)
        gains = [sum(map(mul, row, slopes)) for row in covariance]
        spread = sum(map(mul, gains, slopes)) + max(self._noise, _LEAST_NOISE)
        values = []
        for n, gain in enumerate(gains):
            row = covariance[n] = [old - gain * other / spread for old, other in zip(covariance[n], gains, strict=True)]
            row[n] += _DRIFT * (row[n] < _PRIOR_VARIANCE)
            value = self.parameters[n] * math.exp(max(-1.0, min(1.0, gain * residual / spread)))
            values.append(max(_LEAST[n], min(_MOST[n], value)))
        self.parameters = _Parameters(*values)
        self.prices = _prices(self.parameters)


def _prices(parameters: _Parameters) -> Work:
    prefill, context, attention, stall, request = parameters
    return Work(_STEP_SECONDS, prefill, context, prefill * attention, prefill * stall, request)
