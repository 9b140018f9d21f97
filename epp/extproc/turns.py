"""Shares the event loop between the bodies that are slow to read and everything else."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable


class Turns:
    """One paused reading goes on in each round of the loop, however many there are, and they take that in rotation."""

    def __init__(self) -> None:
        self._waiting: OrderedDict[Callable[[], None], None] = OrderedDict()
        self._is_due = False

    def wait(self, resume: Callable[[], None]) -> None:
        self._waiting[resume] = None
        self._plan()

    def leave(self, resume: Callable[[], None]) -> None:
        self._waiting.pop(resume, None)

    def _plan(self) -> None:
        if self._waiting and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._give_one)

    def _give_one(self) -> None:
        self._is_due = False
        if self._waiting:
            self._waiting.popitem(last=False)[0]()
        self._plan()
