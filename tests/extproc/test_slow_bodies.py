"""A body that is slow to read pauses for other requests, and comes out as it would have without the pauses."""

import asyncio
import gzip
import tracemalloc

import pytest

import epp
from benchmarks import slow_bodies
from epp.api import pausing
from epp.api.limits import Limits
from epp.experimental import give_way
from epp.extproc.processor import Processor
from epp.plugins.parsers import compression
from tests.harness import oip
from tests.harness.gateway import DUPLEX, Call, Mode
from tests.harness.inprocess import make_director, make_endpoints
from tests.harness.processes import eventually
from tests.plugins.parsers.test_stream_usage import CONFIG as NEEDS_USAGE

SLOW = b'{"prompt": "hi"%b}' % (b', "a": 1' * 16_000)
STREAM = f"/{oip.SERVICE}/ModelStreamInfer"
BODIES = list(slow_bodies.bodies(300_000))


def processor(*plugins, **limits):
    config = f"plugins: [{', '.join(('{type: queue-scorer}', *plugins))}]"
    return Processor(make_director(config, limits=Limits(**limits)))


def strings(count, shape=None):
    tensor = oip.tensor(datatype="BYTES", shape=[shape or count], data=[b"a"] * count)
    return oip.frame(oip.message(tensor))


@pytest.mark.parametrize("mode", [DUPLEX, Mode.BUFFERED, Mode.STREAMED])
async def test_a_later_request_overtakes_it(mode):
    picker = processor()
    slow, quick = Call(picker, mode).request(SLOW), Call(picker, mode).request()
    assert quick.destination and not slow.destination
    await eventually(lambda: slow.destination)
    assert picker.budget.used == 0 and (mode != DUPLEX or slow.body("request_body") == SLOW)


@pytest.mark.parametrize(
    ("config", "added"),
    [
        ("requestHandler: {propagatePriority: true}", b'"priority":0,'),
        (NEEDS_USAGE, b'"stream_options":{"include_usage": true},'),
    ],
    ids=["priority", "usage"],
)
async def test_a_field_that_the_picker_adds_is_written_with_pauses(config, added, monkeypatch):
    picker, body = Processor(make_director(config)), b'{"stream": true, "prompt": "%b"}' % (b"a" * 2_000_000)
    steps_a_round = [0]

    def counting(steps, inflated_bytes=0):
        steps_a_round[-1] += steps
        give_way(steps, inflated_bytes)

    monkeypatch.setattr(compression, "give_way", counting)
    call = Call(picker).request(gzip.compress(body), {"content-encoding": "gzip"})
    while not (call.destination or call.refusal):
        steps_a_round.append(0)
        await asyncio.sleep(0)
    assert gzip.decompress(call.body("request_body")) == b"{" + added + body[1:]
    assert max(steps_a_round) <= 3 * pausing.STEPS_A_TURN


async def test_a_queued_request_holds_its_edited_body_and_not_the_original_too():
    director = make_director("{featureGates: [flowControl], requestHandler: {propagatePriority: true}}", 0)
    body = b'{"prompt": "a", "unread": "%b"}' % (b"a" * 1_000_000)
    tracemalloc.start()
    try:
        call = Call(Processor(director), Mode.BUFFERED).request(body)
        await eventually(lambda: call.stream._exchange.waiting is not None)
        assert tracemalloc.get_traced_memory()[0] < 1.7 * len(body)
    finally:
        tracemalloc.stop()
    director.pool.replace(make_endpoints(1))
    await eventually(lambda: call.destination)
    assert call.replies[-1].request_body.response.body_mutation.body == b'{"priority":0,' + body[1:]


async def test_many_take_one_turn_a_round_between_them_and_none_waits_for_a_longer_one():
    async def rounds_until(call):
        rounds = 0
        while not call.destination:
            await asyncio.sleep(0)
            rounds += 1
        return rounds

    alone, picker = await rounds_until(Call(processor()).request(SLOW)), processor()
    long = [Call(picker).request(SLOW) for _ in range(5)]
    short = await rounds_until(Call(picker).request(b'{"prompt": "%b"%b}' % (b"a" * 100_000, b', "a": 1' * 2000)))
    assert not any(call.destination for call in long)
    assert short + await rounds_until(long[-1]) > 4 * alone


@pytest.mark.parametrize(("headers", "body"), [each[1:] for each in BODIES], ids=[each[0] for each in BODIES])
async def test_pausing_changes_no_answer(headers, body, monkeypatch):
    async def answer(steps):
        monkeypatch.setattr(pausing, "STEPS_A_TURN", steps)
        call = Call(processor()).request(body, headers, path=headers[":path"])
        paused = not call.replies
        await eventually(lambda: call.finished or call.body("request_body") == body)
        return paused, (call.refusal, call.body("request_body"))

    (paused, often), (not_paused, never) = await answer(200), await answer(10**9)
    assert often == never and not not_paused
    assert paused or b"word word" in body


async def test_a_client_that_leaves_ends_the_reading_and_frees_its_bytes():
    picker = processor()
    call = Call(picker).request(gzip.compress(b" " * 20_000_000), {"content-encoding": "gzip"})
    reading = call.stream._inbound._reading[0]
    await eventually(lambda: picker.budget.used > 100_000)
    call.stream.closed()
    await asyncio.sleep(0)
    assert (reading.dead, call.replies, picker.budget.used, picker.streams) == (True, [], 0, set())


@pytest.mark.parametrize("mode", [DUPLEX, Mode.STREAMED])
async def test_grpc_messages_keep_their_order_behind_a_slow_one(mode):
    messages = [strings(30_000), strings(1), strings(50_000), strings(2)]
    call = Call(processor(), mode).request_headers(oip.GRPC, STREAM)
    call.request_body(messages[0], end=False).request_body(messages[1], end=False)
    await eventually(lambda: call.destination)
    call.request_body(messages[2], end=False).request_body(messages[3], end=False).request_trailers()
    assert not call.of_kind("request_trailers")
    await eventually(lambda: call.of_kind("request_trailers"))
    replaced = [reply.request_body.response.body_mutation.body for reply in call.of_kind("request_body")]
    assert (call.body("request_body") if mode == DUPLEX else b"".join(replaced)) == b"".join(messages)
    assert mode == DUPLEX or len(replaced) == len(messages)


@pytest.mark.parametrize("ending", ["last chunk", "trailers"])
async def test_a_grpc_stream_that_never_lets_up_is_forwarded_as_it_goes_and_ends_once(ending):
    picker, message = processor(), strings(30_000)
    call = Call(picker).request_headers(oip.GRPC, STREAM)
    for _ in range(30):
        call.request_body(message, end=False)
        await asyncio.sleep(0)
    forwarded = len(call.body("request_body"))
    assert 0 < forwarded < 30 * len(message) == forwarded + picker.budget.used
    call.request_trailers() if ending == "trailers" else call.request_body(b"")
    await eventually(lambda: not picker.budget.used)
    ends = [
        reply.request_body.response.body_mutation.streamed_response.end_of_stream
        for reply in call.of_kind("request_body")
    ]
    assert call.body("request_body") == 30 * message
    assert not any(ends[:-1]) and ends[-1] == (ending == "last chunk")
    assert call.of_kind("request_trailers") == ([call.replies[-1]] if ending == "trailers" else [])


@pytest.mark.parametrize(("buffered", "status"), [(16 << 20, None), (4 << 20, 8)])
async def test_the_body_limit_is_for_each_grpc_message_and_the_backlog_has_its_own(buffered, status):
    picker, message = processor(body_bytes=100_000, buffered_bytes=buffered), strings(30_000)
    call = Call(picker).request_headers(oip.GRPC, STREAM)
    for _ in range(8):
        call.request_body(message, end=False)
    await eventually(lambda: not picker.budget.used)
    if status:
        assert call.replies[-1].immediate_response.grpc_status.status == status
    else:
        assert call.body("request_body") == 8 * message


async def test_a_last_chunk_that_comes_again_in_a_pause_is_answered_after_the_body():
    call = Call(processor(), Mode.STREAMED).request(SLOW).request_body(SLOW)
    await eventually(lambda: call.destination)
    assert [reply.request_body.response.body_mutation.body for reply in call.of_kind("request_body")] == [SLOW, b""]


async def test_a_fault_that_is_found_after_a_pause_is_refused():
    call = Call(processor()).request_headers(oip.GRPC, STREAM).request_body(strings(1), end=False)
    call.request_body(strings(30_000, shape=7), end=False)
    await eventually(lambda: call.finished)
    assert call.replies[-1].immediate_response.grpc_status.status == 3
    assert call.body("request_body") == strings(1)


async def test_huge_bodies_are_read_a_few_at_a_time_and_hold_up_no_small_one():
    picker, huge = processor(buffered_bytes=32 << 20), SLOW.replace(b"hi", b"a" * 1_500_000)
    first, second, third = (Call(picker).request(huge) for _ in range(3))
    small = Call(picker).request(SLOW)
    await asyncio.sleep(0)
    assert [bool(call.stream._inbound._reading[0]) for call in (first, second, third, small)] == [1, 0, 0, 1]
    second.stream.closed()
    await eventually(lambda: third.destination)
    assert first.destination and small.destination and picker.budget.used == 0


class Laborious(epp.Scorer):
    def score(self, request, endpoints):
        give_way(10**9)
        return [1] * len(endpoints)


async def test_a_pick_never_pauses():
    body = b'{"prompt": "%b"}' % (b"a" * 20_000)
    assert Call(processor(f"{{type: '{__name__}:Laborious'}}")).request(body).destination
