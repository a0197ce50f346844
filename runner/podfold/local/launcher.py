"""Launching the supervisor process. This is the first step of `podfold run`, so its imports are minimal."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress

# With the same hash seed in every process, the common partitioner `hash(key) % partitions` is consistent.
_FIXED_VARIABLES = {"PYTHONHASHSEED": "0"}


class SupervisorProcess:
    """A supervisor with the additional environment `variables`.

    It reads its LocalRunConfig from `channel`, and exits when `channel` closes.
    """

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.channel, child_socket = socket.socketpair()
        with child_socket:
            self.process = subprocess.Popen(
                # Without -P, a `random.py` in the current directory would shadow the standard module.
                [sys.executable, "-P", "-m", "podfold.local.supervisor"],
                stdin=child_socket.fileno(),
                stdout=2,  # What the job file prints during its import is not part of the job's result.
                env={**os.environ, **variables, **_FIXED_VARIABLES},
                start_new_session=True,  # Only the caller receives Ctrl-C, and requests a graceful shutdown.
            )

    def close(self) -> None:
        """Kill the supervisor's process group, and reap the supervisor."""
        self.channel.close()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


_prestarted_supervisors: list[SupervisorProcess] = []


def prestart_supervisor() -> None:
    """Start a supervisor early, so that its imports run in parallel with the parsing of the command line."""
    _prestarted_supervisors.append(SupervisorProcess({}))


def launch_supervisor(variables: Mapping[str, str]) -> SupervisorProcess:
    """Return a supervisor with the environment `variables`: the prestarted one if there are none."""
    # Some variables, such as PYTHONPATH and TZ, are read only when a process starts.
    if _prestarted_supervisors and not variables:
        return _prestarted_supervisors.pop()
    close_unused_supervisors()
    return SupervisorProcess(variables)


def close_unused_supervisors() -> None:
    while _prestarted_supervisors:
        _prestarted_supervisors.pop().close()
