"""Shares the event loop between the bodies that are slow to read and everything else."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

Resume = Callable[[], None]
_HUGE_BYTES = 1 << 20


class Turns:
    """One paused reading goes on in each round of the loop, however many there are, and they take that in rotation.

    A body is copied several times while it is read, so huge ones are read only `most_bytes` at a time, or alone.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._waiting: OrderedDict[Resume, None] = OrderedDict()
        self._huge_started: dict[Resume, int] = {}
        self._huge_held_back: dict[Resume, int] = {}
        self._is_due = False

    def may_start(self, resume: Resume, size: int) -> bool:
        """If not, `resume` is called once there is room. Either way the reading must `leave` in the end."""
        if size <= _HUGE_BYTES:
            return True
        fits = not self._huge_started or sum(self._huge_started.values()) + size <= self._most_bytes
        (self._huge_started if fits else self._huge_held_back)[resume] = size
        return fits

    def wait(self, resume: Resume) -> None:
        self._waiting[resume] = None
        self._plan()

    def leave(self, resume: Resume) -> None:
        self._waiting.pop(resume, None)
        self._huge_held_back.pop(resume, None)
        if self._huge_started.pop(resume, None):
            held_back, self._huge_held_back = self._huge_held_back, {}
            for other, size in held_back.items():
                if self.may_start(other, size):
                    self.wait(other)

    def _plan(self) -> None:
        if self._waiting and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._give_one)

    def _give_one(self) -> None:
        self._is_due = False
        if self._waiting:
            self._waiting.popitem(last=False)[0]()
        self._plan()
