"""Keeps active replicas in step. Requests never wait for it, and without the store each replica carries on alone.

A pool has one stream of in-flight counts, and one for each plugin that shares. Every replica writes to and reads all.
"""

import asyncio
import logging
import math
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence

from epp.api.context import Context
from epp.api.diagnostics import SparseLog, describe_error, drop_frames
from epp.api.experimental_roles import Shared
from epp.datalayer.peers import messages
from epp.datalayer.peers.load import PeerLoad
from epp.datalayer.peers.store import Entry, Store
from epp.datalayer.peers.topic import Topic
from epp.state.pool import Pool

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
RETRY_SECONDS = 1.0
_GAP_SECONDS = 0.01
"""News goes out at once, but no more often than this, so a busy replica sends in batches."""
_COUNTS_KEPT = 100


class Sharing:
    def __init__(self, url: str, pool: Pool, plugins: Sequence[Shared], context: Context) -> None:
        self._store = Store(url)
        self._pool = pool
        self._now = context.now
        self._name = secrets.token_hex(8)
        self._load = PeerLoad(pool)
        self._topics: dict[str, Topic] = {}
        self._counts_key = ""
        self._log = SparseLog(log)
        self._news = asyncio.Event()
        self._working: dict[str, bool] = {}
        self._sent_counts: dict[str, int] | None = None
        self._counts_sent_at = -math.inf

        self.use(plugins)
        pool.on_change.append(self.wake)
        metrics = context.metrics
        metrics.gauge("epp_state_store_up", "1 while the state store can be used.", lambda: [((), self.connected)])
        metrics.gauge("epp_peers", "Other replicas heard from lately.", lambda: [((), len(self._load.reports))])
        self._dropped = metrics.counter(
            "epp_peer_messages_dropped_total", "Messages that could not be sent or understood.", ("direction",)
        )

    @property
    def connected(self) -> bool:
        return bool(self._working.get("read") and self._working.get("write"))

    def use(self, plugins: Sequence[Shared]) -> None:
        """Shares these plugins' state from now on. One with a known name goes on where its predecessor was."""
        self._collect()
        self._plugins = plugins
        for plugin in plugins:
            plugin.sharing = True
        if self._counts_key:
            self._name_streams()

    def wake(self) -> None:
        """There may be something to tell."""
        self._news.set()

    async def run(self) -> None:
        # History names endpoints, so it means nothing until the pool is known.
        while not self._pool.ready:
            self._news.clear()
            await self._news.wait()
        if not self._counts_key:
            self._name_streams()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_trying("read", self._listen))
                tasks.create_task(self._keep_trying("write", self._publish))
                tasks.create_task(self._beat())
        finally:
            await self._store.close()

    def _name_streams(self) -> None:
        pool = self._pool
        self._counts_key = messages.key(pool.namespace, pool.name, "in-flight")
        known, self._topics = self._topics, {}
        for plugin in self._plugins:
            key = messages.key(pool.namespace, pool.name, f"plugin:{plugin.name}")
            topic = self._topics[key] = known.get(key) or Topic(plugin, key)
            topic.plugin = plugin

    async def _beat(self) -> None:
        """Runs on while the store is away or hangs, when peers' counts must expire too."""
        while True:
            self._load.settle(self._now())
            self.wake()
            await asyncio.sleep(HEARTBEAT_SECONDS / 4)

    async def _keep_trying(self, direction: str, job: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await job()
            except Exception as error:
                if self._working.get(direction, True):
                    facts = {"store": self._store.address, "error": self._store.describe(error)}
                    log.warning(f"cannot {direction} shared state; routing alone until the store is back", extra=facts)
                self._working[direction] = False
                drop_frames(error)
            await asyncio.sleep(RETRY_SECONDS)

    def _worked(self, direction: str) -> None:
        if not self._working.get(direction):
            self._working[direction] = True
            if self.connected:
                log.info("sharing state with other replicas", extra={"store": self._store.address})

    async def _publish(self) -> None:
        while True:
            self._news.clear()
            topics = self._collect()
            batches: list[tuple[str, Iterable[bytes], int]] = [(t.key, t.outbox, t.keep) for t in topics]
            counts, now = self._load.own(), self._now()
            if counts != self._sent_counts or now - self._counts_sent_at >= HEARTBEAT_SECONDS:
                batches.append((self._counts_key, [messages.encode(messages.Counts(self._name, counts))], _COUNTS_KEPT))
                self._sent_counts, self._counts_sent_at = counts, now
            if batches:
                await self._store.append(batches)
                self._worked("write")
                for topic in topics:
                    topic.sent()
                await asyncio.sleep(_GAP_SECONDS)
            await self._news.wait()

    def _collect(self) -> list[Topic]:
        for topic in self._topics.values():
            try:
                self._dropped["out",].add(topic.collect(self._name))
            except Exception as error:
                self._drop("out", topic.key, error)
            if not topic.plugin.replays and not self._working.get("write", True):
                topic.sent()  # It would arrive as if it had all just happened.
        return [topic for topic in self._topics.values() if topic.outbox]

    async def _listen(self) -> None:
        counts_cursor = await self._store.last_id(self._counts_key)  # Old counts may be those of the dead.
        for topic in self._topics.values():
            topic.resume(await self._store.last_id(topic.key))
        while True:
            cursors = {self._counts_key: counts_cursor}
            for topic in self._topics.values():
                # Only a plugin that a reload has added has no cursor yet.
                cursors[topic.key] = topic.cursor or topic.resume(await self._store.last_id(topic.key))
            entries = await self._store.read(cursors, wait=self._working.get("read", False))
            self._worked("read")
            for entry in entries:
                if entry.key == self._counts_key:
                    counts_cursor = entry.id
                    self._receive(entry, self._take_counts)
                elif entry.key in self._topics:  # Or else a reload has just removed its plugin.
                    self._topics[entry.key].cursor = entry.id
                    self._receive(entry, self._take_updates)
                    await asyncio.sleep(0)  # Requests go first, even during a long history.
            self._load.settle(self._now())

    def _receive(self, entry: Entry, take: Callable[[Entry], None]) -> None:
        try:
            if len(entry.message) > messages.MAX_BYTES:
                raise OverflowError
            take(entry)
        except Exception as error:
            self._drop("in", entry.key, error)

    def _take_counts(self, entry: Entry) -> None:
        message = messages.decode_counts(entry.message)
        if message.sender != self._name:
            if message.sender not in self._load.reports:
                self._sent_counts = None  # A newcomer should not have to wait for our heartbeat.
                self.wake()
            self._load.record(message.sender, message.in_flight, self._now())

    def _take_updates(self, entry: Entry) -> None:
        topic = self._topics[entry.key]
        topic.saw(len(entry.message))
        message = messages.decode_updates(entry.message)
        if message.sender != self._name:
            topic.plugin.apply_updates(message.updates, self._pool.by_address)

    def _drop(self, direction: str, key: str, error: Exception) -> None:
        dropped = self._dropped[direction,]
        dropped.add()
        facts = {"direction": direction, "stream": key, "dropped": int(dropped.value), **describe_error(error)}
        self._log.log(logging.WARNING, "dropped a message between replicas", direction, **facts)
