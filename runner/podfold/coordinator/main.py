"""The entry point of the coordinator process, which runs the job and serves its status until SIGTERM."""

import asyncio
import signal
import sys
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from podfold.common.concurrency import run_in_background
from podfold.common.errors import JobError
from podfold.common.redaction import register_secrets, sanitize_message
from podfold.coordinator.backend import AsyncSchedulerBackend, SchedulerEventQueue, ThreadSafeBackendProxy
from podfold.coordinator.errors import FencedError, LeaseConflictError, StoppedError
from podfold.coordinator.history import HistoryWriter
from podfold.coordinator.job_runner import JobRunner
from podfold.coordinator.output.directory import OutputDirectory
from podfold.coordinator.output.lease import LEASE_RENEWAL_SECONDS
from podfold.coordinator.output.recovery import LeaseAcquirer
from podfold.coordinator.planning.planner import Planner
from podfold.coordinator.planning.program_loader import JobProgramLoader
from podfold.rpc import RpcClient, create_handler, run_rpc_server
from podfold.schema.journal import LeaseHolder
from podfold.schema.operator_protocol import SYNC_PATH, JobStatusReport, StopRequest, SyncRequest
from podfold.schema.process_config import CoordinatorConfig
from podfold.storage import urls
from podfold.storage.registry import StoreRegistry

# A pod receives SIGTERM both when its node is drained and when its job is deleted. After a deletion, the
# operator's stop request arrives within this time.
STOP_REQUEST_TIMEOUT_SECONDS = 8

# The time for a last journal write, a clean-up or a commit, within Kubernetes' grace period of 30 s.
SHUTDOWN_TIMEOUT_SECONDS = 20


def run_coordinator(config: CoordinatorConfig) -> None:
    """Run the job in `config` and serve its status until SIGTERM. Exit with status 1 if fenced."""
    register_secrets(config.spec.get_parameters())
    is_fenced = False
    try:
        asyncio.run(_serve_until_terminated(config))
    except* FencedError:
        is_fenced = True
    if is_fenced:
        print(
            "Exiting: a newer coordinator, with a higher epoch, owns this job.", file=sys.stderr, flush=True
        )
        sys.exit(1)


async def _serve_until_terminated(config: CoordinatorConfig) -> None:
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    clock = _create_monotonic_clock()
    async with RpcClient(config.key) as client, asyncio.TaskGroup() as task_group:
        backend = AsyncSchedulerBackend(config.spec, client, task_group, clock)
        routes = {SYNC_PATH: create_handler(SyncRequest, backend.handle_sync)}
        async with run_rpc_server(config.endpoint, config.key, routes):
            job_task = task_group.create_task(_run_job(config, backend, clock))
            await terminated.wait()
            if config.key:
                await asyncio.wait([job_task], timeout=STOP_REQUEST_TIMEOUT_SECONDS)
            backend.event_queue.interrupt(StoppedError(StopRequest("suspend")), overwrite=False)
            await asyncio.wait([job_task], timeout=SHUTDOWN_TIMEOUT_SECONDS)
        job_task.cancel()


async def _run_job(
    config: CoordinatorConfig, backend: AsyncSchedulerBackend, clock: Callable[[], float]
) -> None:
    """Run the job on a background thread while renewing its lease, and publish the final report."""
    proxy = ThreadSafeBackendProxy(backend, asyncio.get_running_loop())
    try:
        # Opening a store imports its client library, which must not delay the first status reports.
        job_runner = await asyncio.wrap_future(
            run_in_background(partial(_create_job_runner, config, proxy, backend.event_queue, clock))
        )
        async with asyncio.TaskGroup() as task_group:
            renewal_task = task_group.create_task(_run_lease_renewal(job_runner, backend.event_queue, clock))
            report = await asyncio.wrap_future(run_in_background(job_runner.run))
            renewal_task.cancel()
    except JobError as error:
        report = JobStatusReport(0, "refused", str(error))
    finally:
        backend.disconnect_workers()
    backend.publish_status(replace(report, message=sanitize_message(report.message)))


def _create_job_runner(
    config: CoordinatorConfig,
    backend: ThreadSafeBackendProxy,
    event_queue: SchedulerEventQueue,
    clock: Callable[[], float],
) -> JobRunner:
    spec, on_cluster = config.spec, config.run_id is not None
    stores = StoreRegistry(spec)
    output_url = urls.normalize_url(spec.output.path)
    # On a cluster, the file lock of a pod on an unreachable node would block its replacement.
    holder = LeaseHolder.create_for_current_process(
        config.job_name, uses_flock=urls.is_local(output_url) and not on_cluster
    )
    directory = OutputDirectory(stores.get_store(output_url), output_url)
    acquirer = LeaseAcquirer(directory, holder, spec.output.overwrite, clock, config.run_id)
    history = HistoryWriter(config.job_name, spec, clock(), sys.stderr.buffer if on_cluster else None)
    loader = JobProgramLoader(config, event_queue.run_interruptibly, history.log_stream)
    return JobRunner(acquirer, config.epoch, Planner(config, stores, loader), backend, history)


async def _run_lease_renewal(
    job_runner: JobRunner, event_queue: SchedulerEventQueue, clock: Callable[[], float]
) -> None:
    """Renew the lease of `job_runner` periodically, and interrupt the job if the lease is lost."""
    while True:
        await asyncio.sleep(LEASE_RENEWAL_SECONDS)
        if lease := job_runner.lease:
            try:
                await asyncio.wrap_future(run_in_background(partial(lease.renew, clock())))
            except (LeaseConflictError, FencedError) as error:
                event_queue.interrupt(error)
            except JobError:
                continue  # Every operation that depends on the lease verifies it first.


def _create_monotonic_clock() -> Callable[[], float]:
    """Return a clock of Unix time that is unaffected by later changes to the system clock."""
    offset_seconds = time.time() - time.monotonic()
    return lambda: offset_seconds + time.monotonic()
