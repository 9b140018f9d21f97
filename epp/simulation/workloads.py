"""What a simulation is asked to serve: the built-in workloads, and the pacing of any list of arrivals."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

BLOCK_TOKENS = 512


class Arrival(NamedTuple):
    at: float
    prompt_tokens: int
    output_tokens: int
    blocks: Sequence[int] = ()
    """An id for each leading block of the prompt. Equal ids mean a shared prefix; what they leave over is unique."""
    session: str = ""
    pause: float = 0.0
    """Seconds from the answer to the session's previous turn until this one is sent."""
    timed: bool = True
    """False if only `pause` says when it is sent. `at` then just keeps it in order."""
    priority: int = 0
    tenant: str = ""
    block_tokens: int = BLOCK_TOKENS
    """The same throughout a trace."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Synthetic:
    """Poisson arrivals, each with one of `prefixes` at random, and an answer within half of `output_tokens`."""

    per_second: float
    prefixes: int = 1
    prefix_tokens: int = 0
    own_tokens: int
    output_tokens: int

    def generate(self, count: int, random: Random) -> list[Arrival]:
        length, at, arrivals = self.prefix_tokens // BLOCK_TOKENS, 0.0, []
        for _ in range(count):
            first = random.randrange(self.prefixes) * length
            output = random.randint(self.output_tokens // 2, self.output_tokens * 3 // 2)
            arrivals.append(Arrival(at, self.prefix_tokens + self.own_tokens, output, range(first, first + length)))
            at += random.expovariate(self.per_second)
        return arrivals


@dataclass(frozen=True, slots=True, kw_only=True)
class Agents:
    """Sessions in which each prompt is the one before, its answer and a tool's output. Figures are medians."""

    shared_tokens: int = 4096
    opening_tokens: int = 2000
    added_tokens: int = 600
    output_tokens: int = 200
    pause: float = 1.5
    turns: tuple[int, int] = (10, 50)
    spread: float = 0.8
    """The standard deviation of each figure's logarithm."""

    def generate(self, count: int, random: Random) -> list[Arrival]:
        def around(median: float) -> float:
            return median * math.exp(random.gauss(0, self.spread))

        arrivals: list[Arrival] = []
        shared = next_block = self.shared_tokens // BLOCK_TOKENS
        while len(arrivals) < count:
            session, pause = f"agent-{len(arrivals)}", 0.0
            prompt = self.shared_tokens + round(around(self.opening_tokens))
            for _ in range(random.randint(*self.turns)):
                output, own = math.ceil(around(self.output_tokens)), prompt // BLOCK_TOKENS - shared
                blocks = [*range(shared), *range(next_block, next_block + own)]
                arrivals.append(Arrival(0.0, prompt, output, blocks, session, pause, timed=False))
                prompt, pause = prompt + output + round(around(self.added_tokens)), around(self.pause)
            next_block += own
        return arrivals


SYNTHETIC_REQUESTS = 4000
SYNTHETIC: dict[str, Synthetic | Agents] = {
    "150-prefixes": Synthetic(per_second=12, prefixes=150, prefix_tokens=6144, own_tokens=1200, output_tokens=1000),
    "hot-prefix": Synthetic(per_second=15, prefix_tokens=6144, own_tokens=200, output_tokens=300),
    "no-prefix": Synthetic(per_second=35, own_tokens=2000, output_tokens=300),
    "agents": Agents(),
}


def spread(arrivals: Sequence[Arrival], random: Random) -> list[Arrival]:
    """Scatters arrivals that share a timestamp up to the next one, keeping their order.

    A coarse clock records steady traffic as bursts. The last bunch gets the same room as the one before it.
    """
    timed = (arrival for arrival in arrivals if arrival.timed)
    bunches = [list(bunch) for _, bunch in itertools.groupby(timed, lambda arrival: arrival.at)]
    gaps = [later[0].at - earlier[0].at for earlier, later in itertools.pairwise(bunches)]
    scattered = []
    for bunch, gap in zip(bunches, gaps + (gaps[-1:] or [0.0]), strict=False):
        delays = sorted(random.uniform(0, gap) for _ in bunch) if len(bunch) > 1 else [0.0]
        scattered += [arrival._replace(at=arrival.at + delay) for arrival, delay in zip(bunch, delays, strict=True)]
    moved = iter(scattered)
    return [next(moved) if arrival.timed else arrival for arrival in arrivals]


def at_speed(arrivals: Sequence[Arrival], speed: float) -> list[Arrival]:
    """Shortens both the gaps between arrivals and the pauses in sessions, and moves the first arrival to time 0."""
    start = min((arrival.at for arrival in arrivals if arrival.timed), default=0.0)
    return [arrival._replace(at=(arrival.at - start) / speed, pause=arrival.pause / speed) for arrival in arrivals]
