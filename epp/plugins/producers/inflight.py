"""Counts the tokens that each endpoint still has to work through."""

from typing import Literal

from pydantic import Field

import epp
from epp.experimental import Bookkeeper, Outcome, Placement, ResponseStart, Stage
from epp.plugins.prefix.reader import ReadsPrefixes


class InFlightLoadProducer(ReadsPrefixes, Bookkeeper, ResponseStart):
    """Tracks each endpoint's uncached prompt tokens, until the answer starts. Request counts are built in."""

    type_name = "inflight-load-producer"

    class Params(ReadsPrefixes.Params):
        add_estimated_output_tokens: bool = False
        """Also count expected output, until the answer ends."""
        output_ratio: float = Field(default=1.5, ge=0)
        """Expected output tokens for each prompt token, capped by the request's own limit."""
        max_estimated_output_tokens: int | None = Field(default=None, ge=0)
        """A further cap."""
        sync_cross_replica_state: Literal[False] = False
        """Token counts stay per replica. `--state-url` shares request counts."""

    params: Params

    def setup(self) -> None:
        super().setup()
        self._tokens: epp.Slot[int] = self.context.keep((self.name, "tokens"), lambda: epp.Slot(lambda _: 0))
        self._prompt_charges: epp.Slot[int] = epp.Slot()
        self._output_charges: epp.Slot[int] = epp.Slot()
        self._serving: epp.Slot[Placement] = epp.Slot()
        self.context.metrics.gauge(
            "llm_d_epp_inflight_tokens",
            "Tokens booked on each endpoint and not yet worked through.",
            lambda: [((e.name, e.namespace, self.name), self.tokens(e)) for e in self.context.endpoints],
            ("endpoint_name", "namespace", "producer_name"),
        )

    def tokens(self, endpoint: epp.Endpoint) -> int:
        return self._tokens[endpoint]

    def uncached_tokens(self, request: epp.Request, endpoint: epp.Endpoint) -> int:
        return request.prompt_tokens - self.prefixes.match(request).cached_tokens(endpoint)

    def on_placed(self, request: epp.Request, placement: Placement) -> None:
        self._charge(self._prompt_charges, placement, self.uncached_tokens(request, placement.endpoint))
        if placement.stage is not Stage.SERVE:
            return
        self._serving[request] = placement
        if self.params.add_estimated_output_tokens:
            caps = (request.max_tokens, self.params.max_estimated_output_tokens)
            expected = round(request.prompt_tokens * self.params.output_ratio)
            each = min([expected, *(cap for cap in caps if cap is not None)])
            self._charge(self._output_charges, placement, each * request.choices)

    def on_start(self, request: epp.Request, response: epp.Response) -> None:
        self._charge(self._prompt_charges, self._serving[request], 0)

    def on_released(self, request: epp.Request, placement: Placement, why: Outcome) -> None:
        self._charge(self._prompt_charges, placement, 0)
        self._charge(self._output_charges, placement, 0)

    def _charge(self, charges: epp.Slot[int], placement: Placement, tokens: int) -> None:
        """Replaces what the placement was charged before."""
        self._tokens[placement.endpoint] += tokens - (charges.get(placement) or 0)
        charges[placement] = tokens


class ReadsTokenLoad(ReadsPrefixes):
    """The base of plugins that ask how many tokens each endpoint has in flight."""

    class Params(ReadsPrefixes.Params):
        in_flight_load_producer_name: str = InFlightLoadProducer.type_name
        """The producer to ask. The default one is added if it is absent."""

    def setup(self) -> None:
        super().setup()
        self.load = self.context.require(InFlightLoadProducer, self.params.in_flight_load_producer_name)
