import tempfile

import pytest

from podfold.rpc import RpcClient
from tests.worker.worker_harness import WorkerHarness


@pytest.fixture
async def unstarted_worker():
    """A worker that the test starts. Its directory has a short path, because it contains a Unix socket."""
    with tempfile.TemporaryDirectory() as directory:
        async with RpcClient(None) as client:
            yield (worker := WorkerHarness(directory, client))
            worker.stop()


@pytest.fixture
async def worker(unstarted_worker):
    unstarted_worker.start()
    await unstarted_worker.register()
    return unstarted_worker
