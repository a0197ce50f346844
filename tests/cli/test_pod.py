"""The init process of a pod, and the memory budget of its slots."""

import signal
import subprocess
import sys

import pytest

from podfold.cli.pod import MIN_BUDGET_BYTES, PEAK_TO_BUDGET_RATIO, compute_slot_budget
from podfold.common.limits import GIB, MIB


def start_init_process(*entry_points):
    script = f"""
import os, signal, sys, time
from podfold.cli.pod import supervise_children
def wait_for_sigterm():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.write(1, b"ready\\n")
    signal.sigwait([signal.SIGTERM])
sys.exit(supervise_children([{", ".join(entry_points)}]))
"""
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("entry_point", "expected_status"),
    [("lambda: None", 0), ("lambda: 1 / 0", 1), ("lambda: signal.raise_signal(signal.SIGKILL)", 137)],
)
def test_first_child_to_exit_determines_the_status(entry_point, expected_status):
    with start_init_process("wait_for_sigterm", entry_point) as process:
        assert process.wait() == expected_status


def test_sigterm_is_forwarded_and_the_status_is_143():
    with start_init_process("wait_for_sigterm", "wait_for_sigterm") as process:
        assert [process.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 143


@pytest.mark.parametrize(("limit_bytes", "slot_count"), [(512 * MIB, 1), (2 * GIB, 4), (64 * GIB, 16)])
def test_all_slots_at_their_peak_fit_the_pod(limit_bytes, slot_count):
    assert (
        limit_bytes * 0.7
        < compute_slot_budget(limit_bytes, slot_count, "mapper") * slot_count * PEAK_TO_BUDGET_RATIO
        < limit_bytes
    )


def test_budget_has_a_minimum_and_reserves_memory_for_a_coordinator():
    assert compute_slot_budget(64 * MIB, 2, "reducer") == MIN_BUDGET_BYTES
    assert compute_slot_budget(GIB, 1, "coordinator") * PEAK_TO_BUDGET_RATIO <= GIB / 2
