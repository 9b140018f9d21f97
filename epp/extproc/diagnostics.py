"""What the picker learns about how the gateway is wired, and says when the wiring hides something from it."""

import logging
from collections import deque

from epp.api.diagnostics import SparseLog

log = logging.getLogger(__name__)

_SAMPLE = 20
_AT_ONCE_SECONDS = 0.01


class GatewayDiagnostics:
    def __init__(self) -> None:
        self.override_is_ignored = False
        self.hides_response_end = False
        self._warn = SparseLog(log).warn_once
        self._ended_at_once: deque[bool] = deque(maxlen=_SAMPLE)

    def saw_headers_only(self) -> None:
        self._warn(
            "the gateway wants a destination before it sends the request body, so picks cannot use the prompt or the "
            "model; use a buffered or full-duplex request body"
        )

    def saw_override_ignored(self) -> None:
        self.override_is_ignored = True
        self._warn("the gateway sends response bodies though we asked it not to; allow mode override to save CPU")

    def saw_response_id_hidden(self) -> None:
        self._warn(
            "the gateway hides the ids of stored responses, so a call that names one may reach another pod and get "
            "404; buffer the request body, or turn response bodies on"
        )

    def saw_second_pass(self) -> None:
        self._warn(
            "requests pass through the picker's filter more than once, and are routed only the first time; give "
            "all replicas the same EPP_REPLICA_KEY, and in full duplex or on grpcio remove the extra filter"
        )

    def saw_earlier_filter_in_full_duplex(self) -> None:
        self._warn(
            "an earlier filter sets the subset hint; if it is an ext-proc filter that takes response headers and no "
            "response body, Envoy can cut full-duplex responses short, so set its response_header_mode to SKIP"
        )

    def saw_event_stream_end(self, seconds_after_headers: float) -> None:
        """With bodies off. Real event streams do not nearly all end with their headers."""
        self._ended_at_once.append(seconds_after_headers < _AT_ONCE_SECONDS)
        self.hides_response_end = sum(self._ended_at_once) >= _SAMPLE * 3 // 4
        if self.hides_response_end:
            self._warn(
                "the gateway hides the end of responses, so in-flight counts read low and scraped metrics make up for "
                "them; set response_trailer_mode to SEND, or allow mode override"
            )
