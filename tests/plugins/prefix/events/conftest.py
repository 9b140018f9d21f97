import contextlib

import pytest

from epp.plugins.prefix.events import producer
from tests.harness.kv_events import Publisher, Subscriber


class Rig:
    def __init__(self, exits):
        self._exits = exits

    def publisher(self, **settings):
        return self._exits.enter_context(contextlib.closing(Publisher(**settings)))

    def subscriber(self, parameters, endpoints=None):
        self._exits.push_async_callback((subscriber := Subscriber(parameters, endpoints)).stop)
        return subscriber

    async def subscribe(self, publisher, keys="tokens", replay=False, **parameters):
        ports = {"socketPort": publisher.port, "replaySocketPort": publisher.replay_port if replay else 0}
        subscriber = self.subscriber({"keys": keys, "kvEventsConfig": {"podDiscoveryConfig": ports}, **parameters})
        await publisher.subscribed()
        return subscriber

    async def pair(self, **parameters):
        """A publisher, a subscriber, and a function that sends events from one to the other."""
        subscriber = await self.subscribe(publisher := self.publisher(), **parameters)

        async def tell(*events):
            async with subscriber.hearing():
                publisher.publish(*events)

        return publisher, subscriber, tell


@pytest.fixture
async def rig(monkeypatch):
    monkeypatch.setattr(producer, "DRAIN_SECONDS", 0.002)
    monkeypatch.setattr(producer, "_LOTS_A_PAUSE", 10_000)  # So a message that is counted has had all its effects.
    monkeypatch.setenv("EPP_TAG_SECRET", "shared")
    async with contextlib.AsyncExitStack() as exits:
        yield Rig(exits)
