"""The module state that tasks observe, tested through `podfold run` and `podfold.run`."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.cli_helpers import COMMAND, read_output_lines, run_cli, write_file
from tests.polling import wait_until

LAZY = "lazy " if sys.version_info >= (3, 15) else ""
TASK_COUNT = 4


@pytest.fixture(autouse=True)
def create_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(TASK_COUNT):
        write_file(f"in/{index}.txt", "a\n")


def run_job_file(source, *flags, status=0):
    """Run `source` in one slot, with one map task for each input file. Return its standard error."""
    write_file("app/job.py", source)
    arguments = ["-i", "in", "-o", "out", "--workers", "1", "--split-size", "2", *flags]
    return run_cli("run", "app", *arguments, status=status).stderr


def run_script(source):
    """Run `source` as a script that passes its own objects to `podfold.run`."""
    call = """
import podfold
job = steps if "steps" in globals() else podfold.Step(mapper)
podfold.run(job, "in", "out", workers=1, split_size=2)
"""
    subprocess.run([sys.executable, write_file("app/script.py", textwrap.dedent(source) + call)], check=True)


both_entry_points = pytest.mark.parametrize("run_job", [run_job_file, run_script])


def read_columns():
    return list(zip(*(line.split("\t") for line in read_output_lines()), strict=True))


def test_sampling_does_not_pollute_a_global():
    write_file("words.txt", "".join(f"{number:04}\n" for number in range(2000)))
    source = """
        from podfold import Count
        seen = set()
        def mapper(offset, line):
            if line not in seen:
                seen.add(line)
                yield line, 1
        reducer, total_order, partitions = Count(), True, 2
    """
    run_cli("run", write_file("job.py", source), "-i", "words.txt", "-o", "out", "--workers", "1")
    assert len(read_output_lines()) == 2000


@both_entry_points
def test_each_task_sees_the_initial_state_and_models_load_once(run_job):
    write_file("app/late.py", "calls = []")
    write_file(
        "app/helper.py",
        f"""
        import itertools
        def load(name):
            with open({str(Path("loads").absolute())!r}, "a") as log:
                print(name, file=log)
            return {{"a": [1]}}
        MODEL = load("top-level")
        ids = itertools.count(1)
        """,
    )
    run_job("""
        import collections, functools, helper

        @functools.cache
        def get_model():
            return helper.load("cached")

        class mapper:
            counts = collections.Counter()
            def __call__(self, offset, line):
                import late
                late.calls.append(line)
                self.counts[line] += get_model()[line][0] * len(late.calls) * next(helper.ids)
            def close(self):
                yield from self.counts.items()
    """)
    assert read_output_lines() == ["a\t1"] * TASK_COUNT
    loads = Path("loads").read_text().split()
    assert loads.count("cached") == 1
    assert loads.count("top-level") <= 3  # The script, the coordinator and the executor.


def test_an_installed_job_package_is_restored(monkeypatch):
    write_file("site-packages/installed_job/state.py", "calls = []")
    source = """
        from installed_job.state import calls
        def mapper(offset, line):
            calls.append(line)
            yield line, len(calls)
    """
    write_file("site-packages/installed_job/main.py", source)
    monkeypatch.setenv("PYTHONPATH", str(Path("site-packages").absolute()), prepend=":")
    manifest = """
        apiVersion: podfold.dev/v1
        kind: MapReduceJob
        metadata: {name: installed}
        spec: {code: {module: installed_job.main}, input: {paths: [in]}, output: {path: out}}
    """
    run_cli("run", write_file("job.yaml", manifest), "--workers", "1", "--split-size", "2")
    assert read_output_lines() == ["a\t1"] * TASK_COUNT


def test_a_consumed_generator_is_imported_again():
    run_job_file("""
        numbers = (number for number in range(9))
        def mapper(offset, line):
            yield line, next(numbers)
    """)
    assert read_output_lines() == ["a\t0"] * TASK_COUNT


@both_entry_points
@pytest.mark.parametrize("is_closure", [False, True])
def test_only_unseeded_generators_differ_between_tasks(run_job, is_closure):
    definitions = """
instance, generator, legacy = Random(), np.random.default_rng(), np.random.RandomState()
seeded, seeded_generator = Random(1), np.random.default_rng(1)
instance.random(), random(), rand()
def mapper(offset, line):
    unseeded_draws = random(), rand(), np.random.rand(), instance.random(), generator.random(), legacy.rand()
    yield from enumerate([*unseeded_draws, seeded.random(), seeded_generator.random()])
"""
    if is_closure:
        definitions = f"def steps():{textwrap.indent(definitions, '    ')}    yield Step(mapper)\n"
    imports = "from random import Random, random\nfrom numpy.random import rand\nfrom podfold import Step\n"
    run_job(f"import numpy as np\n{imports}{definitions}")
    indexes = [line.split("\t")[0] for line in set(read_output_lines())]
    assert [indexes.count(str(index)) for index in range(8)] == [TASK_COUNT] * 6 + [1, 1]


@pytest.mark.parametrize(("seed", "distinct_count"), [(7, 1), (None, TASK_COUNT)])
def test_global_generators_restart_from_a_seed_set_at_import(seed, distinct_count):
    run_job_file(f"""
        import random, numpy
        random.seed({seed}), numpy.random.seed({seed})
        random.random(), numpy.random.rand(2000)
        mapper = lambda offset, line: [(random.random(), numpy.random.rand())]
    """)
    assert [len(set(column)) for column in read_columns()] == [distinct_count] * 2


CHANGING_STEPS = """
    import pathlib, threading, time, settings
    from podfold import Step, task
    from settings import WEIGHTS

    round_number, history, lock = 0, [], None

    class Limits:
        maximum = 0

    def advance():
        global round_number, lock
        round_number += 1
        settings.scale *= 10
        settings.WEIGHTS.append(round_number)
        Limits.maximum -= 1
        lock = threading.Lock()

    def mapper(key, value):
        while round_number == 2 and pathlib.Path(task.params.get("barrier", "missing")).exists():
            pathlib.Path(task.params["barrier"] + ".reached").touch()
            time.sleep(0.02)
        yield key, f"{value} {round_number},{settings.scale},{sum(WEIGHTS)},{Limits.maximum}"

    def steps():
        for _ in range(2):
            advance()
            history.append((yield Step(mapper)))
"""
CHANGING_STEPS_OUTPUT = ["0\ta 1,10,1,-1 2,100,3,-2"] * TASK_COUNT


@both_entry_points
def test_tasks_see_what_steps_changed(run_job):
    write_file("app/settings.py", "scale = 1\nWEIGHTS = []")
    run_job(CHANGING_STEPS)
    assert read_output_lines() == CHANGING_STEPS_OUTPUT


@both_entry_points
def test_tasks_see_the_variables_and_params_that_steps_set(run_job):
    run_job("""
        import os
        from podfold import Step, task
        def mapper(key, text):
            yield 0, text + os.getenv("JOB_SUFFIX", "-") + task.params.get("suffix", "-")
        def steps():
            os.environ["JOB_SUFFIX"], task.params["suffix"] = "bc"
            yield Step(mapper)
            del os.environ["JOB_SUFFIX"], task.params["suffix"]
            yield Step(mapper)
    """)
    assert read_output_lines() == ["0\tabc--"] * TASK_COUNT


@both_entry_points
def test_tasks_see_a_library_attribute_that_steps_assigned(run_job):
    run_job("""
        import string
        from podfold import Step
        def configure():
            string.digits = "b"
        def mapper(offset, line):
            yield line, string.digits
        def steps():
            configure()
            yield Step(mapper)
    """)
    assert read_output_lines() == ["a\tb"] * TASK_COUNT


def test_tasks_see_what_steps_changed_after_a_replay():
    write_file("app/settings.py", "scale = 1\nWEIGHTS = []")
    write_file("app/job.py", CHANGING_STEPS)
    barrier = Path(write_file("barrier", "")).absolute()
    arguments = ["run", "app", "-i", "in", "-o", "out", "--workers", "1", "-p", f"barrier={barrier}"]
    with subprocess.Popen([*COMMAND, *arguments]) as process:
        wait_until(Path("barrier.reached").exists)
        process.terminate()
    barrier.unlink()
    run_cli(*arguments)
    assert read_output_lines() == CHANGING_STEPS_OUTPUT


@both_entry_points
def test_a_helper_sees_a_change_to_an_object_imported_from_it(run_job):
    write_file("app/helper.py", "SETTINGS = {'n': 0}\ndef emit(offset, line):\n    yield line, SETTINGS['n']")
    run_job("""
        from helper import SETTINGS, emit
        from podfold import Step
        SETTINGS["n"] += 1
        def steps():
            SETTINGS["n"] += 10
            yield Step(emit)
    """)
    assert read_output_lines() == ["a\t11"] * TASK_COUNT


@both_entry_points
def test_a_cache_that_reads_a_changed_global_is_filled_once_per_step(run_job):
    run_job(f"""
        import functools
        from podfold import Step
        suffix = "b"
        @functools.cache
        def get_suffix():
            with open({str(Path("loads").absolute())!r}, "a") as log:
                log.write(suffix)
            return suffix
        def mapper(key, text):
            yield key, text + get_suffix()
        def steps():
            global suffix
            for suffix in "bcb":
                yield Step(mapper)
    """)
    assert read_output_lines() == ["0\tabcb"] * TASK_COUNT
    assert Path("loads").read_text() == "bcb"


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
def test_a_process_pool_sees_what_steps_changed(start_method):
    write_file("one.txt", "a\n")
    source = f"""
        import multiprocessing
        from podfold import Step
        suffix = ""
        def add_suffix(text):
            return text + suffix
        def mapper(key, text):
            with multiprocessing.get_context({start_method!r}).Pool(1) as pool:
                yield key, pool.apply(add_suffix, [text])
        def steps():
            global suffix
            for suffix in "bc":
                yield Step(mapper)
    """
    run_cli("run", write_file("job.py", source), "-i", "one.txt", "-o", "out", "--workers", "1")
    assert read_output_lines() == ["0\tabc"]


def test_a_task_that_uses_an_unpicklable_change_fails_the_job():
    source = """
        import threading
        from podfold import Step
        lock = None
        def create_lock():
            globals()["lock"] = threading.Lock()
        def mapper(offset, line):
            yield line, bool(lock)
        def steps():
            create_lock()
            yield Step(mapper)
    """
    assert "`steps` changed `lock`" in run_job_file(source, "--max-bad-records", "9", status=1)


@both_entry_points
@pytest.mark.parametrize(
    "definition",
    [
        "from helpers import mapper",
        "from helpers import SUFFIX\nmapper = lambda offset, line: [(line + SUFFIX, 1)]",
        "import helpers\ndef steps(): yield Step(lambda *record: helpers.mapper(*record))",
        "import package.words\ndef steps(): yield Step(lambda _, line: [(line + package.words.SUFFIX, 1)])",
        "from helpers import steps",
        "import xml.sax.saxutils\nmapper = lambda _, line: [(xml.sax.saxutils.escape(line + '!'), 1)]",
    ],
)
def test_lazy_imports(run_job, definition):
    write_file("app/package/words.py", "SUFFIX = '!'")
    helpers = """
        from podfold import Step
        SUFFIX = "!"
        def mapper(offset, line):
            yield line + SUFFIX, 1
        steps = [Step(mapper)]
    """
    write_file("app/helpers.py", helpers)
    run_job(f"from podfold import Step\n{LAZY}{definition}\n")
    assert read_output_lines() == ["a!\t1"] * TASK_COUNT


@both_entry_points
def test_an_unused_import_of_a_missing_module_is_not_an_error(run_job):
    imports = "lazy import absent.child\nlazy from absent import name" if LAZY else "absent = name = None"
    step = "Step(lambda _, line: [(line, 1 if line else absent.child + name)])"
    run_job(f"from podfold import Step\n{imports}\nsteps = [{step}]\n")
    assert read_output_lines() == ["a\t1"] * TASK_COUNT
