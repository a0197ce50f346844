"""A task runs only in a pod that has the template that the spec sets for its role."""

from podfold.schema.pod_template import build_container_template
from tests.cluster.jobs import upload_text_files
from tests.cluster.waiting import wait_until

# Each mapper, including the one after the shuffle, records the value of MODEL in its environment.
MODEL_JOB = """
import os
from podfold import Step, Sum

def tag_line(offset, line):
    yield os.environ.get("MODEL", "unset"), 1

def tag_total(key, total):
    yield key + "," + os.environ.get("MODEL", "unset"), total

steps = [Step(tag_line, Sum()), Step(tag_total)]
"""

MODEL_V2 = {"env": [{"name": "MODEL", "value": "v2"}]}
ONE_TASK_PER_FILE = {"splitSize": 4000}


def test_maps_wait_for_a_busy_mapper_pod(jobs, bucket):
    upload_text_files(bucket, file_count=8)
    mappers = {"replicas": 1, "template": build_container_template(MODEL_V2)}
    jobs.create(MODEL_JOB, input=ONE_TASK_PER_FILE, mappers=mappers, reducers={"replicas": 1}).wait_for_phase(
        "Succeeded"
    )
    assert bucket.read_counts() == {"v2,v2": 400}


def test_maps_wait_for_an_unschedulable_mapper_pod(jobs, kube, bucket):
    upload_text_files(bucket)
    mappers = {
        "replicas": 1,
        "template": build_container_template(MODEL_V2, schedulingGates=[{"name": "queue"}]),
    }
    job = jobs.create(MODEL_JOB, mappers=mappers, reducers={"replicas": 1})
    job.wait_for_status(lambda status: status.get("step"), "the first stage")
    wait_until(lambda: not job.list_pods("reducer"), "the release of the reducer pod")
    assert job.get_status()["maps"].startswith("0/")
    (mapper,) = job.list_pods("mapper")
    kube.patch("Pod", mapper["metadata"]["name"], spec={"schedulingGates": []})
    job.wait_for_phase("Succeeded")
    assert bucket.read_counts() == {"v2,v2": 200}


def test_a_job_with_a_mapper_template_finishes_in_a_quota_of_two_pods(jobs, kube, bucket):
    upload_text_files(bucket)
    kube.create("ResourceQuota", "two", spec={"hard": {"pods": "2"}})
    wait_until(lambda: kube.get("ResourceQuota", "two")["status"], "the quota's status")
    mappers = {"replicas": 2, "template": build_container_template(MODEL_V2)}
    jobs.create(MODEL_JOB, mappers=mappers, reducers={"replicas": 2}).wait_for_phase("Succeeded")
    assert bucket.read_counts() == {"v2,v2": 200}
