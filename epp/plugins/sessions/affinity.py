"""Keeps a session on the endpoint that served it last."""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from pydantic import Field

import epp
from epp.experimental import Bookkeeper, Placement, Shared, Stage
from epp.plugins.pins import Pins
from epp.plugins.sessions.identity import AgentIdentity, SessionIdProducer, SessionSource


class TokenHeader(epp.Params):
    header: str = Field(default="x-session-token", pattern=r"^[\w.-]+$")


class Source(epp.Params):
    header: str = ""
    attribute: str = ""
    producer: str = ""


class SessionIds(epp.Params):
    sources: tuple[Source, ...] = (Source(header="x-session-id"),)
    eviction_ttl_seconds: float = Field(default=300, gt=0)
    eviction_sweep_seconds: float = 10
    """Unused: old sessions go as new ones come."""


class _SessionAffinity(Bookkeeper, epp.ResponseHeaders, Shared):
    class Params(epp.Params):
        strategy: Literal["encoded_endpoint_header", "session_id"] = "encoded_endpoint_header"
        """Either the client sends back a token that names its endpoint, or the picker remembers its session id."""
        encoded_endpoint_header_config: TokenHeader = Field(default_factory=TokenHeader)
        """The `header` that carries the token, both ways."""
        session_id_config: SessionIds = Field(default_factory=SessionIds)
        """`sources` of the id (`header`, `attribute` or `producer`), and `evictionTtlSeconds`."""
        profile_name: str = ""
        """The profile whose pick the session keeps; otherwise the primary one."""

    params: Params

    def setup(self) -> None:
        self._by_token = self.params.strategy == "encoded_endpoint_header"
        self._header = self.params.encoded_endpoint_header_config.header.lower()
        self._tokens = epp.Slot(lambda e: base64.b64encode(f"{e.namespace}/{e.name}".encode()).decode())
        self._homes: epp.Slot[epp.Endpoint] = epp.Slot()
        now, lifetime = self.context.now, self.params.session_id_config.eviction_ttl_seconds
        self._pins = self.context.keep((self.name, "pins", lifetime), lambda: Pins(now, lifetime))
        self._sources = [self._reader(source) for source in self.params.session_id_config.sources]

    def on_placed(self, request: epp.Request, placement: Placement) -> None:
        kept_profile = self.params.profile_name
        if not (placement.profile == kept_profile if kept_profile else placement.stage is Stage.SERVE):
            return
        home = placement.endpoint
        if request.pinned is not None or any(each.suspect for each in self.context.endpoints):
            # Ejection borrows requests for its tests, which is no reason for their sessions to move.
            known = self._home(request, self.context.endpoints)
            if known is not None and (known.suspect or (home is request.pinned and not known.ejected)):
                home = known
        self._homes[request] = home
        if not self._by_token and (session := self._session_id(request)):
            self._pins.set(session, home, share=self.sharing)

    def on_headers(self, request: epp.Request, response: epp.Response) -> None:
        if self._by_token and (home := self._homes.get(request)) is not None:
            response.set_header(self._header, self._tokens[home])

    def take_updates(self) -> list[Any]:
        return self._pins.take_updates()

    def apply_updates(self, updates: list[Any], endpoints: Mapping[str, epp.Endpoint]) -> None:
        self._pins.apply_updates(updates, endpoints)

    def _home(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> epp.Endpoint | None:
        """A token is only ever compared with the candidates' own, so it cannot name another address."""
        if self._by_token:
            token = request.headers.get(self._header)
            return next((e for e in endpoints if self._tokens[e] == token), None) if token else None
        pinned = self._pins.get(session) if (session := self._session_id(request)) else None
        return pinned if pinned in endpoints else None

    def _session_id(self, request: epp.Request) -> str:
        return next(filter(None, (read(request) for read in self._sources)), "")

    def _reader(self, source: Source) -> Callable[[epp.Request], str]:
        if source.header:
            return lambda request: request.headers.get(source.header.lower(), "")
        if source.producer:
            return self.context.require(SessionSource, source.producer).session_id  # type: ignore[type-abstract]
        if not source.attribute:
            raise ValueError("each session id source needs a header, an attribute or a producer")
        if "agent" in source.attribute.lower():
            return self.context.require(AgentIdentity).session_id
        return self.context.require(SessionIdProducer).session_id


class SessionAffinityScorer(_SessionAffinity, epp.Scorer):
    """Scores 1 for the session's endpoint, and 0 for the others."""

    type_name = "session-affinity-scorer"

    def score(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> list[float]:
        home = self._home(request, endpoints)
        return [float(endpoint is home) for endpoint in endpoints]


class SessionAffinityFilter(_SessionAffinity, epp.Filter):
    """Keeps only the session's endpoint, or all if it has none among them."""

    type_name = "session-affinity-filter"

    def filter(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        home = self._home(request, endpoints)
        return endpoints if home is None else [home]
