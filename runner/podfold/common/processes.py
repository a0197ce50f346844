"""Forking and monitoring child processes, and preparing a process to be forked."""

import gc
import importlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable

from podfold.common.redaction import sanitize_message

# Longer than a debugger or a suspended and resumed process tree keeps one process stopped.
STOPPED_TIMEOUT_SECONDS = 5

# Each slot has one core. Thread pools would compete for other slots' cores, and are not fork-safe.
_SINGLE_THREADED_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # It also sets the size of Arrow's thread pool.
    "OPENBLAS_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}


class StopDetector:
    """Detects a child process that stays stopped, as after SIGSTOP."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._stop_time: float | None = None

    def has_timed_out(self) -> bool:
        """Return whether every call in the last STOPPED_TIMEOUT_SECONDS found the child stopped."""
        status = os.waitid(os.P_PID, self._pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if status is None or status.si_code != os.CLD_STOPPED:
            self._stop_time = None
            return False
        self._stop_time = self._stop_time or time.monotonic()
        return time.monotonic() - self._stop_time >= STOPPED_TIMEOUT_SECONDS


def fork_process(function: Callable[[], None]) -> int:
    """Call `function` in a child process, and return the child's PID.

    Unlike a `multiprocessing.Process`, the child has no extra file descriptor, joins no thread at exit, and
    counts as a main process for user code that starts its own processes.
    """
    sys.stdout.flush()
    # Python discards a signal that the child receives before the fork has finished, so block SIGTERM.
    signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    pid = -1
    try:
        pid = os.fork()
    finally:
        if pid:
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
    if pid:
        return pid
    exit_status = 1
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
        function()
        exit_status = 0
    except Exception:
        # The last log lines of a crashed container are copied to the job's status.
        print(sanitize_message(traceback.format_exc()), end="", file=sys.stderr, flush=True)
    finally:
        os._exit(exit_status)


def limit_threads() -> None:
    """Disable native thread pools. Call this before numpy or pyarrow is imported, which read the settings."""
    os.environ.update(_SINGLE_THREADED_ENVIRONMENT | dict(os.environ))


def import_and_freeze(*modules: str) -> None:
    """Import `modules`, and move all objects to the garbage collector's permanent generation.

    A collection would find no garbage among them, and would trigger copy-on-write in forked children.
    """
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
