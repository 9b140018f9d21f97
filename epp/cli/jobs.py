"""Background jobs that are restarted when they crash, and stopped together."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from epp.api.diagnostics import describe_error
from epp.api.errors import SetupError
from epp.scheduling.hooks import CRASHES

log = logging.getLogger(__name__)

Job = Callable[[], Awaitable[None]]

RESTART_SECONDS = 1.0
STOP_SECONDS = 5.0
"""How long to wait for a job that is slow to heed its cancellation."""


class Jobs:
    """A group of jobs. One that raises SetupError is not restarted, and `on_fatal` hears of it."""

    def __init__(self, on_fatal: Callable[[SetupError], None]) -> None:
        self._on_fatal = on_fatal
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, name: str, job: Job) -> None:
        self._tasks.append(asyncio.create_task(self._keep_running(name, job), name=name))

    async def stop(self) -> None:
        """Stops the jobs in the reverse order of their start. The group can then be used again."""
        while self._tasks:
            task = self._tasks.pop()
            task.cancel()
            await asyncio.wait([task], timeout=STOP_SECONDS)

    async def _keep_running(self, name: str, job: Job) -> None:
        while True:
            try:
                return await job()
            except SetupError as error:
                return self._on_fatal(error)
            except CRASHES as error:
                if asyncio.current_task() not in self._tasks:  # It is being stopped.
                    raise
                log.error("a background job failed and will restart", extra={"job": name, **describe_error(error)})
            await asyncio.sleep(RESTART_SECONDS)
