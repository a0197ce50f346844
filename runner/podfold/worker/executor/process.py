"""The executor process, which runs one attempt at a time and reports its progress."""

import faulthandler
import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from podfold.engine.context import ProgressTracker
from podfold.schema.process_config import WorkerConfig
from podfold.worker.diagnostics import diagnose_error
from podfold.worker.executor.profiler import find_user_location
from podfold.worker.executor.protocol import (
    LENGTH_PREFIX,
    ExecutorProgress,
    ExecutorResult,
    TaskRequest,
    encode_message,
)
from podfold.worker.executor.task_runner import TaskRunner

# Frequent enough for a smooth progress bar, and infrequent enough to add no measurable overhead.
PROGRESS_INTERVAL_SECONDS = 0.1

# A task has tens of thousands of records in memory. At the default of 2,000 they are scanned repeatedly.
GC_THRESHOLD_ALLOCATIONS = 200_000

# The maximum fraction of time that is spent in full garbage collections.
MAX_FULL_GC_FRACTION = 0.02

_YOUNGEST_GENERATION, _OLDEST_GENERATION = 0, 2


class GcScheduler:
    """Raises the garbage collection threshold, and collects on a timer in addition.

    With the high threshold alone, a mapper that creates a large reference cycle per record would exhaust
    the memory.
    """

    def __init__(self) -> None:
        gc.set_threshold(GC_THRESHOLD_ALLOCATIONS)
        self._next_full_gc_time = 0.0

    def collect_garbage(self) -> None:
        """Run a full collection if MAX_FULL_GC_FRACTION allows one, and a young collection otherwise."""
        if time.monotonic() < self._next_full_gc_time:
            gc.collect(_YOUNGEST_GENERATION)
            return
        start_time = time.thread_time()
        gc.collect(_OLDEST_GENERATION)
        self._next_full_gc_time = time.monotonic() + (time.thread_time() - start_time) / MAX_FULL_GC_FRACTION


class AttemptCancelled(BaseException):
    """Unwinds an attempt, so that its pending upload is aborted. `except Exception` does not catch it."""


def run_executor(config: WorkerConfig, channel_fd: int, log_fd: int) -> None:
    """Run the tasks that arrive on the socket `channel_fd`, with all output redirected to `log_fd`."""
    _redirect_output(log_fd)
    signal.signal(signal.SIGTERM, _cancel_attempt)
    with suppress(AttemptCancelled, ConnectionError):
        ExecutorProcess(config, socket.socket(fileno=channel_fd)).run()


class ExecutorProcess:
    """Runs tasks on the main thread, while a second thread reports their progress on `channel`."""

    def __init__(self, config: WorkerConfig, channel: socket.socket) -> None:
        self._config = config
        self._channel = channel
        self._send_lock = threading.Lock()
        self._progress: ProgressTracker | None = None
        self._is_preparing = False
        self._fork_server_pid = os.getppid()
        # The worker detects a crash by EOF on the channel, so the children of user code must not inherit it.
        channel.set_inheritable(False)
        os.register_at_fork(after_in_child=self._reset_after_fork)

    def run(self) -> None:
        threading.Thread(target=self._report_progress, args=[threading.get_ident()], daemon=True).start()
        task_runner = TaskRunner(self._config)
        for request in self._receive_requests():
            try:
                self._is_preparing = True
                task_runner.prepare_attempt(request.spec)
                result = task_runner.run_task(request, self._start_progress_tracker())
                response = encode_message(replace(result, is_process_reusable=task_runner.restore_modules()))
            except AttemptCancelled:
                raise
            except BaseException as error:
                response = encode_message(ExecutorResult(diagnose_error(error, self._config)))
            _flush_output()
            with self._send_lock:
                self._progress, self._is_preparing = None, False
                self._channel.sendall(response)

    def _start_progress_tracker(self) -> ProgressTracker:
        """Create an attempt's tracker and send its first report, which starts the task timeout.

        The progress thread cannot be relied on to send that report: user code may never release the GIL.
        """
        with self._send_lock:
            self._progress = ProgressTracker()
            self._channel.sendall(
                encode_message(ExecutorProgress(*self._progress.read(), source_location=""))
            )
            return self._progress

    def _receive_requests(self) -> Iterator[TaskRequest]:
        while header := self._channel.recv(LENGTH_PREFIX.size, socket.MSG_WAITALL):
            body = self._channel.recv(LENGTH_PREFIX.unpack(header)[0], socket.MSG_WAITALL)
            yield msgspec.msgpack.decode(body, type=TaskRequest)
        _kill_process_group()

    def _report_progress(self, task_thread_id: int) -> None:
        """Report the progress of the thread `task_thread_id` until the worker or the fork server exits."""
        gc_scheduler = GcScheduler()
        previous_counter = None
        with suppress(ConnectionError):
            while os.getppid() == self._fork_server_pid:
                time.sleep(PROGRESS_INTERVAL_SECONDS)
                if self._progress:
                    gc_scheduler.collect_garbage()
                with self._send_lock:
                    if self._progress:
                        fraction, progress_counter = self._progress.read()
                        is_stalled = progress_counter == previous_counter
                        location = is_stalled and find_user_location(sys._current_frames()[task_thread_id])
                        self._channel.sendall(
                            encode_message(ExecutorProgress(fraction, progress_counter, str(location or "")))
                        )
                        previous_counter = progress_counter
                    elif self._is_preparing:  # This counts as progress, because pip has its own timeouts.
                        self._channel.sendall(
                            encode_message(ExecutorProgress(0, time.monotonic_ns() & 0xFFFF_FFFF, ""))
                        )
        _kill_process_group()

    def _reset_after_fork(self) -> None:
        self._channel.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _kill_process_group() -> None:
    """Kill this executor and the children of its user code, after the worker or the fork server exited."""
    os.killpg(os.getpid(), signal.SIGKILL)


def _cancel_attempt(_signal_number: int, _frame: object) -> NoReturn:
    raise AttemptCancelled


def _redirect_output(log_fd: int) -> None:
    """Redirect descriptors 1 and 2 to `log_fd`, which also captures C libraries and subprocesses."""
    with open(os.devnull, "rb") as null_device:  # noqa: PTH123
        os.dup2(null_device.fileno(), 0)
    os.dup2(log_fd, 1)
    os.dup2(log_fd, 2)
    os.close(log_fd)
    # The streams are line-buffered, so that a crash loses no complete line.
    sys.stdout, sys.stderr = (
        os.fdopen(descriptor, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)
        for descriptor in (1, 2)
    )
    faulthandler.enable(all_threads=False, c_stack=False)


def _flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(ValueError):  # User code has closed the stream.
            stream.flush()
