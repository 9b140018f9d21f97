"""An engine's side of KV events: real ZMQ sockets, and a small block cache that announces itself as vLLM's does."""

import asyncio
import contextlib
import itertools
import json
from collections import OrderedDict

import msgspec
import zmq

from epp.api.endpoint import Endpoint
from epp.plugins.prefix.events.producer import PrecisePrefixCacheProducer
from epp.testing import make_request
from tests.harness.inprocess import make_director
from tests.harness.prefixes import counted
from tests.harness.processes import eventually, free_port

_times = itertools.count(1)


def stored(hashes, tokens, parent=None, **more):
    size = len(tokens) // max(1, len(hashes))
    event = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": list(tokens), "block_size": size}
    return {"type": "BlockStored", **event, "medium": "GPU", **more}


def removed(*hashes, **more):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU", **more}


class Publisher:
    """It binds, unless it is given an address to connect to. Its replay socket has vLLM's frames."""

    def __init__(self, host="127.0.0.1", port=None, replay_port=None, connect=None, topic=""):
        self.port, self.replay_port, self.topic = port or free_port(), replay_port or free_port(), topic
        self._context = zmq.Context()
        self._socket, self._router = self._context.socket(zmq.XPUB), self._context.socket(zmq.ROUTER)
        self._socket.set(zmq.XPUB_VERBOSE, 1)
        self._socket.connect(connect) if connect else self._socket.bind(f"tcp://{host}:{self.port}")
        self._router.bind(f"tcp://{host}:{self.replay_port}")
        self.log, self.number, self.topic_in_replays = [], 0, True

    def close(self):
        self._context.destroy(linger=0)

    def has_new_subscriber(self):
        return self._socket.poll(0) and self._socket.recv()[0] == 1

    async def subscribed(self):
        await eventually(self.has_new_subscriber, "a subscriber")

    def send(self, *frames):
        self._socket.send_multipart(frames)

    def publish(self, *events, rank=0, lost=False):
        frames = [self.topic.encode(), self.number.to_bytes(8), msgspec.msgpack.encode([next(_times), events, rank])]
        self.log.append(frames)
        self.number += 1
        if not lost:
            self.send(*frames)

    def restart(self):
        self.log, self.number = [], 0

    async def replay(self):
        """Answers the next request, and returns the number that it asked for."""
        await eventually(lambda: self._router.poll(0), "a request for a replay")
        client, _, start = self._router.recv_multipart()
        for frames in [*(frames for frames in self.log if frames[1] >= start), [b"", b"\xff" * 8, b""]]:
            self._router.send_multipart([client, b"", *frames[not self.topic_in_replays :]])
        return int.from_bytes(start)


class BlockCache:
    """Four bytes are a token. Prompts are stored in chunks, and each evicted block is an event, tails first."""

    def __init__(self, blocks, size=16, chunk=64):
        self._capacity, self._size, self._chunk, self._blocks = blocks, size, chunk, OrderedDict()

    def run(self, text, session_id=None):
        """Returns the cached tokens, and the events."""
        tokens, size, hashes = list(memoryview(text[: len(text) // 4 * 4]).cast("I")), self._size, [None]
        for start in range(0, len(tokens) - size + 1, size):
            hashes.append(hash((hashes[-1] or 0, *tokens[start : start + size])))
        hits = sum(1 for _ in itertools.takewhile(self._blocks.__contains__, hashes[1:]))
        for block in reversed(hashes[1:]):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        events = [removed(self._blocks.popitem(last=False)[0]) for _ in range(len(self._blocks) - self._capacity)]
        for at in range(hits, len(hashes) - 1, self._chunk):
            blocks = hashes[at + 1 : at + 1 + self._chunk]
            content = tokens[at * size : (at + len(blocks)) * size]
            events.append(stored(blocks, content, hashes[at], session_id=session_id))
        return hits * size, events


class Subscriber:
    """A Director with the precise index running. Its clock stands still until a test moves it."""

    def __init__(self, parameters, endpoints=None):
        self.time = 0.0
        plugins = [{"type": PrecisePrefixCacheProducer.type_name, "parameters": parameters}]
        self.config = json.dumps({"plugins": [*plugins, {"type": "prefix-cache-scorer"}]})
        endpoints = endpoints or [Endpoint(name="pod", pod="pod", host="127.0.0.1", port=8000)]
        self.director = make_director(self.config, endpoints, now=lambda: self.time)
        self._task = asyncio.create_task(self.index.run())

    @property
    def index(self):
        return self.director.context.require(PrecisePrefixCacheProducer)

    async def stop(self):
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task
        self.index._engines.close()

    def count(self, name, *labels):
        return counted(self.director, f"epp_kv_events_{name}_total", *labels)

    @contextlib.asynccontextmanager
    async def hearing(self, messages=1):
        """Ends once so many more messages have been applied."""
        expected = self.count("messages") + messages
        yield
        await eventually(lambda: self.count("messages") >= expected, "the messages")

    def cached(self, body, path="/v1/completions"):
        """The tokens predicted for each endpoint. A list of ids is a prompt."""
        body = body if isinstance(body, dict) else {"model": "m", "prompt": list(body)}
        match = self.index.match(make_request(body, path=path))
        return [match.cached_tokens(endpoint) for endpoint in self.director.pool.endpoints]
