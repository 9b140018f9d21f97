"""Tells a request that the picker has routed already from one that only claims so.

Envoy AI Gateway adds the picker's filter once for each hostname, match and listener, so a request may come by several
times. The first pass leaves a signed mark in a header, and later passes let a request with a genuine mark through.
"""

import hmac
import itertools
import secrets
import time
from collections.abc import Mapping
from hashlib import blake2s

from epp.requestcontrol.headers import ROUTING

MARK = "x-epp-routed"
PEER_MARK_SECONDS = 5
"""How long another replica's mark counts. The passes follow at once, so this only allows for clocks that differ."""

_SIGNED_HEADERS = sorted(ROUTING)


class Marks:
    """Our own mark counts until its response begins, which is the first moment at which a client could see it."""

    def __init__(self, shared_key: str = "") -> None:
        key = blake2s(shared_key.encode()).digest() if shared_key else secrets.token_bytes(32)
        self._keyed = blake2s(key=key, digest_size=16)
        self._replica = secrets.token_hex(4)
        self._serials = itertools.count()
        self._current: set[str] = set()

    def issue(self, headers: Mapping[str, str]) -> str:
        """A mark for a request whose `headers` name its destination."""
        claim = f"{self._replica}.{next(self._serials):x}.{int(time.time())}"
        mark = f"{claim}.{self._signature(claim, headers)}"
        self._current.add(mark)
        return mark

    def revoke(self, mark: str) -> None:
        self._current.discard(mark)

    def is_genuine(self, headers: Mapping[str, str]) -> bool:
        mark = headers[MARK]
        claim, _, signature = mark.rpartition(".")
        if not hmac.compare_digest(signature.encode(), self._signature(claim, headers).encode()):
            return False
        replica, _, issued_at = claim.split(".")
        if replica == self._replica:
            return mark in self._current
        return abs(time.time() - int(issued_at)) <= PEER_MARK_SECONDS

    def _signature(self, claim: str, headers: Mapping[str, str]) -> str:
        signed = "\n".join([claim, *[headers.get(name, "") for name in _SIGNED_HEADERS]])
        signature = self._keyed.copy()
        signature.update(signed.encode(errors="replace"))
        return signature.hexdigest()
