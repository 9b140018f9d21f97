"""Keeps a request's prefill pod near its decode pod, since the KV cache travels between them."""

from collections.abc import Sequence
from typing import Literal

import epp

Level = Literal["host", "rack", "zone", "region"]
_SCORES: dict[Level, float] = {"host": 1.0, "rack": 0.2, "zone": 0.05, "region": 0.02}


class TopologyExtractor(epp.Plugin):
    """Names the pod labels that say where a pod is. Labels of its node are not read."""

    type_name = "topology-extractor"

    class Params(epp.Params):
        hostname: str = "kubernetes.io/hostname"
        """A pod without this label is placed by its `spec.hostname`."""
        rack: str = "topology.kubernetes.io/rack"
        """The label for its rack."""
        zone: str = "topology.kubernetes.io/zone"
        """The label for its zone."""
        region: str = "topology.kubernetes.io/region"
        """The label for its region."""

    params: Params

    def closeness(self, peer: epp.Endpoint, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        """For each endpoint, the score of the tightest level that it shares with `peer`, or 0."""
        peers = self._places(peer)

        def tightest(endpoint: epp.Endpoint) -> float:
            levels = zip(peers, self._places(endpoint), _SCORES.values(), strict=True)
            return next((score for theirs, ours, score in levels if ours and ours == theirs), 0.0)

        return list(map(tightest, endpoints))

    def _places(self, endpoint: epp.Endpoint) -> tuple[str | None, ...]:
        label, names = endpoint.labels.get, self.params
        return label(names.hostname) or endpoint.hostname, label(names.rack), label(names.zone), label(names.region)


class _NearThePeer(epp.Plugin):
    class Params(epp.Params):
        topology_producer_name: str | None = None
        """The `topology-extractor` to use. One is added if the config has none."""

    params: Params

    def setup(self) -> None:
        self._topology = self.context.require(TopologyExtractor, self.params.topology_producer_name)

    def _closeness(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        """The peer is the pick of the first profile that ran, which is decode unless the handler says otherwise."""
        picks = next(iter(request.picks.values()), None)
        return self._topology.closeness(picks[0], endpoints) if picks else [0.0] * len(endpoints)


class TopologyAffinityScorer(_NearThePeer, epp.Scorer):
    """By the tightest level shared with the decode pick: host 1, rack 0.2, zone 0.05, region 0.02, else 0."""

    type_name = "topology-affinity-scorer"

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        return self._closeness(request, endpoints)


class TopologyAffinityFilter(_NearThePeer, epp.Filter):
    """Keeps the pods that are near enough to the decode pick, or all of them if none is."""

    type_name = "topology-affinity-filter"

    class Params(_NearThePeer.Params):
        min_affinity: Level = "host"
        """The loosest level that counts as near."""

    params: Params

    def filter(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        least, closeness = _SCORES[self.params.min_affinity], self._closeness(request, endpoints)
        return [endpoint for endpoint, score in zip(endpoints, closeness, strict=True) if score >= least] or endpoints
