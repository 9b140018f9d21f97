"""The real scraper, inside the test's event loop."""

import asyncio
import contextlib

from epp.datalayer.scraping.scraper import Scraper, Settings
from tests.harness.inprocess import make_director


@contextlib.asynccontextmanager
async def scraping(endpoints, *plugins, proxy=None, inject_defaults=True, context=None, **settings):
    """Yields the scraper, paced as in production. `plugins` are YAML, and `context` may give `limits`."""
    listed = ", ".join(("{type: queue-scorer}", *plugins))
    config = f"{{plugins: [{listed}], dataLayer: {{injectDefaults: {str(inject_defaults).lower()}}}}}"
    director = make_director(config, endpoints, **(context or {}))
    settings = Settings(**{"interval": 0.01, "staleness": 60, "cpu_budget": 10} | settings)
    async with running(
        Scraper(director.pool, director.context, director.plugins.all, settings, proxy=proxy)
    ) as scraper:
        yield scraper


@contextlib.asynccontextmanager
async def running(scraper):
    task = asyncio.create_task(scraper.run())
    try:
        yield scraper
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
