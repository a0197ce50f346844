"""All parts of a Parquet result have one schema, because other programs use that of the first part."""

import json

import pyarrow.parquet as pq
import pytest

import podfold
from podfold import Identity, JobError, Step


def map_to_partition(offset, record):
    yield record["part"], record["value"]


def run_job(tmp_path, step, *files):
    """Run `step` with one map task per list of records in `files`. Return the schemas and the rows."""
    (tmp_path / "in").mkdir()
    for index, records in enumerate(files):
        (tmp_path / f"in/{index}.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    result = podfold.run(step, tmp_path / "in", tmp_path / "out", output_format="parquet", split_size="1Ki")
    parts = sorted((tmp_path / "out").glob("part-*"))
    assert result.counters["podfold.output_bytes"] == sum(part.stat().st_size for part in parts)
    assert result.counters["podfold.input_records"] == sum(map(len, files))
    assert not (tmp_path / "out/_podfold").exists()
    return [pq.read_schema(part) for part in parts], pq.read_table(tmp_path / "out").to_pylist()


def test_empty_parts_get_the_merged_schema(tmp_path):
    step = Step(map_to_partition, Identity(), partitions=4, partitioner=lambda key, _: key)
    schemas, rows = run_job(tmp_path, step, [{"part": 2, "value": "x"}])
    assert schemas == [schemas[2]] * 4
    assert rows == [{"key": 2, "value": "x"}]


def test_a_field_of_a_later_part_is_added_to_all_parts(tmp_path):
    step = Step(lambda _, record: [(None, record)] if record else [])
    schemas, rows = run_job(tmp_path, step, [{}], [{"a": None}], [{"a": 1, "b": "x"}])
    assert [schema.names for schema in schemas] == [["a", "b"]] * 3
    assert rows == [{"a": None, "b": None}, {"a": 1, "b": "x"}]


def test_a_field_may_first_appear_after_a_row_group_is_written(tmp_path):
    def map_with_late_field(offset, record):
        for index in range(40):
            yield None, {"number": index, "bulk": "x" * 2**20} | ({"late": 1.5} if index == 39 else {})

    _, rows = run_job(tmp_path, Step(map_with_late_field), [{}])
    assert [(row["number"], row["late"]) for row in rows] == [*((n, None) for n in range(39)), (39, 1.5)]


def test_conflicting_types_across_parts_fail_the_job(tmp_path):
    step = Step(map_to_partition, Identity(), partitions=2, partitioner=lambda key, _: key)
    with pytest.raises(JobError, match="'value' would hold both int64 and string"):
        run_job(tmp_path, step, [{"part": 0, "value": 1}, {"part": 1, "value": "x"}])
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["_logs"]
