"""Runs a job in the calling process with the real planner and engine, so pytest and `breakpoint()` work."""

import io
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import chdir, nullcontext
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa

from podfold.columnar.values import PairBatch, convert_to_array, iterate_pairs
from podfold.common.errors import RetryableError
from podfold.common.limits import MIB
from podfold.coordinator.planning.steps import StepGroup, StepOutput, StepPlanner, fuse_steps
from podfold.engine.context import BadRecordTracker, TaskResources
from podfold.engine.shuffle.strategy import StepShuffle, read_reduce_input, write_map_output
from podfold.engine.udf.mappers import MapInput, apply_mappers
from podfold.formats.base import BadRecord, ReadOptions, Records
from podfold.formats.registry import read_split
from podfold.formats.split_planning import plan_splits
from podfold.job.context import JobInputs, task
from podfold.job.loading import Program, import_job_in_process, resolve_program
from podfold.job.module_state.in_process import InProcessIsolation
from podfold.job.step import Pair, Step
from podfold.schema.counters import Counters, check_counter_limits, sum_counters
from podfold.schema.spec import InputSpec
from podfold.storage.listing import find_files
from podfold.storage.registry import StoreRegistry

_TASK_MEMORY_BYTES = 512 * MIB

type _InMemoryOutput = StepOutput[list[PairBatch]]


class Pairs(list[Pair]):
    """A job's output pairs in partition order, and its `counters`."""

    counters: Counters


def run(job: object, records: Iterable[Any], *, params: Mapping[str, object] | None = None) -> Pairs:
    """Run `job` (a path, a module, a Step, or `steps`) on `records`, and return its output pairs.

    A record is a line of text, a `(key, value)` tuple, or any other value, such as the dict of a CSV row.
    The values of `params` are converted to strings and become `task.params`.
    An exception in the job's code propagates unchanged, with a note that identifies the record.
    """
    previous_params = task.params
    task.params = {name: str(value) for name, value in (params or {}).items()}
    isolation = InProcessIsolation()
    stage_runner = _InProcessStageRunner(_InMemoryRecords(records), isolation)
    try:
        with (
            isolation,
            import_job_in_process(Path(job))
            if isinstance(job, str | PathLike)
            else nullcontext(job) as loaded_job,
        ):
            return _run_program(resolve_program(loaded_job), stage_runner, isolation)
    except RetryableError as error:
        if (cause := error.__cause__) is None:
            raise
        cause.add_note(str(error).partition("\n")[0].removesuffix(":"))
    finally:
        task.params = previous_params
    raise cause


def _run_program(
    program: Program, stage_runner: _InProcessStageRunner, isolation: InProcessIsolation
) -> Pairs:
    if not isinstance(program, list):
        isolation.take_snapshot([program])
    planner = StepPlanner[list[PairBatch]](program, partial(fuse_steps, skips_records=False))
    stage_counters = []
    while group := planner.plan_next_group():
        output = stage_runner.run_stage(group, planner.resolve_inputs(group))
        planner.record_output(group, output)
        stage_counters.append(output.counters)
    pairs = Pairs(planner.last_output.read_pairs())
    pairs.counters = sum_counters(stage_counters)
    check_counter_limits(pairs.counters)
    return pairs


class _InMemoryRecords(Records):
    """The `records` argument of `run`. A line's key is its byte offset, as in a text file."""

    url = "the given records"
    size = 0

    def __init__(self, records: Iterable[Any]) -> None:
        self._pairs: list[Pair] = []
        offset = 0
        for item in io.StringIO(records) if isinstance(records, str) else records:
            record = item.removesuffix("\n").removesuffix("\r") if isinstance(item, str) else item
            self._pairs.append(record if isinstance(record, tuple) and len(record) == 2 else (offset, record))
            offset += len(record.encode()) + 1 if isinstance(record, str) else 1

    def __len__(self) -> int:
        return len(self._pairs)

    def keys(self) -> Sequence[Any]:
        return [key for key, _ in self._pairs]

    def values(self) -> list[Any]:
        return [value for _, value in self._pairs]

    def to_batch(self) -> pa.RecordBatch:
        rows = [value if isinstance(value, dict) else {"line": value} for value in self.values()]
        return pa.RecordBatch.from_struct_array(pa.array(rows))

    def describe_location(self, key: Any) -> str:
        return f"key {key!r}"


class _InProcessStageRunner:
    """Runs stages on the calling thread without pickling their steps. `records` is the job's input."""

    def __init__(self, records: Records, isolation: InProcessIsolation) -> None:
        self._records = records
        self._isolation = isolation
        self._initial_directory = Path.cwd()

    def run_stage(
        self, group: StepGroup, sources: Sequence[JobInputs | str | _InMemoryOutput]
    ) -> _InMemoryOutput:
        """Run the steps of `group` on `sources`, resetting module state between the steps."""
        options = ReadOptions(use_batches=group.steps[0].batch_mapper is not None)
        inputs: Iterable[MapInput] = itertools.chain.from_iterable(
            self._read_source(source, options) for source in sources
        )
        step_counters = []
        for step in group.steps:
            task.counters = {}
            inputs = pair_batches = self._run_step(step, inputs)
            step_counters.append(task.counters)
        task.counters = {}
        return StepOutput(pair_batches, sum_counters(step_counters), partial(iterate_pairs, pair_batches))

    def _run_step(self, step: Step, inputs: Iterable[MapInput]) -> list[PairBatch]:
        self._isolation.take_snapshot(vars(step).values())
        with tempfile.TemporaryDirectory(prefix="podfold-") as scratch_directory:
            resources = TaskResources(Path(scratch_directory), _TASK_MEMORY_BYTES)
            pair_batches = apply_mappers([step], inputs, BadRecordTracker(), resources.progress)
            if step.reducer is not None:
                pair_batches = self._shuffle_and_reduce(step, pair_batches, resources)
            output = [PairBatch(*map(convert_to_array, pair_batch)) for pair_batch in pair_batches]
        self._isolation.end_task()
        return output

    def _shuffle_and_reduce(
        self, step: Step, pair_batches: Iterable[PairBatch], resources: TaskResources
    ) -> Iterator[PairBatch]:
        # Without bounds, `total_order` sends all keys to the first partition, which keeps them sorted.
        shuffle = StepShuffle(step, step.partitions or 1, (), resources)
        map_output, _ = write_map_output(pair_batches, shuffle)
        self._isolation.end_task()
        for partition in range(shuffle.partitions):
            yield from shuffle.reduce(read_reduce_input([map_output.get_segment(partition)], shuffle))

    def _read_source(
        self, source: JobInputs | str | _InMemoryOutput, options: ReadOptions
    ) -> Iterable[MapInput]:
        if isinstance(source, StepOutput):
            return source.data
        return self._read_path(source, options) if isinstance(source, str) else [self._records]

    def _read_path(self, path: str, options: ReadOptions) -> Iterator[Records]:
        stores, input_spec = StoreRegistry(), InputSpec([path])
        with chdir(self._initial_directory):
            files = find_files(stores, input_spec.paths)
        for split in plan_splits(files, input_spec, 1):
            for records in read_split(stores, split.file_splits, input_spec, options):
                if isinstance(records, BadRecord):
                    BadRecordTracker().skip_unreadable_record(records)
                else:
                    yield records
