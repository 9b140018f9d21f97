"""Plugins that tests name in configs, as `tests.harness.spies:Class`."""

import asyncio
import contextvars

import epp
from epp.experimental import Bookkeeper, NotNow, Preparer, Steerer


def spy(name, **parameters):
    return {"type": f"{__name__}:{name}", "name": name, "parameters": parameters}


class Ledger(Bookkeeper):
    """Keeps every placement, with the reasons for which it was released."""

    def setup(self):
        self.releases = self.context.keep("releases", dict)

    def on_placed(self, request, placement):
        assert placement not in self.releases
        self.releases[placement] = []

    def on_released(self, request, placement, why):
        self.releases[placement].append(why)


class Prefers(Steerer):
    """Avoids every pod but the one that the header `x-prefer` names."""

    def avoid(self, request, endpoints):
        return [e for e in endpoints if e.name != request.headers.get("x-prefer", e.name)]


class PrefersForOip(Prefers):
    protocols = ("oip",)


class Pins(epp.Scorer):
    class Params(epp.Params):
        pod: str

    def score(self, request, endpoints):
        return [float(e.name == self.params.pod) for e in endpoints]


class Edits(epp.Validator):
    class Params(epp.Params):
        body: str = ""
        target_model: str = ""

    def validate(self, request):
        if self.params.body:
            request.body = self.params.body.encode()
        if self.params.target_model:
            request.target_model = self.params.target_model


class Meddles(epp.Validator, epp.PreRequest, epp.Picker):
    """Does all that a shadow config must not get through to the real request."""

    def validate(self, request):
        request.set_header("x-meddled", "1")
        request.set_field("max_tokens", 1)

    def pick(self, request, endpoints, scores):
        self.context.report_health(endpoints[0], epp.experimental.Health.EJECTED, self.name)
        return [self.context.random.choice(endpoints)]

    def pre_request(self, request, result):
        result.addresses = ["127.0.0.1:1"]


class HoldsUntil(epp.Filter):
    """Holds a request until the time in its header `x-until`."""

    def filter(self, request, endpoints):
        if (wait := float(request.headers.get("x-until", 0)) - self.context.now()) > 0:
            raise NotNow(retry_in=wait)
        return endpoints


class HoldsTooLate(epp.PreRequest):
    def pre_request(self, request, result):
        raise NotNow(retry_in=0)


class Condemns(epp.ResponseComplete):
    """Ejects whatever has served a request, and cannot close what it keeps."""

    def setup(self):
        self.context.keep(self.name, list, close=list.pop)

    def on_complete(self, request, response):
        self.context.report_health(response.endpoint, epp.experimental.Health.EJECTED, self.name)


class SecondChoice(epp.ProfileHandler):
    """Runs two profiles that could serve, and takes the second."""

    def stage_of(self, profile):
        return epp.experimental.Stage.SERVE

    def schedule(self, request, run):
        run("first")
        run("second")
        return "second"


class Throws(epp.Validator, epp.Scorer, Preparer):
    """Raises what no `except Exception` catches, in the hook that the header `x-throw` names."""

    def _throw(self, request, hook):
        if request.headers.get("x-throw") == hook:
            raise {"exit": SystemExit, "cancel": asyncio.CancelledError}[request.headers["x-error"]]

    def validate(self, request):
        self._throw(request, "validate")

    def wants(self, request):
        return request.headers.get("x-throw") == "prepare"

    async def prepare(self, request):
        self._throw(request, "prepare")

    def score(self, request, endpoints):
        self._throw(request, "score")
        return [1.0] * len(endpoints)


TENANT = contextvars.ContextVar("tenant", default="unset")


class ReadsAField(epp.Validator):
    def validate(self, request):
        request.set_header("x-seen", f"{request.field('id')} {TENANT.get()}")


class NeedsUsage(epp.ResponseComplete):
    needs_usage = True

    def on_complete(self, request, response):
        pass
