"""The step runner and the shuffle strategy of a Streaming step."""

import itertools
from collections.abc import Iterable, Iterator
from operator import itemgetter

import pyarrow as pa
import pyarrow.compute as pc

from podfold.columnar import binary
from podfold.columnar.binary import IntegerArray
from podfold.columnar.key_encoding import encode_keys
from podfold.columnar.values import PairBatch
from podfold.common.errors import JobError
from podfold.engine.context import TaskEnvironment, TaskResources
from podfold.engine.map_input import SplitReader
from podfold.engine.part_output import PartData
from podfold.engine.shuffle.blocks import KeyGroupBlock
from podfold.engine.shuffle.sorter import Sorter
from podfold.engine.shuffle.strategy import ShuffleStrategy
from podfold.engine.streaming import fields
from podfold.engine.streaming.pipe import CommandRunner
from podfold.job.streaming import LineFormat, StreamingStep
from podfold.schema.formats import TEXT_FORMAT
from podfold.schema.tasks import MapTask, Task


class StreamingStepRunner:
    """The `StepRunner` that pipes lines through the mapper command and the reducer command."""

    def __init__(self, step: StreamingStep, environment: TaskEnvironment, task: Task) -> None:
        stage = environment.stage
        self._step = step
        self._writes_text = stage.output_target is not None and stage.output_target.format == TEXT_FORMAT
        settings = {
            **step.code.options,
            "mapreduce.job.reduces": str(stage.partition_count),
            "mapreduce.task.partition": str(task.index),
            "mapreduce.task.attempt.id": task.attempt,
            "mapreduce.task.ismap": str(isinstance(task, MapTask)).lower(),
        }
        self._command_runner = CommandRunner(settings, step.checks_exit_status, environment.progress)
        self.shuffle = StreamingShuffle(step, stage.partition_count, self._command_runner, environment)

    def run_mappers(self, reader: SplitReader) -> Iterator[PairBatch]:
        line_format = self._step.map_output_format
        return (fields.split_lines(lines, line_format) for lines in self._run_mapper_command(reader))

    def run_map_only(self, reader: SplitReader) -> Iterator[PartData]:
        line_format = self._step.map_output_format
        return (self._convert_to_output(lines, line_format) for lines in self._run_mapper_command(reader))

    def run_reducer(self, blocks: Iterable[KeyGroupBlock]) -> Iterator[PartData]:
        step = self._step
        line_blocks: Iterator[bytes] = map(self.shuffle.format_lines, self.shuffle.count_keys(blocks))
        first_lines = next(line_blocks, b"")
        line_blocks = itertools.chain([first_lines], line_blocks)
        if step.code.reducer is not None:
            line_blocks = self._command_runner.run("reducer", step.code.reducer, line_blocks)
        for lines in line_blocks:
            # As in Hadoop, a reducer without input runs, but its output is discarded.
            if first_lines:
                yield self._convert_to_output(lines, step.reduce_output_format)

    def _run_mapper_command(self, reader: SplitReader) -> Iterator[bytes]:
        # One process per file, because scripts identify their input by an environment variable.
        for url, file_blocks in itertools.groupby(reader.read_lines(), itemgetter(0)):
            line_blocks = map(itemgetter(1), file_blocks)
            yield from self._command_runner.run("mapper", self._step.code.mapper, line_blocks, url)

    def _convert_to_output(self, lines: bytes, line_format: LineFormat) -> PartData:
        """Return a command's output `lines` as lines for text output, and as str pairs for other formats."""
        if self._writes_text and line_format.separator == self._step.output_separator:
            return lines
        keys, values = fields.split_lines(lines, line_format)
        if self._writes_text:
            return fields.join_lines(keys, self._step.output_separator, values)
        try:
            return PairBatch(pc.cast(keys, pa.string()), pc.cast(values, pa.string()))
        except pa.ArrowInvalid:
            raise JobError(
                "A command wrote bytes that are not UTF-8, which only `text` output supports. "
                "Write UTF-8, or set --output-format (spec.output.format) to text."
            ) from None


class StreamingShuffle(ShuffleStrategy):
    """Hadoop's sort order and partitioning, for bytes keys and values split from a command's output."""

    def __init__(
        self, step: StreamingStep, partitions: int, command_runner: CommandRunner, resources: TaskResources
    ) -> None:
        super().__init__(partitions, resources)
        self._step = step
        self._command_runner = command_runner

    def encode_pairs(self, pair_batch: PairBatch) -> KeyGroupBlock:
        encoded_keys, keys = encode_keys(pair_batch.keys)
        if key_ranges := self._step.sort_ranges:
            sort_prefixes = fields.encode_sort_prefixes(keys, key_ranges, self._step.key_separator)
            encoded_keys = binary.join_columns(sort_prefixes, encoded_keys)
        return KeyGroupBlock(encoded_keys, keys, None, pair_batch.values)

    def partition_keys(self, encoded_keys: pa.Array, keys: pa.Array | None) -> IntegerArray:
        step = self._step
        return fields.compute_hadoop_partitions(
            keys, step.partition_ranges, step.key_separator, self.partitions
        )

    def spill_sorter(self, sorter: Sorter) -> Iterable[tuple[int, KeyGroupBlock]]:
        step = self._step
        if step.code.combiner is None or not sorter.estimated_bytes:
            return self.drain_sorter(sorter)
        # The combiner echoes its input keys. They have all key fields if the mapper's output uses the same
        # separator, and otherwise end at the first separator.
        separator, line_format = step.reduce_input_separator, step.map_output_format
        if line_format.separator != separator:
            line_format = LineFormat(separator, 1)
        line_blocks = (self.format_lines(block) for _, block in sorter.drain(self.resources.block_bytes))
        combined_sorter = Sorter()
        for lines in self._command_runner.run("combiner", step.code.combiner, line_blocks):
            combined_sorter.add_block(self.encode_pairs(fields.split_lines(lines, line_format)))
        return self.drain_sorter(combined_sorter)

    def format_lines(self, block: KeyGroupBlock) -> bytes:
        """Return the pairs of `block` as input lines for the combiner or the reducer."""
        return fields.join_lines(block.repeat_keys(), self._step.reduce_input_separator, block.values)
