"""The lifecycle of one task attempt in the worker's server: fetch its input, execute it, and report."""

import asyncio
import time
from dataclasses import dataclass

from msgspec.structs import replace

from podfold.common.redaction import register_secrets
from podfold.schema.process_config import WorkerConfig
from podfold.schema.spec import JobSpec
from podfold.schema.tasks import FetchFailed, ReduceTask, Stage, Task, TaskResult, TaskSuccess
from podfold.schema.worker_protocol import AttemptCompletion, AttemptProgress
from podfold.worker.diagnostics import TaskLog, diagnose_error
from podfold.worker.executor.pool import ExecutorPool
from podfold.worker.executor.protocol import ExecutorProgress, TaskRequest
from podfold.worker.scratch import ScratchDirectory
from podfold.worker.shuffle.fetcher import ReduceInput, ShuffleFetcher
from podfold.worker.shuffle.server import MapOutputStore

# The coordinator times an attempt out by its own clock, so the diagnostics of a hang are sent this much
# before the task timeout.
DIAGNOSTICS_LEAD_SECONDS = 1


@dataclass(frozen=True)
class WorkerContext:
    """The resources that all attempts on a worker share."""

    config: WorkerConfig
    scratch: ScratchDirectory
    output_store: MapOutputStore
    executor_pool: ExecutorPool


class AttemptRunner:
    """Runs one attempt of `task` and tracks its progress."""

    def __init__(
        self, context: WorkerContext, spec: JobSpec, stage: Stage, task: Task, fetcher: ShuffleFetcher
    ) -> None:
        self._context = context
        self._spec = spec
        self._stage = stage
        self._task = task
        self._fetcher = fetcher
        register_secrets(spec.get_parameters())
        self._log = TaskLog(task.attempt, echo=context.config.is_on_cluster)
        self._cancel_event = asyncio.Event()
        self._fetch_task: asyncio.Task[ReduceInput | FetchFailed] | None = None
        self._has_fetched_input = False
        self._input_bytes = 0
        self._executor_progress: ExecutorProgress | None = None
        self._last_progress_time = 0.0
        self._startup_progress_counter = 0
        self.completion: AttemptCompletion | None = None

    @property
    def is_cancelled(self) -> bool:
        return self._cancel_event.is_set()

    async def run(self) -> None:
        """Run the attempt and set `completion`, which stays None if cancellation interrupts it."""
        try:
            result = await (self._run_reduce() if isinstance(self._task, ReduceTask) else self._run_task())
        except ConnectionError:
            raise  # The fork server has exited, so the worker must exit too.
        except OSError as error:
            result = diagnose_error(error, self._context.config)
        log_text = self._log.finish()
        if result is not None:
            self.completion = AttemptCompletion(self._task.attempt, result, log_text)

    def cancel(self) -> None:
        self._cancel_event.set()
        if self._fetch_task:
            self._fetch_task.cancel()

    def report_progress(self) -> AttemptProgress:
        """Return the attempt's progress, with its log and source location if it is about to time out."""
        attempt_id, executor_progress = self._task.attempt, self._executor_progress
        if executor_progress is None:
            # Fetching and starting an executor have their own timeouts, so they count as progress.
            self._startup_progress_counter += 1
            return AttemptProgress(attempt_id, 0, self._startup_progress_counter, self._has_fetched_input)
        progress = AttemptProgress(
            attempt_id,
            executor_progress.fraction,
            self._startup_progress_counter + executor_progress.progress_counter,
            self._has_fetched_input,
            input_bytes=self._input_bytes,
        )
        stalled_seconds = time.monotonic() - self._last_progress_time
        if stalled_seconds < self._spec.task_timeout_seconds - DIAGNOSTICS_LEAD_SECONDS:
            return progress
        return replace(progress, log=self._log.get_text(), source_location=executor_progress.source_location)

    async def _run_reduce(self) -> TaskResult | None:
        """Fetch the partition of a reduce task and run the task. Return None if it is cancelled."""
        partition = self._task.index
        if self.is_cancelled:
            return None
        self._fetch_task = asyncio.create_task(self._fetcher.fetch_partition(partition))
        await asyncio.wait([self._fetch_task])
        if self._fetch_task.cancelled():
            return None
        if isinstance(fetch_result := self._fetch_task.result(), FetchFailed):
            return fetch_result
        self._has_fetched_input = True
        self._input_bytes = sum(end - start for *_, start, end in fetch_result.segments)
        result = await self._run_task(fetch_result)
        if isinstance(result, TaskSuccess):
            self._fetcher.release_partition(partition)
        elif isinstance(result, FetchFailed):
            self._fetcher.invalidate_segments(partition, result.map_attempts)
        return result

    async def _run_task(self, reduce_input: ReduceInput | None = None) -> TaskResult | None:
        """Run the task in an executor and register its map output. Return None if it is cancelled."""
        scratch = self._context.scratch
        scratch.save_bundle()
        attempt_directory = scratch.create_temporary_path()
        request = TaskRequest(
            self._spec, self._stage, self._task, str(attempt_directory), reduce_input or ReduceInput()
        )
        response = await self._context.executor_pool.run_task(
            request, self._log, self._record_progress, self._cancel_event
        )
        scratch.delete_in_background(attempt_directory)
        if response and response.map_output:
            self._context.output_store.add(response.map_output)
        return response.result if response else None

    def _record_progress(self, progress: ExecutorProgress) -> None:
        previous_progress = self._executor_progress
        if previous_progress is None or progress.progress_counter != previous_progress.progress_counter:
            self._last_progress_time = time.monotonic()
        self._executor_progress = progress
