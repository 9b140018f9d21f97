"""Child processes, ports and waiting."""

import asyncio
import contextlib
import ctypes
import inspect
import itertools
import os
import random
import signal
import socket
import subprocess
import time
from pathlib import Path

# Below the ephemeral range, so that no outgoing connection takes a port between its choice and its use.
_PORTS = range(10_000, 32_000)
_next_port = itertools.count(random.SystemRandom().randrange(len(_PORTS)))


def free_port(*hosts):
    """A port that is free on each of these loopback addresses."""
    for _ in _PORTS:
        port = _PORTS[next(_next_port) % len(_PORTS)]
        with contextlib.suppress(OSError):
            for host in {"127.0.0.1", *hosts}:
                with socket.socket() as probe:
                    probe.bind((host, port))
            return port
    raise RuntimeError("no free port")


def listening(port, host="127.0.0.1"):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((host, port)) == 0


def wait_for(condition, what="", timeout=120):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or condition}"
        time.sleep(0.02)
    return value


async def eventually(condition, what="", timeout=60):  # noqa: ASYNC109
    """`wait_for`, inside an event loop. The condition may be async."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"timed out waiting for {what or condition}"
        await asyncio.sleep(0.01)


class Process:
    """Runs in a process group of its own, with its output in a file. As a context manager, it stops the group."""

    def __init__(self, command, log_path, *, env=None, cwd=None):
        self.log_path = Path(log_path)
        environment = {**os.environ, **(env or {})}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        with self.log_path.open("ab") as log:
            self.popen = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                cwd=cwd,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def cpu_seconds(self):
        """User and system time of all its threads. /proc and psutil count in 10 ms ticks, so a short spell reads 0."""
        clock = ctypes.c_int()
        if error := ctypes.CDLL(None).clock_getcpuclockid(self.pid, ctypes.byref(clock)):
            raise OSError(error, os.strerror(error))
        return time.clock_gettime(clock.value)

    def wait_until(self, condition, what="", timeout=120):
        """Like `wait_for`, but fails at once, with the log, if the process dies. On failure it is stopped."""

        def check():
            assert self.popen.poll() is None, f"exited with {self.popen.returncode}:\n{self.log[-4000:]}"
            return condition()

        try:
            return wait_for(check, f"{what} (see {self.log_path})", timeout)
        except BaseException:
            self.kill()
            raise

    def stop(self, grace=10):
        self._signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(grace)
        self.kill()

    def kill(self):
        self._signal(signal.SIGKILL)
        self.popen.wait()

    def _signal(self, number):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
