"""What the picker offers to plugins."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, Protocol, TypeVar

from epp.api.endpoint import Endpoint, Health, ModelInfo
from epp.api.keeping import Holdings
from epp.api.limits import Limits
from epp.api.metrics import MetricSet
from epp.api.plugin import Plugin

P = TypeVar("P", bound=Plugin)
T = TypeVar("T")


class EndpointSource(Protocol):
    @property
    def endpoints(self) -> Sequence[Endpoint]: ...

    @property
    def revision(self) -> int: ...

    def report_health(self, endpoint: Endpoint, health: Health, reporter: str) -> None: ...

    def report_models(
        self, endpoint: Endpoint, ready: Mapping[str, ModelInfo] | None, loading: frozenset[str]
    ) -> None: ...


class PluginSource(Protocol):
    @property
    def profile_names(self) -> Sequence[str]: ...

    def require(self, kind: type[P], name: str | None, defaults: dict[str, Any]) -> P: ...


@dataclass(eq=False)
class Context:
    """A plugin's view of the picker. Take time and randomness from here, to behave the same under `epp simulate`."""

    _pool: EndpointSource
    now: Callable[[], float] = time.monotonic
    """The time in seconds, on a clock that never goes back."""
    random: Random = field(default_factory=Random)
    """The source of randomness."""
    limits: Limits = field(default_factory=Limits)
    """Experimental: the limits that the flags set."""
    metrics: MetricSet = field(default_factory=MetricSet)
    """Experimental: declares counters, histograms and gauges for the metrics port."""
    _plugins: PluginSource = field(init=False)
    _holdings: Holdings = field(default_factory=Holdings, init=False)

    @property
    def endpoints(self) -> Sequence[Endpoint]:
        """The whole pool, as it is now."""
        return self._pool.endpoints

    @property
    def pool_revision(self) -> int:
        """Experimental: rises when the pool's members, their engines or their models change. For caching by it."""
        return self._pool.revision

    @property
    def profile_names(self) -> Sequence[str]:
        """The config's scheduling profiles."""
        return self._plugins.profile_names

    def require(self, kind: type[P], name: str | None = None, /, **defaults: Any) -> P:
        """For `setup`: the plugin called `name`, or else the first of this class, added with `defaults` if absent."""
        return self._plugins.require(kind, name, defaults)

    def keep(self, key: Hashable, factory: Callable[[], T], close: Callable[[T], object] | None = None) -> T:
        """Experimental, for `setup`: state that outlives a reload, made by `factory` unless the last config had `key`.

        Put in the key the plugin's name, and any parameter that would make the old state wrong. The state must not
        refer to the plugin, which a reload replaces. `close` runs once a config no longer asks for the key.
        """
        return self._holdings.keep(key, factory, close)

    def report_health(self, endpoint: Endpoint, health: Health, reporter: str) -> None:
        """Experimental: sets what `reporter` thinks of an endpoint. `endpoint.health` is the worst of all reports.

        Give the plugin's name as `reporter`. Its reports then last until it changes them or a reload removes it.
        """
        self._pool.report_health(endpoint, health, reporter)

    def report_models(
        self, endpoint: Endpoint, ready: Mapping[str, ModelInfo] | None, loading: frozenset[str] = frozenset()
    ) -> None:
        """Experimental: sets `endpoint.models` and `loading_models`, until the server's own list is next read."""
        self._pool.report_models(endpoint, ready, loading)
