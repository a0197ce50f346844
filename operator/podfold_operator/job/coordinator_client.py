"""The operator's long poll of one coordinator's sync endpoint."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from datetime import UTC, datetime

from msgspec.structs import replace

from podfold.common.backoff import Backoff
from podfold.common.limits import MIB
from podfold.rpc import RpcClient, split_address
from podfold.schema.operator_protocol import (
    FINAL_STATES,
    SYNC_PATH,
    JobStatusReport,
    StopRequest,
    SyncRequest,
    WorkerFailure,
)
from podfold.schema.worker_protocol import Endpoint
from podfold_operator.job.pods.manifests import COORDINATOR_GRACE_SECONDS
from podfold_operator.job.reconcile.state import ConnectionState, SyncTarget

logger = logging.getLogger(__name__)

# Both are well below the heartbeat timeout after which a coordinator is replaced.
LONG_POLL_SECONDS = 2
RPC_TIMEOUT_SECONDS = 5

# Allows for one retransmitted SYN.
CONNECT_TIMEOUT_SECONDS = 2

# Several times the size of a report with the maximum number of counters.
MAX_REPORT_BYTES = MIB

# Worker failures are resent after their pods are deleted, because the request with them may have failed.
MAX_WORKER_FAILURES = 100

# The interval between requests is 2% of the client's age. It therefore adds little latency to a short job,
# and limits the request rate for a long job, even if its coordinator responds immediately.
SYNC_BACKOFF = Backoff(initial_seconds=0.02, max_seconds=0.5, factor=1.02)


class CoordinatorClient:
    """Polls the coordinator in `target` with the TLS `key`, and calls `on_report` when its report changes."""

    def __init__(self, target: SyncTarget, key: bytes, on_report: Callable[[], None]) -> None:
        self.endpoint = target.coordinator
        self.connection = ConnectionState(target.epoch, datetime.now(UTC))
        self._key = key
        self._on_report = on_report
        self._request = target.request
        self._cancel_scope: asyncio.Timeout | None = None
        self._deadline = float("inf")  # The event loop time at which `run` stops polling.

    def update_request(self, request: SyncRequest) -> None:
        """Send `request` from now on. If it differs from the current one, cancel the poll in flight."""
        unique_failures: dict[WorkerFailure, None] = dict.fromkeys(
            (*self._request.worker_failures, *request.worker_failures[-MAX_WORKER_FAILURES:])
        )
        request = replace(request, worker_failures=tuple(unique_failures)[-MAX_WORKER_FAILURES:])
        if request != self._request:
            self._request = request
            self._interrupt_poll()

    def notify_job_deleted(self) -> None:
        """Ask the coordinator to fail the job. It would otherwise treat its SIGTERM as a disruption."""
        self._deadline = asyncio.get_running_loop().time() + COORDINATOR_GRACE_SECONDS
        self.update_request(replace(self._request, stop=StopRequest("fail", "The job was deleted.")))

    def close(self) -> None:
        self._deadline = 0
        self._interrupt_poll()

    async def run(self) -> None:
        """Poll until a final report, `close`, or the end of a deleted job's grace period."""
        loop = asyncio.get_running_loop()
        start_time = loop.time()
        async with RpcClient(self._key) as rpc_client:
            while loop.time() < self._deadline and not self._has_final_report():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None) as self._cancel_scope:
                        next_poll_time = loop.time() + SYNC_BACKOFF.get_delay_after(loop.time() - start_time)
                        await self._poll_coordinator(rpc_client)
                        await asyncio.sleep(next_poll_time - loop.time())
                self._cancel_scope = None

    async def _poll_coordinator(self, rpc_client: RpcClient) -> None:
        """Send one sync request, and record its outcome in `connection`."""
        previous_connection = self.connection
        previous_report = previous_connection.report
        known_version = previous_report.version if previous_report else -1
        request = replace(self._request, known_version=known_version, wait_seconds=LONG_POLL_SECONDS)
        try:
            report = await rpc_client.call(
                self.endpoint,
                SYNC_PATH,
                request,
                JobStatusReport,
                timeout_seconds=RPC_TIMEOUT_SECONDS,
                max_bytes=MAX_REPORT_BYTES,
            )
        except Exception as error:  # No response from one job's pod may crash the operator.
            logger.debug("Sync failed: %s", type(error).__name__, extra={"object": self.endpoint.name})
            self.connection = previous_connection._replace(is_failing=True)
            if previous_report:
                is_node_unreachable = await _is_node_unreachable(self.endpoint)
                self.connection = self.connection._replace(is_node_unreachable=is_node_unreachable)
        else:
            self.connection = ConnectionState(previous_connection.epoch, datetime.now(UTC), report)
            if report != previous_report:
                self._on_report()

    def _interrupt_poll(self) -> None:
        if self._cancel_scope and not self._cancel_scope.expired():
            self._cancel_scope.reschedule(0)

    def _has_final_report(self) -> bool:
        return self.connection.report is not None and self.connection.report.state in FINAL_STATES


async def _is_node_unreachable(endpoint: Endpoint) -> bool:
    """Return whether a TCP connection to `endpoint` is neither accepted nor refused.

    The kernel of a reachable node does one or the other, even if the listening process is slow or hung.
    """
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
            _, writer = await asyncio.open_connection(*split_address(endpoint.address))
    except OSError as error:
        return not isinstance(error, ConnectionError)
    writer.close()
    return False
