"""The client side of a local run: it sends the configuration to a supervisor, and reads status reports."""

import os
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import msgspec

from podfold.client.environment import JobEnvironment, build_environment
from podfold.client.manifest import load_manifest
from podfold.client.options import JobOptions, build_spec
from podfold.common.errors import JobError, RefusedError
from podfold.common.limits import MIB
from podfold.common.quantity import parse_size
from podfold.local.launcher import SupervisorProcess, launch_supervisor
from podfold.schema.operator_protocol import FINAL_STATES, JobStatusReport
from podfold.schema.process_config import LocalRunConfig

DEFAULT_MEMORY_BYTES = 512 * MIB

# A smaller value means that the unit was omitted.
MIN_MEMORY_BYTES = MIB

# Each worker is three processes. The limit is far above the core count of a single machine.
MAX_WORKERS = 1024

# The path of a Unix socket is limited to 104 bytes, of which the names from `multiprocessing` take 23.
MAX_SOCKET_DIRECTORY_BYTES = 80


class LocalJob:
    """A job to run on this machine. The constructor validates `job` and `options`."""

    def __init__(self, job: str | None, options: JobOptions) -> None:
        self.spec = build_spec(job, options)
        manifest = load_manifest(job)
        self.environment: JobEnvironment = build_environment(self.spec, manifest)
        self._name = manifest.name or (Path(job).absolute().stem if job else "streaming")
        self._worker_count = (os.process_cpu_count() or 1) if options.workers is None else options.workers
        self._memory_bytes = DEFAULT_MEMORY_BYTES if options.memory is None else parse_size(options.memory)
        if not 1 <= self._worker_count <= MAX_WORKERS:
            raise RefusedError(f"--workers is {self._worker_count}; expected 1 to {MAX_WORKERS}.")
        if self._memory_bytes < MIN_MEMORY_BYTES:
            raise RefusedError(
                f"--memory is {self._memory_bytes} bytes; expected at least {MIN_MEMORY_BYTES // MIB}Mi. "
                "Specify a unit, such as 512Mi."
            )

    def run(
        self, on_progress: Callable[[JobStatusReport], None], print_message: Callable[[str], None]
    ) -> JobStatusReport:
        """Run the job in child processes, and return its final report. Raise JobError unless it succeeds.

        `on_progress` receives each progress report, and `print_message` whether an interrupted run is
        resumed. After Ctrl-C, the same job can resume.
        """
        with ExitStack() as exit_stack:
            config = self._create_run_config(exit_stack)
            supervisor = exit_stack.enter_context(closing(launch_supervisor(self.environment.variables)))
            with suppress(ConnectionError):
                supervisor.channel.sendall(msgspec.json.encode(config) + b"\n")
            report = _read_reports(supervisor, on_progress, print_message)
        match report.state:
            case "succeeded":
                return report
            case "refused":
                raise RefusedError(report.message)
            case "failed":
                raise JobError(report.message)
        raise JobError(
            "The run was terminated by another process. Run it again to resume after its last completed step."
        )

    def _create_run_config(self, exit_stack: ExitStack) -> LocalRunConfig:
        """Create the run's temporary directories, which `exit_stack` deletes, and return its config."""

        def create_private_directory(parent: str | None = None) -> str:
            directory = tempfile.TemporaryDirectory(prefix="podfold-", dir=parent, ignore_cleanup_errors=True)
            return exit_stack.enter_context(directory)

        scratch_directory = create_private_directory()
        is_path_short = len(os.fsencode(scratch_directory)) <= MAX_SOCKET_DIRECTORY_BYTES
        socket_directory = scratch_directory if is_path_short else create_private_directory("/tmp")
        code_directory = Path(scratch_directory, "code")
        code_directory.mkdir()
        for file_name, data in self.environment.code.items():
            (code_directory / file_name).write_bytes(data)
        return LocalRunConfig(
            job_name=str(self._name),
            spec=self.spec,
            worker_count=self._worker_count,
            memory_bytes_per_slot=self._memory_bytes,
            scratch_directory=scratch_directory,
            socket_directory=socket_directory,
            code_directory=str(code_directory) if self.spec.code.config_map else None,
        )


def _read_reports(
    supervisor: SupervisorProcess,
    on_progress: Callable[[JobStatusReport], None],
    print_message: Callable[[str], None],
) -> JobStatusReport:
    """Read reports until `supervisor` exits, which it does after its children. Return the last report."""
    report = JobStatusReport(version=0, state="planning")
    with supervisor.channel.makefile("rb") as lines, suppress(ConnectionResetError):
        try:
            for line in lines:
                previous_message = report.resume_message
                report = msgspec.json.decode(line, type=JobStatusReport)
                if report.resume_message not in ("", previous_message):
                    print_message(report.resume_message)
                if report.state not in FINAL_STATES:
                    on_progress(report)
        except KeyboardInterrupt:
            supervisor.channel.shutdown(socket.SHUT_WR)
            # A commit that is in progress completes. A second Ctrl-C interrupts this read and kills the run.
            for line in lines.readlines()[-1:]:
                report = msgspec.json.decode(line, type=JobStatusReport)
            if report.state != "succeeded":
                raise
    return report
