"""Adds other replicas' requests to each endpoint's in-flight count."""

from collections import Counter
from collections.abc import Mapping

from epp.api.endpoint import Endpoint
from epp.state.pool import Pool

EXPIRY_SECONDS = 3.0
MAX_PEERS = 256


class PeerLoad:
    """Reports are absolute, so a lost or repeated one leaves no lasting error. Only our own clock is used."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.reports: dict[str, tuple[float, Mapping[str, int]]] = {}
        self._settled: dict[Endpoint, int] = {}

    def own(self) -> dict[str, int]:
        return {e.address: count for e in self._pool.endpoints if (count := e.in_flight - e.in_flight_of_peers) > 0}

    def record(self, peer: str, counts: Mapping[str, int], now: float) -> None:
        if peer in self.reports or len(self.reports) < MAX_PEERS:
            members = self._pool.by_address
            self.reports[peer] = (now, {address: count for address, count in counts.items() if address in members})

    def settle(self, now: float) -> None:
        """Forgets silent peers, and brings the endpoints in line with the reports of the rest."""
        self.reports = {peer: report for peer, report in self.reports.items() if now - report[0] < EXPIRY_SECONDS}
        totals: Counter[str] = Counter()
        for _, counts in self.reports.values():
            totals.update(counts)
        members = self._pool.by_address
        wanted = {members[address]: count for address, count in totals.items() if address in members}
        if wanted != self._settled:
            for endpoint in wanted.keys() | self._settled.keys():
                endpoint.in_flight += wanted.get(endpoint, 0) - endpoint.in_flight_of_peers
                endpoint.in_flight_of_peers = wanted.get(endpoint, 0)
            self._settled = wanted
            self._pool.changed()
