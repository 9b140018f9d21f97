import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from epp.api.tls import client_tls
from epp.datalayer.kubernetes.client import ApiError, Client
from epp.datalayer.kubernetes.credentials import Credentials


async def test_a_busy_server_is_not_asked_again_before_its_retry_after():
    asked = []

    async def refuse(request):
        asked.append(time.monotonic())
        return web.json_response({"message": "Too many requests"}, status=429, headers={"Retry-After": "1"})

    class Source:
        async def load(self, afresh):
            return Credentials(str(server.make_url("")), client_tls(), [])

    application = web.Application()
    application.router.add_get("/api/v1/pods", refuse)
    async with Server(application, host="127.0.0.1") as server, Client(Source()) as client:
        for _ in range(2):
            with pytest.raises(ApiError, match="Too many"):
                await client.call("GET", "/api/v1/pods")
    assert asked[1] - asked[0] >= 0.99
