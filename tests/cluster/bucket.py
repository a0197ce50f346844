"""A per-test S3 bucket, and barriers that block a job's code at a known point."""

import json
from dataclasses import dataclass
from textwrap import dedent
from typing import Any

from tests.cluster.waiting import wait_until


@dataclass(frozen=True)
class Bucket:
    s3: Any
    name: str

    def build_url(self, key=""):
        return f"s3://{self.name}/{key}"

    def put_object(self, key, content):
        """Upload `content` to `key` and return the object's URL."""
        self.s3.put_object(Bucket=self.name, Key=key, Body=content)
        return self.build_url(key)

    def get_object(self, key):
        return self.s3.get_object(Bucket=self.name, Key=key)["Body"].read()

    def list_keys(self, prefix=""):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def read_lines(self, directory="out"):
        """Return the lines of the text output in `directory`, in part file order."""
        return [
            line
            for key in self.list_keys(f"{directory}/part-")
            for line in self.get_object(key).decode().splitlines()
        ]

    def read_counts(self, directory="out"):
        """Parse the `key<TAB>count` lines in `directory` into a dict, and assert that the keys are unique."""
        pairs = [line.split("\t") for line in self.read_lines(directory)]
        counts = {key: int(count) for key, count in pairs}
        assert len(counts) == len(pairs), "a key was reduced twice"
        return counts

    def read_success_marker(self, directory="out"):
        return json.loads(self.get_object(f"{directory}/_SUCCESS"))

    def create_barrier(self, name="wait_at_barrier"):
        return Barrier(self, name)

    def delete_objects(self):
        for key in self.list_keys():
            self.s3.delete_object(Bucket=self.name, Key=key)


@dataclass(frozen=True)
class Barrier:
    """A barrier in S3. In a job file, `code` defines a function `name` that blocks until `release()`."""

    bucket: Bucket
    name: str

    @property
    def code(self):
        return dedent(f"""
            import functools

            @functools.cache
            def {self.name}():
                import boto3, socket
                s3 = boto3.client("s3")
                key = "{self._prefix}/arrived/" + socket.gethostname()
                s3.put_object(Bucket="{self.bucket.name}", Key=key)
                s3.get_waiter("object_exists").wait(
                    Bucket="{self.bucket.name}",
                    Key="{self._prefix}/released",
                    WaiterConfig={{"Delay": 0.5, "MaxAttempts": 2000}},
                )
        """)

    @property
    def _prefix(self):
        return f"barriers/{self.name}"

    def list_arrived_pods(self):
        """Return the names of all pods that have ever reached the barrier."""
        return {key.rpartition("/")[2] for key in self.bucket.list_keys(f"{self._prefix}/arrived/")}

    def wait_for_pods(self, pod_count=1):
        """Wait until `pod_count` pods have reached the barrier, and return their names."""
        wait_until(
            lambda: len(self.list_arrived_pods()) >= pod_count, f"{pod_count} pods at barrier {self.name!r}"
        )
        return self.list_arrived_pods()

    def release(self):
        self.bucket.put_object(f"{self._prefix}/released", b"")
