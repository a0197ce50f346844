"""Updating, terminating and scheduling jobs."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from tests.cluster.jobs import IMAGE, Job, build_blocking_word_count, upload_text_files
from tests.cluster.waiting import wait_until

TWO_STEP_JOB = """
import uuid
from podfold import Step, Sum

def split_words(offset, line):
    import boto3
    if offset == 0:
        boto3.client("s3").put_object(Bucket="{bucket}", Key=f"mapped/{{uuid.uuid4()}}")
    return [(word, 1) for word in line.split()]

def emit_after_barrier(word, count):
    wait_at_barrier()
    yield word, count

steps = [Step(mapper=split_words, reducer=Sum()), Step(mapper=emit_after_barrier, reducer=Sum())]
"""

# The first partition's part file is a pending upload when the second partition reaches the barrier.
BLOCKED_REDUCER_JOB = """
def mapper(offset, line):
    return [(0, 1), (1, 1)]

def partitioner(key, partitions):
    return key

def reducer(key, values):
    if key == 1:
        wait_at_barrier()
    yield key, sum(values)

partitions = 2
"""


def list_active_pods(job, role):
    return [pod for pod in job.list_pods(role) if "deletionTimestamp" not in pod["metadata"]]


def list_pending_uploads(bucket, directory):
    """Return the pending uploads of the first part file in `directory`. MinIO lists only by exact key."""
    response = bucket.s3.list_multipart_uploads(Bucket=bucket.name, Prefix=f"{directory}/part-00000")
    return response.get("Uploads", [])


def test_suspension_deletes_every_pod_and_keeps_completed_steps(jobs, bucket):
    counts = upload_text_files(bucket, file_count=1)
    barrier = bucket.create_barrier()
    job = jobs.create(barrier.code + TWO_STEP_JOB.format(bucket=bucket.name), speculation=False)
    job.wait_for_status(
        lambda status: barrier.list_arrived_pods() and status.get("step") == "2/2", "the second step"
    )
    job.patch(suspend=True)
    job.wait_for_phase("Suspended")
    wait_until(lambda: not job.list_pods(), "the pods to be deleted")

    barrier.release()
    job.patch(suspend=False)
    assert job.wait_for_phase("Succeeded").get("failures", 0) == 0
    assert (bucket.read_counts(), len(bucket.list_keys("mapped/"))) == (counts, 1)


def test_replicas_change_while_running_but_never_exceed_the_task_count(jobs, bucket):
    counts = upload_text_files(bucket, file_count=2)
    barrier = bucket.create_barrier()
    job = jobs.create(build_blocking_word_count(barrier), input={"splitSize": 5000}, speculation=False)
    job.wait_for_status(lambda status: status.get("maps") == "0/2", "two maps")
    assert len(job.list_pods("mapper")) == 1

    job.patch(mappers={"replicas": 5})
    barrier.wait_for_pods(pod_count=2)
    assert len(job.list_pods("mapper")) == 2
    job.patch(mappers={"replicas": 1})
    wait_until(lambda: len(list_active_pods(job, "mapper")) == 1, "one mapper")
    barrier.release()
    job.wait_for_phase("Succeeded")
    assert bucket.read_counts() == counts


def test_a_job_is_cleaned_up_after_deletion_or_its_deadline(jobs, kube, bucket):
    upload_text_files(bucket, file_count=1)
    code = bucket.create_barrier().code + BLOCKED_REDUCER_JOB
    deleted, expired = (
        jobs.create(code, name=name, output={"path": bucket.build_url(name)}) for name in ("a", "b")
    )
    for job in (deleted, expired):
        job.wait_for_status(lambda status: status.get("reduces") == "1/2", "one finished reduce")
        assert list_pending_uploads(bucket, job.name)

    deleted.delete()
    expired.patch(activeDeadlineSeconds=1)
    assert "activeDeadlineSeconds" in expired.wait_for_phase("Failed")["message"]
    expired.patch(ttlSecondsAfterFinished=1)
    wait_until(
        lambda: not kube.list("MapReduceJob") and not kube.list("Pod"),
        "the jobs and their pods to be deleted",
    )
    wait_until(lambda: not kube.list("Secret", "podfold.dev/job"), "the jobs' Secrets to be deleted")
    for directory in ("a", "b"):
        assert list_pending_uploads(bucket, directory) == []
        assert bucket.list_keys(f"{directory}/_podfold") == []


def test_repeated_pod_failures_fail_the_job_with_the_termination_message(jobs):
    command = ["python", "-c", "exit('no licence')"]
    init_container = {"name": "setup", "image": IMAGE, "command": command}
    job = jobs.create(
        backoffLimit=1, mappers={"replicas": 0}, template={"spec": {"initContainers": [init_container]}}
    )
    status = job.wait_for_phase("Failed")
    assert (status["failures"], status["epoch"]) == (2, 2)
    assert "spec.backoffLimit (1)" in status["message"]
    assert "no licence" in status["message"]


def test_a_cron_job_runs_a_missed_schedule_and_enforces_its_history_limit(jobs, kube, bucket):
    new_year = datetime(datetime.now(ZoneInfo("Asia/Tokyo")).year, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo"))
    counts = upload_text_files(bucket, directory=f"{new_year.year - 1}-12-31")
    barrier = bucket.create_barrier()
    paths = {
        "input": {"paths": [bucket.build_url("{yesterday:%Y-%m-%d}/")]},
        "output": {"path": bucket.build_url("{time:%Y}")},
    }
    spec = {
        "schedule": "@yearly",
        "timeZone": "Asia/Tokyo",
        "jobTemplate": {"spec": jobs.build_spec(build_blocking_word_count(barrier), **paths)},
    }
    kube.create("CronMapReduceJob", "yearly", spec=spec)

    def get_cron_status():
        return kube.get("CronMapReduceJob", "yearly").get("status", {})

    wait_until(lambda: get_cron_status().get("nextScheduleTime"), "status.nextScheduleTime")
    assert kube.list("MapReduceJob") == []
    backdated_status = {"lastScheduleTime": (new_year - timedelta(days=999)).isoformat()}
    kube.request(
        "PATCH", kube.build_path("CronMapReduceJob", "yearly", "status"), {"status": backdated_status}
    )
    [name] = wait_until(lambda: get_cron_status().get("active"), "a job")
    barrier.release()
    Job(kube, name).wait_for_phase("Succeeded")
    assert bucket.read_counts(str(new_year.year)) == counts

    kube.patch("CronMapReduceJob", "yearly", spec={"successfulJobsHistoryLimit": 0})
    wait_until(lambda: not kube.list("MapReduceJob"), "the history to be cleared")
    wait_until(lambda: get_cron_status().get("lastSuccessfulTime"), "status.lastSuccessfulTime")
