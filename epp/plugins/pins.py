"""Remembers which endpoint a client-chosen key belongs to, within a time and a size."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import xxhash

import epp
from epp.plugins.peer_requests import Unsent

MAX_PINS = 200_000
_NOTE = b"note"
"""In place of a digest, it marks the note of the next update. A replica that knows no notes finds no such pin."""


class Pins:
    """Keys are stored as digests, so a long one costs no more, and none is sent to other replicas."""

    def __init__(self, now: Callable[[], float], lifetime: float) -> None:
        self._now = now
        self._lifetime = lifetime
        self._pins: OrderedDict[bytes, tuple[epp.Endpoint, float, str]] = OrderedDict()
        self._unsent: Unsent[tuple[bytes, str]] = Unsent()
        self._news = asyncio.Event()

    def get(self, key: str) -> epp.Endpoint | None:
        pin = self._pins.get(_digest(key))
        return pin[0] if pin is not None and pin[1] > self._now() else None

    def note(self, key: str) -> str:
        """What was pinned along with the endpoint."""
        pin = self._pins.get(_digest(key))
        return pin[2] if pin is not None and pin[1] > self._now() else ""

    def narrow(self, key: str, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        """The pinned endpoint alone, if it is among them."""
        if (pinned := self.get(key)) is None:
            return endpoints
        # By address: a pod that failed one readiness probe comes back as a new Endpoint, with its state intact.
        return [endpoint for endpoint in endpoints if endpoint.address == pinned.address] or endpoints

    async def wait_for(self, key: str, seconds: float) -> None:
        """Waits for another replica's word of a key. None may come: that is the client's mistake."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.get(key) is None:
                    await self._news.wait()

    def set(self, key: str, endpoint: epp.Endpoint | None, *, share: bool, note: str = "") -> None:
        """None removes the pin."""
        digest = _digest(key)
        self._store(digest, endpoint, note)
        if share:
            noted = [(_NOTE, note)] if note else []
            self._unsent.add(*noted, (digest, endpoint.address if endpoint else ""))

    def take_updates(self) -> list[Any]:
        return self._unsent.take()

    def apply_updates(self, updates: list[Any], endpoints: Mapping[str, epp.Endpoint]) -> None:
        note = ""
        for digest, text in updates:
            if digest != _NOTE:
                self._store(digest, endpoints.get(text), note)
            note = text if digest == _NOTE else ""
        self._news.set()
        self._news.clear()

    def _store(self, digest: bytes, endpoint: epp.Endpoint | None, note: str) -> None:
        pins, now = self._pins, self._now()
        pins.pop(digest, None)
        if endpoint is not None:
            pins[digest] = (endpoint, now + self._lifetime, note)
        while pins and (len(pins) > MAX_PINS or next(iter(pins.values()))[1] <= now):
            pins.popitem(last=False)


def _digest(key: str) -> bytes:
    return xxhash.xxh3_128_digest(key.encode(errors="replace"))
