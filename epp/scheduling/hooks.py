"""Calls into plugins: timed, and contained, so that a plugin's crash costs one request at most."""

import asyncio
import logging
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from epp.api.diagnostics import SparseLog, describe_error
from epp.api.errors import Reject
from epp.api.metrics import Distribution, Family, Legacy, MetricSet
from epp.api.plugin import Plugin

T = TypeVar("T")

DURATION_BOUNDS = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1)
CRASHES = (Exception, asyncio.CancelledError, SystemExit, GeneratorExit, BaseExceptionGroup)
"""All that a hook can raise by its own fault. A cancelled future or a `sys.exit()` must not reach the transport."""
_ALWAYS_TIMED, _TIMED_ONE_IN = 256, 16
_LABELS = ("extension_point", "plugin_type", "plugin_name")


def type_of(plugin: Plugin) -> str:
    kind = type(plugin)
    return vars(kind).get("type_name") or f"{kind.__module__}:{kind.__qualname__}"


class _Timers(dict[tuple[str, Plugin], Distribution]):
    def __init__(self, durations: Family[Distribution]) -> None:
        self._durations = durations

    def __missing__(self, key: tuple[str, Plugin]) -> Distribution:
        point, plugin = key
        timer = self[key] = self._durations[point, type_of(plugin), plugin.name]
        return timer


class Hooks:
    def __init__(self, metrics: MetricSet) -> None:
        durations = metrics.histogram(
            "llm_d_epp_plugin_duration_seconds",
            "Time spent in each plugin hook.",
            DURATION_BOUNDS,
            _LABELS,
            Legacy("inference_extension_plugin_duration_seconds", {label: label for label in _LABELS}),
        )
        self._errors = metrics.counter("epp_plugin_errors_total", "Hooks that raised or returned nonsense.", _LABELS)
        self._timers = _Timers(durations)
        self._requests = 0
        self._weight = 1
        """How many calls each one stands for in the timers. At 0, calls are not timed."""
        self.log = SparseLog(logging.getLogger(__name__))

    def count_request(self) -> None:
        """Timing a hook costs as much as most hooks do, so after the first requests only a sample is timed."""
        self._requests += 1
        if self._requests > _ALWAYS_TIMED:
            self._weight = 0 if self._requests % _TIMED_ONE_IN else _TIMED_ONE_IN

    def required(self, point: str, plugin: Plugin, hook: Callable[..., T], *args: Any) -> T:
        """Calls a hook that the request cannot do without. Its crash is a 500, never the client's mistake."""
        try:
            return self._timed(point, plugin, hook, args) if self._weight else hook(*args)
        except Reject:
            raise
        except CRASHES as error:
            raise self.failed(point, plugin, error) from None

    def optional(self, point: str, plugin: Plugin, hook: Callable[..., T], *args: Any) -> T | None:
        """Calls a hook whose failure is counted and passed over."""
        try:
            return self._timed(point, plugin, hook, args) if self._weight else hook(*args)
        except CRASHES as error:
            self.failed(point, plugin, error)
            return None

    def _timed(self, point: str, plugin: Plugin, hook: Callable[..., T], args: tuple[Any, ...]) -> T:
        weight, started = self._weight, perf_counter()
        try:
            return hook(*args)
        finally:
            self._timers[point, plugin].observe(perf_counter() - started, weight)

    def failed(self, point: str, plugin: Plugin, error: BaseException) -> Reject:
        """Counts and logs a failure, and returns the refusal for it."""
        errors = self._errors[point, type_of(plugin), plugin.name]
        errors.add()
        facts = {"plugin": plugin.name, "hook": point, "failures": int(errors.value), **describe_error(error)}
        self.log.log(logging.ERROR, "a plugin failed", (point, plugin.name), **facts)
        return Reject(f"plugin {plugin.name!r} failed in {point}", 500)
