"""The memory limit that the picker runs under, and keeping the allocator within it."""

import ctypes
import platform
from pathlib import Path, PurePosixPath

from epp.api.limits import MIB

_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By the controller's name, which is empty in version 2 of cgroups."""
_NO_LIMIT = 1 << 60
"""Version 1 of cgroups writes a huge number for none."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def container_limit(root: Path = Path("/")) -> int | None:
    """The tightest limit on this process's cgroup and those above it, in bytes."""
    groups = root / "proc/self/cgroup"
    limits = [_NO_LIMIT]
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in _LIMIT_FILES:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):  # A container may see its own group at the top, whatever its path.
            file = root / "sys/fs/cgroup" / controllers / level / _LIMIT_FILES[controllers]
            if file.exists() and (text := file.read_text().strip()).isdecimal():
                limits.append(int(text))
    return min(limits) if min(limits) < _NO_LIMIT else None


def return_large_blocks_at_once() -> None:
    """Left alone, glibc learns to keep blocks of up to 32 MiB in its heap, where large uploads leave lasting holes."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 32 * MIB)  # The first call stops this from adapting, and its default is tiny.
