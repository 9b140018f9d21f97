"""Stand-in pods. Their answers follow vLLM's and Triton's own; tests/servers has the real OIP servers."""

import asyncio
import json

from aiohttp import web

import epp
from epp.experimental import Answer


class Pod:
    """`models` are loaded, and `files` could be. With a `key`, it refuses every call that lacks it."""

    def __init__(self, name, engine, models, files=(), key="", listed=True, headers=None):
        self.name, self.engine, self.key, self.listed, self.headers = name, engine, key, listed, headers
        self.models, self.files, self.calls, self.hangs, self.ready = list(models), {*files, *models}, [], False, True

    def posts(self):
        return [path for method, path, _ in self.calls if method == "POST" and not path.endswith("/index")]

    async def handle(self, request):
        self.calls.append((request.method, request.raw_path, request.headers))
        if self.hangs:
            await asyncio.Event().wait()
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            status = 400 if self.engine == "torchserve" else 401
            return web.json_response({"error": "Unauthorized"}, status=status, headers={"WWW-Authenticate": "Bearer"})
        answer = await getattr(self, f"_{self.engine}")(request, request.path.split("/")[1:])
        return web.json_response({"detail": "Not Found"}, status=404) if answer is None else answer

    async def _vllm(self, request, path):
        name = (await request.json()).get("lora_name") if request.method == "POST" else ""
        match path:
            case ["v1", "models"]:
                cards = [{"id": each, "parent": None if "base" in each else "base"} for each in self.models]
                return web.json_response({"object": "list", "data": cards}, headers=self.headers)
            case ["v1", "load_lora_adapter"] if name in self.models:
                return web.json_response({"error": {"message": f"'{name}' has already been loaded"}}, status=400)
            case ["v1", "load_lora_adapter"] if name not in self.files:
                return web.json_response({"error": {"message": f"No adapter found for {name}"}}, status=404)
            case ["v1", "load_lora_adapter"]:
                self.models.append(name)
                return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")
            case ["v1", "unload_lora_adapter"]:
                self.models.remove(name)
                return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def _llamacpp(self, request, path):
        return await self._vllm(request, path) if path == ["v1", "models"] else None

    async def _triton(self, request, path):
        match path:
            case ["v2", "health", _]:
                return web.Response(status=200 if self.ready else 400)
            case ["v2", "models", name, "ready"]:
                return web.Response(status=200 if name in self.models else 400)
            case ["v2", "repository", "index"]:
                state = {"version": "1", "state": "READY"}
                return web.json_response(
                    [{"name": each} | (state if each in self.models else {}) for each in self.files]
                )
            case ["v2", "repository", "models", name, "load"] if name not in self.files:
                return web.json_response({"error": "failed to poll from model repository"}, status=400)
            case ["v2", "repository", "models", name, action]:
                self.models = [each for each in self.models if each != name] + [name] * (action == "load")
                return web.Response()

    async def _kserve(self, request, path):
        return None if path[-1] == "index" else await self._triton(request, path)

    async def _torchserve(self, request, path):
        return web.json_response({"status": "Healthy"}) if path[:2] == ["v2", "health"] else None


class Pool:
    def __init__(self, director):
        self.director = director
        self.headers = {}
        """Of the picker's last answer."""

    async def call(self, path, body=None, key="", method=None, subset=None, **headers):
        """The status and body of the picker's answer, or the name of the pod that the request was sent on to."""
        headers |= {":method": method or ("GET" if body is None else "POST"), ":path": path}
        exchange = self.director.open(headers | ({"authorization": f"Bearer {key}"} if key else {}))
        exchange.request.can_be_answered, exchange.subset = True, subset
        try:
            if waiting := self.director.route(
                exchange, body if isinstance(body, bytes) else json.dumps(body).encode() if body else b""
            ):
                await waiting
        except Answer as answer:
            self.headers = answer.headers
            is_json = "json" in answer.headers["content-type"] and answer.body
            return answer.status, json.loads(answer.body) if is_json else answer.body.decode()
        except epp.Reject as refusal:
            return refusal.status, refusal.message
        finally:
            self.director.close(exchange)
        return exchange.response.endpoint.name


def vllm(*models, **more):
    return {"engine": "vllm", "models": models, **more}


def triton(*models, **more):
    return {"engine": "triton", "models": models, **more}


def torchserve(*models, **more):
    return {"engine": "torchserve", "models": models, **more}
