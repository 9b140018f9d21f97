"""The memory limit that the picker runs under."""

from pathlib import Path, PurePosixPath

_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By the controller's name, which is empty in version 2 of cgroups."""
_NO_LIMIT = 1 << 60
"""Version 1 of cgroups writes a huge number for none."""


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
