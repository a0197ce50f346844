"""The scheduler backend: runs the scheduler on the event loop, and connects it with the job's thread."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from podfold.common.concurrency import run_in_background
from podfold.coordinator.errors import StoppedError
from podfold.coordinator.scheduling.events import (
    RerunRequest,
    SchedulerCommand,
    SchedulerEvent,
    SendHeartbeat,
    StageSubmission,
)
from podfold.coordinator.scheduling.scheduler import TICK_INTERVAL_SECONDS, Scheduler
from podfold.coordinator.scheduling.status import SchedulerStatus
from podfold.coordinator.status import add_scheduler_status
from podfold.coordinator.worker_client import WorkerClient, WorkerClientContext
from podfold.rpc import RpcClient
from podfold.schema.operator_protocol import JobStatusReport, SyncRequest
from podfold.schema.spec import JobSpec
from podfold.schema.worker_protocol import RegisterRequest

# A stopped attempt has a grace period of 2 s to abort its upload.
RELEASE_TIMEOUT_SECONDS = 3


class StatusPublisher:
    """The latest status report, for long polls. Its version rises with each change."""

    def __init__(self, report: JobStatusReport) -> None:
        self._report = report
        self._changed = asyncio.Event()

    def publish_report(self, report: JobStatusReport) -> None:
        if replace(report, version=self._report.version) != self._report:
            self._report = replace(report, version=self._report.version + 1)
            self._changed.set()
            self._changed = asyncio.Event()

    async def wait_for_update(self, version: int, timeout_seconds: float) -> JobStatusReport:
        """Return a report whose version is not `version`, or the current one after `timeout_seconds`."""
        if version == self._report.version:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), timeout_seconds)
        return self._report


class SchedulerEventQueue:
    """Passes scheduler events and stop requests from the event loop to the job's thread."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._events: list[SchedulerEvent] = []
        self._interruption: Exception | None = None

    def put_events(self, events: Iterable[SchedulerEvent]) -> None:
        with self._changed:
            self._events += events
            self._changed.notify_all()

    def interrupt(self, reason: Exception, *, overwrite: bool = True) -> None:
        """Make the job's thread raise `reason`. An earlier reason is retained unless `overwrite` is set."""
        with self._changed:
            if overwrite or not self._interruption:
                self._interruption = reason
            self._changed.notify_all()

    def raise_if_stopped(self) -> None:
        if self._interruption:
            raise self._interruption

    def wait_for_events(self, timeout_seconds: float) -> list[SchedulerEvent]:
        """Return the queued events, after waiting up to `timeout_seconds` for one or for an interruption."""
        with self._changed:
            self._changed.wait_for(lambda: self._events or self._interruption, timeout_seconds)
            events, self._events = self._events, []
        return events

    def run_interruptibly[T](self, function: Callable[[], T], /) -> T:
        """Return `function()`, which may block indefinitely, or raise as soon as the job is interrupted."""
        future = run_in_background(function)
        future.add_done_callback(lambda _: self.put_events(()))
        with self._changed:
            self._changed.wait_for(lambda: future.done() or self._interruption)
        self.raise_if_stopped()
        return future.result()


class AsyncSchedulerBackend:
    """Runs the scheduler on the event loop. Workers are called only from `start_scheduler` on."""

    def __init__(
        self, spec: JobSpec, rpc_client: RpcClient, task_group: asyncio.TaskGroup, clock: Callable[[], float]
    ) -> None:
        self.event_queue = SchedulerEventQueue()
        self._spec = spec
        self._rpc_client = rpc_client
        self._task_group = task_group
        self._clock = clock
        self._report = JobStatusReport(0, "planning")
        self._scheduler_status = SchedulerStatus()
        self._publisher = StatusPublisher(add_scheduler_status(self._report, self._scheduler_status))
        self.resume_message = ""
        self._sync_request = SyncRequest(())
        self._client_context: WorkerClientContext | None = None
        self._worker_clients: dict[str, WorkerClient] = {}
        self._tick_task: asyncio.Task[None] | None = None
        self._quiescent: asyncio.Event | None = None

    async def handle_sync(self, request: SyncRequest) -> JobStatusReport:
        """Apply `request` from the operator or the supervisor, and return the next status report."""
        self._sync_request = request
        if request.stop:
            self.event_queue.interrupt(StoppedError(request.stop), overwrite=request.stop.kind == "fail")
        self._apply_sync_request()
        return await self._publisher.wait_for_update(request.known_version, request.wait_seconds)

    def start_scheduler(self, bundle: bytes, run: str, epoch: int) -> None:
        scheduler = Scheduler(self._spec, epoch, self._clock())
        register_request = RegisterRequest(epoch, self._spec, bundle, run)
        self._client_context = WorkerClientContext(
            self._rpc_client,
            scheduler,
            register_request,
            self._dispatch_commands,
            self.event_queue.interrupt,
            self._clock,
        )
        self._apply_sync_request()
        self._tick_task = self._task_group.create_task(self._run_ticks(scheduler))

    def submit_stage(self, submission: StageSubmission, report: JobStatusReport) -> None:
        if self._client_context:
            self._dispatch_commands(self._client_context.scheduler.submit_stage(submission, self._clock()))
        self.publish_status(report)

    def rerun_tasks(self, request: RerunRequest, report: JobStatusReport) -> None:
        if self._client_context:
            self._dispatch_commands(self._client_context.scheduler.rerun_tasks(request, self._clock()))
        self.publish_status(report)

    def publish_status(self, report: JobStatusReport) -> None:
        self._report = report
        if self._client_context:
            self._scheduler_status = self._client_context.scheduler.get_status(self._clock())
        incompatible_uids = tuple(
            uid for uid, worker_client in self._worker_clients.items() if worker_client.is_incompatible
        )
        report = replace(report, incompatible_workers=incompatible_uids, resume_message=self.resume_message)
        self._publisher.publish_report(add_scheduler_status(report, self._scheduler_status))

    async def release_workers(self) -> None:
        if self._client_context:
            self._quiescent = asyncio.Event()
            self._dispatch_commands(self._client_context.scheduler.release_workers(self._clock()))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._quiescent.wait(), RELEASE_TIMEOUT_SECONDS)

    def disconnect_workers(self) -> None:
        """Close every worker client. The workers retain their state, which a later coordinator may use."""
        self.publish_status(self._report)
        self._client_context = None
        if self._tick_task:
            self._tick_task.cancel()
        while self._worker_clients:
            self._worker_clients.popitem()[1].close()

    def _apply_sync_request(self) -> None:
        if not (context := self._client_context):
            return
        commands = context.scheduler.handle_sync(self._sync_request, self._clock())
        workers = context.scheduler.registry.workers
        for uid in self._worker_clients.keys() - workers.keys():
            self._worker_clients.pop(uid).close()
        for uid, worker in workers.items():
            if uid not in self._worker_clients:
                self._worker_clients[uid] = WorkerClient(worker.endpoint, context, self._task_group)
        self._dispatch_commands(commands)

    def _dispatch_commands(self, commands: Sequence[SchedulerCommand]) -> None:
        events: list[SchedulerEvent] = []
        for command in commands:
            if not isinstance(command, SendHeartbeat):
                events.append(command)
            elif worker_client := self._worker_clients.get(command.uid):
                worker_client.request_heartbeat()
        if events:
            self.event_queue.put_events(events)
        if self._quiescent and self._client_context and self._client_context.scheduler.is_quiescent():
            self._quiescent.set()

    async def _run_ticks(self, scheduler: Scheduler) -> None:
        while True:
            self._dispatch_commands(scheduler.handle_tick(self._clock()))
            self.publish_status(self._report)
            await asyncio.sleep(TICK_INTERVAL_SECONDS)


class ThreadSafeBackendProxy:
    """The SchedulerBackend of the job's thread: forwards each call to `backend` on `loop`."""

    def __init__(self, backend: AsyncSchedulerBackend, loop: asyncio.AbstractEventLoop) -> None:
        self._backend = backend
        self._loop = loop

    def start_scheduler(self, bundle: bytes, run: str, epoch: int) -> None:
        self._call_on_loop(lambda: self._backend.start_scheduler(bundle, run, epoch))

    def submit_stage(self, submission: StageSubmission, report: JobStatusReport) -> None:
        self._call_on_loop(lambda: self._backend.submit_stage(submission, report))

    def rerun_tasks(self, request: RerunRequest, report: JobStatusReport) -> None:
        self._call_on_loop(lambda: self._backend.rerun_tasks(request, report))

    def publish_status(self, report: JobStatusReport) -> None:
        self._call_on_loop(lambda: self._backend.publish_status(report))

    def set_resume_message(self, message: str) -> None:
        self._backend.resume_message = message

    def wait_for_events(self, timeout_seconds: float) -> list[SchedulerEvent]:
        return self._backend.event_queue.wait_for_events(timeout_seconds)

    def raise_if_stopped(self) -> None:
        self._backend.event_queue.raise_if_stopped()

    def release_workers(self) -> None:
        asyncio.run_coroutine_threadsafe(self._backend.release_workers(), self._loop).result()

    def _call_on_loop(self, function: Callable[[], None]) -> None:
        """Run `function` on the event loop and wait, so that its exception reaches the job's thread."""

        async def call_function() -> None:
            function()

        asyncio.run_coroutine_threadsafe(call_function(), self._loop).result()
