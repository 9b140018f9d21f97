"""Reads InferenceObjective and InferenceModelRewrite objects, from the cluster or from a file."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from pydantic import ConfigDict, Field, ValidationError

from epp.api.errors import SetupError
from epp.api.plugin import Params
from epp.state.objectives import Objectives, RewriteRule
from epp.yamlfiles.documents import Document
from epp.yamlfiles.validation import suggestion

POOL_GROUP = "inference.networking.k8s.io"
API_VERSIONS = ("llm-d.ai/v1alpha2", "inference.networking.x-k8s.io/v1alpha2")
"""Where both have an object of one kind and name, the first wins."""


class Metadata(Params):
    model_config = ConfigDict(extra="ignore")

    name: str = Field(min_length=1)
    creation_timestamp: str | None = None


class PoolRef(Params):
    name: str
    group: str = POOL_GROUP
    kind: str = "InferencePool"


class Spec(Params):
    pool_ref: PoolRef | None = None


class ObjectiveSpec(Spec):
    priority: int | None = None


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
    api_version: str = API_VERSIONS[0]
    kind: str
    metadata: Metadata
    spec: Spec
    status: Any = None

    def refers_to(self, pool: str, group: str) -> bool:
        reference = self.spec.pool_ref
        return reference is None or (reference.name, reference.group) == (pool, group)


class Objective(Manifest):
    spec: ObjectiveSpec


class Rewrite(Manifest):
    spec: RewriteSpec


KINDS: dict[str, type[Manifest]] = {"InferenceObjective": Objective, "InferenceModelRewrite": Rewrite}


def read_stored(item: dict[str, Any]) -> Manifest:
    """The API server has checked it, and a newer CRD may have fields that mean nothing here."""
    try:
        return KINDS[item["kind"]].model_validate(item, extra="ignore")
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
        manifest = document.validate(KINDS[kind])
        if manifest.api_version not in API_VERSIONS:
            raise document.fault(("apiVersion",), f"should be {' or '.join(API_VERSIONS)}")
        for index, rule in enumerate(manifest.spec.rules if isinstance(manifest, Rewrite) else ()):
            if not rule.targets:
                raise document.fault(("spec", "rules", index), "a rule with no `targets` would do nothing")
        if found.setdefault((manifest.api_version, kind, manifest.metadata.name), manifest) is not manifest:
            raise document.fault(("metadata", "name"), f"an earlier {kind} has this name")
    return list(found.values())


def publish(manifests: Iterable[Manifest], into: Objectives) -> None:
    """Older rewrites come first. Those of equal or unknown age keep their order."""
    manifests = list(manifests)
    preferred = {(m.kind, m.metadata.name) for m in manifests if m.api_version == API_VERSIONS[0]}
    kept = [m for m in manifests if m.api_version == API_VERSIONS[0] or (m.kind, m.metadata.name) not in preferred]
    kept.sort(key=lambda m: (m.metadata.creation_timestamp is None, m.metadata.creation_timestamp or ""))
    into.priorities = {m.metadata.name: m.spec.priority or 0 for m in kept if isinstance(m, Objective)}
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
