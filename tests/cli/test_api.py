import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import podfold
from podfold import Step, Sum, task
from tests.cli_helpers import WORD_COUNT, write_file


@pytest.fixture(autouse=True)
def create_input_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file("in.txt", "a b a\nc a\n")


def capture_process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
    return Path.cwd(), list(sys.path), list(sys.meta_path), dict(os.environ), dict(task.params), handlers


async def test_run_works_inside_an_event_loop_and_preserves_process_state():
    increment = 10

    def emit_words(offset, line):
        task.count("lines")
        return [(word + task.params["n"], increment) for word in line.split()]

    initial_state = capture_process_state()
    result = podfold.run(
        Step(emit_words, Sum()), Path("in.txt"), "out", params={"n": 1}, partitions=2, workers=1
    )
    assert capture_process_state() == initial_state
    assert result.counters["lines"] == 2
    assert result.files == [f"{Path.cwd()}/out/part-0000{index}" for index in (0, 1)]
    assert {word: int(count) for word, count in result.pairs()} == {"a1": 30, "b1": 10, "c1": 10}


def test_unimportable_module_runs():
    spec = importlib.util.spec_from_file_location("unimportable", write_file("unlisted/job.py", WORD_COUNT))
    module = sys.modules["unimportable"] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        podfold.run(module, ["in.txt"], "out", output_format="jsonl", memory=2**26, workers=1)
    finally:
        del sys.modules["unimportable"]
    assert dict(podfold.read("out")) == {"a": 3, "b": 1, "c": 1}


def test_script_needs_no_main_guard_and_can_use_local_classes_and_modules():
    write_file("app/helper.py", "def split_words(line):\n    return line.split()")
    script = """
        import dataclasses, helper, podfold

        @dataclasses.dataclass
        class Location:
            offset: int

        def mapper(offset, line):
            return [(word, Location(offset)) for word in helper.split_words(line)]

        def reducer(word, locations):
            yield word, max(location.offset for location in locations if isinstance(location, Location))

        result = podfold.run([podfold.Step(mapper, reducer)], "in.txt", "out", output_format="jsonl")
        print(sorted(result.pairs()))
    """
    stdout = subprocess.check_output([sys.executable, write_file("app/script.py", script)], text=True)
    assert stdout == "[('a', 6), ('b', 0), ('c', 6)]\n"


def test_failure_raises_with_the_task_traceback():
    job = write_file("broken.py", "def mapper(offset, line):\n    yield line, 1 / 0")
    with pytest.raises(podfold.JobError, match=r'(?s)File "broken\.py", line 2.*ZeroDivisionError'):
        podfold.run(job, "in.txt", "out", workers=1)


def test_invalid_step_or_unknown_option_is_refused():
    with pytest.raises(podfold.RefusedError, match="Add parentheses"):
        podfold.run(Step(reducer=Sum), "in.txt", "out")
    with pytest.raises(TypeError, match="no option 'partition'"):
        podfold.run(Step(), "in.txt", "out", partition=2)


def test_import_is_lazy_and_exposes_the_testing_module():
    script = (
        "import podfold, sys; print({'pyarrow', 'cyclopts'} & set(sys.modules), podfold.testing.run.__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set() run\n"


@pytest.mark.parametrize("options", [{"params": {"": 1}}, {"env": {"A=B": 1}}])
def test_invalid_param_or_variable_name_is_refused(options):
    with pytest.raises(podfold.RefusedError, match="Invalid name"):
        podfold.run(Step(), "in.txt", "out", **options)
