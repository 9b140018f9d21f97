"""Pickers."""

from collections.abc import Sequence
from itertools import count

import epp
from epp.experimental import Bookkeeper, Placement


class _RankingPicker(epp.Picker):
    class Params(epp.Params):
        max_num_of_endpoints: int = 1
        """More than one gives the gateway a fallback list."""

    params: Params

    def _best(self, endpoints: Sequence[epp.Endpoint], keys: Sequence[float]) -> list[epp.Endpoint]:
        """Highest key first, with ties in random order."""
        random = self.context.random
        if self.params.max_num_of_endpoints <= 1:
            top = max(keys)
            if keys.count(top) == 1:
                return [endpoints[keys.index(top)]]
            return [random.choice([endpoint for endpoint, key in zip(endpoints, keys, strict=True) if key == top])]
        order = sorted(range(len(keys)), key=lambda index: (-keys[index], random.random()))
        return [endpoints[index] for index in order[: self.params.max_num_of_endpoints]]


class MaxScorePicker(_RankingPicker):
    """Picks the highest total."""

    type_name = "max-score-picker"

    def pick(
        self, request: epp.Request, endpoints: Sequence[epp.Endpoint], scores: Sequence[float]
    ) -> list[epp.Endpoint]:
        return self._best(endpoints, scores)


class RandomPicker(_RankingPicker):
    """Picks uniformly, whatever the scores."""

    type_name = "random-picker"

    def pick(
        self, request: epp.Request, endpoints: Sequence[epp.Endpoint], scores: Sequence[float]
    ) -> list[epp.Endpoint]:
        return self._best(endpoints, [0.0] * len(endpoints))


class WeightedRandomPicker(_RankingPicker):
    """Picks with a chance in proportion to the total. Endpoints with no score come last."""

    type_name = "weighted-random-picker"

    def pick(
        self, request: epp.Request, endpoints: Sequence[epp.Endpoint], scores: Sequence[float]
    ) -> list[epp.Endpoint]:
        # The same order as U^(1/score), which would underflow to 0 for a small score.
        draw = self.context.random.expovariate
        return self._best(endpoints, [-draw(score) if score > 0 else -float("inf") for score in scores])


class RoundRobinPicker(_RankingPicker, Bookkeeper):
    """Picks the endpoint that was given a request longest ago, whatever the scores."""

    type_name = "round-robin-picker"

    def setup(self) -> None:
        self._turns, self._last_turn = self.context.keep(
            (self.name, "turns"), lambda: (count(1), epp.Slot(lambda _: 0))
        )

    def pick(
        self, request: epp.Request, endpoints: Sequence[epp.Endpoint], scores: Sequence[float]
    ) -> list[epp.Endpoint]:
        return self._best(endpoints, [-self._last_turn[endpoint] for endpoint in endpoints])

    def on_placed(self, request: epp.Request, placement: Placement) -> None:
        self._last_turn[placement.endpoint] = next(self._turns)
