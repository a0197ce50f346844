"""Killed and unresponsive workers, and lost or corrupt map outputs."""

import shutil

from tests.faults.fault_harness import FILE_COUNT, get_worker_process

# With one worker the reduce tasks run sequentially, so two of three are complete when the last blocks.
BLOCK_LAST_REDUCE = """
def on_reduce(word):
    if int(word[1:]) % 3 == 2:
        wait_at_barrier("reduce")
"""

# Each attempt of a map task multiplies its counts by its own attempt number.
NON_DETERMINISTIC_MAPPER = """
def on_map(file_index):
    global attempt_number
    attempt_number = len(list(Path(task.params["events"], f"map-{file_index}").iterdir()))

def get_multiplier():
    return attempt_number
"""


def list_map_output_files(harness):
    return sorted(harness.scratch_directory.glob("*/*/outputs/*/*.data"))


def kill_worker_and_delete_outputs(harness):
    """Kill the worker during a reduce task. It restarts without map outputs, like a replacement pod."""
    worker = get_worker_process(harness.wait_for_event("reduce"))
    shutil.rmtree(list_map_output_files(harness)[0].parent)
    worker.kill()
    harness.wait_for_event("reduce", occurrence=2)
    harness.release_barrier("reduce")


def test_restarted_worker_keeps_its_map_outputs(harness):
    run = harness.start_run(BLOCK_LAST_REDUCE, workers=1)
    get_worker_process(harness.wait_for_event("reduce")).kill()
    harness.wait_for_event("reduce", occurrence=2)
    harness.release_barrier("reduce")
    harness.assert_success(run)
    assert harness.count_map_attempts() == [1] * FILE_COUNT


def test_lost_maps_are_rerun_but_completed_reduces_are_not(harness):
    run = harness.start_run(
        BLOCK_LAST_REDUCE + "    elif word == 'w12':\n        record_event('first reduce')", workers=1
    )
    kill_worker_and_delete_outputs(harness)
    harness.assert_success(run)
    assert harness.count_map_attempts() == [2] * FILE_COUNT
    assert len(harness.get_event_pids("first reduce")) == 1


def test_no_result_mixes_two_runs_of_a_non_deterministic_mapper(harness):
    run = harness.start_run(BLOCK_LAST_REDUCE + NON_DETERMINISTIC_MAPPER, workers=1)
    kill_worker_and_delete_outputs(harness)
    harness.assert_success(run, {word: 2 * count for word, count in harness.word_counts.items()})


def test_only_the_maps_of_an_unresponsive_worker_are_rerun(harness):
    run = harness.start_run(
        "on_map = lambda file_index: wait_at_barrier('early' if file_index < 5 else 'late')", maxAttempts=1
    )
    harness.wait_for_event("early", occurrence=2)
    harness.release_barrier("early")
    executor = harness.wait_for_event("late")
    lost_flags = [
        executor.pid in harness.get_event_pids(f"map-{file_index}") for file_index in range(FILE_COUNT)
    ]
    get_worker_process(executor).suspend()
    harness.wait_for_event("late", occurrence=2)
    harness.release_barrier("late")
    harness.assert_success(run)
    assert all(
        attempt_count == 1
        for attempt_count, is_lost in zip(harness.count_map_attempts(), lost_flags, strict=True)
        if not is_lost
    )


def test_corrupt_map_output_is_recomputed(harness):
    run = harness.start_run(
        "on_map = lambda file_index: file_index == 3 and wait_at_barrier('map')", workers=1, maxAttempts=1
    )
    harness.wait_for_event("map")
    data_file = list_map_output_files(harness)[0]
    data = bytearray(data_file.read_bytes())
    data[len(data) // 2] ^= 1
    data_file.write_bytes(data)
    harness.release_barrier("map")
    harness.assert_success(run)
    assert sorted(harness.count_map_attempts()) == [1] * (FILE_COUNT - 1) + [2]
