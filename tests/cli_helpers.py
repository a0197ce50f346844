"""Helpers that run the `podfold` command in the current directory, and read its output."""

import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
COMMAND = [sys.executable, "-P", "-m", "podfold"]

WORD_COUNT = """
def mapper(offset, line):
    for word in line.split():
        yield word, 1

def reducer(word, counts):
    yield word, sum(counts)
"""


def write_file(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return name


def run_cli(*arguments, status=0):
    result = subprocess.run([*COMMAND, *arguments], capture_output=True, encoding="utf-8")
    assert result.returncode == status, result.stderr
    return result


def run_job_file(source, *flags, status=0):
    """Run `source` as a job from `in` to `out`, assert the exit `status`, and return standard error."""
    arguments = ["run", write_file("mine.py", source), "-i", "in", "-o", "out", "--workers", "2", *flags]
    return run_cli(*arguments, status=status).stderr


def strip_progress_lines(stderr):
    """Return `stderr` without the progress lines that a run of more than a few seconds prints first."""
    return re.sub(r"\A(?:(?:Planning|Running|Step \d+)\b.*\n)*", "", stderr)


def read_parts(directory="out"):
    return {path.name: path.read_text("utf-8") for path in sorted(Path(directory).glob("part-*"))}


def read_output_lines(directory="out"):
    return sorted(line for text in read_parts(directory).values() for line in text.splitlines())


def read_counters(directory="out"):
    return json.loads(Path(directory, "_SUCCESS").read_text())["counters"]
