"""The `StepRunner` protocol, which hides from a task whether its step runs Python code or shell commands."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from podfold.columnar.values import PairBatch
from podfold.engine.context import BadRecordTracker, TaskEnvironment
from podfold.engine.map_input import SplitReader
from podfold.engine.part_output import PartData
from podfold.engine.shuffle.blocks import KeyGroupBlock
from podfold.engine.shuffle.strategy import ShuffleStrategy, StepShuffle
from podfold.engine.streaming.runner import StreamingStepRunner
from podfold.engine.udf.mappers import apply_mappers
from podfold.job.step import Step
from podfold.job.streaming import StreamingStep
from podfold.schema.tasks import Task


class StepRunner(Protocol):
    """Runs the user code of one task. The methods return lazy iterables."""

    @property
    def shuffle(self) -> ShuffleStrategy:
        """The strategy that sorts, partitions and combines the output of `run_mappers`."""

    def run_mappers(self, reader: SplitReader) -> Iterable[PairBatch]:
        """Map the input of `reader` to the pairs to shuffle."""

    def run_map_only(self, reader: SplitReader) -> Iterable[PartData]:
        """Map the input of `reader` to the content of a part file, in a stage without a shuffle."""

    def run_reducer(self, blocks: Iterable[KeyGroupBlock]) -> Iterable[PartData]:
        """Reduce the sorted `blocks` of one partition to the content of a part file."""


class PythonStepRunner:
    """The `StepRunner` for Python functions and aggregates, including fused map-only steps."""

    def __init__(
        self, steps: Sequence[Step], environment: TaskEnvironment, bad_records: BadRecordTracker
    ) -> None:
        self._map_steps, self._post_reduce_steps = split_at_shuffle(steps)
        self._bad_records = bad_records
        self._progress = environment.progress
        stage = environment.stage
        self.shuffle = StepShuffle(self._map_steps[-1], stage.partition_count, stage.bounds, environment)

    def run_mappers(self, reader: SplitReader) -> Iterable[PairBatch]:
        return apply_mappers(self._map_steps, reader, self._bad_records, self._progress)

    def run_map_only(self, reader: SplitReader) -> Iterable[PartData]:
        return self.run_mappers(reader)

    def run_reducer(self, blocks: Iterable[KeyGroupBlock]) -> Iterable[PartData]:
        pair_batches = self.shuffle.reduce(blocks)
        return apply_mappers(self._post_reduce_steps, pair_batches, self._bad_records, self._progress)


def create_step_runner(
    steps: Sequence[Step], environment: TaskEnvironment, task: Task, bad_records: BadRecordTracker
) -> StepRunner:
    """Return the runner for `steps`, the fused steps of the stage that `task` belongs to."""
    if isinstance(steps[0], StreamingStep):  # A Streaming step is always the only step of its job.
        return StreamingStepRunner(steps[0], environment, task)
    return PythonStepRunner(steps, environment, bad_records)


def split_at_shuffle(steps: Sequence[Step]) -> tuple[Sequence[Step], Sequence[Step]]:
    """Split `steps` into those whose mappers run before the shuffle and those fused after the reducer."""
    end_index = next((index + 1 for index, step in enumerate(steps) if step.reducer is not None), len(steps))
    return steps[:end_index], steps[end_index:]
