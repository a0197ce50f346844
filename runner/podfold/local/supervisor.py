"""The supervisor of a local run, which restarts the coordinator and the workers and relays status reports.

It forks, which is safe only outside an event loop. Each event loop therefore runs only until a child has to
be restarted, and a new loop starts after the fork.
"""

import asyncio
import os
import shutil
import signal
import socket
import time
from contextlib import suppress

import msgspec

from podfold.local.child_process import ChildProcess, terminate_children
from podfold.rpc import RejectedError, RpcClient, UnreachableError
from podfold.schema.operator_protocol import (
    FINAL_STATES,
    SYNC_PATH,
    JobStatusReport,
    StopRequest,
    SyncRequest,
    WorkerFailure,
)
from podfold.schema.process_config import LocalRunConfig

# A process that has exited this often is not expected to recover.
MAX_RESTARTS = 20

# A coordinator that was not killed has crashed, and replaying the job will most likely crash it again.
MAX_RESTARTS_AFTER_CRASH = 2

# How long the coordinator may delay a response while its report is unchanged, and the timeout of that call.
LONG_POLL_SECONDS = 1
RPC_TIMEOUT_SECONDS = 60

# The interval between checks for a child that is starting, and for a child that a signal has stopped.
STARTUP_POLL_INTERVAL_SECONDS = 0.002
STOP_POLL_INTERVAL_SECONDS = 0.2

# Ctrl-C must take effect promptly, even while the coordinator runs user code. A commit has no timeout.
SUSPEND_TIMEOUT_SECONDS = 2


class Supervisor:
    """Runs the job of `config`, and writes its status reports to `channel` as JSON lines."""

    def __init__(self, config: LocalRunConfig, channel: socket.socket) -> None:
        self._config = config
        self._channel = channel
        self._coordinator = ChildProcess(config, "coordinator", "coordinator")
        self._workers = [
            ChildProcess(config, f"worker-{index}", "mapper") for index in range(config.worker_count)
        ]
        self._started_children: list[ChildProcess] = []
        self._worker_failures: list[WorkerFailure] = []
        self._stop_request: StopRequest | None = None
        self._interrupt_time: float | None = None
        self._report = JobStatusReport(version=-1, state="planning")

    @property
    def _children(self) -> tuple[ChildProcess, ...]:
        """The current children in fork order. The coordinator is first, so it does not inherit the engine."""
        return self._coordinator, *self._workers

    def run(self) -> None:
        try:
            for child in self._children:
                self._start_child(child)
            while True:
                asyncio.run(self._monitor_job())
                if self._report.state in FINAL_STATES or self._has_suspend_timed_out():
                    return
                self._restart_failed_coordinator()
                self._restart_failed_workers()
        finally:
            terminate_children(self._started_children)

    def _start_child(self, child: ChildProcess) -> None:
        child.start()
        if child not in self._started_children:
            self._started_children.append(child)

    async def _monitor_job(self) -> None:
        """Relay reports until the job ends, a child fails, or an interrupt arrives or times out."""
        loop = asyncio.get_running_loop()
        async with RpcClient(None) as client:
            relay_task = asyncio.create_task(self._relay_reports(client))

            def handle_interrupt() -> None:
                self._interrupt_time = self._interrupt_time or time.monotonic()
                self._stop_request = self._stop_request or StopRequest("suspend")
                relay_task.cancel()

            def kill_stopped_children() -> None:
                # The coordinator detects a stopped worker that was listening, and counts no failed attempt.
                for child in self._children:
                    if child is self._coordinator or not child.is_listening():
                        child.kill_if_stopped()
                loop.call_later(STOP_POLL_INTERVAL_SECONDS, kill_stopped_children)

            kill_stopped_children()
            loop.add_signal_handler(signal.SIGCHLD, relay_task.cancel)
            loop.add_signal_handler(signal.SIGTERM, handle_interrupt)
            if self._interrupt_time is None:
                # The client sends nothing after the config, so a readable channel means EOF.
                loop.add_reader(self._channel, handle_interrupt)
            else:
                loop.call_later(SUSPEND_TIMEOUT_SECONDS, relay_task.cancel)
            if any(child.poll() is not None for child in self._children):
                relay_task.cancel()
            with suppress(asyncio.CancelledError):
                await relay_task

    async def _relay_reports(self, client: RpcClient) -> None:
        """Long-poll the coordinator through `client` until the job ends or a worker is reported unhealthy."""
        # A worker that is listed before it listens causes a failed call and a backoff in the coordinator.
        while not all(child.is_listening() for child in self._children):  # noqa: ASYNC110
            await asyncio.sleep(STARTUP_POLL_INTERVAL_SECONDS)
        worker_endpoints = tuple(worker.endpoint for worker in self._workers)
        while self._report.state not in FINAL_STATES:
            sync_request = SyncRequest(
                worker_endpoints,
                tuple(self._worker_failures),
                stop=self._stop_request,
                known_version=self._report.version,
                wait_seconds=LONG_POLL_SECONDS,
            )
            try:
                report = await client.call(
                    self._coordinator.endpoint,
                    SYNC_PATH,
                    sync_request,
                    JobStatusReport,
                    timeout_seconds=RPC_TIMEOUT_SECONDS,
                )
                self._send_report(report)
            except UnreachableError, RejectedError:
                await asyncio.sleep(STARTUP_POLL_INTERVAL_SECONDS)
            if any(endpoint.uid in self._report.unhealthy_workers for endpoint in worker_endpoints):
                return

    def _send_report(self, report: JobStatusReport) -> None:
        self._report = report
        with suppress(ConnectionError):
            self._channel.sendall(msgspec.json.encode(report) + b"\n")

    def _has_suspend_timed_out(self) -> bool:
        if self._interrupt_time is None or self._report.state == "committing":
            return False
        return time.monotonic() - self._interrupt_time >= SUSPEND_TIMEOUT_SECONDS

    def _restart_failed_coordinator(self) -> None:
        """Restart the coordinator if it has exited, or fail the job if it has reached its restart limit."""
        coordinator = self._coordinator
        if (exit_code := coordinator.poll()) is None:
            return
        max_restarts = MAX_RESTARTS if exit_code == -signal.SIGKILL else MAX_RESTARTS_AFTER_CRASH
        if coordinator.restart_count >= max_restarts:
            message = (
                f"The coordinator {_describe_exit(exit_code)} after {coordinator.restart_count} restarts. "
                "It runs the job file's top level and its `steps` function: check those for the cause."
            )
            self._send_report(JobStatusReport(version=0, state="failed", message=message))
            return
        coordinator.restart_count += 1
        self._report = JobStatusReport(version=-1, state="planning")
        self._start_child(coordinator)

    def _restart_failed_workers(self) -> None:
        """Replace unhealthy workers and restart exited ones. Fail the job if one exceeds MAX_RESTARTS."""
        for index, worker in enumerate(self._workers):
            if worker.endpoint.uid in self._report.unhealthy_workers:
                terminate_children([worker], signal.SIGKILL)
                self._workers[index] = ChildProcess(self._config, worker.endpoint.name, "mapper")
                self._start_child(self._workers[index])
            elif (exit_code := worker.poll()) is not None:
                reason = _describe_exit(exit_code)
                self._worker_failures.append(WorkerFailure(worker.endpoint.uid, worker.restart_count, reason))
                worker.restart_count += 1
                if worker.restart_count > MAX_RESTARTS:
                    message = f"{worker.endpoint.name} {reason} after {MAX_RESTARTS} restarts."
                    self._stop_request = StopRequest("fail", message)
                    self._workers = []
                    return
                self._start_child(worker)


def _describe_exit(exit_code: int) -> str:
    """Return a verb phrase for `exit_code`, which is negative for a signal."""
    if exit_code == -signal.SIGKILL:
        return "was killed (if memory ran out, lower --memory or --workers)"
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    return f"was terminated by a signal ({signal.strsignal(-exit_code)})"


def main() -> None:
    channel = socket.socket(fileno=0)
    with channel.makefile("rb") as lines:
        line = lines.readline()
    if not line:
        return
    config = msgspec.json.decode(line, type=LocalRunConfig)
    try:
        Supervisor(config, channel).run()
    finally:
        # The client deletes these too, because either of the two processes may have been killed.
        for directory in (config.scratch_directory, config.socket_directory):
            shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # Interpreter shutdown would take longer than the tasks of a small job.
