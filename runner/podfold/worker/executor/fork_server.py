"""The fork server: the process that forks and reaps a worker's executors.

It is forked before the worker has a thread or a socket, and imports the engine once. An executor therefore
starts in milliseconds and inherits neither. If the worker is killed, the fork server kills the executors
and exits.
"""

import asyncio
import os
import signal
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress

from podfold.common.processes import StopDetector, fork_process, import_and_freeze, limit_threads
from podfold.schema.process_config import WorkerConfig

# Each message is one integer. The response to `_START_REQUEST` is the PID of a new executor. Any other
# request is the PID of an executor to kill, and the response is its exit code.
_MESSAGE_STRUCT = struct.Struct("i")
_START_REQUEST = 0


def import_engine() -> None:
    """Import the executor's modules, so that the processes that are forked afterwards share them."""
    limit_threads()
    import_and_freeze("podfold.worker.executor.process")


class ForkServer:
    """Starts the fork server process, and sends it the worker's requests."""

    def __init__(self, config: WorkerConfig) -> None:
        self._socket, child_socket = socket.socketpair()

        def run_child() -> None:
            self._socket.close()
            _run_fork_server(config, child_socket)

        with child_socket:
            self._pid = fork_process(run_child)
        self._socket.setblocking(False)
        self._request_lock = asyncio.Lock()
        self._stop_detector = StopDetector(self._pid)
        self._executor_pids: set[int] = set()

    async def start_executor(self, channel_fd: int, log_fd: int) -> int:
        """Fork an executor that exchanges messages on `channel_fd` and prints to `log_fd`. Return its PID."""
        self._executor_pids.add(pid := await self._send_request(_START_REQUEST, [channel_fd, log_fd]))
        return pid

    async def kill_executor(self, pid: int) -> int:
        """Kill the executor `pid` and its process group. Return its exit code, negative for a signal."""
        exit_code = await self._send_request(pid, [])
        self._executor_pids.remove(pid)
        return exit_code

    def is_alive(self) -> bool:
        """Return False if the fork server has exited, or remains stopped by a signal."""
        has_exited = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        return not (has_exited or self._stop_detector.has_timed_out())

    def close(self) -> None:
        """Terminate the fork server and all executors."""
        self._socket.close()
        # During its imports the fork server has no executors, and SIGTERM terminates it without that delay.
        # Afterwards it ignores SIGTERM, and exits because the socket is closed.
        os.kill(self._pid, signal.SIGTERM)
        os.kill(self._pid, signal.SIGCONT)
        if os.waitpid(self._pid, 0)[1]:
            # The fork server was killed before it could kill its executors.
            for pid in self._executor_pids:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)

    async def _send_request(self, request: int, descriptors: Sequence[int]) -> int:
        async with self._request_lock:
            socket.send_fds(self._socket, [_MESSAGE_STRUCT.pack(request)], descriptors)
            if response := await asyncio.get_running_loop().sock_recv(self._socket, _MESSAGE_STRUCT.size):
                return int(_MESSAGE_STRUCT.unpack(response)[0])
            raise ConnectionResetError


def _run_fork_server(config: WorkerConfig, worker_socket: socket.socket) -> None:
    os.setsid()  # Signals from the terminal, and those to the worker's process group, must not reach it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if config.endpoint.role == "coordinator":
        # The slot in the coordinator's pod is rarely used, so the imports wait for the first request.
        worker_socket.recv(1, socket.MSG_PEEK)
    import_engine()
    if config.is_on_cluster:
        import_and_freeze("podfold.storage.s3.store")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    executor_pids: set[int] = set()
    try:
        with suppress(ConnectionError):
            _handle_requests(config, worker_socket, executor_pids)
    finally:
        for pid in executor_pids:
            _kill_executor(pid)


def _handle_requests(config: WorkerConfig, worker_socket: socket.socket, executor_pids: set[int]) -> None:
    """Handle requests until `worker_socket` closes, and keep `executor_pids` up to date."""
    while True:
        request, descriptors, *_ = socket.recv_fds(worker_socket, _MESSAGE_STRUCT.size, maxfds=2)
        if not request:
            return
        if (pid := _MESSAGE_STRUCT.unpack(request)[0]) == _START_REQUEST:
            executor_pids.add(response := _fork_executor(config, worker_socket, *descriptors))
        else:
            executor_pids.remove(pid)
            response = _kill_executor(pid)
        worker_socket.sendall(_MESSAGE_STRUCT.pack(response))


def _fork_executor(config: WorkerConfig, worker_socket: socket.socket, channel_fd: int, log_fd: int) -> int:
    from podfold.worker.executor.process import run_executor

    def run_child() -> None:
        worker_socket.close()
        os.setpgid(0, 0)  # The parent sets the process group too, because either may run first.
        run_executor(config, channel_fd, log_fd)

    pid = fork_process(run_child)
    os.setpgid(pid, pid)
    os.close(channel_fd)
    os.close(log_fd)
    return pid


def _kill_executor(pid: int) -> int:
    # A PID is not reused until its process is reaped, so these signals cannot reach an unrelated process.
    os.kill(pid, signal.SIGKILL)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
