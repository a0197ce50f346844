"""The programming model, tested through `podfold run`."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from tests.cli_helpers import (
    WORD_COUNT,
    read_counters,
    read_output_lines,
    read_parts,
    run_cli,
    run_job_file,
    write_file,
)
from tests.job.wheels import write_wheel

TEXT = "".join(f"w{n % 7} w{n % 31} é{n % 3}\n" for n in range(200))
COUNTS = Counter(TEXT.split())


def format_lines(pairs):
    return sorted(f"{key}\t{value}" for key, value in pairs)


@pytest.fixture(autouse=True)
def create_input_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file("in/a.txt", TEXT)


def test_builtin_hash_is_consistent_across_processes():
    job = WORD_COUNT + "def partitioner(key, partitions):\n    return hash(key) % partitions\n"
    summary = run_job_file(job, "--partitions", "5", "--split-size", "200")
    assert read_output_lines() == format_lines(COUNTS.items())
    assert len(read_parts()) == 5
    assert "200 records" in summary
    assert run_cli("cat", "out").stdout == "".join(read_parts().values())


def test_step_reads_earlier_steps_the_job_input_and_other_paths():
    write_file("extra/b.txt", "w0\n")
    job = """
        from podfold import Count, Step, Sum, task

        def emit_words(offset, line):
            return [(word, 1) for word in line.split()]

        counts = Step(emit_words, Sum())
        size = Step(lambda offset, line: [("lines", 1)], Count(), inputs=task.inputs)
        extra = Step(emit_words, inputs=task.params["extra"])
        steps = [counts, size, extra, Step(reducer=Sum(), inputs=[counts, size, extra])]
    """
    run_job_file(job, "-p", "extra=extra/b.txt")
    assert read_output_lines() == format_lines((COUNTS + Counter(lines=200, w0=1)).items())


def test_steps_generator_reads_counters_and_pairs():
    job = """
        from podfold import Step, Sum, task

        def emit_words(offset, line):
            for word in line.split():
                task.count("words")
                yield word, 1

        def steps():
            counts = yield Step(emit_words, Sum())
            mean = counts.counters["words"] / len(dict(counts.pairs()))
            yield Step(lambda word, count: [(word, count)] if count > mean else None, inputs=counts)
    """
    run_job_file(job, "--output-format", "jsonl", "--compression", "gzip")
    rows = [json.loads(line) for line in run_cli("cat", "out").stdout.splitlines()]
    mean = COUNTS.total() / len(COUNTS)
    assert {row["key"]: row["value"] for row in rows} == {
        word: count for word, count in COUNTS.items() if count > mean
    }
    assert read_counters()["words"] == COUNTS.total()


@pytest.mark.parametrize("is_zipped", [False, True])
def test_multi_file_job_with_mapper_class_side_files_and_variables(is_zipped):
    write_file("big/lib/names.py", "import os\nPREFIX = os.environ['PREFIX']")
    write_file("stop.txt", "w0 w1")
    source = """
        from collections import Counter
        from lib.names import PREFIX
        from podfold import Sum

        class mapper:
            def __init__(self):
                self.stop, self.counts = open("words").read().split(), Counter()
            def __call__(self, offset, line):
                print("not data")
                self.counts.update(PREFIX + word for word in line.split() if word not in self.stop)
            def close(self):
                yield from self.counts.items()

        reducer = Sum()
    """
    write_file("big/job.py", source)
    job = shutil.make_archive("big", "zip", ".", "big") if is_zipped else "big"
    flags = ["--file", "stop.txt#words", "--env", "PREFIX=x", "--split-size", "1Ki", "--quiet"]
    result = run_cli("run", job, "-i", "in", "-o", "big/out", *flags)
    assert read_output_lines("big/out") == format_lines(
        (f"x{word}", count) for word, count in COUNTS.items() if word not in ("w0", "w1")
    )
    assert (result.stdout, result.stderr) == ("", "")


def test_job_named_like_a_standard_module_installs_its_requirement(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    source = "import alpha, random\ndef mapper(offset, line):\n    yield alpha.VERSION, random.randrange(1)"
    wheel = write_wheel(tmp_path, "alpha").name
    run_cli("run", write_file("random.py", source), "-i", "in", "-o", "out", "--requirement", wheel)
    assert set(read_output_lines()) == {"1.0\t0"}


def test_manifest_runs_with_a_config_map_in_the_same_file():
    code = {"kind": "ConfigMap", "metadata": {"name": "code"}, "data": {"count.py": WORD_COUNT}}
    spec = {
        "code": {"configMap": {"name": "code"}},
        "input": {"paths": ["in"]},
        "output": {"path": "s3://b/o"},
    }
    write_file("job.yaml", f"{json.dumps(code)}\n---\n{json.dumps({'kind': 'MapReduceJob', 'spec': spec})}")
    run_cli("run", "job.yaml", "-o", "out", "--output-format", "parquet")
    rows = [json.loads(line) for line in run_cli("cat", "out").stdout.splitlines()]
    assert {row["key"]: row["value"] for row in rows} == COUNTS


def test_streaming_script_needs_neither_a_flag_nor_an_executable_bit():
    write_file("split.sh", "#!/bin/sh\ntr ' ' '\\n'\n")
    reducer = "cut -f1 | uniq -c | awk '{print $2 \"\\t\" $1}'"
    flags = ["--mapper", "split.sh", "--reducer", reducer, "-Dmapreduce.job.reduces=2"]
    run_cli("run", *flags, "-i", "in", "-o", "out")
    assert read_output_lines() == format_lines(COUNTS.items())
    assert len(read_parts()) == 2


def test_overwrite_replaces_all_parts_only_on_commit():
    run_job_file(WORD_COUNT, "--partitions", "4")
    write_file("out/notes.txt", "unrelated")
    previous_parts = read_parts()

    run_job_file(WORD_COUNT, "--overwrite", "-i", "out/part-00000", status=2)
    run_job_file(WORD_COUNT.replace("sum(counts)", "1 / 0"), "--overwrite", "--max-attempts", "1", status=1)
    assert read_parts() == previous_parts
    assert Path("out/_SUCCESS").exists()

    run_job_file(WORD_COUNT, "--overwrite", "--partitions", "2")
    assert list(read_parts()) == ["part-00000", "part-00001"]
    assert read_output_lines() == format_lines(COUNTS.items())
    assert Path("out/notes.txt").read_text() == "unrelated"


def test_cat_refuses_a_directory_without_a_success_marker():
    assert "_SUCCESS" in run_cli("cat", "in", status=2).stderr
