"""`podfold.testing.run`."""

import importlib
import sys
import threading

import pyarrow as pa
import pytest

import podfold
from podfold import JobError, Step, Sum, task


def split_words(_, line):
    task.count("lines")
    return [(word, int(task.params.get("weight", 1))) for word in line.split()]


def test_job_file_receives_params_and_returns_counters(tmp_path):
    job = tmp_path / "job.py"
    job.write_text("from tests.test_testing import split_words as mapper, Sum\nreducer = Sum()")
    pairs = podfold.testing.run(job, ["b a", "b"], params={"weight": "2"})
    assert pairs == [("a", 2), ("b", 4)]
    assert pairs.counters == {"lines": 2}


def test_records_are_lines_pairs_or_rows():
    assert podfold.testing.run(Step(lambda *pair: [pair]), ["é", "b", ("k", 1)]) == [
        (0, "é"),
        (3, "b"),
        ("k", 1),
    ]
    batch_step = Step(
        batch_mapper=lambda batch: pa.table({"key": batch["user"], "value": batch["n"]}), reducer=Sum()
    )
    assert podfold.testing.run(batch_step, [{"user": "a", "n": 1}, {"user": "a", "n": 2}]) == [("a", 3)]


def test_generator_steps_read_results_job_input_and_paths(tmp_path):
    (tmp_path / "more.txt").write_text("a c")

    def steps():
        first = yield Step(split_words, Sum())
        weight = first.counters["lines"] + len(list(first.pairs()))
        second = yield Step(
            lambda *pair: [(word, weight) for word, _ in split_words(*pair)], inputs=[task.inputs, tmp_path]
        )
        yield Step(reducer=Sum(), inputs=[first, second])

    assert podfold.testing.run(steps, ["a b"]) == [("a", 7), ("b", 4), ("c", 3)]


def test_user_code_runs_unpickled_on_the_calling_thread():
    lock, threads = threading.Lock(), []

    def record_thread(key, value):
        with lock:
            threads.append(threading.current_thread())
        yield key, value

    def steps():
        threads.append(threading.current_thread())
        yield Step(record_thread)

    assert podfold.testing.run(steps, [("a", 1)]) == [("a", 1)]
    assert threads == [threading.current_thread()] * 2


def test_counters_cover_every_step_of_a_fused_stage():
    steps = [Step(split_words), Step(lambda _, count: split_words(None, "x " * count), Sum())]
    pairs = podfold.testing.run(steps, ["a b"])
    assert (pairs, pairs.counters) == ([("x", 2)], {"lines": 3})


def test_repeated_input_is_read_once_as_in_a_real_run():
    first = Step(split_words)
    assert podfold.testing.run([first, Step(reducer=Sum(), inputs=[first, first])], ["a"]) == [("a", 1)]


def test_generator_exception_propagates_unchanged():
    def steps():
        yield Step()
        raise KeyError("centroids")

    with pytest.raises(KeyError, match="centroids"):
        podfold.testing.run(steps, ["a"])


def test_generator_input_that_has_not_run_is_rejected_as_in_a_real_run():
    def steps():
        yield Step(inputs=Step())

    with pytest.raises(JobError, match="has not run yet"):
        podfold.testing.run(steps, ["a"])


def test_user_exception_propagates_with_a_note():
    with pytest.raises(ZeroDivisionError, match="on the record '0'"):
        podfold.testing.run(Step(lambda _, line: [(line, 1 / int(line))]), ["1", "0"])


def test_directory_jobs_have_their_own_sibling_modules_and_side_files(tmp_path):
    for name in "ab":
        (directory := tmp_path / name).mkdir()
        (directory / "sibling.py").write_text(f"NAME = {name!r}")
        (directory / "side.txt").write_text(name * 2)
        (directory / "job.py").write_text(
            "import pathlib, sibling\n"
            "def mapper(_, line): yield line, sibling.NAME + pathlib.Path('side.txt').read_text()"
        )
        assert podfold.testing.run(directory, "x\fy\r\n") == [("x\fy", name * 3)]


STATEFUL_JOB = f"""
{"lazy " if sys.version_info >= (3, 15) else ""}from stateful_helper import deduplicate
from podfold import Step
scale = 1
def multiply(key, values):
    yield from deduplicate(key, sum(values) * scale)
def steps():
    global scale
    for scale in (2, 10):
        yield Step(deduplicate, multiply)
"""

STATEFUL_HELPER = """
seen = []
def deduplicate(key, value):
    if key not in seen:
        seen.append(key)
        yield key, value
"""


def test_tasks_of_a_job_file_share_no_module_state(tmp_path):
    (tmp_path / "job.py").write_text(STATEFUL_JOB)
    (tmp_path / "stateful_helper.py").write_text(STATEFUL_HELPER)
    assert podfold.testing.run(tmp_path, [("a", 1), ("a", 5)]) == [("a", 20)]


def test_caller_can_inspect_what_isolated_tasks_recorded(tmp_path, monkeypatch):
    (tmp_path / "inspected_helper.py").write_text(STATEFUL_HELPER)
    monkeypatch.syspath_prepend(tmp_path)
    helper = importlib.import_module("inspected_helper")
    calls = []

    def record_call(key, value):
        calls.append(key)
        yield key, len(calls)

    steps = [Step(function) for function in (helper.deduplicate, record_call) * 2]
    assert podfold.testing.run(steps, [("a", 1)]) == [("a", 2)]
    assert calls == helper.seen == ["a", "a"]


REPEATED_JOB = """
from collections import Counter
from podfold import Step
scale, step_count = 1, 0
class CountWords:
    counts = Counter()
    def __call__(self, offset, word):
        self.counts[word] += scale * step_count
    def close(self):
        yield from self.counts.items()
def steps():
    global step_count
    step_count += 1
    yield Step(CountWords)
"""


def test_repeated_runs_of_a_module_keep_only_the_changes_of_the_caller(tmp_path, monkeypatch):
    (tmp_path / "repeated_job.py").write_text(REPEATED_JOB)
    monkeypatch.syspath_prepend(tmp_path)
    job = importlib.import_module("repeated_job")
    assert podfold.testing.run(job, ["a", "a"]) == [("a", 2)]
    assert podfold.testing.run(job, ["a", "a"]) == [("a", 2)]
    job.scale = 10
    assert podfold.testing.run(job, ["b"]) == [("b", 10)]


LAZILY_LOADING_JOB = """
source, words, is_loaded = iter("ab"), [], False
def mapper(offset, line):
    global is_loaded
    if not is_loaded:
        words.extend(source)
        is_loaded = True
    yield line, len(words)
"""


def test_a_run_with_an_irreversible_change_is_not_partially_reverted(tmp_path, monkeypatch):
    (tmp_path / "lazily_loading_job.py").write_text(LAZILY_LOADING_JOB)
    monkeypatch.syspath_prepend(tmp_path)
    job = importlib.import_module("lazily_loading_job")
    assert [podfold.testing.run(job, ["a"]) for _ in range(2)] == [[("a", 2)]] * 2
