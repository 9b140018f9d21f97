"""Chooses where endpoints and objectives come from, and sets that up."""

import contextlib
import hashlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Self

from epp.api.endpoint import Endpoint
from epp.api.errors import SetupError
from epp.api.limits import Limits
from epp.api.plugin import Plugin
from epp.datalayer import listed, objectives
from epp.datalayer.followed_file import FollowedFile
from epp.datalayer.kubernetes import credentials, inference
from epp.datalayer.kubernetes.access import Authorizer
from epp.datalayer.kubernetes.client import Client
from epp.datalayer.kubernetes.election import LEASE_SECONDS, Election, Terms
from epp.datalayer.kubernetes.pods import Pods, Target, watch_labels
from epp.datalayer.kubernetes.proxy import PodProxy
from epp.datalayer.sources.file_discovery import FileDiscovery
from epp.state.objectives import Objectives
from epp.state.pool import Pool
from epp.yamlfiles.documents import Document

log = logging.getLogger(__name__)

MAX_TARGET_PORTS = 8


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of the same names."""

    pool: str = ""
    namespace: str = ""
    pool_group: str = objectives.POOL_GROUP
    endpoint_selector: str = ""
    endpoint_target_ports: Sequence[int] = ()
    kubeconfig: str = ""
    context: str = ""
    endpoints: str = ""
    endpoints_file: Path | None = None
    objectives_file: Path | None = None
    ha_enable_leader_election: bool = False
    ha_lease_name: str = ""
    ha_lease_duration: float = LEASE_SECONDS
    ha_renew_deadline: float | None = None
    ha_retry_period: float | None = None

    @classmethod
    def from_flags(cls, flags: object) -> Self:
        return cls(**{setting.name: getattr(flags, setting.name) for setting in fields(cls)})

    @property
    def pool_name(self) -> str:
        """The same in every replica, since it names their Lease and their shared state."""
        if self.pool or not self.endpoint_selector:
            return self.pool or "default"
        pod = os.environ.get("POD_NAME", "").rsplit("-", 2)  # DEPLOYMENT-HASH-SUFFIX
        if len(pod) == 3:
            return pod[0]
        return f"selector-{hashlib.sha256(self.endpoint_selector.encode()).hexdigest()[:8]}"


@dataclass
class Discovery:
    jobs: dict[str, Callable[[], Awaitable[None]]] = field(default_factory=dict)
    """For the caller to run until shutdown."""
    is_leader: Callable[[], bool] | None = None
    resign: Callable[[], None] = lambda: None
    authorize: Callable[[str, str], Awaitable[int]] | None = None
    """Only with Kubernetes."""
    watch_pods: Callable[[str, Callable[[Sequence[Mapping[str, str]]], None]], Awaitable[None]] | None = None
    """The same. It takes a label selector, and what to tell of those pods."""
    proxy: Callable[[Endpoint, str, str, int, str, bytes | None, int], Awaitable[tuple[int, bytes]]] | None = None
    """Only with Kubernetes, from outside the cluster."""


@contextlib.asynccontextmanager
async def start(
    settings: Settings, pool: Pool, into: Objectives, limits: Limits, plugins: Sequence[Plugin] = ()
) -> AsyncIterator[Discovery]:
    """Listed endpoints are in the pool on entry. Those from Kubernetes come once the jobs run."""
    plugin = next((plugin for plugin in plugins if isinstance(plugin, FileDiscovery)), None)
    _check(settings, plugin is not None)
    discovery = Discovery()
    namespace = settings.namespace or os.environ.get("NAMESPACE")
    publisher = objectives.Publisher(into, settings.pool, settings.pool_group)
    if settings.objectives_file:
        discovery.jobs["objectives-file"] = await _load_objectives(settings.objectives_file, publisher, limits)

    if plugin or settings.endpoints or settings.endpoints_file:
        pool.namespace = namespace or "default"
        members = listed.Listed(pool, resolves_names=plugin is None or plugin.resolves_names)
        discovery.jobs["host-names"] = members.keep_resolving
        if path := Path(plugin.params.path) if plugin else settings.endpoints_file:
            file = FollowedFile(path, limits, lambda documents: members.replace(listed.read_file(documents, str(path))))
            await file.load()
            if plugin is None or plugin.params.watch_file:
                discovery.jobs["endpoints-file"] = file.follow
        else:
            await members.replace(listed.read_flag(settings.endpoints))
        yield discovery
    else:
        source = credentials.find(settings.kubeconfig, settings.context)
        pool.namespace = namespace or source.namespace or "default"
        async with Client(source) as client:
            _use_kubernetes(discovery, client, settings, pool, publisher)
            yield discovery


def _check(settings: Settings, has_plugin: bool) -> None:
    ways = {
        "--pool": settings.pool and not has_plugin,  # Beside the plugin it is only a name, as in the Go picker.
        "--endpoint-selector": settings.endpoint_selector.strip(),
        "--endpoints": settings.endpoints,
        "--endpoints-file": settings.endpoints_file,
        "the config's file-discovery": has_plugin,
    }
    chosen = [way for way, given in ways.items() if given]
    if not chosen:
        raise SetupError(
            "say where the model servers are: give --pool NAME, --endpoint-selector, --endpoints or --endpoints-file"
        )
    if len(chosen) > 1:
        raise SetupError(f"{chosen[0]} and {chosen[1]} both say where the model servers are; keep one")
    if chosen == ["--endpoint-selector"]:
        if not 1 <= len(set(settings.endpoint_target_ports)) <= MAX_TARGET_PORTS:
            raise SetupError(f"--endpoint-selector needs --endpoint-target-ports, with 1 to {MAX_TARGET_PORTS} ports")
    elif settings.endpoint_target_ports:
        log.warning("--endpoint-target-ports has no effect without --endpoint-selector")
    if settings.ha_enable_leader_election and chosen[0] not in ("--pool", "--endpoint-selector"):
        raise SetupError(f"--ha-enable-leader-election needs Kubernetes, which {chosen[0]} does not use; drop the flag")


async def _load_objectives(
    path: Path, publisher: objectives.Publisher, limits: Limits
) -> Callable[[], Awaitable[None]]:
    async def apply(documents: list[Document]) -> None:
        manifests = objectives.read_written(documents, str(path))
        # A selector may yet match, once the pool's labels are known.
        by_name = [item for item in manifests if not getattr(item.spec, "pool_selector", None)]
        if others := [item.metadata.name for item in by_name if not publisher.applies(item)]:
            log.warning("ignoring objects that are for another pool", extra={"file": str(path), "names": others})
        publisher.offer(manifests)

    file = FollowedFile(path, limits, apply)
    await file.load()
    return file.follow


def _use_kubernetes(
    discovery: Discovery, client: Client, settings: Settings, pool: Pool, publisher: objectives.Publisher
) -> None:
    pods = Pods(client, pool)
    mirrors = {}
    if settings.pool:
        watch = inference.PoolWatch(client, pool, settings.pool_group, pods.follow, publisher.follow_labels)
        discovery.jobs["pool"] = watch.run
        if not settings.objectives_file:
            mirrors = inference.objective_mirrors(client, pool.namespace, publisher)
    else:
        pods.follow(Target(settings.endpoint_selector, tuple(dict.fromkeys(settings.endpoint_target_ports))))

    async def watch_pods() -> None:
        for mirror in mirrors.values():  # Pods make the picker ready, and its first request must not miss a rewrite.
            await mirror.answered.wait()
        await pods.run()

    discovery.jobs |= {name: mirror.run for name, mirror in mirrors.items()} | {"pods": watch_pods}
    discovery.watch_pods = partial(watch_labels, client, pool.namespace)
    discovery.authorize = Authorizer(client).authorize
    if not credentials.in_cluster():
        discovery.proxy = PodProxy(client).request
    if settings.ha_enable_leader_election:
        timing = settings.ha_lease_duration, settings.ha_renew_deadline, settings.ha_retry_period
        election = Election(client, pool, Terms(settings.ha_lease_name, *timing))
        discovery.jobs["election"] = election.run
        discovery.is_leader, discovery.resign = election.is_leader, election.resign
