"""One request, in terms that hold for every protocol."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from epp.api.endpoint import Endpoint
from epp.api.headers import HeaderEditing
from epp.api.pausing import unpaused
from epp.api.placement import Stage
from epp.api.response import SchedulingResult

BYTES_PER_TOKEN = 4
DEFAULT_FAIRNESS_ID = "default-flow"

_READ_FROM_BODY = (
    *("stream", "max_tokens", "prompt", "prompt_tokens", "token_counts", "token_ids", "generates_text"),
    *("cache_salt", "has_media", "choices", "batch_rows", "sequence", "raw_fields"),
)
"""The fields that start afresh when a changed body is parsed again."""


class BodyParser(Protocol):
    def parse(self, request: "Request") -> None: ...
    def rewrite_model(self, request: "Request", name: str) -> None: ...
    def set_field(self, request: "Request", name: str, value: Any) -> None: ...


@dataclass(frozen=True, slots=True)
class SequenceStep:
    """A call to a stateful model, which must reach the pod that served the earlier ones."""

    id: str
    start: bool = False
    end: bool = False


@dataclass(eq=False, slots=True, kw_only=True, repr=False)
class Request(HeaderEditing):
    """One client request, as its parser read it.

    `body`, `prompt` and `field()` are emptied once it is forwarded, so that a long stream does not hold them.
    """

    id: str = ""
    """From `x-request-id`, which the client may have chosen."""
    method: str = "POST"
    """The HTTP method."""
    path: str = "/"
    """Without the query string."""
    headers: dict[str, str] = field(default_factory=dict)
    """Names are lower case. Change them with `set_header` and `remove_header`."""
    body: bytes = b""
    """As it will be forwarded; for gRPC, one message with its five-byte prefix. If replaced, it is parsed again."""
    received_at: float = 0.0
    """When its headers came, on the `Context.now` clock."""

    protocol: str = ""
    """`openai`, `anthropic`, `oip` and so on; empty when no parser knows the route."""
    operation: str = ""
    """`completion`, `chat`, `embedding`, `response`, `infer`, `generate` and so on."""
    does_inference: bool = True
    """Experimental: false for a call that costs a server next to nothing, such as a model list. It never queues."""
    generates_text: bool = False
    """Experimental: whether a language model will prefill the prompt and decode an answer."""
    model: str = ""
    """The name that the client used."""
    target_model: str = ""
    """The name that the server will see, after any rewrite. Setting it is a rewrite."""
    model_version: str = ""
    """The version that an OIP request names, if any, after any rewrite."""
    target_version: str = ""
    """Experimental: the same, if it was a rewrite that chose it."""
    stream: bool = False
    """Whether the client asked for a streamed answer."""
    max_tokens: int | None = None
    """The client's limit on output tokens, if it gave one."""
    choices: int = 1
    """Experimental: how many answers will be generated, each of up to `max_tokens`. It is `n`, for each prompt."""

    prompt: bytes = b""
    """What a prefix cache would see, for hashing. It is not the plain text."""
    prompt_tokens: int = 0
    """Over all of the request's prompts. An estimate, unless `token_counts` is set."""
    token_counts: tuple[int, ...] | None = None
    """The exact length of each prompt, where it is known."""
    token_ids: Sequence[int] | None = None
    """Experimental: the first prompt's tokens, where the client sent them or a tokenizer gave them."""
    cache_salt: str = ""
    """Keeps this request's cached prefix apart from those with another salt."""
    has_media: bool = False
    """Whether the prompt has images, audio or video."""
    batch_rows: int = 1
    """The rows of a tensor request."""
    sequence: SequenceStep | None = None
    """Set for a call to a stateful OIP model."""

    priority: int = 0
    """From the request's objective. Below 0, it may be shed."""
    fairness_id: str = DEFAULT_FAIRNESS_ID
    """The tenant, for fair queueing and metrics."""
    profile: str = ""
    """The scheduling profile that is running."""
    stage: Stage = Stage.SERVE
    """Experimental: what the running profile's pick will do."""
    picks: Mapping[str, Sequence[Endpoint]] = field(default_factory=dict)
    """Experimental: the picks of the profiles that have run so far, best first."""
    pinned: Endpoint | None = None
    """Experimental: the endpoint that a `Prober` is testing with this request."""
    result: SchedulingResult | None = None
    """Experimental: where the request goes, from the moment that it is booked."""
    needs_response_body: bool = False
    """Experimental: set it before the request is sent to see its response's body, even with response bodies off."""
    subset: Collection[str] | None = None
    """Experimental: the hosts or addresses to which the gateway limits this request, if it does."""
    can_be_answered: bool = False
    """Experimental: whether a gateway is waiting that can pass on an `Answer`. For gRPC that takes full duplex."""
    dry_run: bool = False
    """True under `epp explain` and in a shadow config: nothing is booked or sent, so remember nothing."""

    raw_fields: Mapping[str, msgspec.Raw] = field(default_factory=dict)
    """Experimental: the undecoded top-level fields of a JSON body, for parsers to fill."""
    _header_changes: dict[str, str | None] = field(default_factory=dict)
    _slots: dict[Any, Any] = field(default_factory=dict)
    _parser: BodyParser | None = None
    _parsed_body: bytes = b""
    _written_model: str = ""
    """The name that the body or the path has now."""

    @property
    def versioned_target(self) -> str:
        """Experimental: `target_model` as a rewrite spells it, with `/versions/V` if it chose a version."""
        return f"{self.target_model}/versions/{self.target_version}" if self.target_version else self.target_model

    @property
    def is_grpc(self) -> bool:
        """Whether it is a gRPC call."""
        content_type = self.headers.get("content-type", "")
        return content_type == "application/grpc" or content_type.startswith(("application/grpc+", "application/grpc;"))

    def field(self, name: str, default: Any = None) -> Any:
        """Decodes one top-level field of a JSON body."""
        with unpaused():
            raw = self.raw_fields.get(name)
        if raw is None:
            return default
        try:
            return msgspec.json.decode(raw)
        except ValueError:  # Text that is not valid Unicode, or a number beyond a float's range.
            return json.loads(bytes(raw).decode(errors="replace"), parse_int=float)

    def set_field(self, name: str, value: Any) -> None:
        """Sets one top-level field of a JSON body, and leaves every other byte. Later plugins see the new request.

        It raises ValueError if the request has no such body.
        """
        if self._parser is None:
            raise ValueError("no parser knows this request's route, so it has no fields to set")
        with unpaused():
            self._parser.set_field(self, name, value)
            self._apply_edits()

    def _parse(self, parser: BodyParser) -> None:
        self._parser = parser
        parser.parse(self)
        self._parsed_body, self._written_model = self.body, self.model

    def _apply_edits(self) -> None:
        """Brings the fields in line with a replaced body, and the body in line with a new `target_model`."""
        if self._parser is None:
            return
        if self.body is not self._parsed_body:
            self._parse_again(self._parser)
        if self.target_model != self._written_model:
            self._parser.rewrite_model(self, self.target_model)
            self.remove_header("accept-encoding")  # The name cannot be put back in a compressed answer.
            self._written_model = self.target_model
        self._parsed_body = self.body

    def _parse_again(self, parser: BodyParser) -> None:
        before, model = {name: getattr(self, name) for name in _READ_FROM_BODY}, self.model
        for name in before:
            setattr(self, name, getattr(_BLANK, name))
        try:
            parser.parse(self)
        except Exception:  # A plugin may have translated the body to a format that only the server knows.
            for name, value in before.items():
                setattr(self, name, value)
        else:
            if self.model != self._written_model:
                self.target_model = self._written_model = self.model
        self.model = model

    def _release_body(self) -> None:
        self.body = self._parsed_body = self.prompt = b""
        self.raw_fields, self.token_ids = {}, None


_BLANK = Request()
