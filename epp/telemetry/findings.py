"""Says in plain words what is wrong. `epp status`, the log and the alerts all read these, so they cannot disagree."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from epp.api.endpoint import Endpoint, Health
from epp.api.metrics import LabelValues
from epp.requestcontrol.admission import ROLE_LABEL
from epp.requestcontrol.director import Director
from epp.telemetry.endpoints import EndpointMetrics, learned_speeds
from epp.telemetry.pool import has_stale_metrics
from epp.telemetry.recent import Ratio, Rises
from epp.telemetry.reuse import PromptReuse
from epp.telemetry.slowness import SLOW_FACTOR, slower_than_the_rest

log = logging.getLogger(__name__)

REVIEW_SECONDS = 5.0
FAILING_SHARE = 0.2
LEAST_FAILURES = 2.5
"""Three recent ones: a count fades from the moment that it is made."""
LEAST_REPEATS = 15.0
REPEATED_SHARE = 0.25
BUSY_SHARE = 0.85
BUSY_REVIEWS = 2

_RENDERS = "epp_render_requests_total"
_PLUGIN_ERRORS = "epp_plugin_errors_total"
_REFUSALS = "epp_overload_refusals_total"


class Finding(NamedTuple):
    kind: str
    endpoint: str
    """Empty for one about the pool or the picker."""
    message: str


class Findings:
    def __init__(self, director: Director, endpoints: EndpointMetrics, reuse: PromptReuse) -> None:
        self._director, self._endpoints, self._reuse = director, endpoints, reuse
        self._sampled_at = director.context.now()
        self._rises = Rises(director.context.metrics, (_RENDERS, _PLUGIN_ERRORS, _REFUSALS))
        self._busy_reviews = 0
        about = "1 while `epp status` reports this finding."
        director.context.metrics.gauge("epp_finding", about, self._series, ("kind", "endpoint_name"))

    def current(self) -> list[Finding]:
        now = self._director.context.now()
        elapsed, self._sampled_at = now - self._sampled_at, now
        self._endpoints.sample(elapsed)
        self._reuse.recent.fade(elapsed)
        self._rises.sample(elapsed)
        pool = sorted(self._director.pool.endpoints, key=lambda endpoint: endpoint.name)
        about_endpoints = [found for endpoint in pool for found in self._about(endpoint)]
        return [
            *self._overload(),
            *about_endpoints,
            *self._slow(pool),
            *self._failing_plugins(),
            *self._thrashing(pool),
        ]

    async def keep_reviewing(self) -> None:
        """Logs each finding as it appears, and again when it has gone."""
        known: set[tuple[str, str]] = set()
        while True:
            await asyncio.sleep(REVIEW_SECONDS)
            self._busy_reviews = self._busy_reviews + 1 if self._busy_share() >= BUSY_SHARE else 0
            found = {(each.kind, each.endpoint): each.message for each in self.current()}
            for kind, endpoint in found.keys() - known:
                log.warning(found[kind, endpoint], extra={"finding": kind, "endpoint": endpoint})
            for kind, endpoint in known - found.keys():
                log.info("a finding has cleared", extra={"finding": kind, "endpoint": endpoint})
            known = set(found)

    def _series(self) -> list[tuple[LabelValues, float]]:
        return [(labels, 1) for labels in dict.fromkeys((each.kind, each.endpoint) for each in self.current())]

    def _about(self, endpoint: Endpoint) -> Iterator[Finding]:
        name, metrics, failures = endpoint.name, endpoint.metrics, self._endpoints.traffic(endpoint).failures
        failed = f"{failures.part:.0f} of its last {failures.whole:.0f} requests failed"
        if metrics is not None and metrics.asleep:
            yield Finding("sleeping-endpoint", name, f"{name} is asleep, and gets no requests until it is woken.")
        elif endpoint.health is not Health.HEALTHY:
            cause = failed if failures.part >= 1 else endpoint.scrape_error or "see the picker's log"
            health = endpoint.health.name.lower()
            yield Finding("failing-endpoint", name, f"{name} is failing, and is {health}: {cause}.")
        elif _is_failing(failures):
            yield Finding("failing-endpoint", name, f"{name} is failing: {failed}.")
        if has_stale_metrics(endpoint):
            cause = f" ({endpoint.scrape_error})" if endpoint.scrape_error else ""
            text = f"{name} has stale metrics{cause}, so it is routed on the picker's own counts."
            yield Finding("stale-metrics", name, text)

    def _slow(self, pool: Sequence[Endpoint]) -> Iterator[Finding]:
        """The learned speed still tells when the policy sends a slow pod too little traffic for its latency to."""
        peers: dict[Hashable, list[Endpoint]] = defaultdict(list)
        for endpoint in pool:
            peers[endpoint.labels.get(ROLE_LABEL), frozenset(endpoint.models or ())].append(endpoint)
        speeds = learned_speeds(self._director)
        for group in peers.values():
            by_latency = slower_than_the_rest({each: self._endpoints.traffic(each).duration for each in group})
            for endpoint in group:
                if slow := by_latency.get(endpoint):
                    cause = f"its requests take {slow.times:.0f} times as long as the others' ({slow.seconds:.3g} s)"
                elif (speed := speeds.get(endpoint)) and speed.relative < 1 / SLOW_FACTOR:
                    cause = f"it runs at {speed.relative:.2f} of a typical endpoint's speed"
                else:
                    continue
                yield Finding("slow-endpoint", endpoint.name, f"{endpoint.name} is slow: {cause}.")

    def _thrashing(self, pool: Sequence[Endpoint]) -> Iterator[Finding]:
        reuse, hits = self._reuse.recent, Ratio()
        for endpoint in pool:
            each = self._endpoints.traffic(endpoint).cache_hits
            hits.add(each.part, each.whole)
        repeated, cached = reuse.bytes.share or 0, hits.share
        if reuse.requests.part >= LEAST_REPEATS and cached is not None and repeated >= max(REPEATED_SHARE, 2 * cached):
            yield Finding(
                "cache-thrashing",
                "",
                f"The caches are thrashing: at least {repeated:.0%} of the prompt text was seen in the last minutes, "
                f"but the servers had {cached:.0%} cached. Add KV cache or pods, or route by prefix.",
            )

    def _failing_plugins(self) -> Iterator[Finding]:
        renders = self._rises.of(_RENDERS)
        failed_renders = renders.get(("skipped",), 0.0)
        for (_, kind, name), errors in self._rises.of(_PLUGIN_ERRORS).items():
            if kind == "token-producer":
                failed_renders += errors
            elif errors >= LEAST_FAILURES:
                yield Finding("plugin-failing", "", f"The plugin {name} is failing. The picker's log has its errors.")
        if _is_failing(Ratio(failed_renders, sum(renders.values()))):
            text = "The tokenizer is failing, so prompts' tokens are estimated. Check token-producer's render server."
            yield Finding("tokenizer-failing", "", text)

    def _overload(self) -> Iterator[Finding]:
        if sum(self._rises.of(_REFUSALS).values()) >= 0.5:
            yield Finding("picker-overloaded", "", "The picker is overloaded, and has refused requests. Add replicas.")
        elif self._busy_reviews >= BUSY_REVIEWS:
            text = f"The picker is near its limit: it is busy {self._busy_share():.0%} of the time. Add replicas."
            yield Finding("picker-overloaded", "", text)

    def _busy_share(self) -> float:
        return max((value for _, value in self._director.context.metrics.read("epp_busy_ratio")), default=0.0)


def _is_failing(failures: Ratio) -> bool:
    return failures.part >= LEAST_FAILURES and failures.part >= FAILING_SHARE * failures.whole
