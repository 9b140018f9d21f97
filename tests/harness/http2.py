"""For testing transports: a service that echoes, and a connection of the direct transport with no socket."""

import asyncio

import hpack
from hyperframe import frame as hf

from epp.extproc.direct.connection import Bounds, Connection
from epp.extproc.health import Health
from epp.extproc.messages import SERVICE
from epp.extproc.transport import Listener

PROCESS = f"/{SERVICE}/Process"
CHECK = "/grpc.health.v1.Health/Check"
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class Echo:
    """In the Processor's place. It echoes each message but `hold`, and ends the stream after echoing `last`."""

    def __init__(self):
        self.streams = []
        self.opened = 0

    def open(self, sink):
        self.opened += 1
        self.streams.append(stream := _EchoStream(self, sink))
        return stream


class _EchoStream:
    def __init__(self, echo, sink):
        self.echo, self.sink, self.received = echo, sink, 0

    def receive(self, message):
        self.received += 1
        if message != b"hold":
            self.sink.send(bytes(message))
        if message == b"last":
            self.closed()

    def closed(self):
        if self in self.echo.streams:
            self.echo.streams.remove(self)
            self.sink.finish()


def listener(port=0, **more):
    settings = {"host": "127.0.0.1", "processor": Echo(), "unary": Health(lambda: True).methods()}
    return Listener(port=port, **settings | more)


def request_headers(path=PROCESS, **changes):
    usual = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "epp"}
    return list((usual | {"content-type": "application/grpc", "te": "trailers"} | changes).items())


def grpc_message(data):
    return b"\0" + len(data).to_bytes(4) + data


def raw_frame(kind, flags, stream_id, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream_id.to_bytes(4) + payload


class Wire(asyncio.Transport):
    """Is the connection's transport. What it writes is parsed by hyperframe and hpack, which reject a bad frame."""

    def __init__(self, bounds=None, greet=True, **settings):
        super().__init__()
        self.listener = listener(**settings)
        self.echo = self.listener.processor
        self.encoder, self._decoder = hpack.Encoder(), hpack.Decoder()
        self.writes = []
        self.closed = False
        self.connection = Connection(self.listener, bounds or Bounds(), lambda _: None)
        self.connection.connection_made(self)
        if greet:
            self.send(PREFACE, hf.SettingsFrame())

    def set_write_buffer_limits(self, high=None, low=None):
        pass

    def write(self, data):
        self.writes.append(data)

    def is_closing(self):
        return self.closed

    def close(self):
        if not self.closed:
            self.closed = True
            asyncio.get_running_loop().call_soon(self.connection.connection_lost, None)

    abort = close

    def take_bytes(self):
        data, self.writes = b"".join(self.writes), []
        return data

    def take_frames(self):
        """A HEADERS frame's `data` is its fields, as a dict."""
        data, frames = memoryview(self.take_bytes()), []
        while data:
            frame, size = hf.Frame.parse_frame_header(data[:9])
            assert size <= 16_384
            frame.parse_body(data[9 : 9 + size])
            if isinstance(frame, hf.HeadersFrame):
                frame.data = dict(self._decoder.decode(frame.data))
            frames.append(frame)
            data = data[9 + size :]
        return frames

    def send(self, *parts):
        """Frames or bytes, as one read. Returns the frames written since the last call."""
        self.connection.data_received(b"".join(p if isinstance(p, bytes) else p.serialize() for p in parts))
        return self.take_frames()

    def headers(self, stream_id, *flags, **changes):
        block = self.encoder.encode(request_headers(**changes))
        return hf.HeadersFrame(stream_id, block, flags=["END_HEADERS", *flags])
