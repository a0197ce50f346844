"""The coordinator process, through the interface that the operator and the supervisor use."""

import asyncio
import json
import signal
import sys
import tempfile
from pathlib import Path

import msgspec
import pytest

from podfold.rpc import RejectedError, RpcClient, UnreachableError, create_handler, run_rpc_server
from podfold.schema.operator_protocol import (
    FINAL_STATES,
    SYNC_PATH,
    JobStatusReport,
    StopRequest,
    SyncRequest,
)
from podfold.schema.worker_protocol import REGISTER_PATH, STALE_EPOCH, Endpoint, RegisterRequest
from tests.coordinator.launch_helpers import create_config
from tests.polling import POLL_INTERVAL_SECONDS

COORDINATOR_SCRIPT = """
import sys, msgspec
from podfold.coordinator.main import run_coordinator
from podfold.schema.process_config import CoordinatorConfig
run_coordinator(msgspec.json.decode(sys.argv[1], type=CoordinatorConfig))
"""


class CoordinatorProcess:
    """Starts a coordinator in a temporary directory, and calls it through `client`."""

    def __init__(self, client):
        self._client = client
        self._temporary_directory = tempfile.TemporaryDirectory()  # A socket path has at most 107 bytes.
        self.directory = Path(self._temporary_directory.name)

    async def start(self, *code):
        self.config = create_config(self.directory, *code)
        self.process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", COORDINATOR_SCRIPT, msgspec.json.encode(self.config)
        )

    async def sync_until(self, expected_state, workers=(), **request_fields):
        """Send sync requests until the job is in `expected_state` or a final state. Return that report."""
        known_version = -1
        while True:
            request = SyncRequest(workers, known_version=known_version, wait_seconds=30, **request_fields)
            try:
                report = await self._client.call(
                    self.config.endpoint, SYNC_PATH, request, JobStatusReport, timeout_seconds=60
                )
            except UnreachableError:
                assert self.process.returncode is None
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
                continue
            if report.state == expected_state or report.state in FINAL_STATES:
                return report
            known_version = report.version

    async def close(self):
        if self.process.returncode is None:
            self.process.kill()
        await self.process.wait()
        self._temporary_directory.cleanup()


@pytest.fixture
async def coordinator():
    async with RpcClient(None) as client:
        process = CoordinatorProcess(client)
        yield process
        await process.close()


async def test_requests_workers_and_retains_journal_on_sigterm(coordinator):
    await coordinator.start("print('loading')\ndef mapper(key, value): pass")
    report = await coordinator.sync_until("running")
    assert (report.step, report.maps.total, report.desired_mappers, report.desired_reducers) == (1, 1, 1, 0)
    coordinator.process.send_signal(signal.SIGTERM)
    assert await coordinator.process.wait() == 0
    output_directory = coordinator.directory / "out"
    assert list(output_directory.glob("_podfold/journal/*/*.json"))
    assert (output_directory / "_logs/coordinator.log").read_text() == "loading\n"
    assert json.loads((output_directory / "_logs/history.json").read_bytes())["state"] == "suspended"


async def test_responds_and_can_be_stopped_while_user_code_hangs(coordinator):
    await coordinator.start("import time\ntime.sleep(1000)")
    assert (await coordinator.sync_until("planning")).desired_mappers == 1
    report = await coordinator.sync_until("failed", stop=StopRequest("fail", "Too late."))
    assert (report.state, report.message, report.desired_mappers) == ("failed", "Too late.", 0)
    coordinator.process.send_signal(signal.SIGTERM)
    assert await coordinator.process.wait() == 0
    assert not (coordinator.directory / "out").exists()


async def test_exits_without_cleanup_when_a_worker_reports_a_stale_epoch(coordinator):
    async def reject_registration(request):
        raise RejectedError(STALE_EPOCH)

    await coordinator.start()
    await coordinator.sync_until("running")
    worker = Endpoint("worker", "uid", str(coordinator.directory / "worker"), "mapper")
    async with run_rpc_server(
        worker, None, {REGISTER_PATH: create_handler(RegisterRequest, reject_registration)}
    ):
        await coordinator.sync_until("running", workers=(worker,))
        assert await coordinator.process.wait() == 1
    assert list(coordinator.directory.glob("out/_podfold/journal/*/*.json"))


async def test_report_message_escapes_surrogates_and_redacts_credentials(coordinator, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-secret-key")
    await coordinator.start("import os\nraise ValueError(chr(0xDCFF) + os.environ['AWS_SECRET_ACCESS_KEY'])")
    report = await coordinator.sync_until("refused")
    assert report.message.endswith(r"ValueError: \udcff<AWS_SECRET_ACCESS_KEY>")
