"""Tasks that crash, hang, stall or exhaust a resource."""

import re

import pytest

from tests.faults.fault_harness import FILE_COUNT, get_worker_process


def test_tasks_that_crash_once_are_counted_once(harness):
    run = harness.start_run("""
        import signal
        CRASHES = [lambda: 1 / 0, lambda: os._exit(3), lambda: signal.raise_signal(signal.SIGKILL)]

        def on_map(file_index):
            if file_index < len(CRASHES) and is_first_call(file_index):
                CRASHES[file_index]()

        def on_reduce(word):
            if word == "w39" and is_first_call(word):
                signal.raise_signal(signal.SIGKILL)
    """)
    harness.assert_success(run)
    assert harness.count_map_attempts() == [2, 2, 2, 1, 1, 1]
    assert len(harness.read_attempts("failed")) == 4


@pytest.mark.parametrize(
    ("fault", "expected_text"),
    [
        ("signal.raise_signal(signal.SIGKILL)", "--memory"),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))", "scratch"),
    ],
    ids=["memory", "scratch"],
)
def test_task_that_always_crashes_fails_the_job_with_a_remedy(harness, fault, expected_text):
    run = harness.start_run(
        f"import resource, signal\non_map = lambda file_index: file_index == 1 and {fault}", maxAttempts=3
    )
    harness.assert_failure(run, expected_text)
    assert harness.count_map_attempts()[1] == 3


def test_hung_tasks_are_killed_with_their_children_and_retried(harness):
    hooks = """
        import re, subprocess

        def on_map(file_index):
            if file_index == 0 and is_first_call("hang"):
                print("calling")
                subprocess.run(["sleep", "600"])
            if file_index == 1 and is_first_call("hang with the GIL"):
                re.match("(a+)+b", "a" * 99)
    """
    harness.assert_success(harness.start_run(hooks, taskTimeoutSeconds=5))
    # On a loaded machine a healthy attempt may time out too, but only the hung one has a log.
    (hung_attempt,) = (attempt for attempt in harness.read_attempts("failed") if attempt.get("has_log"))
    assert re.search("no progress .* in on_map", hung_attempt["message"])
    assert (harness.output_directory / f"_logs/{hung_attempt['attempt']}.log").read_text() == "calling\n"


def test_speculative_attempts_replace_a_stalled_map_and_a_stalled_reduce(harness):
    # Speculation does not start while a task waits for a slot. The other tasks block until the first has
    # stalled, so the stalled attempt is never itself the speculative attempt of a task that started slowly.
    hooks = """
        def stall_once(phase):
            if is_first_call(phase):
                Path(task.params["events"], f"{phase}-stalled.released").touch()
                wait_at_barrier("never")

        def on_map(file_index):
            stall_once("map") if file_index == 0 else wait_at_barrier("map-stalled")

        def on_reduce(word):
            if word == "w39":
                stall_once("reduce")
            elif partition_by_number(word, 3) != partition_by_number("w39", 3):
                wait_at_barrier("reduce-stalled")
    """
    run = harness.start_run(hooks, speculation=True, maxAttempts=1)
    harness.assert_success(run)
    assert re.search(r"[2-9] speculative attempts", run.log.read_text())
    speculative_kinds = {attempt["kind"] for attempt in harness.read_attempts("done") if attempt["backup"]}
    assert speculative_kinds == {"map", "reduce"}


def test_worker_on_which_every_attempt_fails_is_excluded(harness):
    run = harness.start_run("""
        def on_map(file_index):
            wait_at_barrier("start")
            if Path(task.params["events"], f"faulty-{os.getppid()}").exists():
                wait_at_barrier("failing")
                raise OSError("this machine is broken")
            if not is_first_call("success"):
                wait_at_barrier("busy")
    """)
    harness.wait_for_event("start", occurrence=2)
    faulty_executor = harness.wait_for_event("start")
    worker = get_worker_process(faulty_executor)
    (harness.event_directory / f"faulty-{faulty_executor.ppid()}").touch()
    harness.release_barrier("start")
    harness.wait_for_event("busy")
    harness.release_barrier("failing")
    harness.wait_until(lambda: not worker.is_running())
    harness.release_barrier("busy")
    harness.assert_success(run)


def test_error_names_the_input_file_that_was_modified(harness):
    run = harness.start_run("on_map = lambda file_index: wait_at_barrier('map')", workers=1)
    harness.wait_for_event("map")
    unread_file = harness.input_directory / f"{harness.count_map_attempts().index(0)}.txt"
    unread_file.write_text("w10\n" * FILE_COUNT)
    harness.release_barrier("map")
    harness.assert_failure(run, str(unread_file))


def test_a_mapper_that_stalls_and_then_raises_fails_the_job(harness):
    hooks = """
        def on_map(file_index):
            if file_index == 0:
                time.sleep(5)
                raise ValueError("bad record")
    """
    harness.assert_failure(harness.start_run(hooks, speculation=True, maxAttempts=2), "failed on 2 attempts")
    assert harness.count_map_attempts()[0] == 2


def test_the_retry_after_a_connection_error_is_delayed(harness):
    hooks = """
        def on_map(file_index):
            if file_index == 0 and is_first_call("outage"):
                raise ConnectionError
    """
    harness.assert_success(harness.start_run(hooks))
    (failed,) = harness.read_attempts("failed")
    (retry,) = (attempt for attempt in harness.read_attempts("done") if attempt["attempt"].endswith("-2"))
    assert retry["started"] - failed["ended"] >= 0.99
