"""The manifests in `manifests/examples`, applied as the quick start applies them."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from tests.cluster.bucket import Bucket
from tests.cluster.jobs import Job
from tests.cluster.release import read_test_manifest
from tests.cluster.subprocesses import ROOT, run_command
from tests.cluster.waiting import wait_until

EXAMPLES = ROOT / "manifests/examples"


@pytest.fixture
def example_buckets(s3):
    buckets = Bucket(s3, "books"), Bucket(s3, "results")
    yield buckets
    for bucket in buckets:
        bucket.delete_objects()


def apply_manifests(kube, *flags, paths):
    text = "---\n".join(read_test_manifest(path) for path in paths)
    return run_command("kubectl", "--namespace", kube.namespace, "apply", *flags, "--filename=-", input=text)


def trigger_cron_job(kube, name):
    """Backdate `lastScheduleTime` of the cron job `name`, so that a run is due. Return that run's time."""
    kube.patch("CronMapReduceJob", name, spec={"suspend": True})
    two_days_ago = (datetime.now(UTC) - timedelta(days=2)).isoformat(timespec="seconds")
    kube.request(
        "PATCH",
        kube.build_path("CronMapReduceJob", name, "status"),
        {"status": {"lastScheduleTime": two_days_ago}},
    )
    kube.patch("CronMapReduceJob", name, spec={"suspend": False})

    def get_last_schedule_time():
        return datetime.fromisoformat(kube.get("CronMapReduceJob", name)["status"]["lastScheduleTime"])

    # The operator updates lastScheduleTime only after it has created the job.
    wait_until(lambda: get_last_schedule_time() > datetime.fromisoformat(two_days_ago), "a job")
    return get_last_schedule_time()


def test_every_example_job(kube, example_buckets):
    books, results = example_buckets
    apply_manifests(kube, paths=[EXAMPLES / "s3-seed.yaml"])
    wait_until(lambda: kube.get("Job", "s3-seed")["status"].get("succeeded"), "the buckets to be seeded")
    texts = [books.get_object(key).decode() for key in books.list_keys(prefix="")]
    word_counts = Counter(word for text in texts for word in text.split())

    apply_manifests(kube, paths=[path for path in EXAMPLES.glob("*.yaml") if not path.name.startswith("s3-")])
    schedule_time = trigger_cron_job(kube, "nightly")
    for job in kube.list("MapReduceJob"):
        Job(kube, job["metadata"]["name"]).wait_for_phase("Succeeded")

    yesterday = schedule_time.astimezone(ZoneInfo("America/Toronto")).date() - timedelta(days=1)
    assert results.read_counts(f"nightly/{yesterday}") == results.read_counts("wordcount") == word_counts
    assert results.read_counts("one-word") == {"Python": word_counts["Python"]}
    assert sum(results.read_counts("streaming").values()) == sum(len(text.splitlines()) for text in texts)


def test_s3_server_satisfies_the_restricted_profile(kube):
    # Only a dry run, as the lab cannot pull its image. On kind it is the server of all these tests.
    kube.delete("Secret", "s3")
    kube.patch(
        "Namespace", kube.namespace, metadata={"labels": {"pod-security.kubernetes.io/warn": "restricted"}}
    )
    result = apply_manifests(kube, "--dry-run=server", paths=[EXAMPLES / "s3-server.yaml"])
    assert "deployment.apps/s3 created" in result.stdout
    assert result.stderr == ""
