"""The base of the built-in sources that read over HTTP."""

from epp.api.endpoint import Endpoint
from epp.api.sources import DataSource
from epp.datalayer.scraping.client import Access, Link
from epp.datalayer.scraping.params import HttpParams
from epp.datalayer.scraping.polling import Poller


class HttpSource(DataSource):
    params: HttpParams

    def connect(self, poller: Poller) -> None:
        """Loads certificates, which `setup` may not. The scraper calls it before it watches any endpoint."""
        self.poller = poller
        self._access = Access(self.params)

    def link(self, endpoint: Endpoint) -> Link:
        poller = self.poller
        return Link(endpoint, poller.session, self._access, self.context.limits.metrics_page_bytes, poller.proxy)
