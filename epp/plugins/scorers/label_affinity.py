"""Scores by a label that the client asks for."""

from collections.abc import Sequence

from pydantic import Field

import epp


class HeaderLabelAffinityScorer(epp.Scorer):
    """1 for a pod whose label equals a request header, and 0 for any other."""

    type_name = "header-label-affinity-scorer"

    class Params(epp.Params):
        header_name: str = Field(min_length=1)
        """The header that has the wanted value."""
        label_key: str = Field(min_length=1)
        """The label that is compared with it."""

    params: Params

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        wanted, key = request.headers.get(self.params.header_name.lower()), self.params.label_key
        return [float(bool(wanted) and endpoint.labels.get(key) == wanted) for endpoint in endpoints]
