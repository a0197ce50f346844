"""Leader election on a Lease.

The kubernetes package's implementation never releases its Lease, and remains leader while a renewal hangs.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NoReturn

from podfold.common.errors import KubernetesApiError
from podfold.schema.manifests import Manifest
from podfold_operator.kube.client import LEASES, KubernetesClient

logger = logging.getLogger(__name__)

# Jobs continue without a leader, so tolerating a slow API server matters more than a fast failover.
LEASE_DURATION_SECONDS = 30
RENEW_INTERVAL_SECONDS = 5

# A leader that cannot renew for this long stops, well before another replica may acquire the Lease.
RENEW_DEADLINE_SECONDS = 20

# A leader releases the Lease on graceful shutdown. A standby replica detects that within this interval.
RETRY_INTERVAL_SECONDS = 1


class LeaseLostError(Exception):
    """Another replica holds the Lease, or the renew deadline has passed."""


class LeaderElector:
    """Acquires, renews and releases the Lease `name` in `namespace` for the replica `identity`."""

    def __init__(self, client: KubernetesClient, namespace: str, name: str, identity: str) -> None:
        self._client = client
        self._metadata = {"namespace": namespace, "name": name}
        self._identity = identity
        self._lease: Manifest = {}

    async def acquire_lease(self) -> None:
        """Wait until this replica holds the Lease.

        To tolerate clock skew, `renewTime` is not compared with the local time: a Lease is expired once this
        replica has observed it unchanged for LEASE_DURATION_SECONDS.
        """
        loop = asyncio.get_running_loop()
        observed_lease, observed_time = None, loop.time()
        while True:
            with _log_and_suppress_errors("acquire"):
                lease = await self._fetch_lease()
                if lease != observed_lease:
                    observed_lease, observed_time = lease, loop.time()
                is_expired = loop.time() - observed_time >= LEASE_DURATION_SECONDS
                is_available = is_expired or _get_holder(lease) in ("", self._identity)
                if is_available and await self._write_lease(lease, self._identity):
                    return
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)

    async def run_renewal_loop(self) -> NoReturn:
        """Renew the Lease until it has another holder or the deadline passes, then raise LeaseLostError."""
        loop = asyncio.get_running_loop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RENEW_DEADLINE_SECONDS) as deadline:
                while _get_holder(self._lease) == self._identity:
                    await asyncio.sleep(RENEW_INTERVAL_SECONDS)
                    start_time = loop.time()
                    with _log_and_suppress_errors("renew"):
                        if await self._update_lease_if_held(self._identity):
                            deadline.reschedule(start_time + RENEW_DEADLINE_SECONDS)
        raise LeaseLostError

    async def release_lease(self) -> None:
        """Clear the holder of the Lease if it is this replica. A failure is only logged."""
        with _log_and_suppress_errors("release"):
            async with asyncio.timeout(RENEW_INTERVAL_SECONDS):
                try:
                    await self._update_lease_if_held("")
                except KubernetesApiError:  # A renewal that was cancelled in flight may cause a conflict.
                    await self._update_lease_if_held("")

    async def _update_lease_if_held(self, new_holder: str) -> bool:
        self._lease = await self._fetch_lease() or {}
        return _get_holder(self._lease) == self._identity and await self._write_lease(self._lease, new_holder)

    async def _fetch_lease(self) -> Manifest | None:
        return await self._client.get_object(LEASES, self._metadata["namespace"], self._metadata["name"])

    async def _write_lease(self, lease: Manifest | None, holder: str) -> bool:
        """Replace `lease`, or create it if None. The API server accepts only one of two concurrent writes."""
        spec = {
            "holderIdentity": holder,
            "leaseDurationSeconds": LEASE_DURATION_SECONDS,
            "renewTime": datetime.now(UTC).isoformat(timespec="microseconds"),
        }
        if lease:
            self._lease = await self._client.replace_object(LEASES, lease | {"spec": spec})
        else:
            manifest = {"metadata": self._metadata, "spec": spec}
            self._lease = await self._client.create_object(LEASES, manifest) or {}
        return bool(self._lease)


def _get_holder(lease: Manifest | None) -> str:
    return str((lease or {}).get("spec", {}).get("holderIdentity", ""))


@contextlib.contextmanager
def _log_and_suppress_errors(operation: str) -> Iterator[None]:
    try:
        yield
    except (KubernetesApiError, TimeoutError) as error:
        logger.warning("Cannot %s the Lease: %r", operation, error)
