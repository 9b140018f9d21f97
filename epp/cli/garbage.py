"""Keeps the garbage collector's pauses short, and its long ones rare."""

import asyncio
import gc
import sys

YOUNG_OBJECTS = 1000
GROWTH = 1.25
CHECK_SECONDS = 10.0
_NEVER = 2**30


async def collect_sparingly() -> None:
    """Young objects are collected in small lots, and everything only when memory has grown.

    Python would walk everything whenever enough objects have aged, and the prefix index ages some on every request.
    """
    gc.collect()
    gc.freeze()  # What start-up made lives for good.
    if not (settled := sys.getallocatedblocks()):  # This allocator does not count, so Python has to decide.
        return
    gc.set_threshold(YOUNG_OBJECTS, 0, _NEVER)
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        if (blocks := sys.getallocatedblocks()) > GROWTH * settled:
            gc.collect()
            settled = sys.getallocatedblocks()
        settled = min(settled, blocks)
