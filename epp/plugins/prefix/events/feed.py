"""The ZMQ sockets that carry KV events, and the stream that each message belongs to."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import zmq

import epp
from epp.experimental import SparseLog
from epp.plugins.prefix.events import wire
from epp.plugins.prefix.events.counts import EventCounts
from epp.plugins.prefix.events.params import KvEvents
from epp.plugins.prefix.events.stream import Stream

REPLAY_PATIENCE_SECONDS = 2.0
_REPLAY_RETRY_SECONDS = 30.0
_MAX_REPLAYS = 4
"""At once. An engine sends its whole buffer without waiting for the reader."""
_MAX_MESSAGE_BYTES = 64 << 20
_MESSAGES_A_TURN = 16
_MAX_TURNS = 64
"""For one socket in one drain, so that a flood cannot keep the others from being polled."""
_MAX_RANKS = 64
_END_OF_REPLAY = b"\xff" * 8
_RANK_IN_NAME = re.compile(r"-rank-(\d+)$")
_NOBLOCK = int(zmq.NOBLOCK)

Socket = zmq.Socket[bytes]


@dataclass(slots=True)
class _Replay:
    socket: Socket
    deadline: float


class Feed:
    """Plain sockets, drained on a timer: that costs a quarter of what pyzmq's asyncio layer does for each message."""

    def __init__(self, config: KvEvents, new_stream: Callable[[epp.Endpoint], Stream], counts: EventCounts) -> None:
        self._config = config
        self._new_stream = new_stream
        self._counts = counts
        self._log = SparseLog(logging.getLogger(__name__))
        self._zmq: zmq.Context[Socket] = zmq.Context()
        self._zmq.set(zmq.MAX_SOCKETS, 32_768)
        self._poller = zmq.Poller()
        self.streams: dict[epp.Endpoint, dict[int, Stream]] = {}
        """By the rank among those behind the endpoint."""
        self._first_ranks: dict[epp.Endpoint, int] = {}
        self._by_name: dict[str, epp.Endpoint] = {}
        self._subscriptions: dict[Socket, Stream | None] = {}
        """The sockets that listen have no one stream."""
        self._replays: dict[Stream, _Replay] = {}
        self._replay_again_at: dict[Stream, float] = {}

    def listen(self) -> None:
        """Raises `OSError` if the address is taken, or is not ours."""
        if self._config.zmq_endpoint:
            host, _, port = self._config.zmq_endpoint.rpartition(":")
            socket = self._subscribe(None, ipv6="[" in host)
            try:
                for rank in range(self._config.data_parallel_ranks):
                    socket.bind(f"{host}:{int(port) + rank}")
            except zmq.ZMQError as error:
                raise OSError(error.errno, error.strerror) from None

    def close(self) -> None:
        self._zmq.destroy(linger=0)

    def follow(self, endpoints: Sequence[epp.Endpoint]) -> None:
        """Makes the streams those of the pool."""
        self._first_ranks = _first_ranks(endpoints, self._config.data_parallel_ranks)
        self._by_name = {name: e for e in reversed(endpoints) for name in (e.pod, e.host, e.address)}
        gone = {stream for e in self.streams.keys() - self._first_ranks for stream in self.streams.pop(e).values()}
        for socket in [socket for socket, stream in self._subscriptions.items() if stream in gone]:
            del self._subscriptions[socket]
            self._poller.unregister(socket)
            socket.close()
        for stream in gone:
            self._stop_replay(stream)
            self._replay_again_at.pop(stream, None)
        for endpoint in [endpoint for endpoint in endpoints if endpoint not in self.streams]:
            ranks = range(self._config.data_parallel_ranks if self._config.discover_pods else 0)
            self.streams[endpoint] = {rank: self._new_stream(endpoint) for rank in ranks}
            for rank, stream in self.streams[endpoint].items():
                address = self._address(endpoint, rank, self._config.pod_discovery_config.socket_port)
                self._connect(self._subscribe(stream, ipv6=":" in endpoint.host), address)

    def drain(self, now: float) -> Iterator[None]:
        """Applies what has arrived. It yields after each small lot, so that the caller can serve others."""
        if self._config.pod_discovery_config.replay_socket_port:
            self._start_replays(now)
            for stream in list(self._replays):
                while self._read_replay(stream, now):
                    yield
        busy = [socket for socket, _ in self._poller.poll(0)]
        for _ in range(_MAX_TURNS):
            for socket in list(busy):
                if socket not in self._subscriptions or not self._read_live(socket):
                    busy.remove(socket)
                yield

    def _read_live(self, socket: Socket) -> bool:
        """Returns whether there may be more."""
        stream = self._subscriptions[socket]
        for _ in range(_MESSAGES_A_TURN):
            if not (frames := _receive(socket)):
                return False
            if len(frames) != 3 or len(frames[1]) != 8:
                self._counts.skipped["bad_frame",].add()
            elif (batch := self._decode(frames[2])) and (target := stream or self._named_in(frames[0], batch.rank)):
                target.on_live(int.from_bytes(frames[1]), batch)
        return True

    def _decode(self, payload: bytes) -> wire.Batch | None:
        self._counts.messages.add()
        batch, unknown = wire.decode(payload)
        if batch is None or unknown:
            self._counts.skipped["unknown_event" if unknown else "bad_frame",].add(unknown or 1)
        return batch

    def _named_in(self, topic: bytes, rank: int | None) -> Stream | None:
        """By llm-d's convention, `kv@ADDRESS@MODEL`. A pod's ranks share a topic, and may each be an endpoint."""
        name = topic.decode(errors="replace").partition("@")[2].partition("@")[0]
        endpoint, rank = self._by_name.get(name) if name else None, rank or 0
        if endpoint is None or not 0 <= rank < _MAX_RANKS:
            self._counts.skipped["unknown_topic",].add()
            self._log.warn_once("a KV event's topic names no endpoint; it must be kv@POD_IP:PORT@MODEL")
            return None
        own = self._by_name.get(f"{endpoint.address.rpartition(':')[0]}:{endpoint.port + rank}")
        if own is not None and own.pod == endpoint.pod:
            endpoint, rank = own, 0
        streams = self.streams[endpoint]
        return streams.get(rank) or streams.setdefault(rank, self._new_stream(endpoint))

    def _start_replays(self, now: float) -> None:
        for endpoint, streams in self.streams.items():
            for rank, stream in streams.items():
                if stream.replay_from is None or stream in self._replays:
                    continue
                if now < self._replay_again_at.get(stream, now):
                    stream.end_replay()
                elif len(self._replays) < _MAX_REPLAYS:
                    socket = self._socket(zmq.DEALER, ipv6=":" in endpoint.host)
                    socket.set(zmq.RCVHWM, 0)  # The engine would drop what we are slow to take.
                    self._replays[stream] = _Replay(socket, now + REPLAY_PATIENCE_SECONDS)
                    port = self._config.pod_discovery_config.replay_socket_port
                    if self._connect(socket, self._address(endpoint, rank, port)):
                        socket.send_multipart([b"", stream.replay_from.to_bytes(8)], zmq.NOBLOCK)

    def _read_replay(self, stream: Stream, now: float) -> bool:
        """A reply is an empty frame, a topic in newer engines, a number and a payload."""
        if (replay := self._replays.get(stream)) is None:
            return False
        for _ in range(_MESSAGES_A_TURN):
            frames = _receive(replay.socket)
            if not frames and now < replay.deadline:
                return False
            if len(frames) < 3 or frames[-2] == _END_OF_REPLAY:
                self._counts.replays["done" if len(frames) >= 3 else "failed",].add()
                if len(frames) < 3:
                    self._replay_again_at[stream] = now + _REPLAY_RETRY_SECONDS
                self._stop_replay(stream)
                stream.end_replay()
                return False
            replay.deadline = now + REPLAY_PATIENCE_SECONDS
            if (batch := self._decode(frames[-1])) and not stream.on_replayed(int.from_bytes(frames[-2][:8]), batch):
                self._stop_replay(stream)
                return False
        return True

    def start_again(self) -> None:
        for streams in self.streams.values():
            for stream in streams.values():
                self._stop_replay(stream)
                stream.start_again()

    def _stop_replay(self, stream: Stream) -> None:
        if replay := self._replays.pop(stream, None):
            replay.socket.close()

    def _address(self, endpoint: epp.Endpoint, rank: int, base_port: int) -> str:
        return f"tcp://{endpoint.address.rpartition(':')[0]}:{base_port + self._first_ranks[endpoint] + rank}"

    def _subscribe(self, stream: Stream | None, *, ipv6: bool) -> Socket:
        socket = self._socket(zmq.SUB, ipv6=ipv6)
        socket.subscribe(self._config.topic_filter)
        self._subscriptions[socket] = stream
        self._poller.register(socket, zmq.POLLIN)
        return socket

    def _socket(self, kind: int, *, ipv6: bool) -> Socket:
        socket = self._zmq.socket(kind)
        socket.set(zmq.LINGER, 0)
        socket.set(zmq.IPV6, ipv6)
        socket.set(zmq.MAXMSGSIZE, _MAX_MESSAGE_BYTES)
        socket.set(zmq.RECONNECT_IVL_MAX, 2000)
        socket.set(zmq.TCP_KEEPALIVE, 1)  # A subscriber sends nothing, so it would never notice a dead node.
        socket.set(zmq.TCP_KEEPALIVE_IDLE, 30)
        return socket

    def _connect(self, socket: Socket, address: str) -> bool:
        try:
            socket.connect(address)
        except zmq.ZMQError:
            self._log.warn_once("ZMQ cannot use an endpoint's address", address=address)
            return False
        return True


def _receive(socket: Socket) -> list[bytes]:
    """One message's frames, or none. `recv_multipart` takes twice as long."""
    try:
        frames = [frame := socket.recv(_NOBLOCK, False)]
    except zmq.Again:
        return []
    while frame.more:
        frames.append(frame := socket.recv(_NOBLOCK, False))
    return [frame.bytes for frame in frames]


def _first_ranks(endpoints: Sequence[epp.Endpoint], ranks_each: int) -> dict[epp.Endpoint, int]:
    """A pod's endpoints are named by rank. Others that share a host are taken to be its ranks, in order of port."""
    ranks, on_host = {}, dict[str, int]()
    for endpoint in sorted(endpoints, key=lambda each: each.port):
        position = on_host[endpoint.host] = on_host.get(endpoint.host, -1) + 1
        named = _RANK_IN_NAME.search(endpoint.name)
        ranks[endpoint] = (int(named[1]) if named else position) * ranks_each
    return ranks
