"""What both transports promise, with grpcio's client as the peer."""

import asyncio

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hyperframe import frame as hf

from epp.api.errors import SetupError
from epp.api.limits import MIB
from epp.extproc import direct, grpcio_pump, grpcio_transport
from tests.harness.http2 import CHECK, PREFACE, PROCESS, listener
from tests.harness.processes import eventually, free_port

OK = grpc.StatusCode.OK


@pytest.fixture(params=[direct.serve, grpcio_transport.serve], ids=["direct", "grpcio"])
def serve(request):
    return request.param


class Served:
    def __init__(self, settings, server, channel):
        self.port, self.echo, self.server, self.channel = settings.port, settings.processor, server, channel
        self.budget, self.open = settings.budget, channel.stream_stream(PROCESS)

    async def held_call(self):
        """A call with no reply yet, and the server's side of it."""
        call, before = self.open(), len(self.echo.streams)
        await call.write(b"hold")
        await eventually(lambda: len(self.echo.streams) > before and self.echo.streams[-1].received)
        return call, self.echo.streams[-1]


@pytest.fixture
async def served(serve):
    settings = listener(free_port(), max_receive_bytes=3 * MIB, max_send_bytes=2 * MIB)
    server = await serve(settings)
    options = [("grpc.http2.bdp_probe", 0)]  # Keeps the client's windows small.
    async with grpc.aio.insecure_channel(f"127.0.0.1:{settings.port}", options) as channel:
        yield Served(settings, server, channel)
    await server.stop(0)


async def test_messages_come_back_in_order_until_the_half_close(served):
    messages = [b"", b"a", bytes(range(256)) * 8192, b"b"]
    call = served.open(iter(messages))
    assert [reply async for reply in call] == messages
    assert (await call.code(), served.echo.streams) == (OK, [])


async def test_the_server_can_finish_first(served):
    call = served.open()
    await call.write(b"last")
    assert (await call.read(), await call.read(), await call.code()) == (b"last", grpc.aio.EOF, OK)


@pytest.mark.parametrize("replies", [[], [b"one", bytes(MIB), b"three"]], ids=["silent", "replying"])
async def test_a_stream_can_end_between_messages(served, replies):
    call, stream = await served.held_call()
    for reply in replies:
        stream.sink.send(reply)
    stream.closed()
    assert [await call.read() for _ in range(len(replies) + 1)] == [*replies, grpc.aio.EOF]
    assert await call.code() == OK


async def test_late_replies_keep_their_place_among_the_others(served):
    call, stream = await served.held_call()
    stream.sink.send(bytes(MIB))
    stream.sink.send(b"late")
    await call.write(b"next")
    await call.done_writing()
    assert [await call.read() for _ in range(4)] == [bytes(MIB), b"late", b"next", grpc.aio.EOF]
    assert await call.code() == OK


@pytest.mark.parametrize("unread", [0, 4])
async def test_a_cancel_closes_the_stream_quietly(served, unread, caplog):
    call, stream = await served.held_call()
    for _ in range(unread):
        stream.sink.send(bytes(MIB))
    call.cancel()
    await eventually(lambda: not served.echo.streams)
    stream.sink.send(b"too late")
    assert [reply async for reply in served.open(iter([b"next"]))] == [b"next"]
    assert caplog.text == ""


@pytest.mark.parametrize("serve", [grpcio_transport.serve])
@pytest.mark.parametrize("ender", ["gateway", "picker"])
async def test_grpcio_is_left_to_finish_a_read_since_it_leaks_a_cancelled_one(served, ender):
    call, stream = await served.held_call()
    call.cancel() if ender == "gateway" else stream.closed()
    await eventually(stream.sink._reader.done)
    assert stream.sink._reader.result() is None


@pytest.mark.parametrize("serve", [grpcio_transport.serve])
async def test_grpcio_holds_back_a_status_that_a_reset_would_cross(served, monkeypatch):
    monkeypatch.setattr(grpcio_pump, "STATUS_DELAY_SECONDS", 1000)
    call, stream = await served.held_call()
    await call.write(b"last")
    assert await call.read() == b"last"
    later, _ = await served.held_call()
    assert not stream.sink._call.done()
    call.cancel(), later.cancel()
    await asyncio.wait_for(served.server.stop(200), 100)


async def test_a_stream_that_is_not_read_is_held_back_and_holds_up_no_other(served):
    slow, stream = await served.held_call()

    async def flood():
        for _ in range(500):
            await slow.write(bytes(60_000))

    flooding = asyncio.create_task(flood())
    for _ in range(200):
        assert [reply async for reply in served.open(iter([b"quick"]))] == [b"quick"]
    assert stream.received < 50
    for _ in range(500):
        assert len(await slow.read()) == 60_000
    await flooding


async def test_a_burst_of_thousands_of_streams_is_served(served):
    calls = [served.open(iter([b"last"])) for _ in range(3500)]
    assert set(await asyncio.gather(*(call.read() for call in calls))) == {b"last"}


@pytest.mark.parametrize("size", [3 * MIB + 1, 2 * MIB + 1], ids=["in", "out"])
async def test_a_message_over_the_limit_fails_its_stream(served, size):
    assert await served.open(iter([bytes(size)])).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    await eventually(lambda: not served.echo.streams)


async def test_health(served):
    stub, request = health_pb2_grpc.HealthStub(served.channel), health_pb2.HealthCheckRequest()
    assert (await stub.Check(request)).status == health_pb2.HealthCheckResponse.SERVING
    assert await stub.Watch(request).code() == grpc.StatusCode.UNIMPLEMENTED
    assert await served.channel.unary_unary(CHECK)(b"\xff").code() == grpc.StatusCode.INVALID_ARGUMENT


async def test_a_gateway_may_ping_as_often_as_it_likes(served):
    reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
    writer.write(PREFACE + hf.SettingsFrame().serialize())
    for number in range(10):
        writer.write(hf.PingFrame(0, b"ping %3d" % number).serialize())
        assert b"too_many_pings" not in await reader.readuntil(b"ping %3d" % number)
    writer.close()


async def test_stopping_lets_open_streams_finish(served):
    call, _ = await served.held_call()
    stopping = asyncio.create_task(served.server.stop(200))
    await eventually(lambda: served.channel.get_state() != grpc.ChannelConnectivity.READY, "the GOAWAY")
    await call.write(b"last")
    assert (await call.read(), await call.code()) == (b"last", OK)
    await asyncio.wait_for(stopping, 100)


async def test_a_connection_is_retired_and_keeps_its_streams(served):
    call, _ = await served.held_call()
    await eventually(lambda: served.channel.get_state() != grpc.ChannelConnectivity.READY, "the GOAWAY")
    await call.write(b"last")
    assert (await call.read(), await call.code()) == (b"last", OK)


async def test_stopping_cancels_what_outlasts_the_grace(served):
    call, _ = await served.held_call()
    await served.server.stop(0.05)
    assert await call.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
    await eventually(lambda: not served.echo.streams)


async def test_a_port_in_use_is_a_setup_error(serve, served):
    with pytest.raises(SetupError, match=f"cannot listen on 127.0.0.1:{served.port}"):
        await serve(listener(served.port))


async def test_unsent_replies_count_against_the_budget_until_they_are_read_or_dropped(served):
    (read, stream), (dropped, other) = await served.held_call(), await served.held_call()
    for _ in range(8):
        stream.sink.send(bytes(MIB)), other.sink.send(bytes(MIB))
    assert [reply async for reply in served.open(iter([b"quick"]))] == [b"quick"]
    assert served.budget.used > 10 * MIB
    dropped.cancel()
    for _ in range(8):
        await read.read()
    await eventually(lambda: served.budget.used == 0)
