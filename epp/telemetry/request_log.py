"""One debug line for each request."""

import logging

from epp.api.metrics import MAX_VALUE_LENGTH
from epp.requestcontrol.exchange import Exchange
from epp.telemetry.history import reference

log = logging.getLogger(__name__)


def is_on() -> bool:
    return log.isEnabledFor(logging.DEBUG)


class RequestLog:
    def on_routed(self, exchange: Exchange) -> None:
        pass

    def on_closed(self, exchange: Exchange) -> None:
        request, response, refusal = exchange.request, exchange.response, exchange.refusal
        facts: dict[str, object] = {
            "reference": reference(request.id),
            "protocol": request.protocol,
            "model": request.model[:MAX_VALUE_LENGTH],
            "priority": request.priority,
            "request_bytes": exchange.request_size,
        }
        if response is not None:
            seconds = (response.ended_at or response.routed_at) - request.received_at
            facts |= {"endpoint": response.endpoint.name, "status": response.status, "seconds": round(seconds, 4)}
        if refusal is not None:
            event = "request refused" if refusal.status >= 400 else "request answered by a plugin"
            log.debug(event, extra=facts | {"status": refusal.status, "reason": refusal.reason})
        else:
            log.debug("request abandoned" if response is None or response.aborted else "request served", extra=facts)
