"""A real worker process, driven by a minimal fake coordinator."""

import asyncio
import itertools
import subprocess
import sys
from pathlib import Path

import msgspec
import psutil

from podfold.common.limits import MIB
from podfold.job.bundle import build_bundle
from podfold.job.serialization import serialize_steps
from podfold.rpc import UnreachableError
from podfold.schema.files import FileSplit, InputSplit
from podfold.schema.process_config import WorkerConfig
from podfold.schema.spec import Code, InputSpec, JobSpec, OutputSpec
from podfold.schema.tasks import MapTask, OutputTarget, Stage
from podfold.schema.worker_protocol import (
    HEARTBEAT_PATH,
    REGISTER_PATH,
    Endpoint,
    HeartbeatRequest,
    HeartbeatResponse,
    RegisterRequest,
    RegisterResponse,
)
from podfold.storage.registry import StoreRegistry
from tests.polling import POLL_INTERVAL_SECONDS, WAIT_TIMEOUT_SECONDS

_WORKER_SCRIPT = """
import sys, msgspec
from podfold.schema.process_config import WorkerConfig
from podfold.worker.server import run_worker
run_worker(msgspec.json.decode(sys.argv[1], type=WorkerConfig))
"""


def has_exited(pid):
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True


class WorkerHarness:
    """Runs a worker whose files are in `directory`, and sends it requests through `client`."""

    def __init__(self, directory, client, role="mapper"):
        self.directory = Path(directory)
        self.client = client
        self.endpoint = Endpoint("worker", "uid", f"{directory}/socket", role)
        self.config = WorkerConfig(
            self.endpoint, None, f"{directory}/scratch", f"{directory}/work", 2, 64 * MIB, False
        )
        self.spec = JobSpec(
            Code(inline="mapper = None"), InputSpec([f"{directory}/in"]), OutputSpec(f"{directory}/out")
        )
        self.sequence_numbers = itertools.count()
        self.stage = None
        (self.directory / "in").write_text("a b a\n")

    def start(self, *command_prefix):
        command = [*command_prefix, sys.executable, "-c", _WORKER_SCRIPT, msgspec.json.encode(self.config)]
        self.process = subprocess.Popen(command)

    def stop(self):
        self.process.terminate()
        return self.process.wait()

    async def register(self, epoch=1, run_id="run"):
        """Register as the coordinator of `run_id` with `epoch`. Retry until the worker is listening."""
        request = RegisterRequest(epoch, self.spec, build_bundle(self.spec, None, None), run_id)
        async with asyncio.timeout(WAIT_TIMEOUT_SECONDS):
            while True:
                try:
                    self.registration = await self._call(REGISTER_PATH, request, RegisterResponse)
                except UnreachableError:
                    await asyncio.sleep(POLL_INTERVAL_SECONDS)
                else:
                    self.epoch = epoch
                    return self.registration

    def set_stage(self, step, number=1):
        output_target = OutputTarget(f"{self.directory}/out", f"{self.directory}/out/staging", "text")
        self.stage = Stage(number, serialize_steps([step]), 1 if step.reducer else 0, output_target)

    def create_map_task(self, attempt_id="map", index=0):
        url = f"{self.directory}/in"
        file = StoreRegistry().get_store(url).stat(url)
        return MapTask(attempt_id, index, InputSplit((FileSplit(file, "text", 0, file.size),)))

    async def send_heartbeat(self, *tasks, **overrides):
        """Send a HeartbeatRequest with `tasks` and the field values `overrides`, and return the response."""
        defaults = {
            "epoch": self.epoch,
            "incarnation": self.registration.incarnation,
            "sequence": next(self.sequence_numbers),
            "stage_number": self.stage and self.stage.number,
            "stage": self.stage,
        }
        return await self._call(
            HEARTBEAT_PATH, HeartbeatRequest(tasks=tasks, **defaults | overrides), HeartbeatResponse
        )

    async def send_heartbeats_until(self, predicate, *tasks):
        """Send heartbeats with `tasks`, and return the first response that satisfies `predicate`."""
        async with asyncio.timeout(WAIT_TIMEOUT_SECONDS):
            while not predicate(response := await self.send_heartbeat(*tasks, wait_seconds=0.05)):
                pass
        return response

    async def run_task(self, task, **overrides):
        """Assign `task`, and return its AttemptCompletion."""
        response = await self.send_heartbeat(task, wait_seconds=WAIT_TIMEOUT_SECONDS, **overrides)
        (completion,) = response.completed
        return completion

    def _call(self, path, message, response_type):
        return self.client.call(
            self.endpoint, path, message, response_type, timeout_seconds=WAIT_TIMEOUT_SECONDS
        )
