"""Runs the user code that the coordinator needs: the import of the job file, and a generator `steps`."""

from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Protocol, TextIO

from podfold.common.errors import JobError
from podfold.coordinator.planning.steps import StepGenerator, advance_generator
from podfold.job import workspace
from podfold.job.dependencies import DependencyLog, DependencyRecorder, start_recording
from podfold.job.loading import Program, load_program
from podfold.job.module_state.changes import LibrarySettings, serialize_module_changes
from podfold.job.module_state.tracker import ModuleTracker
from podfold.job.serialization import serialize_steps
from podfold.job.step import Step, StepResult
from podfold.job.tracebacks import format_user_traceback
from podfold.schema.journal import Dependency
from podfold.schema.process_config import CoordinatorConfig


class InterruptibleCall(Protocol):
    """Calls `function`, which may block forever, and raises without waiting for it if the job is stopped."""

    def __call__[T](self, function: Callable[[], T], /) -> T: ...


class JobProgramLoader:
    """Calls user code through `run_interruptibly`, with stdout and stderr redirected to `log_stream`."""

    def __init__(
        self, config: CoordinatorConfig, run_interruptibly: InterruptibleCall, log_stream: TextIO
    ) -> None:
        self._config = config
        self._run_interruptibly = run_interruptibly
        self._log_stream = log_stream
        self._recorder: DependencyRecorder | None = None
        self._dependency_log = DependencyLog(config.workspace_directory)
        self._library_settings: LibrarySettings | None = None
        self._tracker = ModuleTracker(config.spec.code.module)

    def load_program(self, bundle: bytes) -> Program:
        """Unpack `bundle` into its workspace, make that the working directory, and import the job."""
        spec = self._config.spec
        directory = workspace.get_workspace_directory(self._config.workspace_directory, bundle)

        def import_job() -> Program:
            workspace.prepare_workspace(bundle, spec, directory)
            if self._config.run_id is None:
                self._recorder = start_recording(spec, self._config.workspace_directory)
            workspace.enter_workspace(spec, directory)
            self._tracker.install()
            program = load_program(spec)
            if not isinstance(program, list):
                self._tracker.take_snapshot(is_revertible=False)
                assert self._tracker.snapshot is not None
                self._library_settings = LibrarySettings(self._tracker.snapshot, program)
            return program

        return self._call_user_code(import_job)

    def serialize_steps(self, steps: Sequence[Step]) -> bytes:
        """Return a stage's program: `steps`, and the changes to the job's modules since their import."""
        return self._call_user_code(
            lambda: serialize_steps(steps, serialize_module_changes(self._tracker, self._library_settings))
        )

    def get_next_step(self, generator: StepGenerator, result: StepResult | None) -> Step | None:
        """Return `advance_generator(generator, result)`. Convert an exception in user code to a JobError."""

        def advance_and_wrap_errors() -> Step | None:
            try:
                return advance_generator(generator, result)
            except JobError:
                raise
            except (Exception, SystemExit) as error:
                raise JobError(
                    f"The job's `steps` function failed:\n{format_user_traceback(error)}"
                ) from None

        return self._call_user_code(advance_and_wrap_errors)

    def read_new_dependencies(self) -> list[Dependency]:
        """Return what the job's code has read in any process since the last call. Empty on a cluster."""
        if self._recorder is None:
            return []
        self._recorder.record_imports()
        return self._dependency_log.read_new_dependencies()

    def _call_user_code[T](self, function: Callable[[], T]) -> T:
        with redirect_stdout(self._log_stream), redirect_stderr(self._log_stream):
            return self._run_interruptibly(function)
