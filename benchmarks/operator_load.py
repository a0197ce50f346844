"""The operator's throughput, memory and idle writes, with 1,000 jobs stored. Needs Linux, but no cluster.

    .venv/bin/python -m benchmarks.operator_load

The operator runs as a real process, pinned to one core. It connects to an in-memory API server, and over TLS
to fake coordinators. This script also simulates the kubelet, and starts pods immediately.
"""

import asyncio
import base64
import ipaddress
import json
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path

from podfold.rpc import create_handler, run_rpc_server
from podfold.schema.operator_protocol import SYNC_PATH, JobStatusReport, PhaseProgress, SyncRequest
from podfold.schema.pod_contract import CONTAINER_NAME, COORDINATOR_PORT, KEY_FILE, ROLE_LABEL
from podfold.schema.worker_protocol import Endpoint
from podfold_operator.manager import RELIST_INTERVAL_SECONDS
from tests.operator.api_server import FakeApiServer, format_current_time
from tests.operator.state_builders import SPEC

STORED_JOB_COUNT = 1000
MEASURED_JOB_COUNT = 500
MAX_CONCURRENT_JOBS = 50
MAPPER_COUNT, REDUCER_COUNT = 2, 1

# Long enough to include one periodic relist.
IDLE_SECONDS = RELIST_INTERVAL_SECONDS + 5

COUNTERS = {f"podfold.counter_{index}": 10**9 for index in range(10)}
CODE = {"inline": "# A job file of ordinary length.\n" * 40}


class FakeCluster:
    def __init__(self, server, task_group):
        self.server = server
        self._task_group = task_group
        self._addresses = (str(ipaddress.ip_address("127.77.0.0") + index) for index in count(1))
        self._job_indexes = count()
        self._coordinator_tasks = {}
        self._phase_futures = {}
        server.listeners.append(self._handle_watch_event)

    async def run_jobs(self, job_count):
        semaphore = asyncio.Semaphore(MAX_CONCURRENT_JOBS)

        async def run_job():
            async with semaphore:
                name = f"job-{next(self._job_indexes)}"
                self._phase_futures[name] = phase_future = asyncio.get_running_loop().create_future()
                metadata = {"namespace": "benchmark", "name": name}
                self.server.put_object("mapreducejobs", {"metadata": metadata, "spec": SPEC | {"code": CODE}})
                assert await phase_future == "Succeeded"

        await asyncio.gather(*(run_job() for _ in range(job_count)))
        while self.server.objects["pods"]:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def _handle_watch_event(self, plural, event_type, manifest):
        name = manifest["metadata"]["name"]
        if (
            plural == "mapreducejobs"
            and name in self._phase_futures
            and "completionTime" in manifest.get("status", {})
        ):
            self._phase_futures.pop(name).set_result(manifest["status"]["phase"])
        elif (plural, event_type) == ("pods", "ADDED"):
            self._start_pod(manifest)
        elif event_type == "DELETED" and name in self._coordinator_tasks:
            self._coordinator_tasks.pop(name).cancel()

    def _start_pod(self, pod):
        """Apply the updates that a scheduler and a kubelet make to `pod`."""
        metadata, address = pod["metadata"], next(self._addresses)
        pod = pod | {"spec": pod["spec"] | {"nodeName": "node"}}
        self.server.put_object("pods", pod)
        self.server.put_object("pods", pod | {"status": {"startTime": format_current_time()}})
        container = {"name": CONTAINER_NAME, "state": {"running": {"startedAt": format_current_time()}}}
        status = {
            "phase": "Running",
            "startTime": format_current_time(),
            "podIP": address,
            "containerStatuses": [container],
        }
        self.server.put_object("pods", pod | {"status": status})
        if metadata["labels"][ROLE_LABEL] == "coordinator":
            [name] = (
                volume["secret"]["secretName"] for volume in pod["spec"]["volumes"] if "secret" in volume
            )
            key = base64.b64decode(self.server.objects["secrets"]["benchmark", name]["data"][KEY_FILE])
            endpoint = Endpoint(
                metadata["name"], metadata["uid"], f"{address}:{COORDINATOR_PORT}", "coordinator"
            )
            self._coordinator_tasks[endpoint.name] = self._task_group.create_task(
                run_fake_coordinator(endpoint, key)
            )


async def run_fake_coordinator(endpoint, key):
    """Serve at `endpoint`: report planning, then request workers, then succeed once all are listed."""

    async def handle_sync(request):
        if request.known_version < 0:
            return JobStatusReport(0, "planning")
        if len(request.workers) > MAPPER_COUNT + REDUCER_COUNT:
            return JobStatusReport(
                2, "succeeded", step=1, steps=1, maps=PhaseProgress(8, 8, 1), counters=COUNTERS
            )
        if request.known_version == 1:
            await asyncio.sleep(request.wait_seconds)
        return JobStatusReport(
            1,
            "running",
            step=1,
            maps=PhaseProgress(0, 8),
            desired_mappers=MAPPER_COUNT,
            desired_reducers=REDUCER_COUNT,
        )

    async with run_rpc_server(endpoint, key, {SYNC_PATH: create_handler(SyncRequest, handle_sync)}):
        await asyncio.Event().wait()


@asynccontextmanager
async def run_operator(url, directory):
    """Run the operator against the API server at `url`, and yield its directory in /proc."""
    kubeconfig = {
        "current-context": "benchmark",
        "contexts": [{"name": "benchmark", "context": {"cluster": "benchmark", "user": "benchmark"}}],
        "clusters": [{"name": "benchmark", "cluster": {"server": url}}],
        "users": [{"name": "benchmark", "user": {"token": "none"}}],
    }
    (directory / "kubeconfig").write_text(json.dumps(kubeconfig))
    (directory / "config").write_text(json.dumps({"image": "podfold", "port": 0}))
    environment = {
        "KUBECONFIG": directory / "kubeconfig",
        "PODFOLD_CONFIG": directory / "config",
        "PODFOLD_NAMESPACE": "system",
    }
    with (directory / "log").open("w") as log_file:
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "podfold_operator", env=environment, stderr=log_file
        )
    os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})
    try:
        yield Path(f"/proc/{process.pid}")
    finally:
        process.terminate()
        await process.wait()
        print(
            *(line for line in (directory / "log").read_text().splitlines() if '"info"' not in line), sep="\n"
        )


def read_cpu_seconds(proc_directory):
    user_ticks, system_ticks = (proc_directory / "stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def read_peak_memory_mb(proc_directory):
    return int((proc_directory / "status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


async def run_benchmark(cluster, proc_directory):
    await cluster.run_jobs(1)
    [finished_job] = cluster.server.objects["mapreducejobs"].values()
    for index in range(1, STORED_JOB_COUNT):
        metadata = {"namespace": "benchmark", "name": f"stored-{index}"}
        cluster.server.put_object("mapreducejobs", finished_job | {"metadata": metadata})
    await cluster.run_jobs(1)  # When it finishes, the operator has processed all earlier events.
    cluster.server.writes.clear()
    cpu_seconds, start_time = read_cpu_seconds(proc_directory), time.monotonic()
    await cluster.run_jobs(MEASURED_JOB_COUNT)
    cpu_seconds, wall_seconds = read_cpu_seconds(proc_directory) - cpu_seconds, time.monotonic() - start_time
    pod_count = 1 + MAPPER_COUNT + REDUCER_COUNT
    print(f"{MEASURED_JOB_COUNT} jobs of {pod_count} pods, with {STORED_JOB_COUNT} stored:")
    print(f"  {MEASURED_JOB_COUNT / wall_seconds * 60:.0f} jobs a minute of wall-clock time")
    print(f"  {MEASURED_JOB_COUNT / cpu_seconds * 60:.0f} jobs a minute of the operator's CPU time")
    status_write_count = cluster.server.writes.count(("PUT", "mapreducejobs"))
    print(f"  {status_write_count / MEASURED_JOB_COUNT:.1f} status writes a job")

    await asyncio.sleep(1)  # The last Events follow the last deletions.
    cluster.server.writes.clear()
    cpu_seconds = read_cpu_seconds(proc_directory)
    await asyncio.sleep(IDLE_SECONDS)
    write_counts = Counter(plural for _, plural in cluster.server.writes)
    renewal_count = write_counts.pop("leases", 0)
    print(f"Idle for {IDLE_SECONDS} s: {write_counts.total()} writes besides {renewal_count} Lease renewals")
    print(f"  {(read_cpu_seconds(proc_directory) - cpu_seconds) / IDLE_SECONDS:.1%} of a core")
    print(f"Peak memory: {read_peak_memory_mb(proc_directory):.0f} MB")


async def main(directory):
    server = FakeApiServer()
    async with (
        server.serve() as url,
        asyncio.TaskGroup() as task_group,
        run_operator(url, directory) as proc_directory,
    ):
        await run_benchmark(FakeCluster(server, task_group), proc_directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        asyncio.run(main(Path(temporary_directory)))
