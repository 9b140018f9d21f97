import asyncio

import pytest

from epp.datalayer.scraping import pacing


def test_long_rests_end_on_a_tick_and_short_ones_are_exact():
    assert [now + pacing.on_a_tick(1.0, now, 0.05) for now in (0.01, 0.04, 0.06)] == pytest.approx([1, 1.05, 1.05])
    assert pacing.on_a_tick(0.03, 0.01, 0.05) == 0.03


@pytest.mark.parametrize(("interval", "tick"), [(0, 0), (0.01, 0.01), (0.05, 0.05), (0.06, 0.03), (1, 0.05)])
def test_the_tick_fits_the_interval(interval, tick):
    assert pacing.tick_for(interval) == pytest.approx(tick)


async def test_a_meter_counts_its_own_steps_and_not_the_rare_dear_one(monkeypatch):
    cpu = [0.0]
    monkeypatch.setattr(pacing, "thread_time", lambda: cpu[0])

    async def job(cost):
        cpu[0] += cost / 2
        asyncio.get_running_loop().call_soon(lambda: cpu.__setitem__(0, cpu[0] + 50))  # Someone else's work.
        await asyncio.sleep(0)
        cpu[0] += cost / 2
        return cost

    meter = pacing.CpuMeter()
    assert [await meter.run(job(cost)) for cost in (100, 2, 2, 100, 2)] == [100, 2, 2, 100, 2]
    assert meter.cost == 2 * pacing.OVERHEAD


def test_an_endpoints_jobs_share_its_allowance():
    allowance = pacing.Allowance()
    assert [allowance.spend(1, share=0.25, now=0), allowance.spend(0.5, share=0.25, now=0)] == [4, 6]
    assert allowance.spend(1, share=0.25, now=100) == 4  # Nothing is saved up.
