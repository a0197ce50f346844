"""The format registry: adding a format, and the modules that the coordinator loads."""

import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import podfold
from podfold.columnar.values import PairBatch
from podfold.formats.base import WriteOptions
from podfold.formats.registry import open_writer, read_part, read_split
from podfold.formats.split_planning import plan_splits
from podfold.schema.formats import INPUT_FORMATS, INTERMEDIATE_FORMAT, OUTPUT_FORMATS
from podfold.schema.spec import InputSpec
from podfold.storage.registry import StoreRegistry
from tests.cli_helpers import REPOSITORY

FIXED_WIDTH_READER = """
import numpy as np

from podfold.formats.records import ValueRecords

RECORD_BYTES = 4


def read_fixed_width(context):
    file_split = context.file_split
    start = -(-file_split.start // RECORD_BYTES) * RECORD_BYTES
    if offsets := range(start, file_split.end, RECORD_BYTES):
        values = [context.read(file_split.file, offset, offset + RECORD_BYTES).decode() for offset in offsets]
        yield ValueRecords(file_split.file.url, np.array(offsets), len(offsets) * RECORD_BYTES, values)
"""

FIXED_WIDTH_ENTRY = """
INPUT_FORMATS["fixed"] = InputFormat(
    reader="podfold.formats.fixed_width:read_fixed_width", extensions=("fw",), is_splittable=True
)
"""

PRINT_CRDS = "from scripts.generate import render_crd_template; print(render_crd_template())"

PLAN_AND_VALIDATE = """
import sys

import podfold.coordinator.main
from podfold.formats.registry import validate_parts
from podfold.formats.split_planning import build_sample_split, plan_splits
from podfold.schema.files import FileInfo
from podfold.schema.spec import InputSpec

files = [FileInfo(f"/in/a.{extension}", 2**30, "") for extension in ("txt", "jsonl", "csv", "parquet")]
build_sample_split(plan_splits(files, InputSpec(["/in"]), 2), 10)
validate_parts("parquet", [b"schema"])
print(sorted({"pyarrow", "numpy"} & set(sys.modules)))
"""


@pytest.fixture(scope="module")
def run_extended_python(tmp_path_factory):
    """Return a function that runs Python on a copy of podfold with one more input format."""
    root = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(Path(podfold.__file__).parent, root / "podfold")
    (package / "formats/fixed_width.py").write_text(FIXED_WIDTH_READER)
    with (package / "schema/formats.py").open("a") as registry_file:
        registry_file.write(FIXED_WIDTH_ENTRY)

    def run_python(*arguments):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(root), str(REPOSITORY)])}
        return subprocess.check_output([sys.executable, *arguments], cwd=root, env=environment, text=True)

    return run_python


def test_a_registered_format_is_in_the_crd(run_extended_python):
    crds = " ".join(run_extended_python("-c", PRINT_CRDS).split())
    assert "enum: - csv - file - fixed - jsonl - parquet - text" in crds


@pytest.mark.parametrize(("file_name", "flags"), [("a.fw", []), ("a.txt", ["--input-format", "fixed"])])
def test_a_registered_format_is_selected_split_and_read(run_extended_python, tmp_path, file_name, flags):
    (tmp_path / file_name).write_text("aaaabbbbcccc")
    (tmp_path / "job.py").write_text("def mapper(offset, record):\n    yield offset, record\n")
    paths = [tmp_path / "job.py", "--input", tmp_path / file_name, "--output", tmp_path / "out"]
    run_extended_python("-m", "podfold", "run", *paths, "--split-size", "6", *flags)
    parts = sorted((tmp_path / "out").glob("part-*"))
    assert [part.read_text() for part in parts] == ["0\taaaa\n4\tbbbb\n", "8\tcccc\n"]


def test_every_registered_implementation_can_be_imported():
    references = [
        *(name for entry in INPUT_FORMATS.values() for name in (entry.reader, entry.batch_reader)),
        *(
            name
            for entry in OUTPUT_FORMATS.values()
            for name in (entry.writer, entry.part_reader, entry.validator)
        ),
    ]
    assert all(callable(pkgutil.resolve_name(reference)) for reference in references if reference)


def test_the_coordinator_plans_and_validates_without_pyarrow_or_numpy():
    assert subprocess.check_output([sys.executable, "-c", PLAN_AND_VALIDATE], text=True) == "[]\n"


@pytest.mark.parametrize("compress", [False, True])
def test_the_intermediate_format_round_trips_through_the_registry(tmp_path, compress):
    stores, keys, values = StoreRegistry(), ["a", "b"], [(1, 2), (3, 4)]
    store = stores.get_store(str(tmp_path))
    pending_writer = store.begin_write(str(tmp_path / "part-00000.pairs"), str(tmp_path / "_podfold"))
    writer = open_writer(pending_writer, INTERMEDIATE_FORMAT, WriteOptions(compress_intermediate=compress))
    writer.write_batch(PairBatch(keys, values))
    writer.close()
    file = store.complete(pending_writer.finish())

    spec = InputSpec([file.url])
    (split,) = plan_splits([file], spec, 1, format=INTERMEDIATE_FORMAT)
    (records,) = read_split(stores, split.file_splits, spec)
    assert (records.keys(), records.values(), records.size) == (keys, values, file.size)
    assert list(read_part(stores, split.file_splits[0])) == list(zip(keys, values, strict=True))
