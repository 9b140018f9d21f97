"""A second config that plans live requests beside the real one, and sends none of them.

It has its own plugins, randomness and metrics, and plans a copy of the request, so it cannot change the real pick.
Its bookkeepers follow the real placements, so it decides on the caches and the load that there really are.
"""

import copy
from enum import StrEnum

from epp.api.endpoint import Endpoint
from epp.api.errors import NotNow, Reject
from epp.api.experimental_roles import Bookkeeper, Prober
from epp.api.metrics import MetricSet
from epp.api.request import Request
from epp.api.response import SchedulingResult
from epp.api.roles import Validator
from epp.requestcontrol.exchange import Exchange
from epp.requestcontrol.pipeline import Pipeline
from epp.requestcontrol.plugin_set import PluginSet
from epp.scheduling.record import ProfileRecord, ShadowRecord

_TIE = 1e-9


class Verdict(StrEnum):
    SAME = "same"
    OTHER_ENDPOINT = "other-endpoint"
    OTHER_STAGES = "other-stages"
    WOULD_REFUSE = "would-refuse"
    WOULD_HOLD = "would-hold"
    WOULD_SERVE = "would-serve"


class Shadow:
    def __init__(self, pipeline: Pipeline, sample: float, metrics: MetricSet) -> None:
        self.pipeline = pipeline
        self._sample = sample
        plugins = [plugin for plugin in pipeline.plugins.all if not isinstance(plugin, Prober)]
        # The real config has just run the validators that every config has, and they can be slow.
        self._planners = PluginSet([each for each in plugins if not (each.implicit and isinstance(each, Validator))])
        self._followers = PluginSet([plugin for plugin in plugins if isinstance(plugin, Bookkeeper)])
        self._verdicts = metrics.counter(
            "epp_shadow_decisions_total", "Requests that the shadow config planned, by how it differed.", ("result",)
        )
        self._picks = metrics.counter(
            "epp_shadow_picks_total",
            "Where those requests went, and where the shadow config would have sent them.",
            ("config", "endpoint_name"),
        )

    def follow(self, exchange: Exchange, real: SchedulingResult | None) -> None:
        """Call it between the real plan and its booking. `real` is None if the plan was a refusal."""
        pipeline, request = self.pipeline, _copy_of(exchange.request)
        twin = Exchange(request, None, pipeline, self._planners.for_protocol(request.protocol), exchange.subset)
        # A probe goes where it does for the sake of the test, and not by the config's choice.
        if request.does_inference and request.pinned is None and (request.dry_run or self._is_sampled()):
            exchange.record.shadow = self._compare(twin, real)
        if real is not None and not exchange.request.dry_run:
            pipeline.hold()
            request.dry_run, request.result = False, real
            twin.plugins, exchange.shadow = self._followers.for_protocol(request.protocol), twin

    def forget(self, endpoint: Endpoint) -> None:
        for config in ("real", "shadow"):
            self._picks.series.pop((config, endpoint.name), None)

    def _is_sampled(self) -> bool:
        return self.pipeline.context.random.random() < self._sample

    def _compare(self, twin: Exchange, real: SchedulingResult | None) -> ShadowRecord:
        pipeline, is_live = self.pipeline, not twin.request.dry_run
        twin.request.dry_run = True
        try:
            pipeline.validate(twin.request, twin.plugins)
            planned = pipeline.plan(twin, pipeline.admission if pipeline.flow else None)
        except Reject as refusal:
            verdict = Verdict.WOULD_HOLD if isinstance(refusal, NotNow) else Verdict.WOULD_REFUSE
            record = ShadowRecord(verdict if real else Verdict.SAME, twin.record, None, refusal.status)
        else:
            verdict = _difference(real, planned, twin.record.profiles[planned.primary])
            endpoint = real.endpoint if real and verdict is not Verdict.OTHER_ENDPOINT else planned.endpoint
            record = ShadowRecord(verdict, twin.record, endpoint, None)
        if is_live:
            self._verdicts[record.verdict,].add()
            for config, pick in (("real", real.endpoint if real else None), ("shadow", record.endpoint)):
                if pick is not None:
                    self._picks[config, pick.name].add()
        return record


def _difference(real: SchedulingResult | None, planned: SchedulingResult, primary: ProfileRecord) -> Verdict:
    if real is None:
        return Verdict.WOULD_SERVE
    if planned.endpoint is not real.endpoint:
        # Pickers break ties at random, so an endpoint with the same total is no disagreement.
        totals = dict(zip(primary.scored, primary.totals, strict=True))
        if real.endpoint not in totals or abs(totals[real.endpoint] - totals[planned.endpoint]) > _TIE:
            return Verdict.OTHER_ENDPOINT
        if not primary.scorings:
            return Verdict.OTHER_ENDPOINT
    stages = [sorted(result.stages[profile] for profile in result.picks) for result in (real, planned)]
    return Verdict.SAME if stages[0] == stages[1] else Verdict.OTHER_STAGES


def _copy_of(request: Request) -> Request:
    twin = copy.copy(request)
    twin.headers, twin._header_changes, twin._slots = dict(request.headers), {}, dict(request._slots)
    return twin
