"""Fills the pool with the ready pods that a selector picks."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from epp.api.endpoint import Endpoint
from epp.datalayer.kubernetes.client import Client, Object, Resource
from epp.datalayer.kubernetes.mirror import Mirror
from epp.state.pool import Pool

ACTIVE_PORTS = ("llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports")


@dataclass(frozen=True)
class Target:
    selector: str
    """In Kubernetes' own syntax. The API server does the matching."""
    ports: tuple[int, ...]


@dataclass(frozen=True)
class Pod:
    uid: str
    ip: str
    labels: Mapping[str, str]
    active_ports: frozenset[int] | None
    """None means all."""
    node_ip: str = ""
    hostname: str = ""


def read_pod(pod: Object) -> Pod | None:
    metadata, status = pod["metadata"], pod.get("status") or {}
    ready = any(c.get("type") == "Ready" and c.get("status") == "True" for c in status.get("conditions") or ())
    if not ready or not status.get("podIP"):
        return None
    annotations = metadata.get("annotations") or {}
    listed = next((annotations[key] for key in ACTIVE_PORTS if key in annotations), None)
    words = [word.strip() for word in (listed or "").split(",")]
    active = None if listed is None else frozenset(int(word) for word in words if word.isdecimal() and len(word) <= 5)
    labels, hostname = metadata.get("labels") or {}, (pod.get("spec") or {}).get("hostname", "")
    return Pod(metadata["uid"], status["podIP"], labels, active, status.get("hostIP", ""), hostname)


async def watch_labels(
    client: Client, namespace: str, selector: str, tell: Callable[[Sequence[Mapping[str, str]]], None]
) -> NoReturn:
    """Tells the labels of the ready pods that `selector` picks, in the pool or not, whenever they change."""
    resource = Resource("", "v1", "pods", namespace)
    mirror: Mirror[Pod] = Mirror(
        client, resource, read_pod, lambda: tell([pod.labels for pod in mirror.items.values()])
    )
    await mirror.run({"labelSelector": selector})


class Pods:
    def __init__(self, client: Client, pool: Pool) -> None:
        self._pool = pool
        resource = Resource("", "v1", "pods", pool.namespace)
        if_absent = "the server does not serve pods; check that the kubeconfig names a Kubernetes API server"
        self._mirror = Mirror(client, resource, read_pod, self._publish, if_absent)
        self._target: Target | None = None
        self._watching: Target | None = None
        self._retargeted = asyncio.Event()
        self._uids: dict[str, str] = {}

    def follow(self, target: Target | None) -> None:
        """None unloads the pool. After any other change, the old endpoints serve until the new ones are listed."""
        if target != self._target:
            self._target = target
            self._retargeted.set()
            if target is None:
                self._pool.unload()

    async def run(self) -> NoReturn:
        while True:
            self._retargeted.clear()
            self._watching = self._target
            tasks: list[asyncio.Task[object]] = [asyncio.create_task(self._retargeted.wait())]
            if self._target is not None:
                tasks.append(asyncio.create_task(self._mirror.run({"labelSelector": self._target.selector})))
            try:
                for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                    task.result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    def _publish(self) -> None:
        if self._target is None or self._target != self._watching:
            return
        pods, namespace = self._mirror.items, self._pool.namespace
        # A pod that was replaced out of sight may have its old name and address, but has none of its cache or load.
        if replaced := {name for name, pod in pods.items() if self._uids.get(name, pod.uid) != pod.uid}:
            self._pool.replace([endpoint for endpoint in self._pool.endpoints if endpoint.pod not in replaced])
        self._uids = {name: pod.uid for name, pod in pods.items()}
        self._pool.replace(
            Endpoint(
                name=f"{name}-rank-{rank}",
                host=pod.ip,
                port=port,
                namespace=namespace,
                pod=name,
                labels=pod.labels,
                hostname=pod.hostname,
                node_host=pod.node_ip,
            )
            for name, pod in pods.items()
            for rank, port in enumerate(self._target.ports)
            if pod.active_ports is None or port in pod.active_ports
        )
