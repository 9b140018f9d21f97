"""The plugins that read other clusters' load, from the metrics of those clusters' own pickers."""

from dataclasses import replace

from epp.api import plugin
from epp.api.endpoint import Endpoint, ServerMetrics
from epp.api.units import Duration
from epp.datalayer.scraping.engines import METRICS_PATH, EngineMapping
from epp.datalayer.scraping.page import Series
from epp.datalayer.scraping.params import HttpParams, Scheme, UrlPath
from epp.datalayer.scraping.ports import labelled_port
from epp.datalayer.sources.extractor import Spec
from epp.datalayer.sources.http import HttpSource

_KV_CACHE_METRIC = "llm_d_epp_average_kv_cache_utilization"
_QUEUE_METRIC = "llm_d_epp_average_queue_size"


class ClusterMetricsSource(HttpSource):
    """Scrapes each cluster's picker, where the labels `metricsAddress` and `metricsPort` say, or else its gateway.

    It takes the place of the default `metrics-data-source`.
    """

    type_name = "multicluster-metrics-data-source"

    class Params(HttpParams):
        scheme: Scheme = "https"
        insecure_skip_verify: bool = False
        """With https, accept any certificate."""
        path: UrlPath = METRICS_PATH
        interval: Duration = 0.0
        """0 leaves it to --refresh-metrics-interval."""

    params: Params

    def setup(self) -> None:
        self._extractor = self.context.require(ClusterMetricsExtractor)

    async def watch_endpoint(self, endpoint: Endpoint) -> None:
        params, poller, link = self.params, self.poller, self.link(endpoint)

        async def read() -> float:
            port = labelled_port(endpoint, "metricsPort") or params.port or endpoint.port
            page = await link.fetch(port, params.path, host=endpoint.labels.get("metricsAddress", ""))
            poller.pool.record_metrics(endpoint, self._extractor.read(page), poller.now())
            return params.interval or poller.settings.interval

        await poller.stagger(endpoint)
        await poller.repeat(read, link, ClusterMetricsSource.type_name, ClusterMetricsExtractor.type_name)


class ClusterMetricsExtractor(plugin.Plugin):
    """Reads a cluster's mean queue and KV-cache use.

    They are also the attributes `llm-d.ai/multicluster-queue-size` and `llm-d.ai/multicluster-kv-cache-utilization`.
    """

    type_name = "multicluster-metrics-extractor"

    class Params(plugin.Params):
        kv_cache_utilization_metric: Spec = _KV_CACHE_METRIC
        queue_size_metric: Spec = _QUEUE_METRIC

    params: Params

    def setup(self) -> None:
        usage = Series.parse(self.params.kv_cache_utilization_metric.strip() or _KV_CACHE_METRIC)
        queue = Series.parse(self.params.queue_size_metric.strip() or _QUEUE_METRIC)
        attributes = {"llm-d.ai/multicluster-queue-size": queue, "llm-d.ai/multicluster-kv-cache-utilization": usage}
        self._engine = EngineMapping(name="cluster", waiting=queue, kv_cache_usage=usage, extra=attributes)

    def read(self, page: bytes) -> ServerMetrics:
        return replace(self._engine.read(page), started_at=None)  # A picker's restart empties no cache.
