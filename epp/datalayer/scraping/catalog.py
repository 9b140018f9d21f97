"""Reads which models a server holds, through whichever API it has for that."""

import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar
from urllib.parse import quote

import msgspec

from epp.api.endpoint import ModelInfo, TensorSpec
from epp.datalayer.scraping.client import Link
from epp.datalayer.scraping.errors import Absent, ScrapeError, Unreachable, Unreadable

T = TypeVar("T")

DETAIL_SECONDS = 10.0
"""How long a model's signature and batching are trusted: a reload may change them."""
DETAILS_PER_READ = 16
MAX_TORCHSERVE_MODELS = 1000
_BLANK = ModelInfo()


@dataclass(frozen=True, slots=True)
class Catalog:
    ready: Mapping[str, ModelInfo]
    loading: frozenset[str] = frozenset()
    waiting: float | None = None
    """The queue, where the same API reports it."""


async def _get(link: Link, port: int, path: str, kind: type[T], body: bytes | None = None) -> T:
    page = await link.fetch(port, path, body)
    try:
        return msgspec.json.decode(page, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise Unreadable(f"port {port} did not send the JSON of a model list") from None


class _Named(msgspec.Struct):
    name: str


class _IndexEntry(_Named):
    version: str | None = None
    state: str | None = None


class _Tensor(_Named):
    datatype: str = ""
    shape: tuple[int, ...] = ()
    optional: bool = False


class _Metadata(msgspec.Struct):
    inputs: list[_Tensor] | None = None


class _DynamicBatching(msgspec.Struct):
    preferred_batch_size: tuple[int, ...] = ()
    max_queue_delay_microseconds: int = 0


class _TritonConfig(msgspec.Struct):
    input: tuple[_Tensor, ...] = ()
    max_batch_size: int = 0
    dynamic_batching: _DynamicBatching | None = None


@dataclass(eq=False)
class Repository:
    """The Open Inference Protocol's repository index, with each model's metadata and Triton's config."""

    link: Link
    now: Callable[[], float]
    _details: dict[str, tuple[float, ModelInfo]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Starts from what was known before a reload, since details are read only a few at a time."""
        self._details = {name: (0.0, info) for name, info in (self.link.endpoint.models or {}).items()}

    async def server_name(self, port: int) -> str:
        try:
            return (await _get(self.link, port, "/v2", _Named)).name
        except ScrapeError:
            return ""

    async def read(self, port: int) -> Catalog:
        index = await _get(self.link, port, "/v2/repository/index", list[_IndexEntry], b"{}")
        held: dict[str, frozenset[str]] = {}
        for entry in index:
            if entry.state == "READY":
                held[entry.name] = held.get(entry.name, frozenset()).union([entry.version] if entry.version else [])
        listed = self.link.endpoint.models or {}
        self._details = {
            name: (due_at, info)
            for name, (due_at, info) in self._details.items()
            # A load through the picker leaves a blank entry, and may have changed the signature.
            if info.versions == held.get(name) and (listed.get(name) != _BLANK or info == _BLANK)
        }
        await self._refresh_details(port, held)
        return Catalog(
            {
                name: self._details[name][1] if name in self._details else ModelInfo(versions=held[name])
                for name in held
            },
            # MLServer calls a model UNKNOWN while it loads.
            frozenset(entry.name for entry in index if entry.state in ("LOADING", "UNKNOWN")),
        )

    async def _refresh_details(self, port: int, held: Mapping[str, frozenset[str]]) -> None:
        """A few models at a time, so that a server with thousands still has its list followed closely."""
        due = ((self._details[name][0] if name in self._details else 0.0, name) for name in held)
        for due_at, name in heapq.nsmallest(DETAILS_PER_READ, due):
            if due_at > self.now():
                return
            try:
                self._details[name] = (self.now() + DETAIL_SECONDS, await self._describe(port, name, held[name]))
            except Unreachable:
                return
            except ScrapeError:  # Due again at once, but behind the others.
                known = self._details[name][1] if name in self._details else ModelInfo(versions=held[name])
                self._details[name] = (self.now(), known)

    async def _describe(self, port: int, name: str, versions: frozenset[str]) -> ModelInfo:
        path = f"/v2/models/{quote(name, safe='')}"
        tensors = (await _get(self.link, port, path, _Metadata)).inputs or ()
        config = None
        if self.link.endpoint.traits.model_config:
            try:
                config = await _get(self.link, port, f"{path}/config", _TritonConfig)
            except Absent:
                config = None
        if config is None and len(versions) > 1:  # Only Triton gives all versions one signature.
            tensors = ()
        optional = {tensor.name for tensor in config.input if tensor.optional} if config else set()
        inputs = tuple(TensorSpec(t.name, t.datatype, t.shape, t.name in optional) for t in tensors)
        info = ModelInfo(versions=versions, inputs=inputs)
        if config is None or (batching := config.dynamic_batching) is None:
            return info
        # Triton stops waiting as soon as it can form any preferred size.
        size = min(batching.preferred_batch_size, default=config.max_batch_size)
        return replace(info, batch_size=max(0, size), batch_window=_seconds(batching.max_queue_delay_microseconds, 1e6))


class _Registered(msgspec.Struct, rename="camel"):
    model_name: str


class _Registry(msgspec.Struct):
    models: list[_Registered]


class _Worker(msgspec.Struct):
    status: str = ""


class _JobQueue(msgspec.Struct, rename="camel"):
    pending_requests: int = 0


class _Version(msgspec.Struct, rename="camel"):
    model_version: str = ""
    min_workers: int = 0
    batch_size: int = 0
    max_batch_delay: int = 0
    workers: tuple[_Worker, ...] = ()
    job_queue_status: _JobQueue = msgspec.field(default_factory=_JobQueue)


async def read_torchserve(link: Link, port: int) -> Catalog:
    """TorchServe's health routes say ready before any worker has loaded, so only a worker's own status counts."""
    ready, loading, waiting = {}, set(), 0
    for name in await _torchserve_names(link, port):
        try:
            versions = await _get(link, port, f"/models/{quote(name, safe='')}/all", list[_Version])
        except Absent:  # Unregistered a moment ago.
            continue
        waiting += sum(max(0, version.job_queue_status.pending_requests) for version in versions)
        serving = [v for v in versions if any(worker.status == "READY" for worker in v.workers)]
        if serving:
            ready[name] = ModelInfo(
                versions=frozenset(version.model_version for version in serving),
                batch_size=max(0, serving[0].batch_size),
                batch_window=_seconds(serving[0].max_batch_delay, 1e3),
            )
        if any(version.min_workers and version not in serving for version in versions):
            loading.add(name)
    return Catalog(ready, frozenset(loading), min(waiting, 1 << 31))


async def _torchserve_names(link: Link, port: int) -> list[str]:
    page_size, names = 100, list[str]()  # The most that TorchServe gives at once.
    while len(names) < MAX_TORCHSERVE_MODELS:
        page = await _get(link, port, f"/models?limit={page_size}&next_page_token={len(names)}", _Registry)
        names += [model.model_name for model in page.models[:page_size]]
        if len(page.models) < page_size:
            return names
    raise Unreadable(f"port {port} lists {MAX_TORCHSERVE_MODELS} models or more")


class _Listed(msgspec.Struct):
    id: str


class _Listing(msgspec.Struct):
    data: list[_Listed]


async def read_openai(link: Link, port: int, path: str) -> Catalog:
    """vLLM lists its LoRA adapters here too."""
    listing = await _get(link, port, path, _Listing)
    return Catalog(dict.fromkeys((model.id for model in listing.data), ModelInfo()))


def _seconds(count: int, per_second: float) -> float:
    return min(max(0, count), 1 << 53) / per_second
