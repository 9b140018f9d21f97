"""Lets the reading of a slow body pause, so that the event loop can serve other requests meanwhile.

The reading runs in a greenlet: a stack of its own on the same thread. So parsers stay plain functions and need no
locks. Work is counted in steps and not timed, so the same body always pauses at the same places.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator

from greenlet import getcurrent, greenlet

STEPS_A_TURN = 4096
"""A step is one round of a tight Python loop, so this is about a millisecond."""


def give_way(steps: int, inflated_bytes: int = 0) -> None:
    """For a parser or a validator to report the work that it has done. Other requests may be served before it returns.

    From the pick onwards it does nothing.
    """
    reading = getcurrent()
    if type(reading) is Pausable:
        reading.inflated_bytes += inflated_bytes
        reading.steps_left -= steps
        if reading.steps_left < 0:
            assert reading.parent is not None
            reading.parent.switch()


@contextlib.contextmanager
def unpaused() -> Iterator[None]:
    """For work done on behalf of a plugin that has not asked to be paused, and may be part of the way through."""
    reading = getcurrent()
    if type(reading) is not Pausable:
        yield
        return
    reading.steps_left += sys.maxsize
    try:
        yield
    finally:
        reading.steps_left -= sys.maxsize


class Pausable(greenlet):
    """A job that can be paused. It must be safe to abandon wherever it gives way."""

    def __init__(self, job: Callable[[], None]) -> None:
        super().__init__(job)
        self.gr_context = getcurrent().gr_context  # A new greenlet would start with no context variables.
        self.steps_left = self.inflated_bytes = 0

    def take_turn(self) -> bool:
        """Returns whether the job is done, or raises what it raised."""
        self.steps_left, self.inflated_bytes = STEPS_A_TURN, 0
        self.switch()
        return self.dead

    def abandon(self) -> None:
        if self:  # It has started and not ended.
            self.throw()
