"""The latency targets that a client puts on a request."""

import math
from typing import NamedTuple

import epp


class Targets(NamedTuple):
    """In seconds, and 0 for none."""

    ttft: float
    tpot: float


def targets_of(request: epp.Request) -> Targets:
    return Targets(_seconds(request, "slo-ttft-ms"), _seconds(request, "slo-tpot-ms"))


def _seconds(request: epp.Request, name: str) -> float:
    """llm-d's spelling wins over the inference extension's. A value that is no positive number is no target."""
    try:
        milliseconds = float(request.headers.get(f"x-llm-d-{name}") or request.headers.get(f"x-{name}") or 0)
    except ValueError:
        return 0.0
    return milliseconds / 1000 if 0 < milliseconds < math.inf else 0.0
