"""Roles for plugins that bring in facts about endpoints, or that depend on how fresh those facts are."""

import math
from abc import abstractmethod

from epp.api.endpoint import Endpoint
from epp.api.plugin import Plugin


class DataSource(Plugin):
    """Reads something about each endpoint, off the request path. Keep what it reads in a `Slot` on the endpoint."""

    @abstractmethod
    async def watch_endpoint(self, endpoint: Endpoint) -> None:
        """Starts when the endpoint joins the pool, and is cancelled when it leaves or the config is replaced.

        If it raises, it starts again after a wait that doubles up to 30 s. If it returns, it is done with the endpoint.
        """


class ReadsMetrics:
    """A mix-in for plugins that misjudge an endpoint whose metrics are a little old. Set its values in `setup`.

    A quiet endpoint is scraped less often, within the limits that these set.
    """

    stale_after: float = math.inf
    """The age, in seconds, past which the plugin ignores an endpoint's metrics."""
    full_at_queue: float = math.inf
    """The shortest queue at which the plugin takes an endpoint to be full."""
