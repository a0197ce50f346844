"""Runs `job.py` through the real `podfold run`, and checks its output and that it leaks no resources."""

import json
import random
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import psutil

from tests.cli_helpers import COMMAND
from tests.polling import wait_until
from tests.worker.worker_harness import has_exited

FILE_COUNT, LINES_PER_FILE = 6, 20
WORDS = [f"w{number}" for number in range(10, 40)]


class FaultHarness:
    """An input and an output directory under `directory`, and the runs that use them."""

    def __init__(self, directory):
        self.directory = directory
        self.input_directory = directory / "in"
        self.output_directory = directory / "out"
        self.event_directory = directory / "events"
        self.scratch_directory = directory / "tmp"
        for subdirectory in (self.input_directory, self.event_directory, self.scratch_directory):
            subdirectory.mkdir()
        rng = random.Random(0)
        self.word_counts = Counter()
        for file_index in range(FILE_COUNT):
            text = "".join(" ".join(rng.choices(WORDS, k=10)) + "\n" for _ in range(LINES_PER_FILE))
            (self.input_directory / f"{file_index}.txt").write_text(text)
            self.word_counts.update(text.split())
        self._split_bytes = len(text)
        self._runs = []
        self._descendants = set()

    def start_run(self, hooks="", *, workers=2, **spec_fields):
        """Start `job.py` with the source code `hooks` appended, and with `spec_fields` in its spec."""
        code = Path(__file__).with_name("job.py").read_text() + dedent(hooks)
        spec = {
            "code": {"inline": code},
            "input": {"paths": [str(self.input_directory)], "splitSize": self._split_bytes},
            "output": {"path": str(self.output_directory), "overwrite": spec_fields.pop("overwrite", False)},
            "params": {"events": str(self.event_directory)},
            "speculation": False,
        }
        manifest = self.directory / f"job-{len(self._runs)}.yaml"
        header = {"apiVersion": "podfold.dev/v1", "kind": "MapReduceJob", "metadata": {"name": "job"}}
        manifest.write_text(json.dumps(header | {"spec": spec | spec_fields}))
        command = ["env", f"TMPDIR={self.scratch_directory}", *COMMAND, "run", manifest]
        with manifest.with_suffix(".log").open("w") as log:
            run = psutil.Popen([*command, "--workers", str(workers)], stdin=subprocess.DEVNULL, stderr=log)
        run.log = manifest.with_suffix(".log")
        self._runs.append(run)
        return run

    def wait_until(self, predicate):
        """Poll `predicate`, and record the descendants of all runs for `assert_no_leaks`."""

        def poll_predicate():
            for run in self._runs:
                with suppress(psutil.NoSuchProcess):
                    self._descendants.update(run.children(recursive=True))
            return predicate()

        try:
            return wait_until(poll_predicate, interval_seconds=0.1)
        except AssertionError as error:
            error.add_note("\n".join(run.log.read_text() for run in self._runs))
            raise

    def get_event_pids(self, event):
        """Return the PIDs that recorded `event`, which may be a glob pattern, in chronological order."""
        return [int(path.name.split("-")[-1]) for path in sorted(self.event_directory.glob(f"{event}/*"))]

    def wait_for_event(self, event, occurrence=1):
        """Wait for the 1-based `occurrence` of `event`, and return the process that recorded it."""
        run = self._runs[-1]
        self.wait_until(lambda: len(self.get_event_pids(event)) >= occurrence or run.poll() is not None)
        assert run.returncode is None, run.log.read_text()
        return psutil.Process(self.get_event_pids(event)[occurrence - 1])

    def release_barrier(self, name):
        (self.event_directory / f"{name}.released").touch()

    def count_map_attempts(self):
        """Return the number of started map attempts for each input file."""
        return [len(self.get_event_pids(f"map-{file_index}")) for file_index in range(FILE_COUNT)]

    def wait_for_exit(self, run, expected_status):
        """Wait for `run` to exit with `expected_status`, and return its standard error."""
        self.wait_until(lambda: run.poll() is not None)
        assert run.returncode == expected_status, run.log.read_text()
        return run.log.read_text()

    def read_word_counts(self):
        pairs = [line.split("\t") for line in (self.output_directory / "part-00000").read_text().splitlines()]
        assert len(dict(pairs)) == len(pairs)
        return {word: int(count) for word, count in pairs}

    def read_attempts(self, state):
        """Return the attempts with `state` from the job's history."""
        history = json.loads((self.output_directory / "_logs/history.json").read_text())
        return [
            attempt for step in history["steps"] for attempt in step["attempts"] if attempt["state"] == state
        ]

    def assert_success(self, run, expected_counts=None):
        self.wait_for_exit(run, 0)
        assert self.read_word_counts() == (expected_counts or self.word_counts)
        counters = json.loads((self.output_directory / "_SUCCESS").read_text())["counters"]
        assert counters["lines"] == counters["podfold.input_records"] == FILE_COUNT * LINES_PER_FILE
        assert counters["words"] == counters["podfold.output_records"] == len(self.word_counts)
        assert {path.name for path in self.output_directory.iterdir()} == {"_SUCCESS", "_logs", "part-00000"}
        self.assert_no_leaks()

    def assert_failure(self, run, expected_text):
        assert expected_text in self.wait_for_exit(run, 1)
        assert {path.name for path in self.output_directory.iterdir()} == {"_logs"}
        self.assert_no_leaks()

    def assert_no_leaks(self):
        """Check that all processes of all runs exit, and that the scratch directory is empty."""
        pids = {process.pid for process in self._descendants} | set(self.get_event_pids("*"))
        self.wait_until(lambda: all(map(has_exited, pids)))
        assert list(self.scratch_directory.iterdir()) == []

    def close(self):
        for process in [*self._runs, *self._descendants]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for run in self._runs:
            run.wait()


def get_worker_process(executor):
    """Return the worker of `executor`, which is the parent of its fork server."""
    return executor.parent().parent()
