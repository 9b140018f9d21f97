"""Keeps a request's prefill and decode on one revision while a DisaggregatedSet rolls out."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Literal, Self

from pydantic import StringConstraints, model_validator

import epp
from epp.experimental import LabelSelector, PodWatcher, Screener

Labels = Mapping[str, str]
_Word = Annotated[str, StringConstraints(min_length=1)]
_HeaderName = Annotated[str, StringConstraints(min_length=1, to_lower=True)]


class Scope(epp.Params):
    label_selector: _Word


class HeaderSelector(epp.Params):
    name: _Word
    header_name: _HeaderName
    label_key: _Word
    mode: Literal["strict", "prefer"]


class RevisionGating(epp.Params):
    mode: Literal["sum", "max-role", "disabled"]
    required_roles: tuple[_Word, ...] = ()
    revision_header_name: _HeaderName = "x-llm-d-disagg-revision"
    revision_label_key: _Word = "disaggregatedset.x-k8s.io/revision"
    role_label_key: _Word = "disaggregatedset.x-k8s.io/role"

    @model_validator(mode="after")
    def _has_roles(self) -> Self:
        if self.mode != "disabled" and not 0 < len(set(self.required_roles)) == len(self.required_roles):
            raise ValueError(f"the mode {self.mode} needs requiredRoles, with each role once")
        return self

    def shares(self, pods: Iterable[Labels]) -> dict[str, float]:
        """Each revision's share of new requests. One that lacks a role gets 0."""
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for labels in pods:
            if (revision := labels.get(self.revision_label_key)) and (role := labels.get(self.role_label_key)):
                counts[revision][role] += 1
        roles = self.required_roles
        whole = {revision: count for revision, count in counts.items() if all(count[role] for role in roles)}
        if self.mode == "max-role":
            roles = (max(roles, key=lambda role: sum(count[role] for count in whole.values())),)
        weights = {revision: sum(count[role] for role in roles) for revision, count in whole.items()}
        total = sum(weights.values()) or 1
        return {revision: weights.get(revision, 0) / total for revision in sorted(counts)}


@dataclass
class _Watched:
    pods: Sequence[Labels] | None = None
    """The ready pods in scope, once Kubernetes has listed them."""


class RolloutScreener(Screener, epp.ResponseHeaders, PodWatcher):
    """Draws one revision for each request, by its number of ready pods, and keeps only that revision's endpoints.

    A revision counts once it has a ready pod in every required role. A strict header takes the place of the draw, and
    the response names the serving pod's revision, so that a later stage can ask for the same one.
    """

    type_name = "disaggregatedset-rollout-screener"

    class Params(epp.Params):
        scope: Scope
        """`labelSelector` selects the pods to count, which need not be in this pool."""
        revision_gating: RevisionGating
        """`mode` weighs a revision by all its pods (`sum`), or by those of the largest role (`max-role`)."""
        header_selectors: tuple[HeaderSelector, ...] | None = None
        """Headers that stand for labels, in place of `revisionHeaderName`. Only a `strict` one screens."""

    params: Params

    def setup(self) -> None:
        gating = self._gating = self.params.revision_gating
        self.pod_selector = self.params.scope.label_selector
        self._scope = LabelSelector.parse(self.pod_selector)
        by_revision = HeaderSelector(
            name="revision", header_name=gating.revision_header_name, label_key=gating.revision_label_key, mode="strict"
        )
        self._selectors = (by_revision,) if self.params.header_selectors is None else self.params.header_selectors
        names, headers = {each.name for each in self._selectors}, {each.header_name for each in self._selectors}
        if not len(names) == len(headers) == len(self._selectors):
            raise ValueError("each of headerSelectors needs a name and a headerName of its own")
        self._watched = self.context.keep((self.name, "pods", self.pod_selector), _Watched)
        self._counted: object = None
        self._shares: dict[str, float] = {}
        self._draw = epp.Slot[float](lambda _: self.context.random.random())

        metrics, own = self.context.metrics, (self.type_name, self.name)
        self._misses = metrics.counter(
            "llm_d_epp_disaggregatedset_strict_header_no_match_total",
            "Requests whose strict header matched no pod.",
            ("plugin_type", "plugin_name", "selector"),
        )
        metrics.gauge(
            "llm_d_epp_disaggregatedset_revision_gating_share",
            "A revision's share of the requests that name none.",
            lambda: [((*own, gating.mode, revision), share) for revision, share in self._current_shares().items()],
            ("plugin_type", "plugin_name", "mode", "revision"),
        )

    def screen(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        asked = [each for each in self._selectors if each.mode == "strict" and request.headers.get(each.header_name)]
        if self._gating.mode != "disabled" and request.does_inference:
            key = self._gating.revision_label_key
            offered = {endpoint.labels.get(key) for endpoint in endpoints}
            shares = {name: share for name, share in self._current_shares().items() if share and name in offered}
            allowed = shares if asked or not shares else (_weighted_choice(shares, self._draw[request]),)
            endpoints = [endpoint for endpoint in endpoints if endpoint.labels.get(key) in allowed]
        for selector in asked if endpoints else ():
            wanted = request.headers[selector.header_name]
            if not (endpoints := [each for each in endpoints if each.labels.get(selector.label_key) == wanted]):
                self._misses[self.type_name, self.name, selector.name].add(not request.dry_run)
                break
        return endpoints

    def on_headers(self, request: epp.Request, response: epp.Response) -> None:
        for selector in self._selectors:
            if value := response.endpoint.labels.get(selector.label_key):
                response.set_header(selector.header_name, value)

    def on_pods(self, pods: Sequence[Labels]) -> None:
        self._watched.pods = pods

    def _current_shares(self) -> Mapping[str, float]:
        """Without Kubernetes, the pool's own pods are all that can be counted."""
        pods, endpoints = self._watched.pods, self.context.endpoints
        source = endpoints if pods is None else pods
        if source is not self._counted and self._gating.mode != "disabled":
            if pods is None:
                pods = list({e.pod or e.name: e.labels for e in endpoints if self._scope.matches(e.labels)}.values())
            self._counted, self._shares = source, self._gating.shares(pods)
        return self._shares


def _weighted_choice(shares: Mapping[str, float], fraction: float) -> str:
    bounds = list(accumulate(shares.values()))
    return list(shares)[bisect(bounds, fraction * bounds[-1], hi=len(bounds) - 1)]
