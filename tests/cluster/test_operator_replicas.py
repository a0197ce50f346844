"""Operator upgrade and leader failover while a job is running."""

import json

import pytest

from tests.cluster import release
from tests.cluster.jobs import build_blocking_word_count, upload_text_files
from tests.cluster.waiting import wait_until

METRICS_PORT = 8080


@pytest.fixture
def restored_release():
    yield
    release.install_release()


def list_replicas(operator):
    pods = operator.list("Pod", "app.kubernetes.io/name=podfold")
    return {pod["metadata"]["name"] for pod in pods if "deletionTimestamp" not in pod["metadata"]}


def get_leader(operator):
    [lease] = operator.list("Lease")
    return lease["spec"].get("holderIdentity")


@pytest.mark.disruptive
@pytest.mark.usefixtures("restored_release")
def test_a_running_job_survives_an_upgrade_and_a_leader_failover(jobs, bucket, operator):
    counts = upload_text_files(bucket)
    barrier = bucket.create_barrier()
    job = jobs.create(build_blocking_word_count(barrier))
    barrier.wait_for_pods()
    pod_uids = {pod["metadata"]["uid"] for pod in job.list_pods()}

    release.install_release(replicas=2, logLevel="debug")
    wait_until(
        lambda: len(list_replicas(operator)) == 2 and get_leader(operator) in list_replicas(operator),
        "a leader",
    )
    first_leader = get_leader(operator)
    [standby] = list_replicas(operator) - {first_leader}
    assert "podfold_leader 0.0" in operator.get_via_proxy(standby, METRICS_PORT, "/metrics")
    operator.delete("Pod", first_leader)
    second_leader = wait_until(
        lambda: get_leader(operator) != first_leader and get_leader(operator), "another leader"
    )
    # This may be the replacement pod, which can acquire the lease before its kubelet reports it as Running.
    wait_until(
        lambda: operator.get("Pod", second_leader)["status"]["phase"] == "Running", "the leader's status"
    )
    zero_running_metric = 'podfold_jobs{phase="Running"} 0.0'
    wait_until(
        lambda: zero_running_metric not in operator.get_via_proxy(second_leader, METRICS_PORT, "/metrics"),
        "the job's metric",
    )

    assert {pod["metadata"]["uid"] for pod in job.list_pods()} == pod_uids
    barrier.release()
    assert job.wait_for_phase("Succeeded")["epoch"] == 1
    assert bucket.read_counts() == counts
    assert "podfold_reconcile_seconds_count" in operator.get_via_proxy(
        second_leader, METRICS_PORT, "/metrics"
    )
    assert "Leading" in [
        json.loads(line)["message"] for line in operator.read_logs(second_leader).splitlines()
    ]
