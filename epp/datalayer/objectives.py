"""Reads InferenceObjective and InferenceModelRewrite objects, from the cluster or from a file."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from pydantic import ConfigDict, Field, ValidationError

from epp.api.errors import SetupError
from epp.api.plugin import Params
from epp.api.selectors import LabelSelector
from epp.state.objectives import Objectives, RewriteRule
from epp.yamlfiles.documents import Document
from epp.yamlfiles.validation import suggestion

POOL_GROUP = "inference.networking.k8s.io"
V1 = "llm-d.ai/v1"
_ALPHA = ("llm-d.ai/v1alpha2", "inference.networking.x-k8s.io/v1alpha2")
API_VERSIONS = {"InferenceObjective": (V1, *_ALPHA), "InferenceModelRewrite": _ALPHA}
"""By kind. Where several have an object of one name for the pool, the first wins."""


class Metadata(Params):
    model_config = ConfigDict(extra="ignore")

    name: str = Field(min_length=1)
    creation_timestamp: str | None = None


class PoolRef(Params):
    name: str
    group: str = POOL_GROUP
    kind: str = "InferencePool"

    def names(self, pool: str, group: str) -> bool:
        return (self.name, self.group) == (pool, group)


class Spec(Params):
    pool_ref: PoolRef | None = None

    def applies_to(self, pool: str, group: str, labels: Mapping[str, str]) -> bool:
        return self.pool_ref is None or self.pool_ref.names(pool, group)


class ObjectiveSpec(Spec):
    priority: int | None = None


class ObjectiveSpecV1(Params):
    priority: int | None = None
    pool_refs: tuple[PoolRef, ...] = ()
    pool_selector: LabelSelector | None = None

    def applies_to(self, pool: str, group: str, labels: Mapping[str, str]) -> bool:
        selected = self.pool_selector is not None and self.pool_selector.matches(labels)
        return selected or any(reference.names(pool, group) for reference in self.pool_refs)


class ModelMatch(Params):
    type: Literal["Exact"] = "Exact"
    value: str = Field(min_length=1)


class Match(Params):
    model: ModelMatch


class Target(Params):
    model_config = ConfigDict(protected_namespaces=())

    model_rewrite: str = Field(min_length=1)
    weight: int | None = Field(default=None, ge=1, le=1_000_000)


class Rule(Params):
    matches: tuple[Match, ...] = ()
    targets: tuple[Target, ...] = ()


class RewriteSpec(Spec):
    rules: tuple[Rule, ...]


class Manifest(Params):
    api_version: str = _ALPHA[0]
    kind: str
    metadata: Metadata
    spec: Spec | ObjectiveSpecV1
    status: Any = None


class Objective(Manifest):
    spec: ObjectiveSpec


class ObjectiveV1(Manifest):
    spec: ObjectiveSpecV1


class Rewrite(Manifest):
    spec: RewriteSpec


KINDS = tuple(API_VERSIONS)


def _model_of(item: Mapping[str, Any]) -> type[Manifest]:
    if item["kind"] == "InferenceModelRewrite":
        return Rewrite
    return ObjectiveV1 if item.get("apiVersion") == V1 else Objective


def read_stored(item: dict[str, Any]) -> Manifest:
    """The API server has checked it, and a newer CRD may have fields that mean nothing here."""
    try:
        return _model_of(item).model_validate(item, extra="ignore")
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def read_written(documents: Sequence[Document], source: str) -> list[Manifest]:
    """Raises SetupError. An InferencePool may stand beside its objects, and is passed over."""
    if not documents:  # It may be half written.
        raise SetupError(f"{source} is empty; write `{{kind: List, items: []}}` for no objectives and no rewrites")
    found: dict[tuple[str, str, str], Manifest] = {}
    for document in documents:
        kind = document.value.get("kind") if isinstance(document.value, dict) else None
        if kind == "InferencePool" or (str(kind).endswith("List") and document.value.get("items") == []):
            continue
        if not isinstance(kind, str):
            raise document.fault((), f"expected an object whose kind is {' or '.join(KINDS)}")
        if kind not in KINDS:
            raise document.fault(("kind",), f"unknown kind {kind!r}; {suggestion(kind, KINDS)}")
        manifest = document.validate(_model_of(document.value))
        if manifest.api_version not in API_VERSIONS[kind]:
            raise document.fault(("apiVersion",), f"should be {' or '.join(sorted(API_VERSIONS[kind], reverse=True))}")
        for index, rule in enumerate(manifest.spec.rules if isinstance(manifest, Rewrite) else ()):
            if not rule.targets:
                raise document.fault(("spec", "rules", index), "a rule with no `targets` would do nothing")
        if found.setdefault((manifest.api_version, kind, manifest.metadata.name), manifest) is not manifest:
            raise document.fault(("metadata", "name"), f"an earlier {kind} has this name")
    return list(found.values())


class Publisher:
    """Hands on those manifests that apply to the pool, whose labels may change. With no `pool`, all of them do."""

    def __init__(self, into: Objectives, pool: str, group: str) -> None:
        self._into, self._pool, self._group = into, pool, group
        self._manifests: Sequence[Manifest] = ()
        self._labels: Mapping[str, str] = {}

    def applies(self, manifest: Manifest) -> bool:
        return not self._pool or manifest.spec.applies_to(self._pool, self._group, self._labels)

    def offer(self, manifests: Sequence[Manifest]) -> None:
        self._manifests = manifests
        publish(filter(self.applies, manifests), self._into)

    def follow_labels(self, labels: Mapping[str, str]) -> None:
        self._labels = labels
        self.offer(self._manifests)


def publish(manifests: Iterable[Manifest], into: Objectives) -> None:
    """Older rewrites come first. Those of equal or unknown age keep their order."""
    manifests = list(manifests)
    by_preference = sorted(manifests, key=lambda m: API_VERSIONS[m.kind].index(m.api_version), reverse=True)
    preferred = {(m.kind, m.metadata.name): m for m in by_preference}
    kept = [m for m in manifests if preferred[m.kind, m.metadata.name] is m]
    kept.sort(key=lambda m: (m.metadata.creation_timestamp is None, m.metadata.creation_timestamp or ""))
    into.priorities = {m.metadata.name: m.spec.priority or 0 for m in kept if isinstance(m, Objective | ObjectiveV1)}
    into.replace_rules(
        RewriteRule(
            source=manifest.metadata.name,
            models=tuple(match.model.value for match in rule.matches),
            targets=tuple(target.model_rewrite for target in rule.targets),
            weights=tuple(target.weight or 0 for target in rule.targets),
        )
        for manifest in kept
        if isinstance(manifest, Rewrite)
        for rule in manifest.spec.rules
        if rule.targets
    )
