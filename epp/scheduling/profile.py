"""One scheduling profile: filter, score, pick."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from epp.api.endpoint import Endpoint
from epp.api.errors import BadResult, NotNow, Reject, busy, no_endpoints
from epp.api.forecast import Costs, Shortlister
from epp.api.request import Request
from epp.api.roles import Filter, Picker, Scorer
from epp.scheduling.hooks import Hooks
from epp.scheduling.record import Narrowing, ProfileRecord, Scoring

SHORT_LIST = "short list"


@dataclass(frozen=True)
class Profile:
    name: str
    filters: Sequence[Filter]
    scorers: Sequence[tuple[Scorer, float]]
    picker: Picker

    @cached_property
    def _shortlister(self) -> Shortlister | None:
        only = self.scorers[0][0] if len(self.scorers) == 1 else None
        return only if isinstance(only, Shortlister) else None

    def run(
        self, request: Request, endpoints: Sequence[Endpoint], hooks: Hooks, record: ProfileRecord
    ) -> Reject | None:
        """Leaves the picks in `record`. If a filter leaves nothing to pick, returns the refusal that fits."""
        for filter_ in self.filters:
            kept = hooks.required("Filter", filter_, _filter, filter_, request, endpoints)
            record.narrowings.append(Narrowing(filter_.name, endpoints, kept))
            if not kept:
                if filter_.drops_busy_endpoints:
                    return busy(f"every endpoint is busy, according to {filter_.name!r}")
                return no_endpoints(f"no endpoint passes {filter_.name!r}")
            endpoints = kept

        if (
            (only := self._shortlister) is not None
            and len(endpoints) > only.large_pool
            and (listed := hooks.optional("Shortlister", only, _shortlist, only, request, endpoints))
        ):
            record.narrowings.append(Narrowing(SHORT_LIST, endpoints, listed))
            endpoints = listed

        totals = [0.0] * len(endpoints)
        for scorer, weight in self.scorers:
            scores = hooks.optional("Scorer", scorer, _score, scorer, request, endpoints)
            record.scorings.append(Scoring(scorer.name, weight, scores))
            if scores is not None and weight == 1 and len(self.scorers) == 1:
                totals = scores
            elif scores is not None:
                totals = [total + weight * score for total, score in zip(totals, scores, strict=True)]

        record.scored, record.totals = endpoints, totals
        record.picks = hooks.required("Picker", self.picker, _pick, self.picker, request, endpoints, totals)
        return None


def among(returned: Iterable[Endpoint], offered: Sequence[Endpoint]) -> Sequence[Endpoint]:
    """Checks that a plugin chose only from what it was offered."""
    if returned is offered:
        return offered
    chosen = tuple(returned)
    if not (chosen[0] in offered if len(chosen) == 1 else set(offered).issuperset(chosen)):
        raise BadResult("it returned an endpoint that it was not given")
    return chosen


def _filter(filter_: Filter, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
    if request.does_inference:
        return among(filter_.filter(request, endpoints), endpoints)
    # Filters are written for inference. Any endpoint can answer a preflight or list its models.
    try:
        return among(filter_.filter(request, endpoints), endpoints) or endpoints
    except NotNow:
        return endpoints


def _shortlist(scorer: Shortlister, request: Request, endpoints: Sequence[Endpoint]) -> list[Endpoint]:
    return [endpoints[position] for position in scorer.shortlist(request, endpoints)]


def _score(scorer: Scorer, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
    returned = scorer.score(request, endpoints)
    scores = returned if isinstance(returned, Costs) else list(map(float, returned))
    if len(scores) != len(endpoints):
        raise BadResult(f"it returned {len(scores)} scores for {len(endpoints)} endpoints")
    if not 0 <= min(scores) <= max(scores) <= 1 or math.isnan(sum(scores)):
        if any(map(math.isnan, scores)):
            raise BadResult("it returned NaN")
        return [min(1.0, max(0.0, score)) for score in scores]
    return scores


def _pick(picker: Picker, request: Request, endpoints: Sequence[Endpoint], totals: list[float]) -> Sequence[Endpoint]:
    picks = among(picker.pick(request, endpoints, totals), endpoints)
    if not picks:
        raise BadResult("it picked nothing")
    return picks
