"""A run resumes an interrupted one only if all dependencies of its completed tasks are unchanged."""

import os
import signal

import psutil
import pytest

from tests.faults.fault_harness import FILE_COUNT

BLOCK_BETWEEN_STEPS = "\non_step_boundary = lambda: wait_at_barrier('between')\n"


def interrupt_after_first_step(harness, hooks):
    run = harness.start_run(hooks + BLOCK_BETWEEN_STEPS)
    harness.wait_for_event("between")
    run.send_signal(signal.SIGINT)
    harness.wait_for_exit(run, 130)
    harness.release_barrier("between")


def rewrite_with_same_size_and_mtime(path, old_text, new_text):
    file_stat = path.stat()
    path.write_text(path.read_text().replace(old_text, new_text))
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    assert path.stat().st_size == file_stat.st_size


@pytest.fixture
def library_directory(tmp_path, monkeypatch):
    """A directory on PYTHONPATH with a module and a data file. Both contain 1, as does $MULTIPLIER."""
    directory = tmp_path / "library"
    directory.mkdir()
    (directory / "multipliers.py").write_text("MULTIPLIER = 1\n")
    (directory / "multiplier.txt").write_text("1")
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=":")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("MULTIPLIER", "1")
    return directory


HOOKS_BY_DEPENDENCY = {
    "variable at import": "MULTIPLIER = int(os.environ['MULTIPLIER'])\nget_multiplier = lambda: MULTIPLIER",
    "variable in a task": "get_multiplier = lambda: int(os.getenv('MULTI' + 'PLIER'))",
    "variable of a copy": "ENVIRON = dict(os.environ)\nget_multiplier = lambda: int(ENVIRON['MULTIPLIER'])",
    "variable of a command": "import functools, subprocess\n"
    "get_multiplier = functools.cache(lambda: int(subprocess.getoutput('echo $MULTIPLIER')))",
    "module at import": "import multipliers\nget_multiplier = lambda: multipliers.MULTIPLIER",
    "module in a task": "get_multiplier = lambda: __import__('multipliers').MULTIPLIER",
    "opened file": "get_multiplier = lambda: int(Path('{library_directory}/multiplier.txt').read_text())",
}


@pytest.mark.parametrize("dependency", HOOKS_BY_DEPENDENCY)
def test_a_changed_dependency_prevents_resuming(harness, library_directory, monkeypatch, dependency):
    hooks = HOOKS_BY_DEPENDENCY[dependency].format(library_directory=library_directory)
    interrupt_after_first_step(harness, hooks)
    monkeypatch.setenv("MULTIPLIER", "2")
    rewrite_with_same_size_and_mtime(library_directory / "multipliers.py", "1", "2")
    rewrite_with_same_size_and_mtime(library_directory / "multiplier.txt", "1", "2")
    run = harness.start_run(hooks + BLOCK_BETWEEN_STEPS)
    harness.assert_success(run, {word: 2 * count for word, count in harness.word_counts.items()})
    assert "Not resuming" in run.log.read_text()


@pytest.mark.parametrize("dependency", ["variable in a task", "module at import", "opened file"])
def test_a_run_resumes_with_a_message_if_only_an_unread_variable_changed(
    harness, library_directory, monkeypatch, dependency
):
    hooks = HOOKS_BY_DEPENDENCY[dependency].format(library_directory=library_directory)
    interrupt_after_first_step(harness, hooks)
    monkeypatch.setenv("UNRELATED", "2")
    run = harness.start_run(hooks + BLOCK_BETWEEN_STEPS)
    harness.assert_success(run)
    assert harness.count_map_attempts() == [1] * FILE_COUNT
    assert run.log.read_text().count("Resuming the interrupted run") == 1


def test_a_module_that_is_edited_while_tasks_run_prevents_resuming(harness, library_directory):
    hooks = (
        HOOKS_BY_DEPENDENCY["module at import"]
        + "\non_map = lambda file_index: wait_at_barrier('map')"
        + BLOCK_BETWEEN_STEPS
    )
    run = harness.start_run(hooks)
    harness.wait_for_event("map", occurrence=2)
    (library_directory / "multipliers.py").write_text("MULTIPLIER = 3\n")
    harness.release_barrier("map")
    harness.wait_for_event("between")
    run.send_signal(signal.SIGINT)
    harness.wait_for_exit(run, 130)
    harness.release_barrier("between")
    harness.assert_success(
        harness.start_run(hooks), {word: 3 * count for word, count in harness.word_counts.items()}
    )


def test_an_input_with_the_same_size_and_mtime_prevents_resuming(harness):
    interrupt_after_first_step(harness, "")
    for path in harness.input_directory.iterdir():
        rewrite_with_same_size_and_mtime(path, "w10", "w40")
    harness.word_counts["w40"] = harness.word_counts.pop("w10")
    harness.assert_success(harness.start_run(BLOCK_BETWEEN_STEPS))


def test_workers_discard_the_map_output_of_a_run_whose_input_changed(harness):
    run = harness.start_run("on_reduce = lambda word: wait_at_barrier('reduce')")
    harness.wait_for_event("reduce")
    for path in harness.input_directory.iterdir():
        path.write_text(path.read_text().replace("w10", "w40"))
    harness.word_counts["w40"] = harness.word_counts.pop("w10")
    psutil.Process(harness.get_event_pids("coordinator")[0]).kill()
    harness.wait_for_event("coordinator", occurrence=2)
    harness.release_barrier("reduce")
    harness.assert_success(run)
    assert harness.count_map_attempts() == [2] * FILE_COUNT


def test_a_new_run_of_the_same_workers_loads_its_own_side_files(harness, tmp_path):
    (side_file := tmp_path / "multiplier.txt").write_text("1")
    hooks = (
        "MULTIPLIER = int(Path('multiplier.txt').read_text())\nget_multiplier = lambda: MULTIPLIER"
        + BLOCK_BETWEEN_STEPS
    )
    run = harness.start_run(hooks, files=[str(side_file)])
    coordinator = harness.wait_for_event("between")
    side_file.write_text("2")
    coordinator.kill()
    harness.release_barrier("between")
    harness.assert_success(run, {word: 2 * count for word, count in harness.word_counts.items()})
