"""The clock that the cost benchmarks read."""

import sys

import pytest

from tests.harness.processes import Process

SPEND_IN_A_THREAD = """
import signal, threading, time

def spend():
    while time.thread_time() < 0.025:
        pass

thread = threading.Thread(target=spend)
thread.start()
thread.join()
print(time.process_time(), "seconds", flush=True)
signal.pause()
"""


def test_it_counts_all_that_the_process_has_spent(tmp_path):
    with Process([sys.executable, "-c", SPEND_IN_A_THREAD], tmp_path / "log") as process:
        process.wait_until(lambda: "seconds" in process.log)
        own_reading = float(process.log.split()[0])
        assert process.cpu_seconds >= own_reading  # Ticks round down, so they would read less.
        assert process.cpu_seconds == pytest.approx(own_reading, abs=0.5)
