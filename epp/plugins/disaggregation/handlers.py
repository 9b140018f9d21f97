"""Profile handlers that spread one request over decode, prefill and encode pods."""

import logging
from collections.abc import Callable, Sequence
from typing import Literal

from pydantic import Field

import epp
from epp.experimental import Booked, Legacy, SparseLog, Stage
from epp.plugins.disaggregation.data_parallel import route_through_port
from epp.plugins.disaggregation.deciders import Decider, PrefixBasedDecider
from epp.plugins.disaggregation.headers import DisaggHeadersHandler

Run = Callable[[str], Sequence[epp.Endpoint]]


class Profiles(epp.Params):
    decode: str = "decode"
    prefill: str = "prefill"
    encode: str = "encode"
    fallback: str = ""


class Deciders(epp.Params):
    prefill: str = ""
    encode: str = ""


class _StagedHandler(epp.ProfileHandler, Booked):
    """Decode is primary. A prefill or encode stage that finds no pod is left out, and the decode pod does it all."""

    def _arrange(
        self, profiles: Profiles, prefill: Decider | None, encode: Decider | None, prefill_first: bool
    ) -> None:
        names, self._log = self.context.profile_names, SparseLog(logging.getLogger(__name__))
        self._profiles, self._prefill, self._encode, self._prefill_first = profiles, prefill, encode, prefill_first
        self._decode = names[0] if len(names) == 1 else profiles.decode
        needed = {self._decode: True, profiles.prefill: prefill or prefill_first, profiles.encode: encode}
        needed |= {profiles.fallback: True} if profiles.fallback else {}
        for name in (name for name, used in needed.items() if used and name not in names):
            raise ValueError(f"it needs a scheduling profile named {name!r}; there are {', '.join(names)}")
        self.context.require(DisaggHeadersHandler, prefill_profile=profiles.prefill, encode_profile=profiles.encode)
        legacy_labels = {"model_name": "model_name", "decision_type": "decision_type"}
        self._decisions = [
            self.context.metrics.counter(
                f"llm_d_epp_{kind}_decision_total",
                "Requests, by the stages that they were given.",
                ("plugin_name", "plugin_type", *legacy_labels),
                Legacy(f"llm_d_inference_scheduler_{kind}_decision_total", legacy_labels),
            )
            for kind in ("disagg", "pd")
        ]

    def stage_of(self, profile: str) -> Stage | None:
        stages = {self._profiles.prefill: Stage.PREFILL, self._profiles.encode: Stage.ENCODE}
        return (stages | {self._decode: Stage.SERVE, self._profiles.fallback: Stage.SERVE}).get(profile)

    def schedule(self, request: epp.Request, run: Run) -> str:
        if self._prefill_first and request.does_inference:
            run(self._profiles.prefill)
        decoders = run(self._decode)
        if not decoders and self._profiles.fallback and run(self._profiles.fallback):
            return self._profiles.fallback
        if decoders and request.does_inference:
            for decider, profile in ((self._encode, self._profiles.encode), (self._prefill, self._profiles.prefill)):
                if decider is not None and decider.splits(request, decoders[0]):
                    run(profile)
        return self._decode

    def on_booked(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        if not request.does_inference:
            return
        for profile in result.stages.keys() - result.picks.keys() - {self._decode}:
            message = "no healthy pod can take a stage, so decode pods do its work"
            self._log.log(logging.WARNING, message, profile, profile=profile)
        used = {result.stages[profile] for profile in result.picks}
        stages = "".join(f"{stage}-" for stage in (Stage.ENCODE, Stage.PREFILL) if stage in used)
        model = self.context.metrics.capped("model", request.target_model)
        for decisions in self._decisions:
            decisions[self.name, self.type_name, model, f"{stages}decode" if stages else "decode-only"].add()


class DisaggProfileHandler(_StagedHandler):
    """Runs the decode profile, then the encode and prefill profiles where their deciders agree."""

    type_name = "disagg-profile-handler"

    class Params(epp.Params):
        profiles: Profiles = Field(default_factory=Profiles)
        """The `decode`, `prefill` and `encode` profiles, and a `fallback` that serves when decode finds no pod."""
        deciders: Deciders = Field(default_factory=Deciders)
        """The plugins that decide on `prefill` and `encode`. A stage with no decider never runs."""
        stage_order: Literal["decode-first", "prefill-first"] = "decode-first"
        """`prefill-first` always prefills."""

    params: Params

    def setup(self) -> None:
        names, prefill_first = self.params.deciders, self.params.stage_order == "prefill-first"
        if prefill_first and names.prefill:
            raise ValueError("prefill-first always prefills; remove deciders.prefill")
        if prefill_first and self.params.profiles.fallback:
            raise ValueError("a fallback serves with no prefill pod, which prefill-first has already picked")
        self._arrange(self.params.profiles, _decider(self, names.prefill), _decider(self, names.encode), prefill_first)


class PdProfileHandler(_StagedHandler, epp.PreRequest):
    """The older handler for prefill and decode alone."""

    type_name = "pd-profile-handler"

    class Params(epp.Params):
        decode_profile: str = "decode"
        """The primary profile."""
        prefill_profile: str = "prefill"
        """The profile that picks a prefill pod."""
        decider_plugin_name: str = PrefixBasedDecider.type_name
        """The plugin that decides whether to use one."""
        primary_port: int = Field(default=0, ge=0, lt=65536)
        """If set, route through this port as data-parallel-profile-handler does."""

    params: Params

    def setup(self) -> None:
        profiles = Profiles(decode=self.params.decode_profile, prefill=self.params.prefill_profile)
        self._arrange(profiles, _decider(self, self.params.decider_plugin_name), None, prefill_first=False)

    def pre_request(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        if self.params.primary_port:
            route_through_port(request, result, self.params.primary_port)


def _decider(handler: epp.Plugin, name: str) -> Decider | None:
    return handler.context.require(Decider, name) if name else None  # type: ignore[type-abstract]
