"""Leader election, with shortened intervals."""

import asyncio

import pytest

from podfold_operator.kube import leader_election as leader_election
from podfold_operator.kube.leader_election import LeaderElector, LeaseLostError
from tests.operator.api_server import StatusError
from tests.polling import wait_until_async


@pytest.fixture
def create_elector(client, monkeypatch):
    monkeypatch.setattr(leader_election, "RETRY_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(leader_election, "RENEW_INTERVAL_SECONDS", 0.01)
    # A Lease expires only in the tests that shorten its duration.
    monkeypatch.setattr(leader_election, "LEASE_DURATION_SECONDS", 10**6)
    return lambda name: LeaderElector(client, "system", "podfold", name)


def get_holder(server):
    return server.objects["leases"]["system", "podfold"]["spec"]["holderIdentity"]


async def test_standby_acquires_lease_after_leader_releases_it(server, create_elector, start_task):
    electors = {name: create_elector(name) for name in "ab"}
    acquire_tasks = {name: start_task(elector.acquire_lease()) for name, elector in electors.items()}
    [leader] = await wait_until_async(lambda: [name for name, task in acquire_tasks.items() if task.done()])
    [standby] = electors.keys() - {leader}
    renewal_task = start_task(electors[leader].run_renewal_loop())
    await wait_until_async(lambda: server.writes.count(("PUT", "leases")) > 5)
    assert (get_holder(server), acquire_tasks[standby].done()) == (leader, False)

    renewal_task.cancel()
    await asyncio.wait([renewal_task])
    await electors[leader].release_lease()
    await acquire_tasks[standby]
    assert get_holder(server) == standby


async def test_expired_lease_is_acquired_and_previous_holder_stops(server, create_elector, monkeypatch):
    monkeypatch.setattr(leader_election, "LEASE_DURATION_SECONDS", 0.05)
    paused_elector = create_elector("a")
    await paused_elector.acquire_lease()
    await create_elector("b").acquire_lease()
    with pytest.raises(LeaseLostError):
        await paused_elector.run_renewal_loop()
    await paused_elector.release_lease()
    assert get_holder(server) == "b"


async def test_restarted_leader_reacquires_lease_immediately(server, create_elector):
    await create_elector("a").acquire_lease()
    await create_elector("a").acquire_lease()
    assert server.writes == [("POST", "leases"), ("PUT", "leases")]


async def test_leader_stops_after_renew_deadline(server, create_elector, monkeypatch):
    def reject_request(*_):
        raise StatusError(503, "ServiceUnavailable")

    monkeypatch.setattr(leader_election, "RENEW_DEADLINE_SECONDS", 0.05)
    elector = create_elector("a")
    await elector.acquire_lease()
    server.admission_hook = reject_request
    with pytest.raises(LeaseLostError):
        await elector.run_renewal_loop()
