"""Roles that may still change, in the order in which a request meets them."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Protocol

from epp.api.endpoint import Endpoint
from epp.api.errors import Reject
from epp.api.placement import Outcome, Placement
from epp.api.plugin import Plugin
from epp.api.request import Request
from epp.api.response import Response, SchedulingResult


class ResponseFilter(Protocol):
    def feed(self, chunk: bytes, last: bool) -> bytes:
        """Returns the bytes to pass on. Any that are held back come out when `last` is true."""


class Parser(Plugin):
    """Reads one protocol's requests and responses."""

    @abstractmethod
    def claim(self, request: Request) -> int:
        """From the headers alone: 0 for another parser's route, else how specific the match is. The highest wins."""

    @abstractmethod
    def parse(self, request: Request) -> None:
        """Fills in the request from its path and body, which may be empty, or raises `Reject`."""

    def rewrite_model(self, request: Request, name: str) -> None:
        """Makes the server see `name` in place of `request.model`, changing nothing else."""

    def set_field(self, request: Request, name: str, value: Any) -> None:
        """Changes one top-level field of `request.body`, for `Request.set_field`."""
        raise ValueError("the body of this kind of request has no fields to set")

    def ask_for_usage(self, request: Request) -> ResponseFilter | None:
        """Makes the server report usage where it would not. Returns a filter that hides that from the client."""
        return None

    def is_handshake(self, request: Request) -> bool:
        """Whether a request with an `upgrade` header is parsed with no body, and all that follows passes unread."""
        return False

    def error_body(self, refusal: Reject) -> Any:
        """A refusal as this protocol's JSON; None for OpenAI's error object."""

    def response_filter(self, request: Request, response: Response) -> ResponseFilter | None:
        """Reads `response.usage`, and gives the client its model name back. Not asked for compressed responses."""
        return None


class RequestHeaders(Plugin):
    """Sees each parsed request before the validators do. A crash is a 500."""

    @abstractmethod
    def on_request(self, request: Request) -> None:
        """Runs after parsing and before validation. May set `request.fairness_id`."""


class SaturationDetector(Plugin):
    """Says how full the pool is, for shedding and for the queue."""

    guards_queue: bool = False
    """Set on the detector that flow control dispatches by."""

    @abstractmethod
    def saturation(self, endpoints: Sequence[Endpoint]) -> float:
        """1 or more means full. `endpoints` is never empty."""

    def stage_saturation(self, stage: str, endpoints: Sequence[Endpoint]) -> float:
        """The same for the pool's `prefill` or `decode` pods, which admission asks about separately."""
        return self.saturation(endpoints)

    def at_capacity(self, endpoints: Sequence[Endpoint]) -> Collection[Endpoint]:
        """Those that flow control must not dispatch to. A request that no other could serve keeps waiting."""
        return ()


class Preparer(Plugin):
    """Does work for a request that has to be waited for, before it is queued."""

    deadline: float = 0.4
    """Seconds. Past it, or on an error, the request goes on without this plugin's work."""

    def wants(self, request: Request) -> bool:
        """A request that no preparer wants is routed with no task."""
        return True

    @abstractmethod
    async def prepare(self, request: Request) -> None:
        """The one hook on the request path that may wait, for a tokenizer for example."""


class QueuedRequest(Protocol):
    @property
    def request(self) -> Request: ...

    @property
    def enqueued_at(self) -> float: ...

    @property
    def expires_at(self) -> float: ...


class OrderingPolicy(Plugin):
    """Orders the queued requests of one tenant."""

    @abstractmethod
    def sort_key(self, item: QueuedRequest) -> float:
        """Within a flow the lowest key goes first, and equal keys go in order of arrival."""


class FlowHead(tuple[float, int]):
    """The (sort key, arrival number) of a flow's first request."""

    enqueued_at: float


class FairnessPolicy(Plugin):
    """Chooses which tenant's queued request goes next."""

    shares_queue_space: ClassVar[bool] = False
    """If true, a full band makes room for a short flow by refusing the last request of its longest."""

    @abstractmethod
    def next_flow(self, heads: Mapping[str, FlowHead]) -> str:
        """Chooses a flow of one band. `heads` has each one's best (sort key, arrival), least recently served first."""


class UsageLimitPolicy(Plugin):
    """Says how full the pool may get for each priority."""

    ask_again_in: ClassVar[float | None] = None
    """Seconds, for a policy whose ceilings may rise with no change in the pool."""

    @abstractmethod
    def ceiling(self, priority: int) -> float:
        """The saturation at which this band stops dispatching."""

    def ceiling_among(self, priority: int, priorities: Sequence[int], saturation: float) -> float:
        """Override it for a ceiling that depends on the priorities in use (highest first), or on the saturation."""
        return self.ceiling(priority)


class Screener(Plugin):
    """Narrows the endpoints before any profile runs. A crash is a 500."""

    @abstractmethod
    def screen(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """Keeps the endpoints that could ever serve the request, for every profile, or raises `Reject`.

        It also runs before a request is queued, so it must remember nothing.
        """


class Admitter(Plugin):
    """Accepts or refuses a request, given the endpoints that could serve it. A crash is a 500."""

    @abstractmethod
    def admit(self, request: Request, endpoints: Sequence[Endpoint]) -> bool:
        """False refuses the request with 429."""


class Steerer(Plugin):
    """States a preference that holds for every profile. One that crashes is skipped."""

    @abstractmethod
    def avoid(self, request: Request, endpoints: Sequence[Endpoint]) -> Collection[Endpoint]:
        """Endpoints that a profile may use only if no other could serve the request. Health and capacity come first."""

    def describe(self, endpoint: Endpoint) -> str:
        """For `epp status`: why the endpoint is avoided, if it is."""
        return ""


class Prober(Plugin):
    """Sends some requests to an endpoint in order to test it."""

    @abstractmethod
    def probe(self, request: Request, endpoints: Sequence[Endpoint]) -> Endpoint | None:
        """An endpoint to test with this request, whatever its health. It becomes `request.pinned`.

        The first profile whose filters let it through picks it. Not asked in a dry run.
        """


class Bookkeeper(Plugin):
    """Keeps count of what is on each endpoint. Neither hook runs in a dry run."""

    @abstractmethod
    def on_placed(self, request: Request, placement: Placement) -> None:
        """Runs for each stage, in the same step as the pick and with the serving one last. `request.result` is set.

        After a fallback it runs again, for the endpoint that served, and the request's body is gone by then.
        """

    def on_released(self, request: Request, placement: Placement, why: Outcome) -> None:
        """Runs once for each placement: for the serving one after `on_complete`, and for others when they are done."""


class Booked(Plugin):
    """Hears once of each request that is booked."""

    @abstractmethod
    def on_booked(self, request: Request, result: SchedulingResult) -> None:
        """Sees all of a request's picks at once, but not a fallback: prefer `Bookkeeper`. Never runs in a dry run."""


class ResponseStart(Plugin):
    """Hears when an answer starts. One that crashes is skipped."""

    @abstractmethod
    def on_start(self, request: Request, response: Response) -> None:
        """Runs at the first response chunk, or at the response headers when bodies are off."""


class ResponseMetadata(Plugin):
    """Tells the gateway about a finished response, such as its cost for a rate limit."""

    @abstractmethod
    def metadata(self, request: Request, response: Response) -> Mapping[str, Mapping[str, Any]]:
        """JSON values for the gateway's dynamic metadata, by namespace and key. Asked at the end of a response's body.

        The gateway takes only the namespaces that its ext-proc filter lists in `receiving_namespaces`.
        """


class PodWatcher(Plugin):
    """Follows the labels of pods that need not be in the pool."""

    pod_selector: str = ""
    """Set it in `setup`, in kubectl's syntax. It selects from all the pods of the pool's namespace."""

    @abstractmethod
    def on_pods(self, pods: Sequence[Mapping[str, str]]) -> None:
        """Takes the labels of each ready pod, whenever they change. It never runs without Kubernetes."""


class PoolObserver(Plugin):
    """Hears of changes to the pool's endpoints."""

    @abstractmethod
    def on_endpoint_removed(self, endpoint: Endpoint) -> None:
        """Requests may still be in flight there. State in a `Slot` needs no cleaning."""

    def on_scraped(self, endpoint: Endpoint) -> None:
        """`endpoint.metrics` is a new reading, or has expired and is None."""

    def on_cache_emptied(self, endpoint: Endpoint) -> None:
        """The server has lost its KV cache, by a restart or a sleep."""


class Shared(Plugin):
    """State that active replicas exchange. Name endpoints by address, and keep to what msgpack can carry.

    A replica that starts later replays recent updates in order, and an update may arrive twice.
    """

    sharing: bool = False
    """Set while there is a state store. Collect no updates without one."""
    replays: bool = True
    """Set it to False if old updates mean nothing. A replica then hears only those sent while it is listening."""

    @abstractmethod
    def take_updates(self) -> list[Any]:
        """What this replica has learned since the last call. It is called every few seconds at the least."""

    @abstractmethod
    def apply_updates(self, updates: list[Any], endpoints: Mapping[str, Endpoint]) -> None:
        """Takes in another replica's updates. `endpoints` is the pool, by address."""


class Background(Plugin):
    """Does work of its own, off the request path."""

    @abstractmethod
    async def run(self) -> None:
        """Runs until the picker stops or its config is reloaded, and is restarted if it raises."""
