"""An atheris target for the direct transport. For a long run: python -m tests.fuzz.frames -max_total_time=600"""

import asyncio
import logging
import sys

import atheris

import epp.extproc.transport  # noqa: F401 (so that only the direct transport is instrumented)

with atheris.instrument_imports(include=["epp", "hpack"]):
    import hpack

    from epp.extproc.direct.connection import Bounds

from tests.harness.http2 import CHECK, PREFACE, PROCESS, Wire, grpc_message, raw_frame, request_headers

# Small enough for short inputs to reach each of them.
BOUNDS = Bounds(streams=3, header_bytes=600, stream_window=200, held_bytes=100, reset_burst=3, resets_per_second=0)
BLOCKS = [hpack.Encoder().encode(request_headers(path), huffman=False) for path in (PROCESS, CHECK, "/other", "")]
MESSAGES = [b"", b"last", b"hold", b"\xff", bytes(60), bytes(80), bytes(101)]


def next_bytes(wire, source):
    """Often a frame that is nearly right, since raw bytes seldom get past the first check."""
    number = source.ConsumeIntInRange
    stream_id, flags = number(0, 3) * 2 + 1, number(0, 255)
    match number(0, 8):
        case 0:
            return source.ConsumeBytes(number(0, 40))
        case 1:
            return raw_frame(number(0, 10), flags, number(0, 7), source.ConsumeBytes(number(0, 40)))
        case 2:
            return raw_frame(1, flags & 5 ^ 4, stream_id, source.PickValueInList(BLOCKS))
        case 3:
            return raw_frame(0, flags & 1, stream_id, grpc_message(source.PickValueInList(MESSAGES))[: number(0, 255)])
        case 4:
            return raw_frame(8, 0, stream_id * (flags & 1), (1 << number(0, 31)).to_bytes(4))
        case 5:
            return raw_frame(4, 0, 0, b"\0\4" + ((1 << number(0, 31)) - 1).to_bytes(4))
        case 6:
            return raw_frame(3, 0, stream_id, bytes(4))
        case 7:
            for stream in list(wire.echo.streams):
                stream.closed() if flags & 1 else stream.sink.send(bytes(flags))
            return b""
        case _:
            wire.connection.go_away()
            return raw_frame(6, flags & 1, 0, source.PickValueInList([b"caughtup", b"farewell"]))


async def converse(data):
    """Nothing raises, all output is well formed, no stream is written after its end, and nothing is left behind."""
    source, ended = atheris.FuzzedDataProvider(data), set()
    wire = Wire(BOUNDS, greet=False, max_receive_bytes=100, max_send_bytes=70)
    pending = b"" if data.startswith(b"P") else PREFACE + raw_frame(4, 0, 0)
    while source.remaining_bytes():
        pending += next_bytes(wire, source)
        cut = max(0, len(pending) - source.ConsumeIntInRange(0, 255) % 64)
        for frame in wire.send(pending[:cut]):
            assert frame.stream_id not in ended or frame.type == 3, frame
            if "END_STREAM" in frame.flags or frame.type == 3:
                ended.add(frame.stream_id)
        pending = pending[cut:]
        assert 0 <= wire.connection.held <= 200
        assert wire.connection.send_window >= 0
    wire.send(pending)
    wire.close()
    await wire.connection.lost
    assert (wire.echo.streams, wire.connection.held) == ([], 0)


def main():
    logging.disable(logging.WARNING)
    loop, faults = asyncio.new_event_loop(), []
    loop.set_exception_handler(lambda _, fault: faults.append(fault))

    def run(data):
        loop.run_until_complete(converse(data))
        assert not faults, faults

    atheris.Setup(sys.argv, run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
