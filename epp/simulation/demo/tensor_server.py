"""A simulated Open Inference Protocol server, whose one model answers with the tensors that it received."""

from aiohttp import web
from aiohttp.typedefs import Handler

from epp.simulation.demo.site import Site

MODEL = "mirror"


class SimulatedTensorServer(Site):
    def __init__(self) -> None:
        super().__init__(
            "127.0.0.1",
            0,
            web.post(f"/v2/models/{MODEL}/infer", _infer),
            web.get(f"/v2/models/{MODEL}", _constant({"name": MODEL, "platform": "", "inputs": [], "outputs": []})),
            web.get(f"/v2/models/{MODEL}/ready", _constant({})),
            web.get("/v2/health/{kind:live|ready}", _constant({})),
            web.post("/v2/repository/index", _constant([{"name": MODEL, "state": "READY"}])),
        )


async def _infer(request: web.Request) -> web.Response:
    try:
        return web.json_response({"model_name": MODEL, "outputs": (await request.json())["inputs"]})
    except (ValueError, LookupError, TypeError):
        return web.json_response({"error": "the body must be a JSON object with 'inputs'"}, status=400)


def _constant(value: object) -> Handler:
    async def answer(_: web.Request) -> web.Response:
        return web.json_response(value)

    return answer
