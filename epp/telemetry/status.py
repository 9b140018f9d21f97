"""What `epp status` reads: the pool as the picker sees it now."""

from dataclasses import asdict
from typing import Any

from epp.api.endpoint import Endpoint, ServerMetrics
from epp.api.forecast import Speed
from epp.requestcontrol.admission import ROLE_LABEL
from epp.telemetry.endpoints import learned_speeds
from epp.telemetry.observers import Telemetry


def describe_pool(telemetry: Telemetry) -> dict[str, Any]:
    director, findings = telemetry.director, telemetry.findings.current()
    pool, queue, speeds = director.pool, director.queue, learned_speeds(director)
    endpoints = sorted(pool.endpoints, key=lambda endpoint: endpoint.name)
    events = dict(director.context.metrics.read("epp_kv_events_live"))
    return {
        "pool": pool.name,
        "namespace": pool.namespace,
        "ready": pool.ready,
        "saturation": director.admission.saturation(),
        "endpoints": [_describe_endpoint(telemetry, e, speeds.get(e), events.get((e.name,))) for e in endpoints],
        "queues": None if queue is None else [asdict(band) for band in queue.status()],
        "findings": [finding._asdict() for finding in findings],
    }


def _describe_endpoint(
    telemetry: Telemetry, endpoint: Endpoint, speed: Speed | None, events_live: float | None
) -> dict[str, Any]:
    director, traffic = telemetry.director, telemetry.endpoints.traffic(endpoint)
    metrics, scraped_at = endpoint.metrics or ServerMetrics(), endpoint.scraped_at
    notes = [director.hooks.optional("Steerer", each, each.describe, endpoint) for each in director.plugins.steerers]
    return {
        "name": endpoint.name,
        "address": endpoint.address,
        "role": endpoint.labels.get(ROLE_LABEL, ""),
        "engine": endpoint.engine,
        "models": None if endpoint.models is None else sorted(endpoint.models),
        "in_flight": endpoint.in_flight,
        "waiting": metrics.waiting,
        "running": metrics.running,
        "kv_cache_usage": metrics.kv_cache_usage,
        "metrics_age_seconds": None if scraped_at is None else director.context.now() - scraped_at,
        "metrics_fresh": endpoint.metrics is not None,
        "ejected": endpoint.ejected,
        "health": endpoint.health.name.lower(),
        "health_reporters": sorted(director.pool.health_reports(endpoint)),
        "latency_seconds": traffic.duration.typical,
        "first_token_seconds": traffic.first_token.typical,
        "error_share": traffic.failures.share,
        "cache_hit_share": traffic.cache_hits.share,
        "predicted_hit_share": traffic.predicted_hits.share,
        "kv_events_live": None if events_live is None else bool(events_live),
        "speed": speed and asdict(speed),
        "notes": [str(note) for note in notes if note],
    }
