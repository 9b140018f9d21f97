"""Small HTTP servers that stand for model servers' pages."""

import asyncio
import contextlib
import json
from collections import Counter

import pytest
from aiohttp import web

from epp.api.endpoint import Endpoint
from tests.harness.processes import eventually, free_port


def vllm(waiting):
    return f"vllm:num_requests_waiting {waiting}\n"


class Site:
    """`pages` has, by path, text, a value to send as JSON, or a handler."""

    def __init__(self, host, port, pages):
        self.host, self.port, self.pages, self.hits = host, port, pages, Counter()

    def endpoint(self, **labels):
        return Endpoint(name=f"pod-{self.port}", host=self.host, port=self.port, labels=labels)

    async def serve(self, request):
        self.hits[request.path] += 1
        page = self.pages.get(request.path)
        if callable(page):
            return await page(request)
        if page is None:
            return web.Response(status=404)
        return web.Response(text=page if isinstance(page, str) else json.dumps(page))

    async def is_read(self, path, times):
        goal = self.hits[path] + times
        await eventually(lambda: self.hits[path] >= goal)


@pytest.fixture
async def site():
    async with contextlib.AsyncExitStack() as exits:

        async def start(pages, host="127.0.0.1", port=None, tls=None):
            made = Site(host, port or free_port(host), pages)
            runner = web.ServerRunner(web.Server(made.serve, handler_cancellation=True), shutdown_timeout=0.1)
            await runner.setup()
            exits.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, made.host, made.port, ssl_context=tls).start()
            return made

        yield start


async def waiting_is(endpoint, count):
    await eventually(lambda: endpoint.metrics is not None and endpoint.metrics.waiting == count)


async def hang(_):
    await asyncio.Event().wait()


def errors(scraper, source="metrics-data-source"):
    families = (scraper.poller.poll_errors, scraper.poller.extract_errors)
    return sum(count.value for family in families for labels, count in family.series.items() if labels[0] == source)
