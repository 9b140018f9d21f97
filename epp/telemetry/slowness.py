"""Tells a slow endpoint from one that happened to get the long answers."""

import math
from collections.abc import Mapping
from statistics import median
from typing import NamedTuple

from epp.api.endpoint import Endpoint
from epp.telemetry.recent import LATEST_KEPT, Latency

SLOW_FACTOR = 3.0
LEAST_DIFFERENCE_SECONDS = 0.05
LEAST_OBSERVATIONS = 1.5
"""Two recent ones: a count fades from the moment that it is made."""
LEAST_DEGREES_OF_FREEDOM = 5
STANDARD_ERRORS_OF_A_MEAN = 4.0
STANDARD_DEVIATIONS_OF_A_RUN = 2.5


class Slow(NamedTuple):
    seconds: float
    times: float
    """Beside the others."""


def slower_than_the_rest(latencies: Mapping[Endpoint, Latency]) -> dict[Endpoint, Slow]:
    """Those whose mean, or each of whose last few requests, is beyond what the others' own scatter could explain.

    The last few matter because the policy soon avoids an endpoint that turns slow, and its mean then stands still.
    """
    typical = {endpoint: seconds for endpoint, latency in latencies.items() if (seconds := latency.typical)}
    if len(typical) < 2:
        return {}
    usual = median(sorted(typical.values())[:-1])
    least = max(SLOW_FACTOR * usual, usual + LEAST_DIFFERENCE_SECONDS)
    count, scatter = sum(each.count for each in latencies.values()), sum(each.scatter for each in latencies.values())
    found = {}
    for endpoint, mean in typical.items():
        own = latencies[endpoint]
        others = count - own.count
        if own.count < LEAST_OBSERVATIONS or (freedom := others - len(typical) + 1) < LEAST_DEGREES_OF_FREEDOM:
            continue
        deviation = math.sqrt(max(0.0, scatter - own.scatter) / freedom)
        standard_error = deviation * math.sqrt(1 / own.count + 1 / others)
        run = min(own.latest) if len(own.latest) == LATEST_KEPT else 0.0
        if run > max(least, usual * math.exp(STANDARD_DEVIATIONS_OF_A_RUN * deviation)):
            found[endpoint] = Slow(run, run / usual)
        elif mean > max(least, usual * math.exp(STANDARD_ERRORS_OF_A_MEAN * standard_error)):
            found[endpoint] = Slow(mean, mean / usual)
    return found
