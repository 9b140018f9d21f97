"""Keeps the replicas' ledgers alike: each tells the others what it books and releases."""

import secrets
from collections.abc import Mapping
from itertools import count
from typing import Annotated, Any

import msgspec

import epp
from epp.plugins.peer_requests import PeerRequests, Unsent
from epp.plugins.policy.fleet import Fleet
from epp.plugins.policy.ledger import Booking, Ledger

_MOST_TOKENS = 1 << 32
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=_MOST_TOKENS)]


class _Booked(msgspec.Struct, array_like=True, tag="booked"):
    address: str
    key: int
    prefill_tokens: _Tokens
    prompt_tokens: _Tokens
    context_tokens: _Tokens
    kv_tokens: _Tokens
    token_limit: Annotated[float, msgspec.Meta(gt=0)]


class _Released(msgspec.Struct, array_like=True, tag="released"):
    address: str
    key: int


class PeerBookings:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._unsent: Unsent[tuple[Booking, bool]] = Unsent()
        """Each with whether it was released. They are read when sent, by when admission has set their limits."""
        self._keys = count(secrets.randbits(62))
        self._running: PeerRequests[Booking] = PeerRequests()

    def tell(self, booking: Booking, released: bool) -> None:
        booking.key = booking.key or next(self._keys)
        self._unsent.add((booking, released))

    def take_updates(self) -> list[Any]:
        return [_update(*each) for each in self._unsent.take()]

    def apply_updates(self, updates: list[Any], endpoints: Mapping[str, epp.Endpoint], now: float) -> set[Ledger]:
        """Returns the ledgers that changed."""
        changed = set()
        for news in msgspec.convert(updates, list[_Booked | _Released]):
            if (endpoint := endpoints.get(news.address)) is None:
                continue
            changed.add(ledger := self._fleet.ledgers[endpoint])
            if isinstance(news, _Booked):
                booking = ledger.book(now, news.prefill_tokens, news.prompt_tokens, news.context_tokens, news.kv_tokens)
                ledger.limit(booking, news.token_limit)
                if news.context_tokens:  # Or else it is a prefill pod, where nothing decodes.
                    self._fleet.traffic.saw_stall(booking.stall_seconds / len(endpoints), now)
                for unheard_of in self._running.add(endpoint, news.key, booking):
                    ledger.release(unheard_of, now)
            elif (ended := self._running.pop(endpoint, news.key)) is not None:
                ledger.release(ended, now)
        return changed

    def give_up(self, now: float) -> None:
        """Releases the bookings whose end was never told."""
        for booking in self._running.give_up(now):
            booking.ledger.release(booking, now)


def _update(booking: Booking, released: bool) -> _Booked | _Released:
    address = booking.ledger.endpoint.address
    if released:
        return _Released(address, booking.key)
    # A client can ask for any number of choices, and one update out of range would cost the whole message.
    context, kv = min(booking.context_tokens, _MOST_TOKENS), min(booking.kv_tokens, _MOST_TOKENS)
    tokens = booking.prefill_tokens, booking.prompt_tokens, context, kv
    return _Booked(address, booking.key, *tokens, booking.token_limit)
