"""The clients of a simulation, which decide when each request is sent."""

import asyncio
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from epp.simulation.scenario import Scenario
from epp.simulation.workloads import Arrival

_PAUSE_AFTER_REFUSAL = 1.0
"""At least. A user who went on at once would use up the whole run in one moment of overload."""


@dataclass(eq=False, slots=True)
class Session:
    id: str
    echoed: dict[str, str] = field(default_factory=dict)
    """Headers that the picker added to an answer, such as a session token, and that the next turn sends back."""


@dataclass(frozen=True, slots=True)
class Turn:
    arrival: Arrival
    session: Session
    later: Iterator[tuple[Arrival, Session]]
    """What the same client sends once this is answered."""


class Clients:
    def __init__(self, scenario: Scenario, send: Callable[[Turn], None]) -> None:
        self._scenario, self._send = scenario, send
        self._loop = asyncio.get_running_loop()
        self._unsent = scenario.requests

    def start(self) -> None:
        arrivals, users = self._scenario.arrivals, self._scenario.users
        if not users:
            self._plan_timed(iter(sorted(_timed_turns(arrivals), key=lambda turn: turn.arrival.at)))
            return
        # Users who all began at once would open with a burst that never comes again.
        ramp, sessions = fmean(arrival.pause for arrival in arrivals), _endless_sessions(arrivals)
        for number in range(min(users, self._unsent)):
            turns = itertools.chain.from_iterable(sessions)
            self._loop.call_at(ramp * number / users, self._send_if_wanted, Turn(*next(turns), turns))

    def answered(self, turn: Turn, refused: bool) -> None:
        if self._unsent and (following := next(turn.later, None)):
            pause = max(following[0].pause, _PAUSE_AFTER_REFUSAL * refused)
            self._loop.call_later(pause, self._send_if_wanted, Turn(*following, turn.later))

    def _plan_timed(self, turns: Iterator[Turn]) -> None:
        def send(turn: Turn) -> None:
            self._plan_timed(turns)
            self._send_if_wanted(turn)

        if turn := next(turns, None):
            self._loop.call_at(turn.arrival.at, send, turn)

    def _send_if_wanted(self, turn: Turn) -> None:
        if self._unsent:
            self._unsent -= 1
            self._send(turn)


def needs_users(arrivals: Sequence[Arrival]) -> bool:
    """Whether there is a session with no time to start at."""
    return not all(turns[0].timed for turns in _sessions(arrivals))


def _sessions(arrivals: Sequence[Arrival]) -> list[list[Arrival]]:
    """A request with no session is one by itself."""
    sessions: dict[str | int, list[Arrival]] = {}
    for number, arrival in enumerate(arrivals):
        sessions.setdefault(arrival.session or number, []).append(arrival)
    return list(sessions.values())


def _timed_turns(arrivals: Sequence[Arrival]) -> Iterator[Turn]:
    """Each arrival that has a time, with the turns that follow it and have none."""
    for turns in _sessions(arrivals):
        session = Session(turns[0].session)
        starts = [number for number, arrival in enumerate(turns) if arrival.timed]
        for start, end in itertools.pairwise([*starts, len(turns)]):
            yield Turn(turns[start], session, zip(turns[start + 1 : end], itertools.repeat(session)))


def _endless_sessions(arrivals: Sequence[Arrival]) -> Iterator[Iterator[tuple[Arrival, Session]]]:
    """A session that is played again has new blocks, but for those that it shares with other sessions."""
    sessions = _sessions(arrivals)
    for turns in sessions:
        yield zip(turns, itertools.repeat(Session(turns[0].session)))
    seen: set[int] = set()
    shared: set[int] = set()
    for turns in sessions:
        blocks = {block for arrival in turns for block in arrival.blocks}
        shared |= seen & blocks
        seen |= blocks
    stride = max(seen, default=0) + 1
    for lap in itertools.count(1):
        for turns in sessions:
            name, shift = turns[0].session, lap * stride
            renewed = [turn._replace(blocks=[b if b in shared else b + shift for b in turn.blocks]) for turn in turns]
            yield zip(renewed, itertools.repeat(Session(name and f"{name}/{lap}")))
