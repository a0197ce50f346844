"""Measures create-to-Complete latency of a 1 KB job, a baseline batch/v1 Job, and 20 concurrent jobs.

    tests/lab/lab run .venv/bin/pytest benchmarks/operator_latency.py -s

This is a pytest module so that it can use the fixtures of tests/cluster. Jobs have the default replicas.
"""

import time
from statistics import median

from tests.cluster.jobs import IMAGE, upload_text_files
from tests.cluster.waiting import WAIT_TIMEOUT_SECONDS, wait_until

pytest_plugins = ["tests.cluster.conftest"]

ROUND_COUNT = 5
CONCURRENT_JOB_COUNT = 20
DEFAULT_PODS = {"mappers": {}, "reducers": {}}

BASELINE_POD = {
    "restartPolicy": "Never",
    "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    "containers": [
        {
            "name": "baseline",
            "image": IMAGE,
            "command": ["python", "-c", "import boto3"],
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
    ],
}


def measure_completion_seconds(kube, kind, name, spec):
    """Create the object `name` of `kind`, and return the seconds until it has the condition Complete.

    This uses a watch, since polling would reduce the resolution and load the API server.
    """
    start_time = time.monotonic()
    kube.create(kind, name, spec=spec)
    query = [
        ("watch", "true"),
        ("fieldSelector", f"metadata.name={name}"),
        ("timeoutSeconds", WAIT_TIMEOUT_SECONDS),
    ]
    request = kube.client.param_serialize(
        "GET", kube.build_path(kind), query_params=query, auth_settings=["BearerToken"]
    )
    with kube.client.call_api(*request).response as events:
        assert any(b'"type":"Complete"' in line for line in events), f"{name} did not complete"
    seconds = time.monotonic() - start_time
    wait_until(
        lambda: all(pod["status"]["phase"] == "Succeeded" for pod in kube.list("Pod")),
        "every pod to terminate",
    )
    return seconds


def test_one_small_job(jobs, kube, bucket):
    counts = upload_text_files(bucket, file_count=1, lines_per_file=14)
    baseline_seconds, podfold_seconds = [], []
    for number in range(ROUND_COUNT):
        name = f"job{number}"
        baseline_seconds.append(
            measure_completion_seconds(kube, "Job", name, {"template": {"spec": BASELINE_POD}})
        )
        spec = jobs.build_spec(output={"path": bucket.build_url(name)}, **DEFAULT_PODS)
        podfold_seconds.append(measure_completion_seconds(kube, "MapReduceJob", name, spec))
        assert bucket.read_counts(name) == counts
    for label, durations in (("batch/v1 Job", baseline_seconds), ("MapReduceJob", podfold_seconds)):
        print(
            f"\n{label}: median {median(durations):.2f} s of",
            *(f"{seconds:.2f}" for seconds in durations),
            end="",
        )
    print(f"\nratio: {median(podfold_seconds) / median(baseline_seconds):.2f}")


def test_concurrent_jobs(jobs, bucket):
    counts = upload_text_files(bucket, file_count=1, lines_per_file=14)
    start_time = time.monotonic()
    names = [f"job{number}" for number in range(CONCURRENT_JOB_COUNT)]
    created_jobs = [
        jobs.create(name=name, output={"path": bucket.build_url(name)}, **DEFAULT_PODS) for name in names
    ]
    statuses = [job.wait_for_phase("Succeeded") for job in created_jobs]
    seconds = time.monotonic() - start_time
    assert all(bucket.read_counts(name) == counts for name in names)
    replacement_count = sum(status["epoch"] - 1 for status in statuses)
    print(
        f"\n{CONCURRENT_JOB_COUNT} jobs finished, all exact, in {seconds:.0f} s; "
        f"{replacement_count} coordinators were replaced"
    )
