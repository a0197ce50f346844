"""Runs 30 jobs while a random pod is killed every few seconds, and checks every result and counter.

    tests/lab/lab run .venv/bin/pytest benchmarks/chaos.py -s

This is a pytest module so that it can use the fixtures of tests/cluster.
"""

import random
import time
from collections import Counter
from contextlib import suppress

import pytest

from tests.cluster.faults import NO_RETRIES, TwoStepJob
from tests.cluster.kube import ApiError

pytest_plugins = ["tests.cluster.conftest"]

JOB_COUNT = 30
MAX_CONCURRENT_JOBS = 3
KILL_INTERVAL_SECONDS = 3
FINAL_PHASES = {"Succeeded", "Failed"}

# Without a delay, tasks take milliseconds, and nearly every kill would hit a pod that is still starting.
DELAY_HOOKS = """
import time
on_last_map = lambda: time.sleep(1)
on_reduce = lambda: time.sleep(0.005)
"""


def kill_random_pod(kube, rng):
    """Delete a random running pod, half the time with no grace period. Return a list of its role, or []."""
    pods = [
        pod["metadata"]
        for pod in kube.list("Pod", "podfold.dev/role")
        if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
    ]
    with suppress(IndexError, ApiError):  # There is no pod, or it was deleted after the listing.
        victim = rng.choice(pods)
        kube.delete("Pod", victim["name"], **rng.choice([{}, {"gracePeriodSeconds": 0}]))
        return [victim["labels"]["podfold.dev/role"]]
    return []


@pytest.mark.timeout(3600)
def test_chaos(jobs, kube):
    rng = random.Random(0)
    pending_names = [f"job{number}" for number in range(JOB_COUNT)]
    active_runs = []
    kill_counts = Counter()
    start_time = time.monotonic()
    while pending_names or active_runs:
        while pending_names and len(active_runs) < MAX_CONCURRENT_JOBS:
            pods = {"mappers": {"replicas": 2}, "reducers": {"replicas": 1}}
            active_runs.append(
                TwoStepJob(jobs, pending_names.pop(0), hooks=DELAY_HOOKS, **pods, **NO_RETRIES)
            )
        time.sleep(KILL_INTERVAL_SECONDS)
        kill_counts.update(kill_random_pod(kube, rng))
        ended_runs = [run for run in active_runs if run.job.get_status().get("phase") in FINAL_PHASES]
        for run in ended_runs:
            run.finish_and_verify()
            active_runs.remove(run)
            map_count, epoch = sum(run.count_map_attempts()), run.job.get_status()["epoch"]
            print(f"{run.name} is exact: {map_count} maps, epoch {epoch}")
    print(
        f"{JOB_COUNT} jobs exact in {time.monotonic() - start_time:.0f} s; pods killed: {dict(kill_counts)}"
    )
