"""The map task and the reduce task."""

from collections.abc import Sequence

from podfold.engine.context import BadRecordTracker, MapOutput, Segment, TaskEnvironment
from podfold.engine.map_input import SplitReader, sample_bounds
from podfold.engine.part_output import PartFileResult, write_part
from podfold.engine.shuffle.strategy import read_reduce_input, write_map_output
from podfold.engine.step_runner import create_step_runner, split_at_shuffle
from podfold.job import context
from podfold.job.serialization import deserialize_steps
from podfold.schema import counters
from podfold.schema.tasks import MapTask, ReduceTask, TaskSuccess


def run_map(environment: TaskEnvironment, task: MapTask) -> tuple[TaskSuccess, MapOutput | None]:
    """Run `task`, and return its result and its map output.

    The map output is None in a sampling stage, and in a map-only stage, which writes a part file.
    """
    _reset_task_context()
    stage = environment.stage
    steps = deserialize_steps(stage.program)
    if stage.output_target is None:
        map_steps, _ = split_at_shuffle(steps)
        return TaskSuccess({}, bounds=sample_bounds(environment, map_steps, task.split)), None

    bad_records = BadRecordTracker(environment.spec.input.max_bad_records, environment.scratch_directory)
    reader = SplitReader(environment, task.split, bad_records, steps[0])
    runner = create_step_runner(steps, environment, task, bad_records)
    part_result, map_output, checksum = PartFileResult(), None, 0
    if stage.partition_count:
        map_output, checksum = write_map_output(runner.run_mappers(reader), runner.shuffle)
    else:
        part_result = write_part(environment, stage.output_target, task, runner.run_map_only(reader))
    result = TaskSuccess(
        _collect_counters(environment, bad_records),
        checksum,
        file=part_result.file,
        writer_state=part_result.writer_state,
        bad_records=tuple(bad_records.descriptions),
        input_records=reader.record_count,
        input_bytes=task.split.size,
        hottest_keys=runner.shuffle.hot_keys.get_hottest_keys(),
    )
    return result, map_output


def run_reduce(environment: TaskEnvironment, task: ReduceTask, segments: Sequence[Segment]) -> TaskSuccess:
    """Merge `segments`, reduce them, and write the part file of `task`."""
    _reset_task_context()
    stage = environment.stage
    assert stage.output_target is not None, "A sampling stage has no reduce tasks."

    bad_records = BadRecordTracker(environment.spec.input.max_bad_records, environment.scratch_directory)
    runner = create_step_runner(deserialize_steps(stage.program), environment, task, bad_records)
    output = runner.run_reducer(read_reduce_input(segments, runner.shuffle))
    part_result = write_part(environment, stage.output_target, task, output)
    return TaskSuccess(
        _collect_counters(environment, bad_records),
        file=part_result.file,
        writer_state=part_result.writer_state,
        bad_records=tuple(bad_records.descriptions),
        input_records=environment.counters[counters.SHUFFLE_RECORDS],
        input_bytes=environment.counters[counters.SHUFFLE_BYTES],
        hottest_keys=runner.shuffle.hot_keys.get_hottest_keys(),
    )


def _reset_task_context() -> None:
    context.task.counters = {}
    context.task.input_path = None


def _collect_counters(environment: TaskEnvironment, bad_records: BadRecordTracker) -> counters.Counters:
    """Return the user's counters and the built-in counters. Raise JobError if the former exceed a limit."""
    counters.check_counter_limits(context.task.counters)
    bad_record_counters = {counters.BAD_RECORDS: bad_records.count} if bad_records.count else {}
    return {**context.task.counters, **environment.counters, **bad_record_counters}
