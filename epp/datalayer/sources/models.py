"""The plugins that ask for OpenAI model lists. vLLM's, and the OIP servers' own, are read without them."""

from pydantic import Field

from epp.api.endpoint import Endpoint
from epp.api.plugin import Plugin
from epp.api.units import Duration
from epp.datalayer.scraping.catalog import read_openai
from epp.datalayer.scraping.model_lists import ModelList
from epp.datalayer.scraping.params import HttpParams, UrlPath
from epp.datalayer.scraping.ports import HTTP_PORT_LABEL, labelled_port
from epp.datalayer.sources.http import HttpSource


class ModelsSource(HttpSource):
    """Reads each endpoint's OpenAI model list, so that a request goes to the pods that list its model or adapter."""

    type_name = "models-data-source"

    class Params(HttpParams):
        path: UrlPath = "/v1/models"
        interval: Duration = Field(default=5.0, gt=0)

    params: Params

    async def watch_endpoint(self, endpoint: Endpoint) -> None:
        link, models = self.link(endpoint), ModelList(self.poller.pool, endpoint, ModelsSource.type_name)

        async def read() -> float:
            if not models.listed_by_another:  # An engine's own list says more.
                port = self.params.port or labelled_port(endpoint, HTTP_PORT_LABEL) or endpoint.port
                await models.update(read_openai(link, port, self.params.path), unless_listed=True)
            return self.params.interval

        await self.poller.stagger(endpoint)
        await self.poller.repeat(read, link, ModelsSource.type_name, ModelsExtractor.type_name)


class ModelsExtractor(Plugin):
    """Takes the names from the list that `models-data-source` reads, and adds that source if the config lacks it."""

    type_name = "models-data-extractor"

    def setup(self) -> None:
        self.context.require(ModelsSource)
