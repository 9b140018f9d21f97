"""The direct transport on real sockets: h2load as a peer, and peers that do not read."""

import asyncio
import contextlib
import socket
import tracemalloc

import pytest
from hyperframe import frame as hf

from epp.api.limits import MIB
from epp.extproc import direct
from epp.extproc.tls import Tls
from tests.harness.http2 import PREFACE, PROCESS, Wire, grpc_message, listener
from tests.harness.processes import eventually, free_port
from tests.harness.tools import system_program


@contextlib.asynccontextmanager
async def serving(**settings):
    served = listener(free_port(), **settings)
    server = await direct.serve(served)
    try:
        yield served
    finally:
        await server.stop(0)


@pytest.mark.parametrize(
    ("scheme", "size", "count", "flags"),
    [
        ("http", 100, 3000, []),
        ("https", 100, 500, ["--header-table-size=0"]),
        ("http", 3 * MIB, 12, []),
        ("https", 100_000, 40, ["--window-bits=10", "--connection-window-bits=16"]),
    ],
)
async def test_h2load_gets_every_byte_back(tmp_path, scheme, size, count, flags):
    body = tmp_path / "body"
    body.write_bytes(grpc_message(bytes(size)) + grpc_message(b"more"))
    async with serving(tls=Tls() if scheme == "https" else None) as served:
        h2load = await asyncio.create_subprocess_exec(
            system_program("h2load"),
            *(f"-n{count}", "-c2", "-m50", "-d", body, "-H", "content-type: application/grpc", *flags),
            f"{scheme}://127.0.0.1:{served.port}{PROCESS}",
            stdout=asyncio.subprocess.PIPE,
        )
        report = (await h2load.communicate())[0].decode()
    assert f"{count} succeeded, 0 failed, 0 errored" in report
    assert f"({count * body.stat().st_size}) data" in report
    assert (served.processor.opened, served.processor.streams) == (count, [])


async def test_a_peer_that_never_reads_is_no_longer_read():
    """Each PING is owed an answer, and no window holds them back."""
    pings, sent = hf.PingFrame().serialize() * 4096, 0
    async with serving() as served:
        with socket.socket() as peer:
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65_536)
            peer.connect(("127.0.0.1", served.port))
            peer.sendall(PREFACE + hf.SettingsFrame().serialize())
            peer.setblocking(False)
            blocked_turns = 0
            while blocked_turns < 2000:
                assert sent < 32 * MIB, "the server keeps reading"
                try:
                    sent += peer.send(pings[sent % len(pings) :])
                    blocked_turns = 0
                except BlockingIOError:
                    blocked_turns += 1
                await asyncio.sleep(0)
            received = 0
            while received < sent - 17:
                received += len(await asyncio.get_running_loop().sock_recv(peer, MIB))


async def test_memory_stays_flat_under_a_slow_reader():
    """The peer writes all that our window allows, and reads a twentieth as much each turn: 20 MiB in all."""
    wire, frame = Wire(), hf.DataFrame(1, grpc_message(bytes(16_379))).serialize()
    wire.send(wire.headers(1), hf.WindowUpdateFrame(0, 2**30))
    allowed, echoed = MIB, 0
    tracemalloc.start()
    try:
        while echoed < 20 * MIB:
            frames = wire.send(hf.WindowUpdateFrame(1, MIB // 20))
            while allowed >= 16_384:
                allowed -= 16_384
                frames += wire.send(frame)
            allowed += sum(f.window_increment for f in frames if f.type == 8 and f.stream_id == 1)
            echoed += sum(len(f.data) for f in frames if f.type == 0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * MIB


async def test_a_connection_that_drops_releases_its_streams():
    async with serving() as served:
        _, writer = await asyncio.open_connection("127.0.0.1", served.port)
        writer.write(PREFACE + hf.SettingsFrame().serialize() + Wire().headers(1).serialize())
        await eventually(lambda: served.processor.streams)
        writer.transport.abort()
        await eventually(lambda: not served.processor.streams)


async def test_a_dead_gateway_is_noticed_as_soon_with_replies_in_flight_as_without():
    """Loopback cannot lose a peer silently, so this reads the timers of an accepted socket."""
    async with serving() as served:
        _, writer = await asyncio.open_connection("127.0.0.1", served.port)
        writer.write(PREFACE + hf.SettingsFrame().serialize() + Wire().headers(1).serialize())
        await eventually(lambda: served.processor.streams)
        accepted = served.processor.streams[0].sink._connection._transport.get_extra_info("socket")
        names = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT, socket.TCP_USER_TIMEOUT
        idle, interval, probes, unacknowledged_ms = (accepted.getsockopt(socket.IPPROTO_TCP, name) for name in names)
        assert accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert idle + interval * probes == unacknowledged_ms / 1000 == 80
        writer.close()


@pytest.mark.parametrize("has_ipv6", [True, False])
async def test_every_address_means_ipv4_too(monkeypatch, has_ipv6):
    """The bind is turned to loopback, keeping the family and the options that were asked for."""
    create, asked = socket.create_server, []

    def on_loopback(address, **options):
        asked.append(address[0])
        return create(({"::": "::ffff:127.0.0.1", "0.0.0.0": "127.0.0.1"}[address[0]], address[1]), **options)

    monkeypatch.setattr(socket, "create_server", on_loopback)
    if not has_ipv6:
        monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: False)
    async with serving(host="::") as served:
        reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
        assert (await reader.readexactly(9))[3] == hf.SettingsFrame.type
        writer.close()
    assert asked == ["::" if socket.has_dualstack_ipv6() else "0.0.0.0"]
