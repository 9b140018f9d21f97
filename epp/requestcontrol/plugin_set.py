"""The configured plugins, sorted by role."""

from collections.abc import Sequence
from typing import Any

from epp.api import experimental_roles as experimental
from epp.api import roles
from epp.api.plugin import Plugin


class PluginSet:
    """Plugins whose hooks run whether or not a profile names them."""

    def __init__(self, plugins: Sequence[Plugin], parsers: Sequence[experimental.Parser] = ()) -> None:
        self._by_protocol: dict[str, PluginSet] = {}

        def having(role: type) -> list[Any]:
            return [plugin for plugin in plugins if isinstance(plugin, role)]

        self.all = plugins
        self.parsers = parsers
        self.needs_usage = any(plugin.needs_usage for plugin in plugins)
        self.request_headers: list[experimental.RequestHeaders] = having(experimental.RequestHeaders)
        self.validators: list[roles.Validator] = having(roles.Validator)
        self.preparers: list[experimental.Preparer] = having(experimental.Preparer)
        self.screeners: list[experimental.Screener] = having(experimental.Screener)
        self.admitters: list[experimental.Admitter] = having(experimental.Admitter)
        self.steerers: list[experimental.Steerer] = having(experimental.Steerer)
        # A detector may state its limit as a steerer, and not by `at_capacity`. That is the last to be given up.
        self.steerers.sort(
            key=lambda each: not (isinstance(each, experimental.SaturationDetector) and each.guards_queue)
        )
        self.probers: list[experimental.Prober] = having(experimental.Prober)
        self.bookkeepers: list[experimental.Bookkeeper] = having(experimental.Bookkeeper)
        self.booked: list[experimental.Booked] = having(experimental.Booked)
        self.pre_request: list[roles.PreRequest] = having(roles.PreRequest)
        self.response_headers: list[roles.ResponseHeaders] = having(roles.ResponseHeaders)
        self.response_start: list[experimental.ResponseStart] = having(experimental.ResponseStart)
        self.response_chunk: list[roles.ResponseChunk] = having(roles.ResponseChunk)
        self.response_metadata: list[experimental.ResponseMetadata] = having(experimental.ResponseMetadata)
        self.response_complete: list[roles.ResponseComplete] = having(roles.ResponseComplete)
        self.pod_watchers: list[experimental.PodWatcher] = having(experimental.PodWatcher)
        self.pool_observers: list[experimental.PoolObserver] = having(experimental.PoolObserver)
        self.shared: list[experimental.Shared] = having(experimental.Shared)
        self.background: list[experimental.Background] = having(experimental.Background)

    def for_protocol(self, protocol: str) -> "PluginSet":
        found = self._by_protocol.get(protocol)
        if found is None:
            concerned = [plugin for plugin in self.all if not plugin.protocols or protocol in plugin.protocols]
            found = self._by_protocol[protocol] = PluginSet(concerned, self.parsers)
        return found
