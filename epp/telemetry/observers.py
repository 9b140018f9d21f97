"""Attaches the observers that feed the metrics, the history, the findings, the request log and traces."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from epp.requestcontrol.director import Director
from epp.telemetry import request_log
from epp.telemetry.endpoints import EndpointMetrics
from epp.telemetry.findings import Findings
from epp.telemetry.history import History
from epp.telemetry.pool import declare_info, declare_pool_gauges
from epp.telemetry.requests import RequestMetrics
from epp.telemetry.reuse import PromptReuse
from epp.telemetry.scheduling import SchedulerMetrics
from epp.telemetry.tracing import start_tracing


@dataclass(frozen=True, slots=True)
class Telemetry:
    director: Director
    history: History
    endpoints: EndpointMetrics
    findings: Findings


@contextlib.asynccontextmanager
async def observe(director: Director, *, tracing: bool = False) -> AsyncIterator[Telemetry]:
    """Enter it once, before the first request, so that every exchange is observed from its start."""
    pool, metrics, now = director.pool, director.context.metrics, director.context.now
    declare_info(metrics)
    declare_pool_gauges(metrics, pool)
    history, endpoints, reuse = History(pool, now), EndpointMetrics(director), PromptReuse()
    findings = Findings(director, endpoints, reuse)
    director.observers += [RequestMetrics(metrics), SchedulerMetrics(metrics, pool, now), history, endpoints, reuse]
    if request_log.is_on():
        director.observers.append(request_log.RequestLog())
    with contextlib.ExitStack() as cleanup:
        if tracing and (tracer := start_tracing(now)) is not None:
            director.observers.append(tracer)
            cleanup.callback(tracer.close)
        cleanup.callback(asyncio.create_task(findings.keep_reviewing()).cancel)
        yield Telemetry(director, history, endpoints, findings)
