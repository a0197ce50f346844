"""The supervisor's child processes: the coordinator and the workers of a local run."""

import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from podfold.common.processes import StopDetector, fork_process, limit_threads
from podfold.schema.process_config import CoordinatorConfig, LocalRunConfig, WorkerConfig
from podfold.schema.worker_protocol import Endpoint, Role
from podfold.worker.executor.fork_server import import_engine

# After SIGTERM, a child flushes its journal or reaps its executors, which takes milliseconds.
TERMINATION_GRACE_PERIOD_SECONDS = 3

# No portable system call waits for a child with a timeout.
EXIT_POLL_INTERVAL_SECONDS = 0.001

# No portable event signals the exit of a parent.
PARENT_POLL_INTERVAL_SECONDS = 0.2


class ChildProcess:
    """A coordinator or a worker. Like the container of a pod, it keeps its endpoint when it is restarted."""

    def __init__(self, run_config: LocalRunConfig, name: str, role: Role) -> None:
        uid = uuid.uuid4().hex[:8]
        self.endpoint = Endpoint(name, uid, f"{run_config.socket_directory}/{uid}.s", role)
        self.restart_count = 0
        self._run_config = run_config
        self._scratch_directory = f"{run_config.scratch_directory}/{uid}"
        self._workspace_directory = f"{run_config.scratch_directory}/workspace"
        self._pid = 0
        self._exit_code: int | None = None

    def start(self) -> None:
        Path(self.endpoint.address).unlink(missing_ok=True)
        self._exit_code = None
        is_coordinator = self.endpoint.role == "coordinator"
        self._pid = fork_process(self._prepare_coordinator() if is_coordinator else self._prepare_worker())
        self._stop_detector = StopDetector(self._pid)

    def kill_if_stopped(self) -> None:
        """Kill the process if it stays stopped, so that it is restarted as after any other kill."""
        if self.poll() is None and self._stop_detector.has_timed_out():
            self.send_signal(signal.SIGKILL)

    def is_listening(self) -> bool:
        return Path(self.endpoint.address).exists()

    def poll(self) -> int | None:
        """Return the exit code, negative for a signal, or None while the process runs, as Popen.poll does."""
        if self._exit_code is None:
            pid, wait_status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                self._exit_code = os.waitstatus_to_exitcode(wait_status)
        return self._exit_code

    def send_signal(self, signal_number: signal.Signals) -> None:
        if self.poll() is None:
            os.kill(self._pid, signal_number)

    def _prepare_coordinator(self) -> Callable[[], None]:
        """Return the main function of a coordinator, which imports its modules after the fork."""
        limit_threads()  # The job file may import numpy.
        run_config, supervisor_pid = self._run_config, os.getpid()
        config = CoordinatorConfig(
            endpoint=self.endpoint,
            key=None,
            scratch_directory=self._scratch_directory,
            workspace_directory=self._workspace_directory,
            job_name=run_config.job_name,
            spec=run_config.spec,
            expected_slots=run_config.worker_count,
            code_directory=run_config.code_directory,
        )

        def run_child() -> None:
            _close_inherited_channel()
            from podfold.coordinator.main import run_coordinator

            threading.Thread(target=_exit_with_parent, args=[supervisor_pid], daemon=True).start()
            run_coordinator(config)

        return run_child

    def _prepare_worker(self) -> Callable[[], None]:
        """Return the main function of a worker. The imports precede the fork, so all workers share them."""
        import_engine()
        from podfold.worker.server import run_worker

        config = WorkerConfig(
            endpoint=self.endpoint,
            key=None,
            scratch_directory=self._scratch_directory,
            workspace_directory=self._workspace_directory,
            slot_count=1,
            memory_bytes_per_slot=self._run_config.memory_bytes_per_slot,
            is_on_cluster=False,
        )

        def run_child() -> None:
            _close_inherited_channel()
            run_worker(config)

        return run_child


def terminate_children(
    children: Sequence[ChildProcess], signal_number: signal.Signals = signal.SIGTERM
) -> None:
    """Send `signal_number` to `children` and reap them. Kill those that exceed the grace period."""
    deadline = time.monotonic() + TERMINATION_GRACE_PERIOD_SECONDS
    for child in children:
        child.send_signal(signal_number)
        child.send_signal(signal.SIGCONT)
    for child in children:
        while child.poll() is None:
            if time.monotonic() > deadline:
                child.send_signal(signal.SIGKILL)
            time.sleep(EXIT_POLL_INTERVAL_SECONDS)


def _close_inherited_channel() -> None:
    """Replace standard input, the supervisor's channel. The client detects the end of the run by its EOF."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def _exit_with_parent(parent_pid: int) -> None:
    """Exit when `parent_pid` does. An orphaned coordinator would hold the output lease indefinitely."""
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_INTERVAL_SECONDS)
    os._exit(1)
