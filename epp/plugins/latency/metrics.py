"""The metrics of llm-d's latency producer, under both of its families of names."""

from collections.abc import Sequence
from typing import Literal

import epp
from epp.experimental import Legacy

Figure = Literal["ttft", "tpot"]

_NEW, _OLD = "llm_d_epp_", "inference_objective_"
_LABELS = ("plugin_name", "plugin_type", "model_name", "target_model_name")
_BOUNDS: dict[Figure, Sequence[float]] = {
    "ttft": (0.005, 0.025, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1, 1.5, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 60, 120, 300, 600),
    "tpot": (0.0005, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2, 6),
}
_WORK_BOUNDS = (0.0001, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1)
_MOST_LATEST = 5000


class LatencyMetrics:
    def __init__(self, plugin: epp.Plugin) -> None:
        metrics, typed = plugin.context.metrics, (*_LABELS, "type")
        self._plugin, self._capped = (plugin.name, plugin.type_name), metrics.capped
        self._latest: dict[tuple[str, ...], float] = {}
        self._predictions, self._durations = {}, {}
        for figure, bounds in _BOUNDS.items():
            name, about = f"request_predicted_{figure}_seconds", f"The {figure.upper()} predicted for the pick."
            self._predictions[figure] = metrics.histogram(_NEW + name, about, bounds, _LABELS, _legacy(name, _LABELS))
            name, about = f"request_{figure}_prediction_duration_seconds", "The time that a prediction took."
            self._durations[figure] = metrics.histogram(
                _NEW + name, about, _WORK_BOUNDS, _LABELS, _legacy(name, _LABELS)
            )
        name, about = "request_slo_violation_total", "Requests that missed a latency target."
        self._violations = metrics.counter(_NEW + name, about, typed, _legacy(name, typed))
        name, about = "inference_request_metric", "The latest request's predicted and measured latencies."
        metrics.gauge(_NEW + name, about, self._latest.items, typed, _legacy(name, typed))

    def predicted(self, request: epp.Request, figure: Figure, seconds: float, seconds_spent: float) -> None:
        labels = self._labels(request)
        self._predictions[figure][labels].observe(seconds)
        self._durations[figure][labels].observe(seconds_spent)
        self._latest[*labels, f"predicted_{figure}"] = seconds
        self._latest[*labels, f"{figure}_prediction_duration"] = seconds_spent

    def measured(self, request: epp.Request, figure: Figure, seconds: float, target: float) -> None:
        labels = self._labels(request)
        self._latest[*labels, figure] = seconds
        if target:
            self._latest[*labels, f"{figure}_slo_violation"] = float(seconds > target)
            self._violations[*labels, figure].add(seconds > target)

    def _labels(self, request: epp.Request) -> tuple[str, ...]:
        model, target = self._capped("model", request.model), self._capped("model", request.target_model)
        if len(self._latest) > _MOST_LATEST:  # A client can pair up model names without end.
            self._latest.clear()
        return (*self._plugin, model, target)


def _legacy(name: str, labels: Sequence[str]) -> Legacy:
    return Legacy(_OLD + name, {label: label for label in labels[2:]})
