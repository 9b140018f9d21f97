"""The plugins that read GPU utilization from NVIDIA's DCGM exporter."""

from pydantic import Field

from epp.api.attributes import set_attribute
from epp.api.endpoint import Endpoint
from epp.api.plugin import Plugin
from epp.api.units import Duration
from epp.datalayer.scraping.errors import ScrapeError, Unreadable
from epp.datalayer.scraping.page import Finder, Series
from epp.datalayer.scraping.params import HttpParams, UrlPath
from epp.datalayer.sources.http import HttpSource

ATTRIBUTE = "GPUUtilization"

_PERCENT = Series(b"DCGM_FI_DEV_GPU_UTIL")
_FINDER = Finder([_PERCENT])


class DcgmSource(HttpSource):
    """Gives each endpoint the attribute `GPUUtilization`: that of its pod's busiest GPU, from 0 to 1."""

    type_name = "dcgm-data-source"

    class Params(HttpParams):
        port: int = Field(default=9400, ge=0, le=65535)
        """0 is the endpoint's own port."""
        path: UrlPath = "/metrics"
        use_node_address: bool = False
        """Read the exporter on the pod's node, as a DaemonSet runs it, and not one in the pod."""
        interval: Duration = 1.0
        """0 leaves it to --refresh-metrics-interval."""

    params: Params

    async def watch_endpoint(self, endpoint: Endpoint) -> None:
        params, poller, link = self.params, self.poller, self.link(endpoint)
        interval = params.interval or poller.settings.interval

        async def read() -> float:
            if params.use_node_address and not endpoint.node_host:
                raise ScrapeError("useNodeAddress needs pods from Kubernetes, which says where their nodes are")
            host = endpoint.node_host if params.use_node_address else ""
            page = await link.fetch(params.port or endpoint.port, params.path, host=host)
            until = poller.now() + interval + poller.settings.staleness
            set_attribute(endpoint, ATTRIBUTE, _utilization(page, endpoint.pod), until=until)
            return interval

        await poller.stagger(endpoint)
        await poller.repeat(read, link, DcgmSource.type_name, DcgmExtractor.type_name)


class DcgmExtractor(Plugin):
    """Stands for what `dcgm-data-source` reads, and adds that source if the config lacks it."""

    type_name = "dcgm-extractor"

    def setup(self) -> None:
        self.context.require(DcgmSource)


def _utilization(page: bytes, pod: str) -> float:
    """A node's exporter labels each GPU with its pod. One inside the pod has no such label."""
    percents = [
        each.value for each in _PERCENT.matching(_FINDER.find(page)) if not pod or each.label("pod", pod) == pod
    ]
    if not percents:
        raise Unreadable("the page has no DCGM_FI_DEV_GPU_UTIL for this pod")
    return max(percents) / 100
