"""Stopped and killed podfold processes, and child processes of user code."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cli_helpers import COMMAND, WORD_COUNT, read_output_lines, write_file
from tests.faults.fault_harness import FILE_COUNT

BLOCK_FIRST_MAP_WITH_CHILD = """
import subprocess

def on_map(file_index):
    if is_first_call("map"):
        subprocess.Popen(["sleep", "600"])
        wait_at_barrier("map")
"""


def test_a_stopped_coordinator_is_replaced(harness):
    run = harness.start_run("on_step_boundary = lambda: wait_at_barrier('between')", maxAttempts=1)
    harness.wait_for_event("between").suspend()
    harness.release_barrier("between")
    harness.assert_success(run)
    assert harness.count_map_attempts() == [1] * FILE_COUNT


@pytest.mark.parametrize("action", ["kill", "suspend"])
def test_a_lost_fork_server_is_replaced_and_leaks_no_process(harness, action):
    run = harness.start_run(BLOCK_FIRST_MAP_WITH_CHILD, workers=1)
    executor = harness.wait_for_event("map")
    harness.wait_until(executor.children)
    getattr(executor.parent(), action)()
    harness.assert_success(run)


def test_an_executor_and_its_children_exit_when_the_worker_and_fork_server_are_killed(harness):
    run = harness.start_run(BLOCK_FIRST_MAP_WITH_CHILD, workers=1)
    executor = harness.wait_for_event("map")
    harness.wait_until(executor.children)
    fork_server, worker = executor.parents()[:2]
    worker.suspend()
    fork_server.kill()
    worker.kill()
    harness.assert_success(run)


def test_a_stopped_idle_executor_times_out(harness):
    run = harness.start_run(
        "on_step_boundary = lambda: wait_at_barrier('between')", workers=1, taskTimeoutSeconds=3
    )
    harness.wait_for_event("between")
    psutil.Process(harness.get_event_pids("map-0")[-1]).suspend()
    harness.release_barrier("between")
    harness.assert_success(run)


@pytest.mark.parametrize("start_method", [None, "fork", "spawn"])
def test_a_mapper_can_use_a_process_pool(harness, start_method):
    hooks = f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        def get_event_directory(_):
            return task.params["events"]

        def on_map(file_index):
            if file_index == 0:
                context = multiprocessing.get_context({start_method!r})
                with context.Pool(1) as pool, ProcessPoolExecutor(1, context) as executor:
                    results = [*pool.map(get_event_directory, [0]), *executor.map(get_event_directory, [0])]
                assert results == [task.params["events"]] * 2
    """
    harness.assert_success(harness.start_run(hooks, maxAttempts=1))


def test_a_pool_runs_the_functions_of_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = """
        import multiprocessing, podfold

        def compute_square(number):
            return number * number

        def mapper(offset, line):
            with multiprocessing.Pool(1) as pool:
                yield "sum", sum(pool.map(compute_square, map(int, line.split())))

        podfold.run(podfold.Step(mapper), "in", "out", max_attempts=1, task_timeout=60)
    """
    write_file("in", "1 2 3\n")
    subprocess.run([sys.executable, write_file("script.py", script)], check=True)
    assert read_output_lines() == ["sum\t14"]


@pytest.mark.parametrize("is_compressible", [True, False])
def test_a_side_file_that_does_not_fit_the_scratch_space_is_an_error(tmp_path, monkeypatch, is_compressible):
    monkeypatch.chdir(tmp_path)
    Path("model.bin").write_bytes(bytes(2**21) if is_compressible else os.urandom(2**21))
    command = [*COMMAND, "run", write_file("job.py", WORD_COUNT), "-i", write_file("in", "a\n"), "-o", "out"]
    result = subprocess.run(
        [*command, "--file", "model.bin"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)),
        capture_output=True,
        text=True,
    )
    assert result.returncode
    assert "scratch space is too small" in result.stderr
