"""The worker's RPC server, and the entry point of the worker process."""

import asyncio
import os
import signal
import uuid
from contextlib import closing, suppress
from functools import partial

from podfold.rpc import Handler, RejectedError, RpcClient, create_handler, run_rpc_server
from podfold.schema.process_config import WorkerConfig
from podfold.schema.spec import JobSpec
from podfold.schema.tasks import Stage, Task
from podfold.schema.worker_protocol import (
    HEARTBEAT_PATH,
    NOT_REGISTERED,
    PROTOCOL_VERSION,
    REGISTER_PATH,
    STALE_EPOCH,
    HeartbeatRequest,
    HeartbeatResponse,
    RegisterRequest,
    RegisterResponse,
)
from podfold.worker.attempt import AttemptRunner, WorkerContext
from podfold.worker.executor.fork_server import ForkServer
from podfold.worker.executor.pool import ExecutorPool
from podfold.worker.scratch import ScratchDirectory, write_atomically
from podfold.worker.shuffle.client import ShuffleClient
from podfold.worker.shuffle.fetcher import ShuffleFetcher
from podfold.worker.shuffle.server import SEGMENTS_PATH, MapOutputStore, send_segments

# The worker polls its parent and its fork server, because no portable event signals the exit of a parent.
LIVENESS_POLL_INTERVAL_SECONDS = 0.5


class WorkerServer:
    """Handles the coordinator's requests, and reconciles the running attempts with each heartbeat.

    Attempts run in `task_group`, so that a bug in an AttemptRunner terminates the worker instead of
    hanging the job.
    """

    def __init__(
        self, context: WorkerContext, shuffle_client: ShuffleClient, task_group: asyncio.TaskGroup
    ) -> None:
        self._context = context
        self._scratch = context.scratch
        self._task_group = task_group
        self._create_fetcher = partial(
            ShuffleFetcher, context.config.endpoint.uid, self._scratch, context.output_store, shuffle_client
        )
        self._incarnation = uuid.uuid4().hex
        saved_epoch = self._scratch.epoch_file.read_text() if self._scratch.epoch_file.exists() else ""
        epoch, _, self._run_id = saved_epoch.partition(" ")
        self._epoch = int(epoch or 0)
        self._registration_lock = asyncio.Lock()
        self._spec: JobSpec | None = None
        self._sequence = -1
        self._stage_number: int | None = None
        self._stage: Stage | None = None
        self._fetcher = self._create_fetcher()
        self._attempts: dict[str, AttemptRunner] = {}
        self._attempt_ended = asyncio.Event()

    def create_routes(self) -> dict[str, Handler]:
        return {
            REGISTER_PATH: create_handler(RegisterRequest, self._handle_register),
            HEARTBEAT_PATH: create_handler(HeartbeatRequest, self._handle_heartbeat),
            SEGMENTS_PATH: partial(send_segments, self._context.output_store),
        }

    def close(self) -> None:
        """Reject further heartbeats, and cancel all attempts and prefetches."""
        self._spec = None
        self._retain_attempts(())
        self._fetcher.set_prefetch_partitions(())

    async def _handle_register(self, request: RegisterRequest) -> RegisterResponse:
        """Accept the coordinator of `request`, and fence all coordinators of the run with a lower epoch."""
        async with self._registration_lock:
            if request.run_id != self._run_id:
                await self._discard_run()
                self._run_id = request.run_id
        self._check_epoch(request.epoch)
        if self._spec is None:
            self._scratch.unsaved_bundle = request.bundle
            with suppress(OSError):  # Each attempt retries the write, and reports the error.
                self._scratch.save_bundle()
        if self._spec is None or request.epoch > self._epoch:
            # On a full disk, fencing lasts only until a restart, and the next attempt reports the error.
            with suppress(OSError):
                write_atomically(self._scratch.epoch_file, f"{request.epoch} {request.run_id}".encode())
            self._epoch, self._spec, self._sequence, self._stage = request.epoch, request.spec, -1, None
            self._fetcher.clear_locations()
        return RegisterResponse(
            self._incarnation,
            self._context.config.slot_count,
            self._context.output_store.list_outputs(),
            PROTOCOL_VERSION,
        )

    async def _discard_run(self) -> None:
        """Discard the previous run's attempts, its files, and the executors that have loaded its code."""
        self._spec, self._epoch, self._incarnation = None, 0, uuid.uuid4().hex
        self._retain_attempts(())
        while self._attempts:
            await self._attempt_ended.wait()
        await self._context.executor_pool.kill_idle_executors()
        self._reset_stage(None)
        self._context.output_store.retain_stage(None)
        if self._scratch.input_cache_directory.exists():
            self._scratch.delete_in_background(self._scratch.input_cache_directory)

    async def _handle_heartbeat(self, request: HeartbeatRequest) -> HeartbeatResponse:
        """Apply `request`, and respond once an attempt has completed or `request.wait_seconds` elapse."""
        self._check_epoch(request.epoch)
        if self._spec is None or (request.epoch, request.incarnation) != (self._epoch, self._incarnation):
            raise RejectedError(NOT_REGISTERED)
        if request.sequence >= self._sequence:
            self._sequence = request.sequence
            self._apply_desired_state(request, self._spec)
        if not any(attempt.completion for attempt in self._attempts.values()):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._attempt_ended.wait(), request.wait_seconds)
        self._check_epoch(request.epoch)
        return self._build_heartbeat_response()

    def _check_epoch(self, epoch: int) -> None:
        if epoch < self._epoch:
            raise RejectedError(STALE_EPOCH)

    def _apply_desired_state(self, request: HeartbeatRequest, spec: JobSpec) -> None:
        """Make the stage, the prefetches and the attempts match `request`."""
        self._retain_attempts(request.tasks)
        if request.stage_number != self._stage_number:
            self._reset_stage(request.stage_number)
        if self._stage is None:
            self._context.output_store.retain_stage(request.stage_number)
            self._stage = request.stage
        if self._stage is None:
            return
        self._fetcher.add_locations(request.location_offset, request.locations)
        self._fetcher.set_prefetch_partitions(request.prefetch_partitions)
        # With a gap in the location log, a reduce task would miss input. The `location_count` of the
        # response reveals the gap, and the next request fills it.
        if request.location_offset > self._fetcher.location_count:
            return
        for task in request.tasks:
            if task.attempt not in self._attempts:
                self._attempts[task.attempt] = AttemptRunner(
                    self._context, spec, self._stage, task, self._fetcher
                )
                self._task_group.create_task(self._run_attempt(task.attempt))

    def _reset_stage(self, stage_number: int | None) -> None:
        """Discard the current stage and its fetched data, and expect the stage `stage_number` next."""
        self._fetcher.close()
        self._fetcher, self._stage_number, self._stage = self._create_fetcher(), stage_number, None

    def _retain_attempts(self, tasks: tuple[Task, ...]) -> None:
        """Remove the completed attempts, and cancel the running attempts, that are not in `tasks`."""
        for attempt_id in self._attempts.keys() - {task.attempt for task in tasks}:
            if self._attempts[attempt_id].completion:
                del self._attempts[attempt_id]
            else:
                self._attempts[attempt_id].cancel()

    async def _run_attempt(self, attempt_id: str) -> None:
        attempt = self._attempts[attempt_id]
        await attempt.run()
        if attempt.is_cancelled:
            del self._attempts[attempt_id]
        self._attempt_ended.set()
        self._attempt_ended.clear()

    def _build_heartbeat_response(self) -> HeartbeatResponse:
        attempts = self._attempts.values()
        return HeartbeatResponse(
            stage_number=self._stage.number if self._stage else None,
            location_count=self._fetcher.location_count,
            running=tuple(attempt.report_progress() for attempt in attempts if not attempt.completion),
            completed=tuple(attempt.completion for attempt in attempts if attempt.completion),
        )


def run_worker(config: WorkerConfig) -> None:
    """Run the worker of `config` until SIGTERM or until the parent process exits.

    This function forks, so the caller must not have started a thread.
    """
    parent_pid = os.getppid()
    with closing(ForkServer(config)) as fork_server:
        asyncio.run(_run_server(config, fork_server, parent_pid))


async def _run_server(config: WorkerConfig, fork_server: ForkServer, parent_pid: int) -> None:
    shutdown_event = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, shutdown_event.set)
    scratch = ScratchDirectory(config.scratch_directory)
    scratch.reset()
    context = WorkerContext(config, scratch, MapOutputStore(scratch), ExecutorPool(config, fork_server))
    async with RpcClient(config.key) as rpc_client, asyncio.TaskGroup() as task_group:
        with closing(WorkerServer(context, ShuffleClient(rpc_client), task_group)) as server:
            async with run_rpc_server(config.endpoint, config.key, server.create_routes()):
                while not shutdown_event.is_set() and os.getppid() == parent_pid:
                    if not fork_server.is_alive():
                        raise ChildProcessError(
                            f"The fork server of worker {config.endpoint.name} has exited or is stopped."
                        )
                    with suppress(TimeoutError):
                        await asyncio.wait_for(shutdown_event.wait(), LIVENESS_POLL_INTERVAL_SECONDS)
