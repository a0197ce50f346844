"""The progress counter changes whenever any user function of a task finishes a call, and only then."""

import pyarrow as pa
import pytest

from podfold import Identity, Step
from podfold.engine.context import ProgressTracker, TaskEnvironment
from tests.engine.stage_harness import StageHarness

RECORD_COUNT = 6
readings = []
trackers = []


def record_progress(*_):
    first_reading, second_reading = (trackers[-1].read()[1] for _ in range(2))
    assert first_reading == second_reading
    readings.append(first_reading)


def emit_distinct_keys(offset, line):
    return [(offset, 1), (offset, 2)]


def emit_identical_pair(*_):
    yield "key", 1


def emit_many_then_record(offset, line):
    if offset == 0:
        yield from [("key", 1)] * 140_000  # More than one batch.
    record_progress()


def record_each_value(key, values):
    for _ in values:
        record_progress()


def split_into_batches(batch):
    return pa.concat_tables([pa.table({"key": [1], "value": [1]})] * RECORD_COUNT)


@pytest.mark.parametrize(
    ("steps", "partitions"),
    [
        ([Step(emit_many_then_record), Step(emit_identical_pair)], 0),
        ([Step(emit_identical_pair), Step(record_progress)], 0),
        ([Step(emit_identical_pair), Step(record_progress), Step(emit_identical_pair)], 0),
        ([Step(emit_distinct_keys, record_progress), Step(emit_identical_pair)], 1),
        ([Step(emit_identical_pair, record_each_value)], 1),
        ([Step(emit_distinct_keys, lambda *_: None, record_progress)], 1),
        ([Step(emit_identical_pair, Identity(), sort_values=record_progress)], 1),
        ([Step(emit_distinct_keys, Identity(), partition_by=record_progress)], 1),
        ([Step(batch_mapper=split_into_batches), Step(batch_mapper=record_progress)], 0),
    ],
)
def test_each_call_counts_as_progress(tmp_path, monkeypatch, steps, partitions):
    def create_environment(*arguments, **keywords):
        trackers.append(ProgressTracker())
        return TaskEnvironment(*arguments, **keywords, progress=trackers[-1])

    monkeypatch.setattr("tests.engine.stage_harness.TaskEnvironment", create_environment)
    readings.clear()
    StageHarness(tmp_path, steps, partitions).run("x\n" * RECORD_COUNT)
    assert len(readings) == len(set(readings)) == RECORD_COUNT
