"""The controller manager with its informers and controllers, against the in-memory API server."""

import asyncio
import math

import aiohttp
import pytest
from msgspec.structs import replace
from prometheus_client import REGISTRY

from podfold_operator import manager as manager_module
from podfold_operator.job.keys import load_root_key
from podfold_operator.job.reconcile import rate_limits
from podfold_operator.kube.events import fetch_unresolved_warning
from podfold_operator.manager import ControllerManager
from podfold_operator.probes import serve_probes
from tests.operator.api_server import StatusError
from tests.operator.state_builders import CONFIG, COORDINATOR_POD, QUOTA_MESSAGE, SPEC
from tests.polling import wait_until_async


@pytest.fixture
def start_manager(server, client, start_task):
    """Return a function that starts a manager. Its watch is a server listener, which a test can remove."""

    def start_manager(config=CONFIG):
        manager = ControllerManager(client, config, b"root")
        informers = {informer.resource.plural: informer for informer in manager.informers}

        def dispatch_watch_event(plural, event_type, manifest):
            if plural in informers and manifest["metadata"]["namespace"] in (config.namespaces or ["team"]):
                informers[plural].handle_watch_event(manifest, is_deleted=event_type == "DELETED")

        server.listeners[:] = [dispatch_watch_event]
        return manager, start_task(manager.run())

    return start_manager


def put_job(server, name="job", namespace="team", **fields):
    return server.put_object(
        "mapreducejobs", {"metadata": {"namespace": namespace, "name": name}, "spec": SPEC} | fields
    )


def get_status(server, name="job"):
    return server.objects["mapreducejobs"]["team", name].get("status", {})


def list_pod_names(server):
    return sorted(name.split("-", 2)[2] for _, name in server.objects["pods"])


async def test_epoch_and_secret_are_written_before_pods(server, start_manager, monkeypatch):
    # Elapsed time alone must not cause a status update.
    monkeypatch.setattr(rate_limits, "PROGRESS_UPDATE_INTERVAL_SECONDS", math.inf)
    put_job(server)
    start_manager()
    await wait_until_async(lambda: len(list_pod_names(server)) == 3)
    assert server.writes == [("PUT", "mapreducejobs"), ("POST", "secrets"), *[("POST", "pods")] * 3]


async def test_new_leader_creates_no_duplicate_pods(server, start_manager):
    put_job(server)
    _, first_task = start_manager()
    await wait_until_async(lambda: len(list_pod_names(server)) == 3)
    first_task.cancel()
    start_manager()
    await wait_until_async(lambda: get_status(server)["ledger"].get("lastReducer"))
    assert list_pod_names(server) == ["coordinator-1", "mapper-1", "reducer-1"]


async def test_failing_reconciles_do_not_block_other_jobs(server, start_manager):
    def admit_request(method, plural, body):
        if method == "PUT" and body["metadata"]["name"].startswith("unwritable"):
            raise StatusError(500, "InternalError")

    server.admission_hook = admit_request
    for index in range(40):
        put_job(server, f"unwritable{index}")
    put_job(server, "unreadable", status={"phase": "UnknownPhase"})
    put_job(server, "valid")
    start_manager()
    await wait_until_async(lambda: len(list_pod_names(server)) == 3)
    assert all(name.startswith("valid-") for _, name in server.objects["pods"])


async def test_quota_rejection_is_reported_once_and_retried(server, start_manager):
    messages_at_rejection = []

    def admit_request(method, plural, body):
        if (method, plural) == ("POST", "pods") and len(messages_at_rejection) < 2:
            messages_at_rejection.append(get_status(server).get("message"))
            raise StatusError(403, "Forbidden", QUOTA_MESSAGE)

    server.admission_hook = admit_request
    put_job(server)
    start_manager()
    await wait_until_async(lambda: len(list_pod_names(server)) == 3)
    assert QUOTA_MESSAGE in messages_at_rejection[1]
    assert (get_status(server)["epoch"], QUOTA_MESSAGE in get_status(server)["message"]) == (1, False)
    assert [event["reason"] for event in server.objects["events"].values()] == ["QuotaExceeded"]


async def test_only_configured_namespaces_are_reconciled(server, start_manager):
    put_job(server, namespace="other")
    put_job(server)
    manager, _ = start_manager(replace(CONFIG, namespaces=["team"]))
    await wait_until_async(lambda: len(list_pod_names(server)) == 3)
    assert [namespace for namespace, _ in manager.job_informer.objects] == ["team"]


async def test_relist_detects_missed_deletion_and_stalled_watch_fails_probe(
    server, start_manager, monkeypatch, reserve_port
):
    monkeypatch.setattr(manager_module, "RELIST_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(manager_module, "MAX_WATCH_LAG_SECONDS", 0)
    port = reserve_port()
    put_job(server)
    manager, _ = start_manager()
    async with serve_probes(manager, port), aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
        await wait_until_async(
            lambda: len(list_pod_names(server)) == 3 and not manager.list_stalled_watches()
        )
        assert 'podfold_jobs{phase="Pending"} 1.0' in await (await session.get("/metrics")).text()

        labels = {"cause": "deleted", "role": "coordinator"}
        previous_count = REGISTRY.get_sample_value("podfold_pod_replacements_total", labels) or 0.0
        server.listeners.clear()
        server.remove_object("pods", *next(key for key in server.objects["pods"] if "coordinator" in key[1]))
        await wait_until_async(lambda: "coordinator-2" in list_pod_names(server))
        put_job(server, "unwatched")
        await wait_until_async(lambda: "mapreducejobs" in manager.list_stalled_watches())
        assert (await session.get("/healthz")).status == 503
        expected_sample = (
            f'podfold_pod_replacements_total{{cause="deleted",role="coordinator"}} {previous_count + 1}'
        )
        assert expected_sample in await (await session.get("/metrics")).text()


async def test_stale_event_neither_reverts_update_nor_restores_deleted_object(server, client):
    informer = ControllerManager(client, CONFIG, b"root").job_informer
    old_manifest = put_job(server)
    new_manifest = server.put_object("mapreducejobs", old_manifest | {"status": {"phase": "Running"}})
    informer.handle_watch_event(new_manifest, is_deleted=False)
    informer.handle_watch_event(old_manifest, is_deleted=False)
    assert [job.status.phase for job in informer.objects.values()] == ["Running"]
    informer.handle_watch_event(new_manifest, is_deleted=True)
    await informer.relist_objects([None])
    assert informer.objects == {}


async def test_relist_reads_all_pages(server, client):
    informer = ControllerManager(client, CONFIG, b"root").job_informer
    for index in range(501):
        put_job(server, f"job{index}")
    await informer.relist_objects([None])
    assert len(informer.objects) == 501


async def test_cron_job_creates_job_and_reports_rejection(server, start_manager):
    def admit_request(method, plural, body):
        if (method, plural) == ("POST", "mapreducejobs") and body["metadata"]["name"].startswith("rejected"):
            raise StatusError(403, "Forbidden", "denied by policy")

    server.admission_hook = admit_request
    for name in ("yearly", "rejected"):
        metadata = {"namespace": "team", "name": name, "creationTimestamp": "2020-01-01T00:00:00Z"}
        spec = {"schedule": "@yearly", "jobTemplate": {"spec": SPEC}}
        server.put_object("cronmapreducejobs", {"metadata": metadata, "spec": spec})
    start_manager()
    cron_jobs = server.objects["cronmapreducejobs"]
    active_names = await wait_until_async(lambda: cron_jobs["team", "yearly"].get("status", {}).get("active"))
    assert active_names == [name for _, name in server.objects["mapreducejobs"]]
    rejected_status = await wait_until_async(lambda: cron_jobs["team", "rejected"].get("status"))
    assert "denied by policy" in rejected_status["message"]
    assert "lastScheduleTime" not in rejected_status


async def test_concurrent_replicas_load_same_root_key(client):
    first_key, second_key = await asyncio.gather(load_root_key(client, CONFIG), load_root_key(client, CONFIG))
    assert (len(first_key), second_key) == (32, first_key)


@pytest.mark.parametrize(
    ("event_reasons", "expected_warning"),
    [
        (["Scheduled", "FailedMount"], "FailedMount"),
        (["FailedCreatePodSandBox", "MissingClusterDNS"], "FailedCreatePodSandBox"),
        (["Scheduled", "MissingClusterDNS"], ""),
        (["FailedMount", "Pulling"], ""),
        (["FailedScheduling"], ""),
        ([], ""),
    ],
)
async def test_only_unresolved_failure_event_is_returned_as_warning(
    server, client, event_reasons, expected_warning
):
    for reason in event_reasons:
        event_type = "Normal" if reason in ("Scheduled", "Pulling") else "Warning"
        metadata = {"namespace": "team", "name": reason}
        server.put_object(
            "events", {"metadata": metadata, "type": event_type, "reason": reason, "message": reason}
        )
    assert await fetch_unresolved_warning(client, COORDINATOR_POD.metadata) == expected_warning
