"""Puts model lists on endpoints. Two sources can read one, so each list remembers the source that it came from."""

from collections.abc import Awaitable, Collection

from epp.api.endpoint import Endpoint
from epp.api.slot import Slot
from epp.datalayer.scraping.catalog import Catalog
from epp.state.pool import Pool

FAILURES_TO_FORGET = 3

_SOURCE: Slot[str] = Slot()


class ModelList:
    """One source's list of one endpoint's models."""

    def __init__(self, pool: Pool, endpoint: Endpoint, source: str) -> None:
        self._pool, self._endpoint, self._source = pool, endpoint, source
        self._failures = 0

    @property
    def keeps_failing(self) -> bool:
        return self._failures >= FAILURES_TO_FORGET

    @property
    def listed_by_another(self) -> bool:
        return _SOURCE.get(self._endpoint) not in (None, self._source)

    async def update(self, reading: Awaitable[Catalog], *, unless_listed: bool = False) -> Catalog:
        """Publishes what `reading` returns, or withdraws the list if that keeps failing."""
        before = self._endpoint.models
        try:
            found = await reading
        except Exception:
            self._failures += 1
            if self.keeps_failing:
                self.withdraw()
            raise
        self._failures = 0
        if _SOURCE.get(self._endpoint) == self._source and self._endpoint.models is not before:
            return found  # A load or an unload was reported meanwhile, and this reading may be from before it.
        if not (unless_listed and self.listed_by_another):
            _SOURCE[self._endpoint] = self._source
            self._pool.report_models(self._endpoint, found.ready, found.loading)
        return found

    def withdraw(self) -> None:
        if _SOURCE.get(self._endpoint) == self._source:
            _SOURCE.pop(self._endpoint)
            self._pool.report_models(self._endpoint, None, frozenset())


def withdraw_all_but(pool: Pool, sources: Collection[str]) -> None:
    """Withdraws the lists that an earlier config's source read, and that none of `sources` will renew."""
    for endpoint in pool.endpoints:
        if (source := _SOURCE.get(endpoint)) and source not in sources:
            ModelList(pool, endpoint, source).withdraw()
