"""Watches the inference extension's objects: the pool, and its objectives and rewrites."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import NoReturn

from epp.api.errors import SetupError
from epp.datalayer import objectives
from epp.datalayer.kubernetes.client import Client, Complaint, Object, Resource
from epp.datalayer.kubernetes.mirror import Mirror
from epp.datalayer.kubernetes.pods import Target
from epp.state.pool import Pool

log = logging.getLogger(__name__)

POOL_VERSIONS = {objectives.POOL_GROUP: "v1", "inference.networking.x-k8s.io": "v1alpha2"}


def read_pool(pool: Object) -> Target:
    """`appProtocol` needs no reading: requests are routed alike over HTTP/1.1 and h2c."""
    try:
        spec = pool["spec"]
        if "targetPorts" in spec:
            labels, ports = spec["selector"]["matchLabels"], [port["number"] for port in spec["targetPorts"]]
        else:
            labels, ports = spec["selector"], [spec["targetPortNumber"]]
        target = Target(",".join(f"{key}={value}" for key, value in sorted(labels.items())), tuple(map(int, ports)))
        if target.selector and target.ports:
            return target
    except (LookupError, TypeError, AttributeError):
        pass
    raise ValueError("it needs a selector with at least one label, and a target port")


class PoolWatch:
    """Tells `follow` which pods the pool selects, and `follow_labels` the pool's own labels."""

    def __init__(
        self,
        client: Client,
        pool: Pool,
        group: str,
        follow: Callable[[Target | None], None],
        follow_labels: Callable[[Mapping[str, str]], None],
    ) -> None:
        if group not in POOL_VERSIONS:
            raise SetupError(f"--pool-group must be {' or '.join(POOL_VERSIONS)}, not {group!r}")
        self._pool, self._follow, self._follow_labels = pool, follow, follow_labels
        resource = Resource(group, POOL_VERSIONS[group], "inferencepools", pool.namespace)
        if_absent = (
            f"the cluster has no {resource} CRD; install the Gateway API Inference Extension's CRDs, "
            "or use --endpoint-selector with --endpoint-target-ports, which needs none"
        )

        def read(item: Object) -> tuple[Target, Mapping[str, str]]:
            return read_pool(item), item["metadata"].get("labels") or {}

        self._mirror = Mirror(client, resource, read, self._changed, if_absent)
        self._complaint = Complaint()

    async def run(self) -> NoReturn:
        await self._mirror.run({"fieldSelector": f"metadata.name={self._pool.name}"})

    def _changed(self) -> None:
        target, labels = self._mirror.items.get(self._pool.name, (None, {}))
        if target is None:
            self._complaint.say(
                f"waiting for InferencePool {self._pool.name} in namespace {self._pool.namespace}; "
                "create it, or check --pool and --namespace"
            )
        else:
            self._complaint.clear()
            log.info("following the InferencePool", extra={"selector": target.selector, "ports": target.ports})
        self._follow_labels(labels)
        self._follow(target)


def objective_mirrors(
    client: Client, namespace: str, publisher: objectives.Publisher
) -> dict[str, Mirror[objectives.Manifest]]:
    """One for each kind in each API version, by resource name. Any of their CRDs may be absent."""

    def read(api_version: str, kind: str, item: Object) -> objectives.Manifest | None:
        # The older schemas require `poolRef`. An object without it is a v1 one, seen through them.
        if api_version != objectives.V1 and not (item.get("spec") or {}).get("poolRef"):
            return None
        return objectives.read_stored({"spec": {}} | item | {"apiVersion": api_version, "kind": kind})

    def publish() -> None:
        found = [manifest for mirror in mirrors.values() for manifest in mirror.items.values()]
        publisher.offer(sorted(found, key=lambda manifest: manifest.metadata.name))

    mirrors: dict[str, Mirror[objectives.Manifest]] = {}
    for kind, api_versions in objectives.API_VERSIONS.items():
        for api_version in api_versions:
            group, version = api_version.split("/")
            resource = Resource(group, version, f"{kind.lower()}s", namespace, by_version=api_version == objectives.V1)
            mirrors[str(resource)] = Mirror(client, resource, partial(read, api_version, kind), publish)
    return mirrors
