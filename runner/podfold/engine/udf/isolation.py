"""Calling user code in a forked process, so that its side effects reach neither the task nor its outputs."""

import contextlib
import os
import select
import signal
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

_POLL_INTERVAL_MILLISECONDS = 100
_RESULT_DESCRIPTOR = 3
_MAX_RESULT_BYTES = 16_384
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# Prefixes of the audit events of operations that wait, or whose effects outlive the process.
_SIDE_EFFECT_EVENTS = (
    *("socket.connect", "socket.bind", "socket.send", "socket.get", "sqlite3.connect", "syslog."),
    *("subprocess.", "os.system", "os.exec", "os.fork", "os.spawn", "os.posix_spawn", "os.kill"),
    *("os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.link", "os.symlink", "os.truncate"),
    *("os.chmod", "os.chown", "os.utime", "builtins.breakpoint", "builtins.input", "pdb.", "time.sleep"),
)


def call_isolated(function: Callable[[], str], timeout_seconds: float, on_poll: Callable[[], None]) -> str:
    """Return `function()`, or "" if it fails, times out, or tries to write a file or use the network.

    `on_poll` is called regularly while the caller waits.
    """
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb", buffering=0) as result_pipe:
        try:
            # The warning is about locks that other threads hold. The timeout ends a deadlocked child.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                process_id = os.fork()
            if process_id == 0:
                _run_child(function, timeout_seconds, write_descriptor)
        except OSError:  # A process or memory limit.
            return ""
        finally:
            os.close(write_descriptor)
        try:
            poller = select.poll()
            poller.register(result_pipe, select.POLLIN)
            while not poller.poll(_POLL_INTERVAL_MILLISECONDS):
                on_poll()
            return result_pipe.readall().decode(errors="replace")
        finally:
            with contextlib.suppress(ChildProcessError, ProcessLookupError):  # User code reaped it.
                os.kill(process_id, signal.SIGKILL)
                os.waitpid(process_id, 0)


def set_isolated_timeout(timeout_seconds: float) -> None:
    """Terminate the calling isolated process `timeout_seconds` from now."""
    signal.setitimer(signal.ITIMER_REAL, timeout_seconds)


def _run_child(function: Callable[[], str], timeout_seconds: float, result_descriptor: int) -> NoReturn:
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        set_isolated_timeout(timeout_seconds)
        # Inherited descriptors share their file offsets and connections with the task.
        os.dup2(result_descriptor, _RESULT_DESCRIPTOR)
        null_descriptor = os.open(os.devnull, os.O_RDWR)
        for descriptor in range(_RESULT_DESCRIPTOR):
            os.dup2(null_descriptor, descriptor)
        os.closerange(_RESULT_DESCRIPTOR + 1, os.sysconf("SC_OPEN_MAX"))
        sys.stdout = sys.stderr = os.fdopen(1, "w", encoding="utf-8", errors="replace")
        sys.dont_write_bytecode = True
        sys.settrace(None)
        time.sleep = lambda _: None  # A rate limit in user code must not delay the task.
        sys.addaudithook(_exit_on_side_effect)
        os.write(_RESULT_DESCRIPTOR, function().encode(errors="replace")[:_MAX_RESULT_BYTES])
    finally:
        os._exit(0)


def _exit_on_side_effect(event: str, arguments: tuple[Any, ...]) -> None:
    if event.startswith(_SIDE_EFFECT_EVENTS) or (event == "open" and arguments[2] & _WRITE_FLAGS):
        os._exit(0)
