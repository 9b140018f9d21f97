"""The direct transport, frame by frame: the protocol's rules, and each bound."""

import asyncio

import hpack
import pytest
from hyperframe import frame as hf

from epp.extproc.direct.connection import Bounds
from epp.extproc.direct.frames import Error
from tests.harness.http2 import CHECK, PREFACE, Wire, grpc_message, raw_frame, request_headers
from tests.harness.processes import eventually

LARGEST = 2**31 - 1


def message(stream_id, data, *flags):
    return hf.DataFrame(stream_id, grpc_message(data), flags=flags)


def window(size):
    return hf.SettingsFrame(settings={hf.SettingsFrame.INITIAL_WINDOW_SIZE: size})


def cancel(stream_id):
    return hf.RstStreamFrame(stream_id, 8)


def answer_to(ping):
    return hf.PingFrame(0, ping.opaque_data, flags=["ACK"])


def of_type(kind, frames):
    return [frame for frame in frames if isinstance(frame, kind)]


def body(frames, stream_id=1):
    return b"".join(frame.data for frame in of_type(hf.DataFrame, frames) if frame.stream_id == stream_id)


def status(frames):
    (last,) = [frame for frame in of_type(hf.HeadersFrame, frames) if "END_STREAM" in frame.flags]
    return int(last.data["grpc-status"])


def resets(frames):
    return [(frame.stream_id, frame.error_code) for frame in of_type(hf.RstStreamFrame, frames)]


def farewells(frames):
    return [(frame.last_stream_id, frame.error_code) for frame in of_type(hf.GoAwayFrame, frames)]


def is_going_away(frames):
    """An orderly farewell begins with a PING."""
    return bool(farewells(frames)) or any("ACK" not in ping.flags for ping in of_type(hf.PingFrame, frames))


async def test_one_read_causes_one_write():
    wire = Wire()
    frames = [frame for n in (1, 3, 5) for frame in (wire.headers(n), message(n, b"a"), message(n, b"b"))]
    wire.connection.data_received(b"".join(frame.serialize() for frame in frames))
    await asyncio.sleep(0)
    assert len(wire.writes) == 1
    assert body(wire.take_frames(), 5) == grpc_message(b"a") + grpc_message(b"b")


async def test_late_replies_share_one_write():
    wire = Wire()
    assert wire.send(wire.headers(1), wire.headers(3)) == []
    for stream in wire.echo.streams:
        stream.sink.send(b"late")
    await asyncio.sleep(0)
    assert len(wire.writes) == 1
    assert body(wire.take_frames(), 3) == grpc_message(b"late")


async def test_finishing_first_releases_the_peers_half_and_ignores_what_was_in_flight():
    wire = Wire()
    frames = wire.send(wire.headers(1), message(1, b"last"), message(1, b"more"), hf.WindowUpdateFrame(1, 1), cancel(1))
    assert (body(frames), status(frames), resets(frames)) == (grpc_message(b"last"), 0, [(1, Error.NONE)])
    assert not farewells(frames)


async def test_pings_and_settings_are_answered_and_unknown_frames_ignored():
    ping, settings = Wire().send(
        raw_frame(0x42, 0xFF, 7, b"extension"),
        hf.PriorityFrame(9),
        hf.GoAwayFrame(),
        hf.PingFrame(0, b"12345678"),
        hf.PingFrame(0, b"farewell", flags=["ACK"]),
        hf.SettingsFrame(settings={0x99: 1}),
    )
    assert (ping.opaque_data, set(ping.flags)) == (b"12345678", {"ACK"})
    assert (type(settings), set(settings.flags)) == (hf.SettingsFrame, {"ACK"})


VIOLATIONS = {
    "a frame that is too large": (raw_frame(0, 0, 1, bytes(16_385))[:9], Error.FRAME_SIZE),
    "data on the connection": (raw_frame(0, 0, 0), Error.PROTOCOL),
    "data on an idle stream": (raw_frame(0, 0, 3), Error.PROTOCOL),
    "too much padding": (raw_frame(0, 8, 1, b"\x02a"), Error.PROTOCOL),
    "no room for the pad length": (raw_frame(0, 8, 1), Error.FRAME_SIZE),
    "an even stream": (raw_frame(1, 4, 2, b"\x83"), Error.PROTOCOL),
    "no room for the priority": (raw_frame(1, 0x24, 3, b"\0"), Error.FRAME_SIZE),
    "an index beyond the table": (raw_frame(1, 4, 3, b"\xfe"), Error.COMPRESSION),
    "an endless index": (raw_frame(1, 4, 3, b"\xff" * 16_000 + b"\1"), Error.COMPRESSION),
    "headers that inflate": (raw_frame(1, 4, 3, b"\x83" * 4000), Error.ENHANCE_YOUR_CALM),
    "long headers": (raw_frame(1, 0, 3) + raw_frame(9, 0, 3, bytes(16_384)) * 577, Error.ENHANCE_YOUR_CALM),
    "endless empty continuations": (raw_frame(1, 0, 3) + raw_frame(9, 0, 3) * 4000, Error.ENHANCE_YOUR_CALM),
    "a frame inside a header block": (raw_frame(1, 0, 3) + raw_frame(0x42, 0, 3), Error.PROTOCOL),
    "another stream's continuation": (raw_frame(1, 0, 3) + raw_frame(9, 4, 5), Error.PROTOCOL),
    "a continuation of nothing": (raw_frame(9, 4, 1), Error.PROTOCOL),
    "a short priority": (raw_frame(2, 0, 1), Error.FRAME_SIZE),
    "a priority for the connection": (raw_frame(2, 0, 0, bytes(5)), Error.PROTOCOL),
    "a short reset": (raw_frame(3, 0, 1), Error.FRAME_SIZE),
    "resetting an idle stream": (raw_frame(3, 0, 3, bytes(4)), Error.PROTOCOL),
    "settings on a stream": (raw_frame(4, 0, 1), Error.PROTOCOL),
    "half a setting": (raw_frame(4, 0, 0, bytes(3)), Error.FRAME_SIZE),
    "an acknowledgement with settings": (raw_frame(4, 1, 0, bytes(6)), Error.FRAME_SIZE),
    "too large an initial window": (raw_frame(4, 0, 0, b"\0\4\x80\0\0\0"), Error.FLOW_CONTROL),
    "too small a frame size": (raw_frame(4, 0, 0, b"\0\5\0\0\0\1"), Error.PROTOCOL),
    "a push": (raw_frame(5, 4, 1, bytes(4)), Error.PROTOCOL),
    "a short ping": (raw_frame(6, 0, 0), Error.FRAME_SIZE),
    "a short goaway": (raw_frame(7, 0, 0), Error.FRAME_SIZE),
    "an empty window update": (raw_frame(8, 0, 0, bytes(4)), Error.PROTOCOL),
    "too large a window": (hf.WindowUpdateFrame(0, LARGEST), Error.FLOW_CONTROL),
}


@pytest.mark.parametrize(("frames", "code"), VIOLATIONS.values(), ids=VIOLATIONS)
async def test_a_violation_ends_the_connection_and_its_streams(frames, code):
    wire = Wire(Bounds(farewell_seconds=0))
    wire.send(wire.headers(1))
    assert farewells(wire.send(frames)) == [(1, code)]
    assert wire.echo.streams == []
    assert wire.send(hf.PingFrame()) == []
    await wire.connection.lost


@pytest.mark.parametrize(
    "greeting", [b"GET / HTTP/1.1\r\n", b"\x16\x03\x01", PREFACE + raw_frame(0, 0, 1), PREFACE + raw_frame(4, 1, 0)]
)
async def test_a_wrong_greeting_is_refused(greeting):
    assert farewells(Wire(greet=False).send(greeting)) == [(0, Error.PROTOCOL)]


async def test_only_a_peer_that_never_greets_is_timed_out():
    greeted, silent = Wire(Bounds(greeting_seconds=0)), Wire(Bounds(greeting_seconds=0.01), greet=False)
    silent.send(PREFACE)
    await silent.connection.lost
    assert not greeted.closed


CALL_ERRORS = {
    "an unknown method": ({"path": "/no.Such/Method"}, b"", 12),
    "a GET": ({":method": "GET"}, b"", 13),
    "JSON": ({"content-type": "application/json"}, b"", 13),
    "compression": ({}, b"\x01\0\0\0\x01x", 12),
    "a large message": ({}, grpc_message(bytes(101)), 8),
    "a large message, announced": ({}, b"\0\xff\xff\xff\xff", 8),
    "a large reply": ({}, grpc_message(bytes(51)), 8),
    "half a message": ({}, grpc_message(b"abc")[:-1], 13),
    "a malformed health check": ({"path": CHECK}, grpc_message(b"\xff"), 3),
    "no health check": ({"path": CHECK}, b"", 12),
    "two health checks": ({"path": CHECK}, grpc_message(b"") * 2, 12),
}


@pytest.mark.parametrize(("headers", "data", "code"), CALL_ERRORS.values(), ids=CALL_ERRORS)
async def test_a_bad_call_gets_a_status_and_harms_no_other(headers, data, code):
    wire = Wire(max_receive_bytes=100, max_send_bytes=50)
    frames = wire.send(wire.headers(1), wire.headers(3, **headers), hf.DataFrame(3, data, flags=["END_STREAM"]))
    assert status(frames) == code
    await asyncio.sleep(0)
    assert len(wire.echo.streams) == 1
    assert body(wire.send(message(1, bytes(50)))) == grpc_message(bytes(50))
    assert wire.connection.held == 0


STREAM_ERRORS = {
    "data beyond the window": ([hf.DataFrame(1, bytes(1001))], Error.FLOW_CONTROL),
    "data after the end": ([message(1, b"a", "END_STREAM"), message(1, b"b")], Error.STREAM_CLOSED),
    "headers after the end": ([message(1, b"a", "END_STREAM"), raw_frame(1, 4, 1)], Error.STREAM_CLOSED),
    "trailers that do not end": ([raw_frame(1, 4, 1)], Error.PROTOCOL),
    "too large a window": ([hf.WindowUpdateFrame(1, LARGEST)] * 2, Error.FLOW_CONTROL),
    "a window grown by settings": ([hf.WindowUpdateFrame(1, LARGEST), window(1)], Error.FLOW_CONTROL),
}


@pytest.mark.parametrize(("frames", "code"), STREAM_ERRORS.values(), ids=STREAM_ERRORS)
async def test_a_stream_that_breaks_a_rule_is_reset_alone(frames, code):
    wire = Wire(Bounds(stream_window=1000))
    wire.send(window(0), wire.headers(1), wire.headers(3))
    answer = wire.send(*frames)
    assert (resets(answer), farewells(answer), len(wire.echo.streams)) == ([(1, code)], [], 1)


METHOD, SCHEME, PATH, AUTHORITY, *ORDINARY = request_headers()
MALFORMED = {
    "no method": [SCHEME, PATH, *ORDINARY],
    "no scheme": [METHOD, PATH, *ORDINARY],
    "an empty path": [METHOD, SCHEME, (":path", ""), *ORDINARY],
    "two paths": [METHOD, SCHEME, (":path", CHECK), PATH, *ORDINARY],
    "a status": [METHOD, SCHEME, PATH, (":status", "200"), *ORDINARY],
    "a late pseudo-header": [METHOD, SCHEME, PATH, *ORDINARY, AUTHORITY],
}


@pytest.mark.parametrize("fields", MALFORMED.values(), ids=MALFORMED)
async def test_a_malformed_request_is_reset_alone(fields):
    wire = Wire()
    assert resets(wire.send(raw_frame(1, 4, 1, wire.encoder.encode(fields)))) == [(1, Error.PROTOCOL)]
    wire.send(raw_frame(1, 4, 3, wire.encoder.encode([METHOD, SCHEME, PATH, *ORDINARY])))
    assert wire.echo.opened == 1


@pytest.mark.parametrize(("headers", "code"), [({}, 0), ({"path": CHECK}, 12), ({":method": "GET"}, 13)])
async def test_a_request_that_ends_with_its_headers_gets_a_status_and_no_reset(headers, code):
    wire = Wire()
    frames = wire.send(wire.headers(1, "END_STREAM", **headers))
    assert (status(frames), resets(frames), wire.echo.streams) == (code, [], [])


async def test_streams_beyond_the_limit_are_refused_until_one_ends():
    wire = Wire(Bounds(streams=2))
    assert resets(wire.send(*map(wire.headers, (1, 3, 5)))) == [(5, Error.REFUSED_STREAM)]
    assert body(wire.send(cancel(1), wire.headers(7), message(7, b"in")), 7) == grpc_message(b"in")


async def test_cancelling_answered_streams_as_envoy_does_is_never_limited():
    wire = Wire(Bounds(reset_burst=5, resets_per_second=0))
    for number in range(1, 200, 2):
        assert not is_going_away(wire.send(wire.headers(number), message(number, b"a"), cancel(number)))


@pytest.mark.parametrize("waste", [cancel, lambda number: raw_frame(1, 4, number)], ids=["theirs", "provoked"])
async def test_rapid_resets_drain_the_connection_and_spare_its_open_streams(waste):
    wire = Wire(Bounds(reset_burst=5, resets_per_second=0, farewell_seconds=0))
    wire.send(wire.headers(1))
    answers = [wire.send(wire.headers(number), waste(number)) for number in range(3, 15, 2)]
    assert [is_going_away(frames) for frames in answers] == [False] * 5 + [True]
    said = []  # This peer answers no PING.
    await eventually(lambda: said.extend(farewells(wire.take_frames())) or len(said) == 2)
    assert said == [(LARGEST, Error.ENHANCE_YOUR_CALM), (13, Error.ENHANCE_YOUR_CALM)]
    wire.send(wire.headers(15))
    assert wire.echo.opened == 7
    assert status(wire.send(message(1, b"last"))) == 0
    await wire.connection.lost


async def test_the_allowance_of_resets_comes_back_with_time():
    wire = Wire(Bounds(reset_burst=1, resets_per_second=1000))
    for number in (1, 3, 5):
        assert not is_going_away(wire.send(wire.headers(number), cancel(number)))
        await asyncio.sleep(0.005)


async def test_going_away_serves_the_streams_already_on_the_wire():
    wire = Wire(Bounds(farewell_seconds=60))
    wire.connection.go_away()
    notice, ping = wire.send(answer_to(*wire.send()))
    assert farewells([notice]) == [(LARGEST, Error.NONE)]
    frames = wire.send(wire.headers(1), answer_to(ping), wire.headers(3), message(3, b"late"), message(1, b"a"))
    assert (farewells(frames), body(frames, 1), body(frames, 3)) == ([(1, Error.NONE)], grpc_message(b"a"), b"")


async def test_the_notice_of_going_away_is_the_first_thing_that_the_peer_has_not_read():
    wire = Wire(Bounds(farewell_seconds=60))
    wire.send(wire.headers(1))
    wire.echo.streams[0].sink.send(b"before")
    wire.connection.go_away()
    *earlier, ping = wire.send(message(1, b"after"))
    assert (body(earlier), farewells(earlier)) == (grpc_message(b"before"), [])
    notice, *later = wire.send(answer_to(ping))
    assert (farewells([notice]), body(later)) == ([(LARGEST, Error.NONE)], grpc_message(b"after"))


async def test_replies_and_trailers_wait_for_the_window_even_when_it_is_negative():
    wire = Wire()
    assert body(wire.send(window(8), wire.headers(1), message(1, b"0123456789"))) == grpc_message(b"0123456789")[:8]
    assert body(wire.send(window(0), hf.WindowUpdateFrame(1, 8), message(1, b"last"))) == b""
    assert body(wire.send(hf.WindowUpdateFrame(1, 3))) == b"345"
    frames = wire.send(window(100))
    assert (body(frames), status(frames)) == (b"6789" + grpc_message(b"last"), 0)


async def test_a_stalled_stream_gets_no_window_while_the_connection_does():
    wire = Wire(Bounds(stream_window=60_000, connection_window=70_000))
    frames = wire.send(window(0), wire.headers(1), *[message(1, bytes(9_995))] * 5)
    assert [frame.stream_id for frame in of_type(hf.WindowUpdateFrame, frames)] == [0]
    assert body(wire.send(wire.headers(3), hf.WindowUpdateFrame(3, 9), message(3, b"go")), 3) == grpc_message(b"go")
    (update,) = of_type(hf.WindowUpdateFrame, wire.send(hf.WindowUpdateFrame(1, 50_000)))
    assert (update.stream_id, update.window_increment) == (1, 50_000)


async def test_streams_share_a_narrow_connection_window_in_turn():
    wire = Wire()
    wire.send(window(LARGEST), wire.headers(1), wire.headers(3))
    for stream in wire.echo.streams:
        stream.sink.send(bytes(1_000_000))
    assert [frame.stream_id for frame in of_type(hf.DataFrame, wire.send())] == [1, 3, 1, 3]
    assert [of_type(hf.DataFrame, wire.send(hf.WindowUpdateFrame(0, 10)))[0].stream_id for _ in "abc"] == [1, 3, 1]


@pytest.mark.parametrize("data", [grpc_message(bytes(995)), grpc_message(bytes(999))[:1000]], ids=["out", "in"])
async def test_the_bytes_held_for_a_connection_are_bounded(data):
    wire = Wire(Bounds(held_bytes=1500), max_receive_bytes=1000)
    wire.send(window(0), *map(wire.headers, (1, 3, 5)), hf.DataFrame(1, data), hf.DataFrame(3, data))
    assert status(wire.send(hf.DataFrame(5, data))) == 8
    wire.send(cancel(1), cancel(3))
    await asyncio.sleep(0)
    assert (wire.connection.held, wire.echo.streams) == (0, [])


async def test_a_repeated_header_block_is_decoded_once(monkeypatch):
    wire, blocks, decode = Wire(), [], hpack.Decoder.decode
    monkeypatch.setattr(hpack.Decoder, "decode", lambda *args, **more: blocks.append(args) or decode(*args, **more))
    wire.send(*map(wire.headers, range(1, 200, 2)))
    assert (wire.echo.opened, len(blocks)) == (100, 2)


async def test_the_same_bytes_mean_something_else_once_the_table_has_changed():
    wire = Wire()
    fields = [hpack.NeverIndexedHeaderTuple(*field) for field in request_headers() if field[0] != ":path"]
    rest, newest_entry = wire.encoder.encode(fields), b"\xbe"

    def call(number, path_bytes):
        return wire.send(raw_frame(1, 4, number, path_bytes + rest), message(number, b"", "END_STREAM"))

    call(1, wire.encoder.encode([request_headers()[2]]))
    assert body(call(3, newest_entry), 3) == body(call(5, newest_entry), 5) == grpc_message(b"")
    call(7, wire.encoder.encode([(":path", CHECK)]))
    assert body(call(9, newest_entry), 9) == grpc_message(b"\x08\x01")


@pytest.mark.parametrize("huffman", [False, True])
@pytest.mark.parametrize("field", [hpack.HeaderTuple, hpack.NeverIndexedHeaderTuple])
@pytest.mark.parametrize("size", [3_000, 5_000, 20_000, 60_000])
async def test_a_long_header_value_is_skipped_and_leaves_the_table_right(size, field, huffman):
    wire = Wire()
    wire.send(wire.headers(1))
    block = wire.encoder.encode([*request_headers(), field("tracestate", "a" * size), ("after", "it")], huffman)
    pieces = [block[start : start + 16_384] for start in range(0, len(block), 16_384)]
    frames = [raw_frame(9 if n else 1, 4 * (n == len(pieces) - 1), 3, piece) for n, piece in enumerate(pieces)]
    answer = wire.send(*frames, wire.headers(5), message(3, b"a"), message(5, b"b"))
    assert (body(answer, 3), body(answer, 5), farewells(answer)) == (grpc_message(b"a"), grpc_message(b"b"), [])
    assert list(wire.connection._decoder._decoder.header_table.dynamic_entries) == list(
        wire.encoder.header_table.dynamic_entries
    )
