"""Keeps the replicas' mirrors alike: each tells the others when a prompt is placed, accepted and released.

An update is an address with either a prompt's digests, which places it, or with news of that prompt. Releases that
know only the first form pass over the second.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
import xxhash

import epp
from epp.plugins.peer_requests import PeerRequests, Unsent
from epp.plugins.prefix.mirror import Mirrors
from epp.plugins.prefix.tree import DIGEST_BYTES, Cache, Lease


class _Accepted(msgspec.Struct, array_like=True, tag="accepted"):
    key: int


class _Released(msgspec.Struct, array_like=True, tag="released"):
    key: int
    served: bool
    answer_blocks: Annotated[float, msgspec.Meta(ge=0, le=1e9)]


_Update = tuple[str, bytes | _Accepted | _Released]


class _Leases(NamedTuple):
    on_endpoint: Lease[epp.Endpoint]
    in_history: Lease[None] | None


class PeerPrompts:
    def __init__(self, mirrors: Mirrors) -> None:
        self._mirrors = mirrors
        self._unsent: Unsent[_Update] = Unsent()
        self._running: PeerRequests[_Leases] = PeerRequests()

    def placed(self, endpoint: epp.Endpoint, digests: bytes) -> None:
        self._tell(endpoint, digests)

    def accepted(self, endpoint: epp.Endpoint, digests: bytes) -> None:
        self._tell(endpoint, _Accepted(_key(digests)))

    def released(self, endpoint: epp.Endpoint, digests: bytes, served: bool, answer_blocks: float) -> None:
        self._tell(endpoint, _Released(_key(digests), served, answer_blocks))

    def take_updates(self) -> list[Any]:
        return self._unsent.take()

    def apply_updates(
        self,
        updates: list[Any],
        endpoints: Mapping[str, epp.Endpoint],
        cache_of: Callable[[epp.Endpoint], Cache[epp.Endpoint]],
        now: float,
    ) -> None:
        mirrors, running = self._mirrors, self._running
        for address, news in msgspec.convert(updates, list[_Update], builtin_types=[bytes]):
            if (endpoint := endpoints.get(address)) is None:
                continue
            match news:
                case bytes() if len(news) % DIGEST_BYTES == 0:
                    placed = _Leases(mirrors.place(news, cache_of(endpoint), now), mirrors.remember(news))
                    for unheard_of in running.add(endpoint, _key(news), placed):
                        self._release(unheard_of, now)
                case _Accepted(key) if leases := running.get(endpoint, key):
                    mirrors.tree.accept(leases.on_endpoint, now)
                case _Released(key, served, answer_blocks) if leases := running.pop(endpoint, key):
                    self._release(leases, now, served, answer_blocks)

    def give_up(self, now: float) -> None:
        """Releases the prompts whose end was never told."""
        for leases in self._running.give_up(now):
            self._release(leases, now)

    def _release(self, leases: _Leases, now: float, served: bool = True, answer_blocks: float = 0) -> None:
        self._mirrors.tree.release(leases.on_endpoint, now, served, answer_blocks)
        if leases.in_history:
            self._mirrors.release_from_history(leases.in_history, now, served)

    def _tell(self, endpoint: epp.Endpoint, news: bytes | _Accepted | _Released) -> None:
        self._unsent.add((endpoint.address, news))


_key = xxhash.xxh3_64_intdigest
