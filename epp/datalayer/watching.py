"""Runs a config's data sources: one task for each source and endpoint, so that none waits for another."""

import asyncio
import logging
from collections.abc import Sequence

from epp.api.context import Context
from epp.api.diagnostics import describe_error, drop_frames
from epp.api.endpoint import Endpoint
from epp.api.metrics import Count, Family
from epp.api.sources import DataSource
from epp.state.pool import Pool

log = logging.getLogger(__name__)

FIRST_RESTART_SECONDS = 0.25
LONGEST_RESTART_SECONDS = 30.0


def poll_errors(context: Context) -> Family[Count]:
    return context.metrics.counter(
        "llm_d_epp_datalayer_poll_errors_total", "Reads of a model server that failed.", ["source_type"]
    )


async def watch_pool(pool: Pool, sources: Sequence[DataSource]) -> None:
    """Runs until it is cancelled, and then leaves no task and no listener behind."""
    tasks: dict[Endpoint, list[asyncio.Task[None]]] = {}

    def start(endpoint: Endpoint) -> None:
        tasks[endpoint] = [group.create_task(_keep_watching(source, endpoint)) for source in sources]

    def stop(endpoint: Endpoint) -> None:
        for task in tasks.pop(endpoint):
            task.cancel()

    async with asyncio.TaskGroup() as group:
        for endpoint in pool.endpoints:
            start(endpoint)
        pool.on_added.append(start)
        pool.on_removed.append(stop)
        try:
            await asyncio.Event().wait()
        finally:
            pool.on_added.remove(start)
            pool.on_removed.remove(stop)


async def _keep_watching(source: DataSource, endpoint: Endpoint) -> None:
    now, wait = source.context.now, 0.0
    while True:
        started = now()
        try:
            return await source.watch_endpoint(endpoint)
        except asyncio.CancelledError as cancelled:
            drop_frames(cancelled)  # On Python 3.11, a TaskGroup leaves them in a cycle, with the endpoint.
            raise
        except Exception as error:
            poll_errors(source.context)[source.type_name or type(source).__name__,].add()
            if not wait or now() - started > LONGEST_RESTART_SECONDS:
                wait = FIRST_RESTART_SECONDS / 2
                about = {"source": source.name, "endpoint": endpoint.address, **describe_error(error)}
                log.warning("a data source failed and will restart", extra=about)
        wait = min(2 * wait, LONGEST_RESTART_SECONDS)
        await asyncio.sleep(wait)
