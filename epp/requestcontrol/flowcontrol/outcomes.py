"""The ways out of the queue. Each value is the `outcome` label of the metrics."""

from enum import StrEnum

from epp.api.errors import Reject, busy, no_endpoints


class QueueOutcome(StrEnum):
    DISPATCHED = "Dispatched"
    FULL = "RejectedCapacity"
    FULL_WITH_NO_ENDPOINTS = "RejectedNoEndpoints"
    CLOSED = "RejectedOther"
    EXPIRED = "EvictedTTL"
    EXPIRED_WITH_NO_ENDPOINTS = "EvictedNoEndpoints"
    CANCELLED = "EvictedContextCancelled"
    SHUT_DOWN = "EvictedOther"

    def refusal(self) -> Reject:
        match self:
            case QueueOutcome.FULL:
                return busy("the pool is saturated and its queue is full")
            case QueueOutcome.FULL_WITH_NO_ENDPOINTS:
                return no_endpoints("the pool has no ready endpoints and its queue is full")
            case QueueOutcome.EXPIRED:
                return Reject("the request timed out in the queue", 429, reason="rejected-ttl-expired", retry_after=1)
            case QueueOutcome.EXPIRED_WITH_NO_ENDPOINTS:
                return no_endpoints("the request timed out waiting for the pool to have a ready endpoint")
            case QueueOutcome.CLOSED | QueueOutcome.SHUT_DOWN:
                return Reject(
                    "the endpoint picker is shutting down", 503, reason="rejected-shutting-down", retry_after=1
                )
            case _:
                raise ValueError(f"{self} needs no answer")
