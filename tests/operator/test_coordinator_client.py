"""CoordinatorClient, over TLS against a fake coordinator."""

import asyncio

import pytest
from msgspec.structs import replace

from podfold.rpc import create_handler, run_rpc_server
from podfold.schema.operator_protocol import SYNC_PATH, JobStatusReport, SyncRequest, WorkerFailure
from podfold.schema.worker_protocol import Endpoint
from podfold_operator.job.coordinator_client import CoordinatorClient
from podfold_operator.job.keys import derive_job_key
from podfold_operator.job.reconcile.state import SyncTarget
from tests.polling import wait_until_async

KEY = derive_job_key(b"root", "job")


class FakeCoordinator:
    def __init__(self, port):
        self.endpoint = Endpoint("pod", "uid", f"127.0.0.1:{port}", "coordinator")
        self.response = JobStatusReport(1, "running")
        self.requests = []

    def serve_requests(self):
        return run_rpc_server(self.endpoint, KEY, {SYNC_PATH: create_handler(SyncRequest, self._handle_sync)})

    async def _handle_sync(self, request):
        self.requests.append(request)
        if request.stop:
            return JobStatusReport(2, "failed", request.stop.message)
        if request.known_version == 1:
            await asyncio.Event().wait()
        return self.response


@pytest.fixture
def coordinator(reserve_port):
    return FakeCoordinator(reserve_port())


def create_client(endpoint, key=KEY):
    return CoordinatorClient(SyncTarget(1, endpoint, SyncRequest(())), key, lambda: None)


async def test_client_retries_until_coordinator_listens(coordinator, start_task):
    coordinator_client = create_client(coordinator.endpoint)
    start_task(coordinator_client.run())
    await wait_until_async(lambda: coordinator_client.connection.is_failing)
    async with coordinator.serve_requests():
        assert await wait_until_async(lambda: coordinator_client.connection.report) == coordinator.response
        assert not coordinator_client.connection.is_failing


async def test_refused_connection_does_not_mark_node_unreachable(coordinator):
    coordinator_client = create_client(coordinator.endpoint)
    async with coordinator.serve_requests():
        poll_task = asyncio.create_task(coordinator_client.run())
        await wait_until_async(lambda: coordinator_client.connection.report)
    failed_connection = await wait_until_async(
        lambda: coordinator_client.connection.is_failing and coordinator_client.connection
    )
    await wait_until_async(lambda: coordinator_client.connection is not failed_connection)
    coordinator_client.close()
    await poll_task
    assert (coordinator_client.connection.is_failing, coordinator_client.connection.is_node_unreachable) == (
        True,
        False,
    )


async def test_new_request_interrupts_poll_and_retains_worker_failures(coordinator, start_task):
    coordinator_client, failure = (
        create_client(coordinator.endpoint),
        WorkerFailure("deleted-pod", 0, "ran out of disk"),
    )
    async with coordinator.serve_requests():
        start_task(coordinator_client.run())
        await wait_until_async(lambda: len(coordinator.requests) > 1)
        coordinator_client.update_request(SyncRequest((), worker_failures=(failure,)))
        coordinator_client.update_request(SyncRequest((), no_schedulable_workers=True))
        await wait_until_async(lambda: coordinator.requests[-1].no_schedulable_workers)
        assert (coordinator.requests[-1].worker_failures, coordinator_client.connection.is_failing) == (
            (failure,),
            False,
        )


async def test_coordinator_of_deleted_job_receives_stop_request(coordinator):
    coordinator_client = create_client(coordinator.endpoint)
    async with coordinator.serve_requests():
        coordinator_client.notify_job_deleted()
        await coordinator_client.run()
    assert (coordinator.requests[-1].stop.kind, coordinator_client.connection.report.state) == (
        "fail",
        "failed",
    )


@pytest.mark.parametrize(
    ("response", "key", "uid"),
    [
        (JobStatusReport(1, "running", "x" * 2**20), KEY, "uid"),
        ({"version": 1, "state": "unknown_state"}, KEY, "uid"),
        (JobStatusReport(1, "succeeded"), derive_job_key(b"root", "another job"), "uid"),
        (JobStatusReport(1, "succeeded"), KEY, "an earlier pod"),
    ],
    ids=["oversized", "malformed", "another key", "another pod"],
)
async def test_invalid_or_unauthenticated_response_counts_as_failure(
    coordinator, start_task, response, key, uid
):
    coordinator.response = response
    coordinator_client = create_client(replace(coordinator.endpoint, uid=uid), key)
    async with coordinator.serve_requests():
        poll_task = start_task(coordinator_client.run())
        await wait_until_async(lambda: coordinator_client.connection.is_failing)
        coordinator_client.close()
        await poll_task
    assert coordinator_client.connection.report is None
