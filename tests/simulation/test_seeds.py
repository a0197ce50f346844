"""Random scenarios with injected faults."""

from collections import Counter

import pytest

from tests.simulation.scenario import find_failure, run_seed

SEED_COUNT = 2000
SEEDS_PER_TEST = 100


@pytest.mark.parametrize("first_seed", range(0, SEED_COUNT, SEEDS_PER_TEST))
def test_every_invariant_holds(first_seed):
    assert list(filter(None, map(find_failure, range(first_seed, first_seed + SEEDS_PER_TEST)))) == []


def test_seed_replay_is_deterministic(capsys):
    traces = []
    for _ in range(2):
        for seed in range(20):
            run_seed(seed, trace=True)
        traces.append(capsys.readouterr().out)
    assert "FAULT" in traces[0]
    assert traces[0] == traces[1]


def test_most_jobs_succeed_and_many_after_a_coordinator_failover():
    jobs = [run_seed(seed).jobs["first"] for seed in range(200)]
    success_counts_by_epoch = Counter(
        min(job.last_epoch, 3) for job in jobs if job.report and job.report.state == "succeeded"
    )
    assert success_counts_by_epoch.total() > 120
    assert success_counts_by_epoch[2] > 30
    assert success_counts_by_epoch[3] > 10
