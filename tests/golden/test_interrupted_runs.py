"""The `_podfold/` directories that interrupted runs of 0.1.0 left."""

import importlib.util
import json
import os
import sys
from collections import Counter
from pathlib import Path

import msgspec
import pytest

import podfold
from podfold.coordinator.output.directory import OutputDirectory
from podfold.coordinator.output.snapshot import take_snapshot
from podfold.formats.intermediate import read_pairs
from podfold.schema.journal import LeaseHolder
from podfold.storage.local import LocalStore
from tests.cli_helpers import WORD_COUNT, run_cli, write_file
from tests.golden.files import GOLDEN_DIRECTORY, JOBS_DIRECTORY, assert_contains, load_json
from tests.golden.jobs.typed_pairs import PARTS


@pytest.fixture(autouse=True)
def restore_runs(tmp_path, monkeypatch):
    """Copy the runs to the working directory, with the paths and modification times in their journals."""
    monkeypatch.chdir(tmp_path)
    for name in ("decided", "failed", "input.txt"):
        (GOLDEN_DIRECTORY / name).copy_into(tmp_path)
    for path in tmp_path.glob("*/_podfold/journal/*/*.json"):
        path.write_bytes(path.read_bytes().replace(b"/tmp/podfold-golden", os.fsencode(tmp_path)))
    for name, nanoseconds in load_json("modification_times.json").items():
        os.utime(name, ns=(nanoseconds, nanoseconds))


def read_journal(name):
    return take_snapshot(OutputDirectory(LocalStore(), str(Path(name).absolute()))).journal


def test_every_journal_entry_is_decoded_without_loss():
    entry_types = set()
    for name in ("decided", "failed"):
        pages = sorted(Path(name).glob("_podfold/journal/*/*.json"))
        expected = [entry for page in pages for entry in json.loads(page.read_bytes())["entries"]]
        assert_contains(msgspec.to_builtins(read_journal(name).entries), expected)
        entry_types.update(entry["type"] for entry in expected)
    assert entry_types == {"begun", "planned", "winner", "revocation", "decided", "finished", "failure"}


@pytest.mark.parametrize("directory", ["claims", "renewals"])
def test_lease_is_decoded_without_loss(directory):
    [path] = Path("decided/_podfold", directory).iterdir()
    document = json.loads(path.read_bytes())
    assert_contains(msgspec.to_builtins(msgspec.convert(document, LeaseHolder)), document)
    assert path.name == f"1-1-{read_journal('decided').run_id}"


def test_intermediate_pairs_keep_their_types_and_values(monkeypatch):
    # The pickles refer to the job's classes by this module name.
    module_spec = importlib.util.spec_from_file_location("podfold_job", JOBS_DIRECTORY / "typed_pairs.py")
    job_module = importlib.util.module_from_spec(module_spec)
    monkeypatch.setitem(sys.modules, "podfold_job", job_module)
    module_spec.loader.exec_module(job_module)
    parts = [list(read_pairs(LocalStore(), file)) for file in read_journal("decided").stages[0].files]
    # Unlike ==, repr distinguishes 1 from 1.0 and True, compares NaN, and shows dtypes and time zones.
    assert list(map(repr, parts)) == list(map(repr, job_module.PARTS))


def test_next_run_publishes_decided_commit():
    run_id = read_journal("decided").run_id
    job_file = write_file("job.py", WORD_COUNT)
    # The published result then occupies the directory, so the new job is refused.
    result = run_cli("run", job_file, "-i", "input.txt", "-o", "decided", status=2)
    assert "--overwrite" in result.stderr
    assert json.loads(Path("decided/_SUCCESS").read_bytes())["run"] == run_id
    expected = Counter(type(key).__name__ for part in PARTS for key, _ in part)
    assert list(podfold.read("decided")) == sorted(expected.items())


def test_next_run_cleans_up_failed_run():
    result = podfold.run(write_file("job.py", WORD_COUNT), "input.txt", "failed")
    assert dict(result.pairs())["cat"] == "3"
    assert not Path("failed/_podfold").exists()
