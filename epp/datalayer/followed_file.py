"""A file that is read again when it changes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from stat import S_ISREG
from typing import NoReturn

from epp.api.errors import SetupError
from epp.api.limits import Limits
from epp.yamlfiles.documents import Document, read_documents

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25


class FileWatch:
    """Notices changes to a file from the moment that it is made."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen = self._version()

    async def changed(self) -> None:
        previous = self._seen
        while True:
            await asyncio.sleep(POLL_SECONDS)
            current = self._version()
            # The same twice running, so that a file is not read while it is being written.
            if current == previous != self._seen:
                self._seen = current
                return
            previous = current

    def _version(self) -> tuple[int, ...] | None:
        """Links are followed, since the kubelet updates a ConfigMap by swapping one."""
        try:
            stat = self._path.stat()
        except OSError:
            return None
        if not S_ISREG(stat.st_mode):  # A pipe, as from the shell's <(...), can be read only once.
            return None
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class FollowedFile:
    """A YAML file, applied at each change. `apply` raises SetupError, having changed nothing, if it is at fault."""

    def __init__(self, path: Path, limits: Limits, apply: Callable[[list[Document]], Awaitable[None]]) -> None:
        self._path, self._limits, self._apply = path, limits, apply
        self._watch = FileWatch(path)

    async def load(self) -> None:
        await self._apply(read_documents(self._path, self._limits))

    async def follow(self) -> NoReturn:
        while True:
            await self._watch.changed()
            try:
                await self.load()
                log.info("reloaded", extra={"file": str(self._path)})
            except SetupError as error:
                log.error("keeping the file's last good contents: %s", error)
