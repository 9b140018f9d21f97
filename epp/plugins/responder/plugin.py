"""The plugin that recognises calls about the whole pool, and hands each to the code that answers it."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property, partial
from typing import Literal
from urllib.parse import unquote

from pydantic import Field

import epp
from epp.experimental import Duration, Preparer, Screener
from epp.plugins.models.holders import Sieve
from epp.plugins.parsers.oip.routes import STANDARD_SERVICE
from epp.plugins.parsers.oip.torchserve import is_another_server
from epp.plugins.responder import index, management, model_list, status
from epp.plugins.responder.calls import Access
from epp.plugins.responder.survey import Survey, Turnstile

Job = Callable[[Survey], Awaitable[None]]

_MAX_OPEN_READS, _MAX_OPEN_CHANGES = 64, 16
_ABOUT_A_MODEL = ("model-metadata", "model-config", "model-stats")
_MODEL_ROUTE = re.compile(r"/v2/models/[^/]+(?:/versions/[^/]+)?(?:/ready)?")
_REPOSITORY_ROUTE = re.compile(r"/v2/repository(?:/[^/]+)?/models/([^/]+)/(?:un)?load")
_ADAPTER_ROUTES = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")


class PoolResponder(Preparer, Screener):
    """Answers model lists, readiness and health for the whole pool, and sends loads and unloads to every pod concerned.

    It calls the pods' serving port with the client's own headers. If no pod answers a read, that goes to one pod.
    """

    type_name = "pool-responder"
    implicit = True

    class Params(epp.Params):
        enabled: bool = True
        """False sends each of these calls to one pod."""
        path_prefix: str = Field(default="", pattern="^(/[^/]+)*$")
        """A prefix that the gateway strips after the pick, such as `/team-a`."""
        scheme: Literal["http", "https"] = "http"
        """Of the pods' serving port. With https their certificates are verified, since clients' keys are sent."""
        ca_cert_path: str = ""
        timeout: Duration = Field(default=5.0, gt=0)
        """How long the pods have to answer a read."""
        load_timeout: Duration = Field(default=280.0, gt=0)
        """How long they have to load or unload. Keep it below the gateway's own wait for the picker."""

    params: Params

    def setup(self) -> None:
        self.deadline = 2 * (self.params.timeout + self.params.load_timeout)  # The calls' own deadlines come first.
        self._sieve = Sieve(self.context)
        self._turnstile = Turnstile()
        self._open = {False: 0, True: 0}
        """Surveys in progress, by whether they change anything."""

    def wants(self, request: epp.Request) -> bool:
        if self._is_forbidden(request):
            return True
        if request.does_inference or request.dry_run or not (self.params.enabled and request.can_be_answered):
            return False
        return bool(self.context.endpoints) and bool(self._change(request) or self._read(request))

    async def prepare(self, request: epp.Request) -> None:
        if self._is_forbidden(request):
            raise epp.Reject("loading and unloading models is turned off at this gateway", 403)
        change = self._change(request)
        job, is_change = change or self._read(request), change is not None
        if is_change and self._open[True] >= _MAX_OPEN_CHANGES:
            raise epp.Reject("too many loads and unloads are in progress", 429, retry_after=1)
        if job is None or (not is_change and self._open[False] >= _MAX_OPEN_READS):
            return  # In a flood of reads, one pod's answer is better than none.
        self._open[is_change] += 1
        try:
            await self._turnstile.enter()
            async with self._access.caller(request) as caller:
                deadline = asyncio.get_running_loop().time() + self.params.timeout
                await job(Survey(request, self.context, caller, deadline, self._turnstile))
        finally:
            self._open[is_change] -= 1

    def screen(self, request: epp.Request, endpoints: Sequence[epp.Endpoint]) -> Sequence[epp.Endpoint]:
        if request.does_inference:
            return endpoints
        if (spokesman := status.SPOKESMAN.get(request)) is not None and spokesman in endpoints:
            return [spokesman]
        if request.operation not in _ABOUT_A_MODEL:
            return endpoints
        # Where several kinds of server hold a model, the one that says most about it always speaks.
        holders = self._sieve.keep(self._sieve.holders(request, endpoints), is_another_server)
        return self._sieve.keep(holders, _has_model_config) or holders or endpoints

    @cached_property
    def _access(self) -> Access:
        params, limit = self.params, self.context.limits.metrics_page_bytes
        try:
            return Access.over_tls(limit, params.ca_cert_path) if params.scheme == "https" else Access(limit)
        except OSError:
            raise epp.Reject(f"the caCertPath of {self.name!r} is not a readable file of certificates", 500) from None

    def _is_forbidden(self, request: epp.Request) -> bool:
        return not self.context.limits.model_management and management.is_management_call(request)

    def _route(self, request: epp.Request) -> str:
        """The path, or gRPC method, as the pods know it. Only standard spellings are answered.

        Under any other prefix a pod would have refused the call, and the gateway may rely on that to guard a route.
        """
        if request.is_grpc:
            return request.path.removeprefix(STANDARD_SERVICE) if request.path.startswith(STANDARD_SERVICE) else ""
        prefix = self.params.path_prefix
        return request.path.removeprefix(prefix) if request.path.startswith(f"{prefix}/") else ""

    def _read(self, request: epp.Request) -> Job | None:
        route, operation = self._route(request), request.operation
        if operation == "repository-index" and route in (index.INDEX_PATH, "RepositoryIndex"):
            return index.answer_index if request.method == "POST" else None
        if request.method != "GET" and not (request.is_grpc and operation):
            return None
        if route == model_list.MODELS_PATH:
            return model_list.answer_model_list
        if route in ("/v2/health/live", "/v2/health/ready", "/health", "/ping", "ServerLive", "ServerReady"):
            return partial(status.answer_health, route=route)
        if route in ("/v2", "ServerMetadata"):
            return partial(status.answer_server_metadata, route=route)
        if not (request.model and (route in ("ModelReady", "ModelMetadata") or _MODEL_ROUTE.fullmatch(route))):
            return None
        if operation == "model-ready":
            return partial(status.answer_model_ready, route=route)
        holders = self._sieve.holders(request, self.context.endpoints)
        is_routable = holders if request.is_grpc else self._sieve.keep(holders, is_another_server)
        return None if is_routable else partial(status.answer_model_metadata, route=route)

    def _change(self, request: epp.Request) -> Job | None:
        route, seconds = self._route(request), self.params.load_timeout
        if request.method != "POST" or not request.protocol:  # Unparsed, its body has not been seen.
            return None
        if route in _ADAPTER_ROUTES:
            return partial(management.change_adapter, route=route, seconds=seconds)
        if request.operation not in ("repository-load", "repository-unload"):
            return None
        if request.is_grpc and route:
            return partial(management.change_model, route=route, name="", seconds=seconds)
        match = _REPOSITORY_ROUTE.fullmatch(route)
        return match and partial(management.change_model, route=route, name=unquote(match[1]), seconds=seconds)


def _has_model_config(endpoint: epp.Endpoint) -> bool:
    return endpoint.traits.model_config
