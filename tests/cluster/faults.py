"""A two-step job that can be blocked at known points, and functions that inject pod faults."""

import json
from collections import Counter

from tests.cluster.jobs import IMAGE, upload_text_files
from tests.cluster.waiting import retry_request, wait_until

FILE_COUNT, LINES_PER_FILE = 4, 50

# With these limits, the job fails if a fault is counted as a task failure or a job failure.
NO_RETRIES = {"maxAttempts": 1, "backoffLimit": 0}

_JOB_CODE = """
import uuid, boto3
from podfold import Step, Sum, task

def put_marker(key, **conditions):
    boto3.client("s3").put_object(Bucket=task.params["bucket"], Key=task.params["name"] + key, **conditions)

def is_first_call(name):
    try:
        put_marker(f"/once/{name}", IfNoneMatch="*")
    except Exception as error:
        assert "PreconditionFailed" in str(error), error
        return False
    return True

def split_words(offset, line):
    task.count("lines")
    if offset == 0:
        file_index = int(task.input_path.removesuffix(".txt")[-1])
        put_marker(f"/mapped/{file_index}/{uuid.uuid4()}")
        if file_index == int(task.params["last_file"]):
            on_last_map()
    for word in line.split():
        yield word, 1

def sum_counts(word, counts):
    on_reduce()
    task.count("words")
    yield word, sum(counts)

def steps():
    yield Step(split_words, sum_counts, partitions=2)
    on_step_boundary()
    yield Step(reducer=Sum(), partitions=1)
"""


class TwoStepJob:
    """A running word count with the hooks `on_last_map`, `on_reduce` and `on_step_boundary`.

    `hooks` is source code that defines some of them. `barriers` names those that block at a barrier.
    """

    def __init__(self, jobs, name="job", *, barriers=(), hooks="", **fields):
        self.bucket, self.name = jobs.bucket, name
        self.expected_counts = upload_text_files(self.bucket, FILE_COUNT, LINES_PER_FILE, f"{name}/in")
        self.barriers = {hook: self.bucket.create_barrier(f"{name}_{hook}") for hook in barriers}
        code = [_JOB_CODE, "on_last_map = on_reduce = on_step_boundary = lambda: None", hooks]
        code += [f"{barrier.code}\n{hook} = {barrier.name}" for hook, barrier in self.barriers.items()]
        file_sizes = [len(self.bucket.get_object(key)) for key in self.bucket.list_keys(f"{name}/in/")]
        self.job = jobs.create(
            "\n".join(code),
            name=name,
            params={"bucket": self.bucket.name, "name": name, "last_file": str(FILE_COUNT - 1)},
            input={"paths": [self.bucket.build_url(f"{name}/in/")], "splitSize": max(file_sizes)},
            output={"path": self.bucket.build_url(f"{name}/out/")},
            speculation=False,
            **fields,
        )

    def wait_for_next_pod(self, hook, known_pods=()):
        """Wait until a pod that is not in `known_pods` reaches the barrier at `hook`. Return its name."""

        def find_new_pod():
            assert (status := self.job.get_status()).get("phase") != "Failed", status
            return next(iter(self.barriers[hook].list_arrived_pods() - set(known_pods)), None)

        return wait_until(find_new_pod, f"another pod at {hook} of {self.name}")

    def count_map_attempts(self):
        """Return the number of map attempts that started on each input file, in file order."""
        attempt_counts = Counter(
            int(key.split("/")[2]) for key in self.bucket.list_keys(f"{self.name}/mapped/")
        )
        return [attempt_counts[file_index] for file_index in range(FILE_COUNT)]

    def read_failure_messages(self):
        history = json.loads(self.bucket.get_object(f"{self.name}/out/_logs/history.json"))
        attempts = [attempt for step in history["steps"] for attempt in step["attempts"]]
        return [attempt["message"] for attempt in attempts if attempt["state"] == "failed"]

    def finish_and_verify(self):
        """Release every barrier, wait for success, and assert that the result equals a fault-free run's."""
        for barrier in self.barriers.values():
            barrier.release()
        status = self.job.wait_for_phase("Succeeded")
        self.check_output()
        assert status["counters"] == self.bucket.read_success_marker(f"{self.name}/out")["counters"], status

    def check_output(self):
        """Assert that the output and counters are exact, and that no journal or pending upload remains."""
        output_directory = f"{self.name}/out"
        assert self.bucket.read_counts(output_directory) == self.expected_counts
        counters = self.bucket.read_success_marker(output_directory)["counters"]
        assert counters["lines"] == counters["podfold.input_records"] == FILE_COUNT * LINES_PER_FILE
        assert counters["words"] == counters["podfold.output_records"] == len(self.expected_counts)
        assert self.bucket.list_keys(f"{output_directory}/_podfold") == []
        pending_uploads = self.bucket.s3.list_multipart_uploads(
            Bucket=self.bucket.name, Prefix=f"{output_directory}/part-00000"
        )
        assert "Uploads" not in pending_uploads


def delete_pod(kube, pod_name):
    kube.delete("Pod", pod_name)


def evict_pod(kube, pod_name):
    """Evict `pod_name` through the Eviction API, as `kubectl drain` does."""
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod_name}}
    kube.request("POST", kube.build_path("Pod", pod_name, "eviction"), eviction)


def preempt_pod(kube, pod_name):
    """Preempt `pod_name` with a high-priority pod that has anti-affinity to it, without filling the node."""
    victim = kube.patch("Pod", pod_name, metadata={"labels": {"victim": "yes"}})
    anti_affinity_term = {
        "labelSelector": {"matchLabels": {"victim": "yes"}},
        "topologyKey": "kubernetes.io/hostname",
    }
    security_context = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    spec = {
        "priorityClassName": kube.namespace,
        "nodeSelector": {"kubernetes.io/hostname": victim["spec"]["nodeName"]},
        "affinity": {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [anti_affinity_term]}
        },
        "restartPolicy": "Never",
        "containers": [
            {"name": "preemptor", "image": IMAGE, "command": ["true"], "securityContext": security_context}
        ],
    }
    kube.create("PriorityClass", kube.namespace, value=1000)
    try:
        retry_request(lambda: kube.create("Pod", "preemptor", spec=spec), "no PriorityClass")
    finally:
        kube.delete("PriorityClass", kube.namespace)
