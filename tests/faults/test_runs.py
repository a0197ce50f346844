"""Killed coordinators, interrupted runs, and concurrent runs with the same output directory."""

import signal

import psutil
import pytest

from tests.faults.fault_harness import FILE_COUNT

BLOCK_BETWEEN_STEPS = "on_step_boundary = lambda: wait_at_barrier('between')"


def test_coordinator_killed_within_a_step_and_between_steps(harness):
    run = harness.start_run(
        f"on_reduce = lambda word: wait_at_barrier('reduce')\n{BLOCK_BETWEEN_STEPS}", maxAttempts=1
    )
    harness.wait_for_event("reduce")
    psutil.Process(harness.get_event_pids("coordinator")[0]).kill()
    harness.wait_for_event("coordinator", occurrence=2)
    harness.release_barrier("reduce")
    harness.wait_for_event("between").kill()
    harness.wait_for_event("between", occurrence=2)
    harness.release_barrier("between")
    harness.assert_success(run)
    assert harness.count_map_attempts() == [1] * FILE_COUNT


def test_coordinator_killed_during_the_commit(harness):
    harness.assert_success(harness.start_run())
    hooks = """
        from podfold.storage.local import LocalStore

        def complete_and_block(store, file, complete=LocalStore.complete):
            completed = complete(store, file)
            if file.url.endswith("out/part-00000") and is_first_call("commit"):
                wait_at_barrier("commit")
            return completed

        LocalStore.complete = complete_and_block
        get_multiplier = lambda: 2
    """
    run = harness.start_run(hooks, overwrite=True)
    coordinator = harness.wait_for_event("commit")
    assert not (harness.output_directory / "_SUCCESS").exists()
    coordinator.kill()
    harness.assert_success(run, {word: 2 * count for word, count in harness.word_counts.items()})
    assert harness.count_map_attempts() == [2] * FILE_COUNT


@pytest.mark.parametrize(
    ("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_interrupted_run_resumes_after_its_completed_steps(harness, signal_number, status):
    first_run = harness.start_run(BLOCK_BETWEEN_STEPS)
    harness.wait_for_event("between")
    first_run.send_signal(signal_number)
    harness.wait_for_exit(first_run, status)
    harness.assert_no_leaks()
    assert not (harness.output_directory / "_SUCCESS").exists()

    harness.release_barrier("between")
    harness.assert_success(harness.start_run(BLOCK_BETWEEN_STEPS))
    assert harness.count_map_attempts() == [1] * FILE_COUNT


def test_all_processes_exit_when_the_supervisor_is_killed(harness):
    run = harness.start_run("on_map = lambda file_index: wait_at_barrier('map')")
    harness.wait_for_event("map", occurrence=2)
    (supervisor,) = run.children()
    supervisor.kill()
    harness.wait_for_exit(run, 1)
    harness.assert_no_leaks()


def test_second_job_on_a_directory_is_refused(harness):
    first_run = harness.start_run(BLOCK_BETWEEN_STEPS)
    harness.wait_for_event("between")
    assert str(harness.output_directory) in harness.wait_for_exit(harness.start_run(overwrite=True), 2)
    harness.release_barrier("between")
    harness.assert_success(first_run)
    assert harness.count_map_attempts() == [1] * FILE_COUNT


def test_failed_overwrite_preserves_the_previous_output(harness):
    harness.assert_success(harness.start_run())
    success_marker = (harness.output_directory / "_SUCCESS").read_bytes()
    harness.wait_for_exit(harness.start_run("on_step_boundary = lambda: 1 / 0", overwrite=True), 1)
    assert harness.read_word_counts() == harness.word_counts
    assert (harness.output_directory / "_SUCCESS").read_bytes() == success_marker
