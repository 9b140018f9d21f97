"""Tells from an endpoint's successive pages that its server has restarted, or is asleep."""

import logging

from epp.api.endpoint import Endpoint, Health, ServerMetrics
from epp.api.slot import Slot
from epp.state.pool import Pool

log = logging.getLogger(__name__)

ASLEEP = "asleep"
"""The name under which a sleeping server's health is reported."""
START_TIME_JITTER_SECONDS = 1.0

_LAST_PAGE: Slot[ServerMetrics] = Slot()
"""It outlasts `endpoint.metrics`, which expire while a server restarts."""


def notice_restart_or_sleep(pool: Pool, endpoint: Endpoint) -> None:
    """Call it whenever the endpoint's metrics change. A server counts as asleep only while a fresh page says so."""
    page, before = endpoint.metrics, _LAST_PAGE.get(endpoint)
    pool.report_health(endpoint, Health.EJECTED if page and page.asleep else Health.HEALTHY, ASLEEP)
    if page is None:
        return
    _LAST_PAGE[endpoint] = page
    if page.asleep and not (before and before.asleep):
        log.info("a model server is asleep, and gets no requests until it wakes", extra={"endpoint": endpoint.address})
        pool.note_cache_emptied(endpoint)
    elif before and _restarted(before, page):
        log.info("a model server has restarted, and its cache is empty", extra={"endpoint": endpoint.address})
        pool.note_cache_emptied(endpoint)


def _restarted(before: ServerMetrics, after: ServerMetrics) -> bool:
    """A server with several API processes reports no start time, so counters that fall count too."""
    if before.started_at and after.started_at and abs(after.started_at - before.started_at) > START_TIME_JITTER_SECONDS:
        return True
    old, new = before.counters, after.counters
    return _fell(old.output_tokens, new.output_tokens) or _fell(old.prompt_tokens, new.prompt_tokens)


def _fell(before: float | None, after: float | None) -> bool:
    return before is not None and after is not None and after < before
