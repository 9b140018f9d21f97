"""Stands in for the state store between simulated replicas."""

import asyncio
from collections.abc import Callable, Sequence

from epp.datalayer.peers import messages
from epp.datalayer.peers.load import PeerLoad
from epp.requestcontrol.director import Director

_DELAY_SECONDS = 0.01


class SharedState:
    """Tells each replica what the others have booked and learned. `catch_up` is called before any of them changes."""

    def __init__(self, directors: Sequence[Director], catch_up: Callable[[], None]) -> None:
        self._directors, self._catch_up = directors, catch_up
        self._loads = [PeerLoad(director.pool) for director in directors]
        self._loop = asyncio.get_running_loop()
        self._due = False
        for director in directors:
            for plugin in director.plugins.shared:
                plugin.sharing = True

    def wake(self) -> None:
        """A replica has something to tell."""
        if not self._due:
            self._due = True
            self._loop.call_later(_DELAY_SECONDS, self._exchange)

    def _exchange(self) -> None:
        self._catch_up()
        self._due, now = False, self._loop.time()
        for sender, sent_load in zip(self._directors, self._loads, strict=True):
            name, counts = str(id(sender)), sent_load.own()
            news = [messages.encode(messages.Updates(name, plugin.take_updates())) for plugin in sender.plugins.shared]
            for receiver, load in zip(self._directors, self._loads, strict=True):
                if receiver is not sender:
                    load.record(name, counts, now)
                    for plugin, message in zip(receiver.plugins.shared, news, strict=True):
                        if updates := messages.decode_updates(message).updates:
                            plugin.apply_updates(updates, receiver.pool.by_address)
        for load in self._loads:
            load.settle(now)
