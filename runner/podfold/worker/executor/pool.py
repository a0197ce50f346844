"""The worker's pool of executor processes."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import msgspec

from podfold.common.limits import MIB
from podfold.schema.process_config import WorkerConfig
from podfold.schema.tasks import TaskSuccess
from podfold.worker.diagnostics import TaskLog, diagnose_exit
from podfold.worker.executor.fork_server import ForkServer
from podfold.worker.executor.protocol import (
    LENGTH_PREFIX,
    ExecutorProgress,
    ExecutorResult,
    TaskRequest,
    encode_message,
)

# Time for a cancelled attempt to abort its upload, which takes one request. The coordinator cleans up any
# upload that remains.
CANCEL_GRACE_PERIOD_SECONDS = 2

# The maximum capacity of a pipe, so that one read drains it.
MAX_PIPE_BYTES = MIB

_DECODER = msgspec.msgpack.Decoder(ExecutorProgress | ExecutorResult)


class ExecutorPool:
    """Runs attempts in executors, at most `config.slot_count` at a time, and reuses idle executors."""

    def __init__(self, config: WorkerConfig, fork_server: ForkServer) -> None:
        self._config = config
        self._fork_server = fork_server
        self._slot_semaphore = asyncio.Semaphore(config.slot_count)
        self._idle_executors: list[ExecutorHandle] = []

    async def run_task(
        self,
        request: TaskRequest,
        log: TaskLog,
        on_progress: Callable[[ExecutorProgress], None],
        cancel_event: asyncio.Event,
    ) -> ExecutorResult | None:
        """Run `request` in an executor, and pass its output to `log` and its progress to `on_progress`.

        Return None if `cancel_event` is set first. Do not cancel this coroutine: it has to kill the executor.
        """
        async with self._slot_semaphore:
            executor = await self._acquire_executor()
            if cancel_event.is_set():
                self._idle_executors.append(executor)
                return None
            executor.log = log
            # From here on only the executor's messages count as progress, so a stopped executor times out.
            on_progress(ExecutorProgress(0, 0, ""))
            execution = asyncio.create_task(executor.run_task(request, on_progress))
            cancellation = asyncio.create_task(cancel_event.wait())
            await asyncio.wait([execution, cancellation], return_when=asyncio.FIRST_COMPLETED)
            cancellation.cancel()
            is_interrupted = not execution.done()
            if is_interrupted:
                executor.terminate()
                await asyncio.wait([execution], timeout=CANCEL_GRACE_PERIOD_SECONDS)
            response = execution.result() if execution.done() else None
            execution.cancel()
            if (
                response
                and isinstance(response.result, TaskSuccess)
                and response.is_process_reusable
                and not is_interrupted
            ):
                executor.drain_log_pipe()
                executor.log = None
                self._idle_executors.append(executor)
                return response
            # After a failure the state of the process is unknown, and a new one starts in milliseconds.
            exit_code = await executor.kill(self._fork_server)
            if is_interrupted:
                return None
            return response or ExecutorResult(diagnose_exit(exit_code, self._config))

    async def kill_idle_executors(self) -> None:
        while self._idle_executors:
            await self._idle_executors.pop().kill(self._fork_server)

    async def _acquire_executor(self) -> ExecutorHandle:
        """Return an idle executor that is still alive, or else start one."""
        while self._idle_executors:
            if (executor := self._idle_executors.pop()).is_alive():
                return executor
            await executor.kill(self._fork_server)
        return await ExecutorHandle.start(self._fork_server)


class ExecutorHandle:
    """The worker's ends of the message channel and the log pipe of the executor `pid`."""

    def __init__(
        self, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, log_fd: int
    ) -> None:
        self._pid = pid
        self._reader = reader
        self._writer = writer
        self._log_fd = log_fd
        self.log: TaskLog | None = None
        os.set_blocking(log_fd, False)
        asyncio.get_running_loop().add_reader(log_fd, self.drain_log_pipe)

    @classmethod
    async def start(cls, fork_server: ForkServer) -> Self:
        parent_socket, child_socket = socket.socketpair()
        log_read_fd, log_write_fd = os.pipe()
        with child_socket, os.fdopen(log_write_fd, "wb"):
            pid = await fork_server.start_executor(child_socket.fileno(), log_write_fd)
        return cls(pid, *await asyncio.open_unix_connection(sock=parent_socket), log_read_fd)

    def is_alive(self) -> bool:
        return not self._reader.at_eof()

    async def run_task(
        self, request: TaskRequest, on_progress: Callable[[ExecutorProgress], None]
    ) -> ExecutorResult | None:
        """Send `request` and pass progress to `on_progress`. Return the result, or None after an exit."""
        self._writer.write(encode_message(request))
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (length,) = LENGTH_PREFIX.unpack(await self._reader.readexactly(LENGTH_PREFIX.size))
                message: ExecutorProgress | ExecutorResult = _DECODER.decode(
                    await self._reader.readexactly(length)
                )
                if isinstance(message, ExecutorResult):
                    return message
                on_progress(message)
        return None

    def drain_log_pipe(self) -> None:
        """Write the executor's pending output to `log`, or discard it if `log` is None."""
        with suppress(BlockingIOError):
            data = os.read(self._log_fd, MAX_PIPE_BYTES)
            if not data:
                asyncio.get_running_loop().remove_reader(self._log_fd)
            elif self.log:
                self.log.write(data)

    def terminate(self) -> None:
        """Send SIGTERM, which cancels the executor's attempt."""
        os.kill(self._pid, signal.SIGTERM)

    async def kill(self, fork_server: ForkServer) -> int:
        """Kill the executor through `fork_server`, close its descriptors, and return its exit code."""
        exit_code = await fork_server.kill_executor(self._pid)
        self.drain_log_pipe()
        asyncio.get_running_loop().remove_reader(self._log_fd)
        os.close(self._log_fd)
        self._writer.close()
        return exit_code
