"""Which of the headers that steer the picker it takes from a client."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from epp.api.request import Request
from epp.requestcontrol import headers

STEERING = {
    "objective": headers.OBJECTIVE,
    "tenant": headers.FAIRNESS_ID,
    "model-rewrite": headers.MODEL_REWRITE,
    "slo-ttft": ("x-llm-d-slo-ttft-ms", "x-slo-ttft-ms"),
    "slo-tpot": ("x-llm-d-slo-tpot-ms", "x-slo-tpot-ms"),
}
"""Each setting's headers. The first wins."""

_ALL_STEERING = frozenset(name for names in STEERING.values() for name in names)


@dataclass(frozen=True, slots=True)
class HeaderTrust:
    trusts_clients: bool = True
    from_gateway: Mapping[str, str] = field(default_factory=dict)
    """For a setting of `STEERING`, a header that the gateway always writes or removes itself."""

    def apply(self, request: Request) -> None:
        """Leaves on the request only what may be believed, so that no plugin or sidecar need ask."""
        if self.trusts_clients and not self.from_gateway:
            return
        vouched = {setting: request.headers.get(name) for setting, name in self.from_gateway.items()}
        if not self.trusts_clients:
            for name in _ALL_STEERING.intersection(request.headers):
                request.remove_header(name)
            _remove_cache_probe(request)
        for setting, value in vouched.items():
            for name in STEERING[setting]:
                request.remove_header(name)
            if value:
                request.set_header(STEERING[setting][0], value)


def parse_gateway_headers(text: str) -> dict[str, str]:
    """Reads `tenant=x-client-id,objective=x-plan`."""
    pairs = [[word.strip() for word in pair.lower().partition("=")] for pair in text.split(",") if pair.strip()]
    for setting, _, name in pairs:
        if setting not in STEERING or not name:
            raise ValueError(f"{setting!r} is not SETTING=HEADER, with a setting among {', '.join(STEERING)}")
    return {setting: name for setting, _, name in pairs}


def _remove_cache_probe(request: Request) -> None:
    """`Prefer: if-available` tells its sender whether anyone has sent a prompt before."""
    if "if-available" in request.headers.get("prefer", "").lower():
        others = [each for each in request.headers["prefer"].split(",") if "if-available" not in each.lower()]
        request.remove_header("prefer")
        if others:
            request.set_header("prefer", ",".join(others).strip())
