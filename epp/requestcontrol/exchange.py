"""One request and its response, as the Director keeps them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from epp.api.errors import Reject
from epp.api.experimental_roles import Parser, ResponseFilter
from epp.api.metrics import Distribution
from epp.api.placement import Placement
from epp.api.request import Request
from epp.api.response import Response
from epp.requestcontrol.plugin_set import PluginSet
from epp.scheduling.record import Record

if TYPE_CHECKING:
    from epp.requestcontrol.pipeline import Pipeline


@dataclass(eq=False, slots=True)
class Exchange:
    """A request, from its headers to its end. Whoever opens one must pass it to `Director.close` on every path."""

    request: Request
    parser: Parser | None
    pipeline: Pipeline
    """The one that was current when the request came. A reload does not change it."""
    plugins: PluginSet
    """Those that concern the request's protocol, once that is known."""
    subset: Collection[str] | None = None
    """The addresses that the proxy allows, if it names any."""
    request_size: int = 0
    record: Record = field(default_factory=Record)
    waiting: asyncio.Task[None] | None = None
    placements: list[Placement] = field(default_factory=list)
    """Those that are not yet released, with the serving one last."""
    response: Response | None = None
    """Set when an endpoint is picked."""
    refusal: Reject | None = None
    interrupt: Callable[[Reject], None] | None = None
    """Its owner's way to answer in the server's place and close it. Without one, it cannot be evicted."""
    shadow: Exchange | None = None
    """A copy for the shadow config, whose bookkeepers follow the real placements."""
    usage_filter: ResponseFilter | None = None
    """Takes out the usage that we asked for and the client did not."""
    response_filters: tuple[ResponseFilter, ...] = ()
    scheduling_seconds: float | None = None
    chunk_gaps: Distribution | None = None
    """Where an observer wants the time between response chunks."""
    last_chunk_at: float = 0.0
    chunk_seconds: float = 0.0
    """The time that plugins and filters have spent on the response's chunks."""
    bodies_on: bool = True
    started: bool = False
    closed: bool = False

    @property
    def model_was_rewritten(self) -> bool:
        return bool(self.request.model) and self.request.model != self.request.target_model


class Observer(Protocol):
    """Telemetry. It is not told of dry runs."""

    def on_routed(self, exchange: Exchange) -> None:
        """The request is about to be forwarded; its headers can still be changed."""

    def on_closed(self, exchange: Exchange) -> None:
        """Once for every exchange, whether it was routed, refused or abandoned."""
