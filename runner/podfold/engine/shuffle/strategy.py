"""The shuffle strategy of a step, and the writing and reading of map output with it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from podfold.columnar.binary import IntegerArray
from podfold.columnar.key_encoding import encode_keys
from podfold.columnar.values import PairBatch, convert_to_array, narrow_integers
from podfold.engine.aggregates.aggregator import AggregateKernel, Aggregator
from podfold.engine.aggregates.registry import create_aggregator
from podfold.engine.context import MapOutput, Segment, TaskResources
from podfold.engine.shuffle.blocks import GroupReader, KeyGroupBlock
from podfold.engine.shuffle.combiner import Combiner
from podfold.engine.shuffle.combiner_check import CombinerCheck
from podfold.engine.shuffle.merge import merge_segments
from podfold.engine.shuffle.partitioning import compute_partitions
from podfold.engine.shuffle.run_file import read_run_headers, write_runs
from podfold.engine.shuffle.secondary_sort import encode_value_order, group_by_key, strip_value_order
from podfold.engine.shuffle.sorter import Bounds, HotKeyTracker, Sorter
from podfold.engine.udf.calls import CallBatch, UserFunction, describe_key
from podfold.engine.udf.collector import collect_pairs, validate_batch_keys
from podfold.job.aggregates import Aggregate
from podfold.job.step import Function, Step
from podfold.schema import counters


class ShuffleStrategy(ABC):
    """How a step encodes, partitions, sorts and combines its map output."""

    kernel: AggregateKernel | None = None
    bounds: Bounds | None = None  # If set, keys are partitioned by range instead of by `partition_keys`.

    # Once values are combined, a reduce task can no longer count a key's records.
    tracks_hot_keys_in_map = False

    def __init__(self, partitions: int, resources: TaskResources) -> None:
        self.partitions = partitions
        self.resources = resources
        self.hot_keys = HotKeyTracker()

    @abstractmethod
    def encode_pairs(self, pair_batch: PairBatch) -> KeyGroupBlock:
        """Return `pair_batch` as an unsorted block with one row per pair."""

    @abstractmethod
    def partition_keys(self, encoded_keys: pa.Array, keys: pa.Array | None) -> IntegerArray:
        """Return the partition of each key. The parameters are as in `KeyGroupBlock`."""

    @abstractmethod
    def spill_sorter(self, sorter: Sorter) -> Iterable[tuple[int, KeyGroupBlock]]:
        """Return the combined content of `sorter` as `(partition, block)`, in order of partition and key."""

    def combine_blocks(self, blocks: Iterable[KeyGroupBlock]) -> Iterable[KeyGroupBlock]:
        """Apply the combiner to the sorted `blocks`, if that preserves their order."""
        return blocks

    def verify_combiner(self) -> None:  # noqa: B027
        """Raise JobError if the spilled values show that the combiner changes the reducer's result."""

    def group_by_key(self, block: KeyGroupBlock) -> KeyGroupBlock:
        """Return the sorted `block` with one row per key."""
        return block

    def count_keys(self, blocks: Iterable[KeyGroupBlock]) -> Iterator[KeyGroupBlock]:
        """Yield a reducer's input `blocks` with one row per key, and update the counter of reduce keys."""
        last_encoded_key = None
        for block in map(self.group_by_key, blocks):
            continues_key = block.get_encoded_key(0) == last_encoded_key
            self.resources.counters[counters.REDUCE_KEYS] += len(block) - continues_key
            last_encoded_key = block.get_encoded_key(-1)
            yield block

    def drain_sorter(self, sorter: Sorter) -> Iterator[tuple[int, KeyGroupBlock]]:
        """Drain `sorter` with this strategy's kernel and partitioning."""
        hot_keys = self.hot_keys if self.tracks_hot_keys_in_map else None
        partitioning = self.partition_keys if self.bounds is None else self.bounds
        return sorter.drain(self.resources.block_bytes, self.kernel, partitioning, hot_keys)


class StepShuffle(ShuffleStrategy):
    """The shuffle strategy of a Python `step`. `bounds` applies only if the step sets `total_order`."""

    def __init__(self, step: Step, partitions: int, bounds: Bounds, resources: TaskResources) -> None:
        super().__init__(partitions, resources)
        self._step = step
        self.bounds = bounds if step.total_order else None
        aggregate = next(
            (function for function in (step.reducer, step.combiner) if isinstance(function, Aggregate)), None
        )
        self._aggregator = Aggregator() if aggregate is None else create_aggregator(aggregate)
        self._sorts_values = bool(step.sort_values) or (aggregate is not None and aggregate.sorts_values)
        self._sort_key = step.sort_values if callable(step.sort_values) else None
        self.kernel = self._aggregator.kernel

        self._combiner = None
        if self._aggregator.combine_function is not None:
            role = f"aggregate {aggregate!r}"
            self._combiner = Combiner(
                role,
                self._aggregator.combine_function,
                resources.progress,
                self._aggregator.needs_validation,
                compares_values=self._aggregator.compares_values,
            )
        elif callable(step.combiner):
            self._combiner = Combiner("combiner", step.combiner, resources.progress)
        self.tracks_hot_keys_in_map = self._combiner is not None and not self._sorts_values

        self._combiner_check = None
        combine_function = step.combiner if callable(step.combiner) else self._aggregator.combine_function
        if callable(step.reducer) and combine_function is not None:
            self._combiner_check = CombinerCheck(step, combine_function, resources.progress)

    def verify_combiner(self) -> None:
        if self._combiner_check is not None:
            self._combiner_check.verify()

    def _sample_block(self, block: KeyGroupBlock) -> KeyGroupBlock:
        if self._combiner_check is not None:
            self._combiner_check.sample_block(block)
        return block

    def encode_pairs(self, pair_batch: PairBatch) -> KeyGroupBlock:
        values = narrow_integers(convert_to_array(self._aggregator.prepare_values(pair_batch.values)))
        block = KeyGroupBlock(*encode_keys(pair_batch.keys), None, values)
        return self._add_value_order(block) if self._sorts_values else block

    def _add_value_order(self, block: KeyGroupBlock) -> KeyGroupBlock:
        return encode_value_order(block, self._sort_key, self.resources.progress)

    def partition_keys(self, encoded_keys: pa.Array, keys: pa.Array | None) -> IntegerArray:
        encoded_keys = strip_value_order(encoded_keys) if self._sorts_values else encoded_keys
        return compute_partitions(self._step, self.partitions, encoded_keys, keys, self.resources.progress)

    def group_by_key(self, block: KeyGroupBlock) -> KeyGroupBlock:
        return group_by_key(block) if self._sorts_values else block

    def spill_sorter(self, sorter: Sorter) -> Iterable[tuple[int, KeyGroupBlock]]:
        if self._combiner is None or not self._sorts_values:
            return (
                (partition, combined_block)
                for partition, block in self.drain_sorter(sorter)
                for combined_block in self.combine_blocks([self._sample_block(block)])
            )
        # The combiner receives sorted values, but its output must be sorted again.
        combined_sorter = Sorter()
        for _, block in sorter.drain(self.resources.block_bytes):
            combined_block = self._combiner.combine_block(self._sample_block(self.group_by_key(block)))
            if len(combined_block):
                combined_sorter.add_block(self._add_value_order(combined_block))
        return self.drain_sorter(combined_sorter)

    def combine_blocks(self, blocks: Iterable[KeyGroupBlock]) -> Iterable[KeyGroupBlock]:
        if self._combiner is None or self._sorts_values:
            return blocks
        return filter(len, map(self._combiner.combine_block, blocks))

    def reduce(self, blocks: Iterable[KeyGroupBlock]) -> Iterator[PairBatch]:
        """Apply the step's reducer or aggregate to the sorted `blocks` of one partition."""
        reducer = self._step.reducer
        if callable(reducer):
            return self._call_reducer(reducer, blocks)
        final_blocks = self.count_keys(
            blocks if self._combiner is None else self._combiner.combine_run(blocks)
        )
        return (
            PairBatch(block.repeat_keys(), self._aggregator.finalize_values(block.values))
            for block in final_blocks
        )

    def _call_reducer(self, reducer: Function, blocks: Iterable[KeyGroupBlock]) -> Iterator[PairBatch]:
        group_reader = GroupReader(map(self._sample_block, self.count_keys(blocks)))
        batches = (
            CallBatch(batch, describe_key, get_progress=group_reader.get_progress) for batch in group_reader
        )
        yield from validate_batch_keys(
            collect_pairs(UserFunction("reducer", reducer), batches, self.resources.progress)
        )
        # The values that differ within a key may come from different map tasks.
        if self._combiner_check is not None and self._combiner_check.has_varied_samples:
            self._combiner_check.verify()


def write_map_output(pair_batches: Iterable[PairBatch], shuffle: ShuffleStrategy) -> tuple[MapOutput, int]:
    """Sort `pair_batches` into one run file, spilling when the buffer is full. Return it and its checksum."""
    resources = shuffle.resources
    spills: list[tuple[MapOutput, int]] = []
    sorter = Sorter()
    for pair_batch in pair_batches:
        if sorter.estimated_bytes >= resources.buffer_bytes:
            spills.append(write_runs(shuffle.spill_sorter(sorter), shuffle.partitions, resources))
            sorter = Sorter()
            # Arrow's allocator retains freed pages, which numpy and Python cannot reuse.
            pa.default_memory_pool().release_unused()
        resources.counters[counters.MAP_OUTPUT_RECORDS] += len(pair_batch.keys)
        sorter.add_block(shuffle.encode_pairs(pair_batch))
    spills.append(write_runs(shuffle.spill_sorter(sorter), shuffle.partitions, resources))
    shuffle.verify_combiner()
    if len(spills) == 1:
        return spills[0]

    outputs = [output for output, _ in spills]
    merged_output = write_runs(_merge_spills(outputs, shuffle), shuffle.partitions, resources)
    for output in outputs:
        Path(output.path).unlink()
    return merged_output


def _merge_spills(spills: list[MapOutput], shuffle: ShuffleStrategy) -> Iterator[tuple[int, KeyGroupBlock]]:
    for partition in range(shuffle.partitions):
        segments = [spill.get_segment(partition) for spill in spills]
        for block in shuffle.combine_blocks(
            merge_segments(segments, shuffle.resources, shuffle.kernel, shuffle.combine_blocks, 0)
        ):
            yield partition, block


def read_reduce_input(segments: Sequence[Segment], shuffle: ShuffleStrategy) -> Iterator[KeyGroupBlock]:
    """Merge `segments` into one sorted run, and update the shuffle counters and the hot keys."""
    resources = shuffle.resources
    for segment in segments:
        resources.counters[counters.SHUFFLE_RECORDS] += sum(
            header.record_count for header in read_run_headers(segment)
        )
        resources.counters[counters.SHUFFLE_BYTES] += segment.end - segment.start
    for block in merge_segments(
        segments, resources, shuffle.kernel, shuffle.combine_blocks, progress_fraction=1
    ):
        if not shuffle.tracks_hot_keys_in_map:
            grouped_block = shuffle.group_by_key(block)
            shuffle.hot_keys.record_counts(
                grouped_block.encoded_keys, grouped_block.keys, np.diff(grouped_block.offsets)
            )
        yield block
