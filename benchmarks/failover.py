"""Measures the time to reschedule a task from a disconnected node, with and without the coordinator on it.

    tests/lab/lab run .venv/bin/pytest benchmarks/failover.py -s

This is a pytest module so that it can use the fixtures of tests/cluster.
"""

import time

import pytest

from tests.cluster.test_node_faults import BARRIER_HOOK, start_blocked_jobs_on_faulty_node

pytest_plugins = ["tests.cluster.conftest"]

SAMPLE_COUNT = 3


@pytest.mark.parametrize("sample", range(SAMPLE_COUNT))
def test_failover(jobs, faulty_node, sample):
    runs, blocked_pods = start_blocked_jobs_on_faulty_node(jobs, "mapper", "coordinator")
    faulty_node.disconnect()
    disconnect_time = time.monotonic()
    blocked_runs = list(runs)
    while blocked_runs:
        time.sleep(0.05)
        rescheduled_runs = [
            run for run in blocked_runs if run.barriers[BARRIER_HOOK].list_arrived_pods() - set(blocked_pods)
        ]
        for run in rescheduled_runs:
            elapsed_seconds = time.monotonic() - disconnect_time
            print(f"\n{run.name} disconnected: the task ran on another node after {elapsed_seconds:.1f} s")
            blocked_runs.remove(run)
    faulty_node.restore()
    for run in runs:
        run.finish_and_verify()
