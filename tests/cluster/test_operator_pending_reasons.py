"""A job whose pods cannot start reports the reason in its status and in an Event."""

from tests.cluster.jobs import IMAGE, upload_text_files
from tests.cluster.waiting import wait_until

# Long enough for a loaded kubelet to recover from transient errors, and to report the permanent one.
PENDING_TIMEOUT_SECONDS = 30


def get_condition_reason(status, condition_type):
    return next(
        (condition["reason"] for condition in status["conditions"] if condition["type"] == condition_type),
        None,
    )


def wait_for_pending_message(job, expected_text):
    job.wait_for_status(
        lambda status: expected_text in status.get("message", ""), f"a message with {expected_text!r}"
    )
    wait_until(
        lambda: any(expected_text in event["message"] for event in job.list_events()),
        f"an Event with {expected_text!r}",
    )


def test_configuration_errors_fail_and_insufficient_capacity_stays_pending(jobs, kube):
    def create_job(name, **fields):
        return jobs.create(
            name=name, pendingTimeoutSeconds=PENDING_TIMEOUT_SECONDS, mappers={"replicas": 0}, **fields
        )

    never_pull = {"spec": {"containers": [{"name": "podfold", "imagePullPolicy": "Never"}]}}
    pending = {
        "Insufficient cpu": create_job("large", coordinator={"resources": {"requests": {"cpu": 1000}}}),
        "scheduling gate": create_job("gated", template={"spec": {"schedulingGates": [{"name": "queue"}]}}),
    }
    failing = {
        "podfold:absent": create_job("image", image="podfold:absent", template=never_pull),
        'secret "absent" not found': create_job("secret", envFrom=[{"secretRef": {"name": "absent"}}]),
        'configmap "absent" not found': create_job("code", code={"configMap": {"name": "absent"}}),
        'serviceaccount "absent" not found': create_job("account", serviceAccountName="absent"),
    }
    refused = {
        "volumes[0].hostPath": create_job(
            "host", template={"spec": {"volumes": [{"name": "v", "hostPath": {}}]}}
        ),
        "dnsPolicy": create_job("invalid", template={"spec": {"dnsPolicy": "Sometimes"}}),
    }

    for expected_text, job in (pending | failing | refused).items():
        wait_for_pending_message(job, expected_text)
    for expected_reason, group in (("PendingTimeout", failing), ("Refused", refused)):
        for expected_text, job in group.items():
            status = job.wait_for_phase("Failed")
            assert get_condition_reason(status, "Failed") == expected_reason
            assert expected_text in status["message"]
    assert [job.get_status()["phase"] for job in pending.values()] == ["Pending", "Pending"]
    wait_until(lambda: len(kube.list("Pod")) == len(pending), "only the pending coordinators to remain")


def test_a_job_starts_once_its_secret_exists(jobs, kube, bucket, s3_variables):
    counts = upload_text_files(bucket)
    storage_fields = {"storage": {"secretRef": {"name": "late"}}}
    job = jobs.create(envFrom=[], input=storage_fields, output=storage_fields)
    wait_for_pending_message(job, 'secret "late" not found')
    kube.create("Secret", "late", stringData=s3_variables)
    job.wait_for_phase("Succeeded")
    assert bucket.read_counts() == counts


def test_three_jobs_finish_in_a_quota_of_two_pods(jobs, kube, bucket):
    counts = upload_text_files(bucket)
    kube.create("ResourceQuota", "two", spec={"hard": {"pods": "2"}})
    wait_until(lambda: kube.get("ResourceQuota", "two")["status"], "the quota's status")
    pod_fields = {"mappers": {"replicas": 2}, "reducers": {"replicas": 2}}
    created_jobs = [
        jobs.create(name=name, output={"path": bucket.build_url(name)}, **pod_fields) for name in "abc"
    ]
    for job in created_jobs:
        job.wait_for_phase("Succeeded")
        assert bucket.read_counts(job.name) == counts
    assert "QuotaExceeded" in {event["reason"] for event in kube.list("Event")}


def test_a_job_with_a_sidecar_and_a_maximum_length_name_succeeds(jobs, kube, bucket):
    counts = upload_text_files(bucket)
    sidecar = {"name": "proxy", "image": IMAGE, "command": ["python", "-c", "import signal; signal.pause()"]}
    template = {"spec": {"containers": [sidecar], "terminationGracePeriodSeconds": 1}}
    jobs.create(name="a." * 126 + "a", template=template).wait_for_phase("Succeeded")
    assert bucket.read_counts() == counts
    wait_until(lambda: not kube.list("Pod"), "the pods to be deleted")
