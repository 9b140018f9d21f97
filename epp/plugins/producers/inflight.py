"""Counts the tokens that each endpoint still has to work through."""

from typing import Literal

from pydantic import Field

import epp
from epp.experimental import Booked, ResponseStart
from epp.plugins.prefix.reader import ReadsPrefixes

_Charges = list[tuple[epp.Endpoint, int]]


class InFlightLoadProducer(ReadsPrefixes, Booked, ResponseStart, epp.ResponseComplete):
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
        self._tokens = epp.Slot(lambda _: 0)
        self._prompt_charges: epp.Slot[_Charges] = epp.Slot()
        self._output_charges: epp.Slot[_Charges] = epp.Slot()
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

    def on_booked(self, request: epp.Request, result: epp.SchedulingResult) -> None:
        prompt = [(picks[0], self.uncached_tokens(request, picks[0])) for picks in result.picks.values()]
        self._prompt_charges[request] = self._charge(prompt, 1)
        if self.params.add_estimated_output_tokens:
            caps = (request.max_tokens, self.params.max_estimated_output_tokens)
            expected = round(request.prompt_tokens * self.params.output_ratio)
            output = min([expected, *(cap for cap in caps if cap is not None)])
            self._output_charges[request] = self._charge([(result.endpoint, output)], 1)

    def on_start(self, request: epp.Request, response: epp.Response) -> None:
        self._charge(self._prompt_charges.pop(request) or [], -1)
        if response.endpoint is not response.result.endpoint and (output := self._output_charges.get(request)):
            self._charge(output, -1)
            self._output_charges[request] = self._charge([(response.endpoint, output[0][1])], 1)

    def on_complete(self, request: epp.Request, response: epp.Response) -> None:
        for charges in (self._prompt_charges, self._output_charges):
            self._charge(charges.pop(request) or [], -1)

    def _charge(self, charges: _Charges, sign: int) -> _Charges:
        for endpoint, tokens in charges:
            self._tokens[endpoint] += sign * tokens
        return charges


class ReadsTokenLoad(ReadsPrefixes):
    """The base of plugins that ask how many tokens each endpoint has in flight."""

    class Params(ReadsPrefixes.Params):
        in_flight_load_producer_name: str = InFlightLoadProducer.type_name
        """The producer to ask. The default one is added if it is absent."""

    def setup(self) -> None:
        super().setup()
        self.load = self.context.require(InFlightLoadProducer, self.params.in_flight_load_producer_name)
