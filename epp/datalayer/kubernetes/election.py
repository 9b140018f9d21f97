"""Leader election on a Lease, in the record that client-go keeps, so a Go picker can share the same one."""

import asyncio
import contextlib
import logging
import math
import socket
import time
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime

from epp.api.errors import SetupError
from epp.datalayer.kubernetes.client import ApiError, Client, Complaint, Object, Resource
from epp.state.pool import Pool

log = logging.getLogger(__name__)

LEASE_SECONDS = 15
RENEW_SECONDS = 2.0
STANDBY_SECONDS = 1.0
RELEASE_SECONDS = 3.0


@dataclass(frozen=True)
class Terms:
    """The `--ha-` flags."""

    lease_name: str = ""
    lease_duration: float = LEASE_SECONDS
    renew_deadline: float | None = None
    retry_period: float | None = None

    def __post_init__(self) -> None:
        period = self.retry_period or RENEW_SECONDS
        if not period < (self.renew_deadline or self.lease_duration) <= self.lease_duration:
            raise SetupError("--ha-retry-period, --ha-renew-deadline and --ha-lease-duration must grow in that order")


class Election:
    """Without a renew deadline, a leader that cannot reach the API server stays one until it learns of another.

    Two ready pickers only route less well, whereas none is an outage.
    """

    def __init__(self, client: Client, pool: Pool, terms: Terms) -> None:
        self._client, self._terms = client, terms
        self._leases = Resource("coordination.k8s.io", "v1", "leases", pool.namespace)
        self._name = terms.lease_name or f"epp-{pool.namespace}-{pool.name}.llm-d.ai"
        self._path = f"{self._leases.path}/{self._name}"
        self._identity = f"{socket.gethostname()}_{uuid.uuid4()}"
        self._leading = self._has_worked = False
        self._resigned = asyncio.Event()
        self._seen: Object | None = None
        self._seen_at = self._renewed_at = 0.0
        self._complaint = Complaint()

    def is_leader(self) -> bool:
        return self._leading and time.monotonic() - self._renewed_at < (self._terms.renew_deadline or math.inf)

    def resign(self) -> None:
        """Makes `run` free the Lease and return."""
        self._resigned.set()

    async def run(self) -> None:
        try:
            while not self._resigned.is_set():
                await self._take_turn()
                period = self._terms.retry_period or (RENEW_SECONDS if self._leading else STANDBY_SECONDS)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._resigned.wait(), period)
        finally:
            self._leading = False
            # Shutdown may cancel this task at any point, and the standby would then have to wait out the Lease.
            release = asyncio.create_task(self._release())
            try:
                await asyncio.shield(release)
            finally:
                await release

    async def _take_turn(self) -> None:
        started = time.monotonic()
        try:
            leading = await self._claim()
        except ApiError as error:
            if error.status == 409:  # Another replica wrote first. The next turn shows who leads.
                return
            self._seen = None  # The leader may have been cut off too, so it gets a whole term to come back.
            advice = self._leases.refusal(error, "get, create and update")
            if error.status in (404, 422):
                advice = f"cannot make the Lease {self._name}; check --pool, --namespace and --ha-lease-name ({error})"
            if advice and not self._has_worked:
                raise SetupError(advice) from None
            if error.status:
                self._complaint.say(advice or f"cannot use the Lease, and will try again: {error}")
            return
        self._has_worked = True
        self._complaint.clear()
        if leading != self._leading:
            log.info("leading" if leading else "another replica now leads", extra={"lease": self._name})
        self._leading, self._renewed_at = leading, started

    async def _claim(self) -> bool:
        try:
            lease = await self._client.call("GET", self._path)
        except ApiError as error:
            if error.status != 404:
                raise
            record = self._record({}) | {"leaseTransitions": 0}
            await self._client.call("POST", self._leases.path, {"metadata": {"name": self._name}, "spec": record})
            return True
        spec = lease.get("spec") or {}
        if spec != self._seen:  # Expiry goes by our own clock, since the holder's may differ.
            self._seen, self._seen_at = spec, time.monotonic()
        expired = time.monotonic() - self._seen_at > spec.get("leaseDurationSeconds", LEASE_SECONDS)
        if spec.get("holderIdentity") not in (self._identity, "", None) and not expired:
            return False
        await self._client.call("PUT", self._path, lease | {"spec": self._record(spec)})
        return True

    def _record(self, previous: Object) -> Object:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        seconds = math.ceil(self._terms.lease_duration)
        record = previous | {"holderIdentity": self._identity, "leaseDurationSeconds": seconds, "renewTime": now}
        if previous.get("holderIdentity") != self._identity:
            record |= {"acquireTime": now, "leaseTransitions": previous.get("leaseTransitions", 0) + 1}
        return record

    async def _release(self) -> None:
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(RELEASE_SECONDS):
                lease = await self._client.call("GET", self._path)
                if lease.get("spec", {}).get("holderIdentity") == self._identity:
                    lease["spec"] |= {"holderIdentity": "", "leaseDurationSeconds": 1}
                    await self._client.call("PUT", self._path, lease)
                    log.info("released the Lease", extra={"lease": self._name})
