"""Tells the gateway what a request cost, for its rate limits and access logs."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

import epp
from epp.experimental import ResponseMetadata

_NOTHING_TO_REPORT = (0, -1)


class Key(epp.Params):
    namespace: str = "envoy.lb"
    name: str = Field(min_length=1)


class Attribute(epp.Params):
    key: Key
    expression: str = Field(min_length=1)
    condition: str = ""


class RequestAttributeReporter(ResponseMetadata):
    """Puts a number, worked out in CEL from the response's token usage, in the gateway's dynamic metadata.

    `usage` has `prompt_tokens`, `completion_tokens`, `total_tokens` and, where the server reports it,
    `prompt_tokens_details.cached_tokens`. They are doubles, so write `* 2.0`. It needs the `cel` extra.
    """

    type_name = "request-attribute-reporter"
    needs_usage = True

    class Params(epp.Params):
        attributes: tuple[Attribute, ...] = Field(min_length=1, max_length=1)
        """One entry. Its `expression` is cut to an integer, and left out if 0 or -1, or if `condition` is false."""

    params: Params

    def setup(self) -> None:
        try:
            from cel_expr_python import cel
        except ImportError:
            raise ValueError("it needs the cel extra: pip install 'inference-epp[cel]'") from None
        (attribute,) = self.params.attributes
        self._namespace, self._key = attribute.key.namespace or "envoy.lb", attribute.key.name
        environment = cel.NewEnv(variables={"usage": cel.Type.Map(cel.Type.STRING, cel.Type.DYN)})
        try:
            self._expression = environment.compile(attribute.expression)
            self._condition = environment.compile(attribute.condition or "true")
        except RuntimeError as error:
            raise ValueError(f"its CEL does not compile: {error}") from None

    def metadata(self, request: epp.Request, response: epp.Response) -> Mapping[str, Mapping[str, float]]:
        data = {"usage": _as_cel(response.usage or epp.Usage())}
        if self._condition.eval(data=data).value() is not True:
            return {}
        value = self._expression.eval(data=data).value()
        if type(value) not in (int, float):  # CEL's own errors are values too.
            raise ValueError(f"the expression gave no number: {value}")
        return {} if int(value) in _NOTHING_TO_REPORT else {self._namespace: {self._key: int(value)}}


def _as_cel(usage: epp.Usage) -> dict[str, Any]:
    prompt, output = float(usage.prompt_tokens or 0), float(usage.output_tokens or 0)
    counts: dict[str, Any] = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    if usage.cached_tokens is not None:
        counts["prompt_tokens_details"] = {"cached_tokens": float(usage.cached_tokens)}
    return counts
