"""The executor's interface to the engine: it prepares the job's workspace and runs one attempt."""

from contextlib import nullcontext
from pathlib import Path

from msgspec.structs import replace

from podfold.common.redaction import sanitize_message
from podfold.engine.context import CorruptSegmentError, ProgressTracker, Segment, TaskEnvironment
from podfold.engine.tasks import run_map, run_reduce
from podfold.job import workspace
from podfold.job.dependencies import DependencyRecorder, start_recording
from podfold.job.module_state.changes import apply_module_changes
from podfold.job.module_state.tracker import ModuleTracker
from podfold.job.serialization import get_module_changes, wrap_load_errors
from podfold.schema.process_config import WorkerConfig
from podfold.schema.spec import JobSpec
from podfold.schema.tasks import FetchFailed, MapTask
from podfold.schema.worker_protocol import MapOutputInfo
from podfold.storage.registry import StoreRegistry
from podfold.worker.executor.multiprocessing_support import configure_multiprocessing, publish_module_changes
from podfold.worker.executor.profiler import Profiler
from podfold.worker.executor.protocol import ExecutorResult, TaskRequest
from podfold.worker.scratch import ScratchDirectory
from podfold.worker.shuffle.server import store_map_output


class TaskRunner:
    """Runs attempts, and reuses the workspace and the stores' connections between them."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._scratch = ScratchDirectory(config.scratch_directory)
        self._stores: StoreRegistry | None = None
        self._dependency_recorder: DependencyRecorder | None = None
        self._module_tracker: ModuleTracker | None = None
        self._module_changes = b""

    def prepare_attempt(self, spec: JobSpec) -> None:
        """Reseed the global random generators, after entering the workspace of `spec` on the first call.

        The first call may take minutes, because it installs the job's requirements.
        """
        if self._stores is None:
            config, bundle = self._config, self._scratch.bundle_file.read_bytes()
            job_directory = workspace.get_workspace_directory(config.workspace_directory, bundle)
            workspace.prepare_workspace(bundle, spec, job_directory)
            if not config.is_on_cluster:
                self._dependency_recorder = start_recording(spec, config.workspace_directory)
            workspace.enter_workspace(spec, job_directory)
            socket_directory = None if config.is_on_cluster else Path(config.endpoint.address).parent
            configure_multiprocessing(job_directory, socket_directory)
            self._stores = StoreRegistry(spec)
            self._module_tracker = ModuleTracker(spec.code.module)
            self._module_tracker.install()
            self._module_tracker.take_snapshot()
        assert self._module_tracker is not None
        self._module_tracker.reset_global_generators(reseed=True)

    def restore_modules(self) -> bool:
        """Revert an attempt's changes to the job's modules. Return False if a new process is required."""
        assert self._module_tracker is not None
        try:
            return self._module_tracker.restore()
        except Exception:  # Restoring calls methods of the job's objects, such as `__hash__` and `seek`.
            return False

    def run_task(self, request: TaskRequest, progress: ProgressTracker) -> ExecutorResult:
        """Run the task of `request`, which reports to `progress`, and store its map output, if any."""
        task, environment = request.task, self._create_environment(request, progress)
        self._apply_module_changes(get_module_changes(environment.stage.program))
        profiler = Profiler()
        with profiler if request.spec.profile else nullcontext():
            if isinstance(task, MapTask):
                result, map_output = run_map(environment, task)
            else:
                segments = [Segment(*fields) for fields in request.reduce_input.segments]
                try:
                    result = run_reduce(environment, task, segments)
                except CorruptSegmentError as error:
                    return ExecutorResult(
                        FetchFailed(f"The output of {error.map_attempt} is corrupt.", (error.map_attempt,))
                    )
                result, map_output = replace(result, checksum=request.reduce_input.digest), None
        if self._dependency_recorder:
            self._dependency_recorder.record_imports()
        bad_records = tuple(map(sanitize_message, result.bad_records))
        result = replace(result, bad_records=bad_records, profile=profiler.get_entries())
        if map_output is None:
            return ExecutorResult(result)
        info = MapOutputInfo(environment.stage.number, task.index, task.attempt, result)
        return ExecutorResult(
            result, store_map_output(self._scratch, info, Path(map_output.path), map_output.offsets)
        )

    def _apply_module_changes(self, module_changes: bytes) -> None:
        assert self._module_tracker is not None
        is_new = module_changes != self._module_changes
        self._module_changes = module_changes
        if is_new:
            publish_module_changes(module_changes)
        if module_changes or is_new:
            with wrap_load_errors():
                apply_module_changes(module_changes)
            self._module_tracker.record_stage_changes(is_new=is_new)

    def _create_environment(self, request: TaskRequest, progress: ProgressTracker) -> TaskEnvironment:
        assert self._stores is not None
        cache_input = request.stage.cache_input
        attempt_directory = Path(request.attempt_directory)
        attempt_directory.mkdir()
        cache_directory = self._scratch.input_cache_directory
        return TaskEnvironment(
            stage=request.stage,
            spec=request.spec,
            stores=self._stores.copy_with_cache(cache_directory) if cache_input else self._stores,
            scratch_directory=attempt_directory,
            memory_bytes=self._config.memory_bytes_per_slot,
            compress=self._config.is_on_cluster,
            progress=progress,
        )
