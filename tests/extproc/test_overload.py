"""More requests than the picker has time for, on a clock that moves only while a request is being validated."""

import asyncio
from collections import Counter

import pytest

import epp
from epp.extproc.processor import Processor
from epp.extproc.stream import Options
from epp.state.objectives import Objectives
from tests.harness.gateway import Call
from tests.harness.inprocess import make_director

COST = 0.02
DELAY = 0.25
LARGE = b'{"prompt": "%b"}' % (b"a" * 10_000)


class Costly(epp.Validator):
    def validate(self, request):
        Rig.now += COST
        Rig.validated += 1


class Rig:
    def __init__(self, delay=DELAY):
        Rig.now, Rig.validated = 0.0, 0
        objectives = Objectives()
        objectives.priorities.update(high=10, low=-1)
        config = f"plugins: [{{type: '{__name__}:Costly'}}]"
        director = make_director(config, objectives=objectives, now=lambda: Rig.now)
        self.picker = Processor(director, Options(max_pick_delay=delay))
        self.calls = []

    def send(self, objective="", **body):
        call = Call(self.picker).request_headers({"x-llm-d-inference-objective": objective, **body.pop("headers", {})})
        call.objective, call.sent_at, call.was_refused_on_headers = objective, Rig.now, bool(call.finished)
        self.calls.append(call.request_body(**body))
        return call

    async def offer(self, times_capacity, seconds, objectives=("",), **body):
        """Returns the calls of the last second."""
        start, first = Rig.now, len(self.calls)
        while Rig.now < start + seconds:
            for sent in range(len(self.calls) - first, int((Rig.now - start) / COST * times_capacity)):
                self.send(objectives[sent % len(objectives)], **body)
            await asyncio.sleep(0)
            Rig.now += 0.001
        await self.settle()
        return [call for call in self.calls if call.sent_at > start + seconds - 1]

    async def settle(self):
        while not all(call.destination or call.finished for call in self.calls[-150:]):  # noqa: ASYNC110
            await asyncio.sleep(0)


async def test_a_burst_is_served_whole_in_slices_and_highest_priority_first():
    rig = Rig()
    calls = [rig.send() for _ in range(80)]
    urgent = rig.send("high")
    assert Rig.validated == 1
    await asyncio.sleep(0)
    assert Rig.validated == 2 and urgent.destination
    await rig.settle()
    assert all(call.destination for call in calls)


async def test_no_work_is_done_for_a_client_that_has_gone():
    rig = Rig()
    for call in [rig.send() for _ in range(20)][1:-1]:
        call.stream.closed()
    await rig.settle()
    assert (Rig.validated, rig.picker.budget.used) == (2, 0)


@pytest.mark.parametrize("times", [2, 5])
async def test_a_standing_backlog_is_cut_short_and_the_picker_keeps_serving(times):
    rig = Rig()
    late = await rig.offer(times, 4)
    served, refused = [call for call in late if call.destination], [call for call in late if call.refusal]
    assert len(served) >= 0.8 / COST and len(served) + len(refused) == len(late)
    assert max(call.stream._exchange.response.routed_at - call.sent_at for call in served) <= 2 * DELAY + COST
    assert {call.refusal[0] for call in refused} == {429} and all(call.was_refused_on_headers for call in refused)
    assert Rig.validated == sum(bool(call.destination) for call in rig.calls)
    assert rig.picker.overload.busy_ratio() == 1
    burst = [rig.send() for _ in range(20)]
    await rig.settle()
    assert all(call.destination for call in burst)


@pytest.mark.parametrize("burst", [1, 50])
async def test_time_that_routing_takes_counts_as_busy_though_it_uses_no_cpu(burst, monkeypatch):
    monkeypatch.setattr("time.process_time", lambda: 0.0)
    rig = Rig()
    for _ in range(burst):
        rig.send()
    await rig.settle()
    Rig.now += burst * COST / 9
    assert rig.picker.overload.busy_ratio() == pytest.approx(0.9)


@pytest.mark.parametrize("body", [{}, {"body": LARGE, "headers": {"content-length": str(len(LARGE))}}])
async def test_the_lowest_priority_is_refused_first(body):
    late = await Rig().offer(2.4, 4, ("high", "", "low"), **body)
    served = Counter(call.objective for call in late if call.destination)
    assert served["high"] == sum(call.objective == "high" for call in late) > served[""] > served["low"] == 0


async def test_with_no_delay_set_nothing_waits():
    rig = Rig(delay=0)
    assert all(rig.send().destination for _ in range(150))
