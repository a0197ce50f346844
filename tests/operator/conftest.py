import asyncio
import contextlib

import pytest
from kubernetes.aio.client import ApiClient, Configuration

from podfold_operator.kube.client import KubernetesClient
from tests.operator.api_server import FakeApiServer


@pytest.fixture
def server():
    return FakeApiServer()


@pytest.fixture
async def client(server):
    async with server.serve() as url:
        configuration = Configuration(host=url)
        configuration.client_session_kwargs = {"trust_env": False}
        async with ApiClient(configuration) as api_client:
            yield KubernetesClient(api_client)


@pytest.fixture
async def start_task(client):
    """Return a function that runs a coroutine as a background task until the test ends."""
    tasks = []

    def create_task(coroutine):
        tasks.append(asyncio.create_task(coroutine))
        return tasks[-1]

    yield create_task
    for task in tasks:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
