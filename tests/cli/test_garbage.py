import asyncio
import gc
import sys
import weakref

import pytest

from epp.cli import garbage
from tests.harness.processes import eventually


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
async def collector(monkeypatch):
    monkeypatch.setattr(garbage, "CHECK_SECONDS", 0)
    thresholds, task = gc.get_threshold(), asyncio.create_task(garbage.collect_sparingly())
    await asyncio.sleep(0)
    yield
    task.cancel()
    gc.set_threshold(*thresholds)
    gc.unfreeze()


@pytest.mark.usefixtures("collector")
async def test_old_garbage_waits_until_memory_has_grown_and_young_garbage_does_not():
    cycle = Cycle()
    gc.collect()
    old, young = weakref.ref(cycle), weakref.ref(Cycle())
    del cycle
    for _ in range(100):
        aging = [[] for _ in range(3 * garbage.YOUNG_OBJECTS)]
        await asyncio.sleep(0)
    assert young() is None and old() is not None
    aging += [[] for _ in range(sys.getallocatedblocks() // 2)]
    await eventually(lambda: old() is None)
