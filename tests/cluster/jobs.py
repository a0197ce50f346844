"""Building, creating and watching a test's MapReduceJobs."""

import os
import random
from collections import Counter
from dataclasses import dataclass

from tests.cluster.bucket import Bucket
from tests.cluster.kube import KubeClient
from tests.cluster.waiting import WAIT_TIMEOUT_SECONDS, wait_until

IMAGE = os.environ.get("PODFOLD_TEST_IMAGE", "podfold:dev")
S3_SECRET = "s3"

WORD_COUNT = """
from podfold import Sum

def mapper(offset, line):
    for word in line.split():
        yield word, 1

reducer = Sum()
"""


def build_blocking_word_count(barrier):
    """Return the source of a word count whose mappers block at `barrier`."""
    return barrier.code + WORD_COUNT.replace("    for word", f"    {barrier.name}()\n    for word")


def upload_text_files(bucket, file_count=4, lines_per_file=50, directory="in"):
    """Upload `file_count` files of seeded random text to `directory`, and return their word counts."""
    words = [f"word{rank}" for rank in range(200)] + ["Waterloo", "naïve", "東京"]
    rng = random.Random(0)
    counts = Counter()
    for index in range(file_count):
        text = "".join(" ".join(rng.choices(words, k=10)) + "\n" for _ in range(lines_per_file))
        bucket.put_object(f"{directory}/{index}.txt", text)
        counts.update(text.split())
    return counts


@dataclass(frozen=True)
class Job:
    """A handle to one MapReduceJob."""

    kube: KubeClient
    name: str

    def get_status(self):
        return self.kube.get("MapReduceJob", self.name).get("status", {})

    def patch(self, **spec):
        return self.kube.patch("MapReduceJob", self.name, spec=spec)

    def delete(self):
        self.kube.delete("MapReduceJob", self.name)

    def list_pods(self, role=None):
        pods = self.kube.list("Pod", f"podfold.dev/role={role}" if role else "podfold.dev/role")
        return [pod for pod in pods if pod["metadata"]["ownerReferences"][0]["name"] == self.name]

    def list_events(self):
        return [event for event in self.kube.list("Event") if event["involvedObject"]["name"] == self.name]

    def wait_for_status(self, predicate, description, timeout_seconds=WAIT_TIMEOUT_SECONDS):
        """Return the first status that satisfies `predicate`. Fail if the job ends without one."""

        def get_matching_status():
            status = self.get_status()
            if status.get("phase") and predicate(status):
                return status
            assert status.get("phase") not in {"Succeeded", "Failed"}, f"Expected {description}, got {status}"
            return None

        return wait_until(
            get_matching_status, f"{description} of the job {self.name}", timeout_seconds=timeout_seconds
        )

    def wait_for_phase(self, phase, timeout_seconds=WAIT_TIMEOUT_SECONDS):
        return self.wait_for_status(
            lambda status: status["phase"] == phase, f"the phase {phase}", timeout_seconds
        )


@dataclass(frozen=True)
class JobFactory:
    """Creates MapReduceJobs in a test's namespace, with input and output in its bucket."""

    kube: KubeClient
    bucket: Bucket

    def build_spec(self, code=WORD_COUNT, **fields):
        """Return a spec from the bucket's `in/` to its `out/`, with one mapper pod and no reducer pod.

        `code` is a job file's source or a complete `spec.code`. In `fields`, `input` and `output` are merged
        into these defaults, and every other field replaces its default.
        """
        defaults = {
            "code": {"inline": code} if isinstance(code, str) else code,
            "image": IMAGE,
            "envFrom": [{"secretRef": {"name": S3_SECRET}}],
            "mappers": {"replicas": 1},
            "reducers": {"replicas": 0},
        }
        input_and_output = {
            "input": {"paths": [self.bucket.build_url("in/")]} | fields.get("input", {}),
            "output": {"path": self.bucket.build_url("out/")} | fields.get("output", {}),
        }
        return defaults | fields | input_and_output

    def create(self, code=WORD_COUNT, *, name="job", metadata=None, **fields):
        self.kube.create("MapReduceJob", name, metadata=metadata, spec=self.build_spec(code, **fields))
        return Job(self.kube, name)
