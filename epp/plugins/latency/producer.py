"""Sets each endpoint's forecast against a request's latency targets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from pydantic import Field

import epp
from epp.experimental import Bookkeeper, Forecast, Forecaster, Outcome, Placement, Stage
from epp.plugins.latency.metrics import LatencyMetrics
from epp.plugins.policy.model import FleetModel
from epp.plugins.targets import Targets, targets_of

_FIRST_GUESS_TOKENS = 256
_ANSWERS_AVERAGED = 200


class Prediction(NamedTuple):
    """In seconds. A headroom is the target less the prediction, where a target that is absent counts as 0."""

    ttft: float
    tpot: float
    ttft_headroom: float
    tpot_headroom: float
    """0 where the time per token does not count."""
    meets_targets: bool

    @property
    def has_headroom(self) -> bool:
        return self.ttft_headroom >= 0 and self.tpot_headroom >= 0


@dataclass(slots=True)
class _Asked:
    """What was last predicted for one request, kept for the metrics."""

    targets: Targets
    predictions: dict[epp.Endpoint, Prediction]
    seconds_spent: float = 0.0


class PredictedLatencyProducer(Bookkeeper, epp.ResponseComplete):
    """Predicts a request's latency on each endpoint, and the headroom that leaves under its targets.

    The targets are the `x-llm-d-slo-ttft-ms` and `x-llm-d-slo-tpot-ms` headers. Predictions come from the picker's own
    model of the fleet, so no sidecar is called. There are none until that model has measured something.
    """

    type_name = "predicted-latency-producer"

    class Params(epp.Params):
        streaming_mode: bool = False
        """If false, the first-token target is for the whole answer, and the time per token does not count."""
        slo_buffer_factor: float = Field(1.0, gt=0)
        """Multiplies the target for the time per token."""
        predict_in_produce: bool = True
        """False predicts nothing."""
        predict_in_prepare_data: bool = True
        """The inference extension's name for the same."""
        endpoint_role_label: str = ""
        """The time per token does not count on a pod where this label is `prefill`."""
        prefix_match_info_producer_name: str = ""
        """The prefix index that the model asks, if the config does not have a `fleet-model` of its own."""
        in_flight_load_producer_name: str = ""
        """Unused: the model keeps its own counts."""
        use_encoder_cache_features: bool = False
        """Unused."""
        encoder_cache_match_info_producer_name: str = ""
        """Unused."""
        context_ttl: str = Field("", alias="contextTTL")
        """Unused: a request's state ends with it."""
        sampling_mean: float = 1000
        """Unused, as in llm-d."""
        max_decode_token_samples_for_prediction: int = 0
        """Unused, as in llm-d."""

    params: Params

    def setup(self) -> None:
        if index := self.params.prefix_match_info_producer_name:
            self.context.require(FleetModel, prefix_match_info_producer_name=index)
        self._forecaster = self.context.require(Forecaster)  # type: ignore[type-abstract]
        self._metrics = LatencyMetrics(self)
        self._asked = epp.Slot(lambda request: _Asked(targets_of(request), {}))
        self._running_tpot_targets: epp.Slot[Counter[float]] = epp.Slot(lambda _: Counter())
        self._answer_tokens, self._answers = float(_FIRST_GUESS_TOKENS), 0

    def targets(self, request: epp.Request) -> Targets:
        return self._asked[request].targets

    def predict(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[Prediction | None]:
        """One for each endpoint, or None where there is no telling."""
        if not (self.params.predict_in_produce and self.params.predict_in_prepare_data):
            return [None] * len(endpoints)
        started, asked, forecaster = perf_counter(), self._asked[request], self._forecaster
        predictions = [
            self._judge(request, endpoint, forecast) if forecaster.speed(endpoint) else None
            for endpoint, forecast in zip(endpoints, forecaster.forecast(request, endpoints), strict=True)
        ]
        asked.predictions.update({e: each for e, each in zip(endpoints, predictions, strict=True) if each})
        asked.seconds_spent = perf_counter() - started
        return predictions

    def on_placed(self, request: epp.Request, placement: Placement) -> None:
        if placement.stage is not Stage.SERVE:
            return
        asked = self._asked[request]
        if asked.targets.tpot:
            self._running_tpot_targets[placement.endpoint][asked.targets.tpot] += 1
        if prediction := asked.predictions.get(placement.endpoint):
            self._metrics.predicted(request, "ttft", prediction.ttft, asked.seconds_spent)
            if self.params.streaming_mode:
                self._metrics.predicted(request, "tpot", prediction.tpot, asked.seconds_spent)
        asked.predictions.clear()

    def on_released(self, request: epp.Request, placement: Placement, why: Outcome) -> None:
        if placement.stage is Stage.SERVE and (target := self.targets(request).tpot):
            running = self._running_tpot_targets[placement.endpoint]
            if others := running.pop(target) - 1:
                running[target] = others

    def on_complete(self, request: epp.Request, response: epp.Response) -> None:
        if response.outcome is not Outcome.SUCCEEDED or not request.generates_text:
            return
        targets, now, first = self.targets(request), self.context.now(), response.first_chunk_at
        tokens = (response.usage and response.usage.output_tokens) or response.chunks * response.is_event_stream
        if tokens:
            self._answers = min(self._answers + 1, _ANSWERS_AVERAGED)
            self._answer_tokens += (tokens - self._answer_tokens) / self._answers
        if not self.params.streaming_mode:
            self._metrics.measured(request, "ttft", now - request.received_at, targets.ttft)
        elif first is not None:
            self._metrics.measured(request, "ttft", first - request.received_at, targets.ttft)
            if tokens > 1 and response.is_event_stream:
                self._metrics.measured(request, "tpot", (now - first) / (tokens - 1), targets.tpot)

    def _judge(self, request: epp.Request, endpoint: epp.Endpoint, forecast: Forecast) -> Prediction:
        params, targets, (ttft, tpot) = self.params, self.targets(request), forecast
        if not params.streaming_mode:
            ttft += tpot * (min(self._answer_tokens, request.max_tokens or self._answer_tokens) - 1)
        meets_targets, tpot_headroom = not targets.ttft or ttft < targets.ttft, 0.0
        if params.streaming_mode and endpoint.labels.get(params.endpoint_role_label) != "prefill":
            tpot_headroom = params.slo_buffer_factor * min([targets.tpot, *self._running_tpot_targets[endpoint]]) - tpot
            meets_targets = meets_targets and (not targets.tpot or tpot_headroom > 0)
        return Prediction(ttft, tpot, targets.ttft - ttft, tpot_headroom, meets_targets)


class ReadsPredictions(epp.Plugin):
    """The base of plugins that ask for predicted latencies."""

    class Params(epp.Params):
        latency_prediction_info_producer_name: str = ""
        """The producer to ask. Otherwise the config's own, and one is added if it has none."""

    def setup(self) -> None:
        super().setup()
        name = self.params.latency_prediction_info_producer_name or None
        self.latencies = self.context.require(PredictedLatencyProducer, name)
