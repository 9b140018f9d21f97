"""Sends an image or a clip to a pod whose encoder has seen it."""

from collections import OrderedDict
from collections.abc import Sequence

from pydantic import Field

import epp
from epp.experimental import Bookkeeper, Placement, PoolObserver
from epp.plugins.parsers.prompts import MEDIA_PARTS

_MB_PER_ITEM = 2
_DEFAULT_MB = 4096
_OWN_LABELS = ("plugin_type", "plugin_name")


class MediaCacheProducer(Bookkeeper, PoolObserver):
    """Remembers the media that each pod was last sent, by a digest of each item's data or URL."""

    type_name = "mm-embeddings-cache-producer"

    class Params(epp.Params):
        cache_size_in_mb_per_server: int = Field(_DEFAULT_MB, alias="cacheSizeInMBPerServer")
        """A pod's encoder cache, in which each item is taken to fill 2 MB. 0 means the default."""

    params: Params

    def setup(self) -> None:
        size = self.params.cache_size_in_mb_per_server
        self._capacity = max(1, (size if size > 0 else _DEFAULT_MB) // _MB_PER_ITEM)
        self._caches = self.context.keep((self.name, "media"), _new_caches)
        self._items = epp.Slot[dict[str, str]]()
        """A placed request's media, since a fallback comes after its body has gone."""
        metrics = self.context.metrics
        self._queries = metrics.counter(
            "llm_d_epp_encoder_cache_queries_total", "Media items looked up.", (*_OWN_LABELS, "modality")
        )
        self._hits = metrics.counter(
            "llm_d_epp_encoder_cache_hits_total", "Media items that a pod held.", (*_OWN_LABELS, "pod", "modality")
        )
        self._ratios = metrics.histogram(
            "llm_d_epp_encoder_cache_hit_ratio",
            "The share of a request's media that a pod held, for each pod.",
            [tenths / 10 for tenths in range(11)],
            _OWN_LABELS,
        )

    def held_shares(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        """The share of the request's distinct media items that each endpoint holds."""
        if not (items := _items_of(request)):
            return [0.0] * len(endpoints)
        return [len(items.keys() & self._caches[endpoint].keys()) / len(items) for endpoint in endpoints]

    def on_placed(self, request: epp.Request, placement: Placement) -> None:
        if not request.has_media:
            return
        if (items := self._items.get(request)) is None:
            items = self._items[request] = _items_of(request)
            self._count(items)
        cache = self._caches[placement.endpoint]
        for digest in items:
            cache[digest] = None
            cache.move_to_end(digest)
        while len(cache) > self._capacity:
            cache.popitem(last=False)

    def on_endpoint_removed(self, endpoint: epp.Endpoint) -> None:
        for labels in [labels for labels in self._hits.series if labels[2] == _pod_label(endpoint)]:
            del self._hits.series[labels]

    def on_cache_emptied(self, endpoint: epp.Endpoint) -> None:
        self._caches.pop(endpoint)

    def _count(self, items: dict[str, str]) -> None:
        own = (self.type_name, self.name)
        for kind in items.values():
            self._queries[(*own, kind)].add()
        for endpoint in self.context.endpoints if items else ():
            held = items.keys() & self._caches[endpoint].keys()
            self._ratios[own].observe(len(held) / len(items))
            for digest in held:
                self._hits[(*own, _pod_label(endpoint), items[digest])].add()


class MediaCacheScorer(epp.Scorer):
    """The share of the request's distinct images, videos and clips that a pod was sent lately; 0 with no media."""

    type_name = "mm-embeddings-cache-scorer"

    class Params(epp.Params):
        producer_name: str | None = None
        """The `mm-embeddings-cache-producer` to use. One is added if the config has none."""

    params: Params

    def setup(self) -> None:
        self._producer = self.context.require(MediaCacheProducer, self.params.producer_name)

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        return self._producer.held_shares(request, endpoints)


def _new_caches() -> epp.Slot[OrderedDict[str, None]]:
    """Each endpoint's digests, least recently used first."""
    return epp.Slot(lambda _: OrderedDict())


def _items_of(request: epp.Request) -> dict[str, str]:
    """Each distinct item's kind, by its digest."""
    return {part.digest: part.kind for part in MEDIA_PARTS.get(request) or () if part.digest}


def _pod_label(endpoint: epp.Endpoint) -> str:
    return f"{endpoint.namespace}/{endpoint.name}"
