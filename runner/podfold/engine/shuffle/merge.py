"""The multi-pass merge of sorted runs.

A key occurs at most once per block, so hashing the keys before sorting, as the map side does, gains nothing.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from podfold.columnar import binary
from podfold.columnar.argsort import argsort_encoded_keys
from podfold.columnar.values import concatenate_columns
from podfold.engine.aggregates.aggregator import AggregateKernel, GroupedValues
from podfold.engine.context import Segment, TaskResources
from podfold.engine.shuffle.blocks import KeyGroupBlock, SortedView
from podfold.engine.shuffle.run_file import read_run, read_run_headers, write_runs


def merge_blocks(
    blocks: Sequence[KeyGroupBlock], block_bytes: int, kernel: AggregateKernel | None
) -> Iterator[KeyGroupBlock]:
    """Merge the sorted `blocks` into blocks of `block_bytes`, and combine their values with `kernel`.

    The data is copied before this returns, so the caller can release `blocks`.
    """
    encoded_keys = pa.concat_arrays([block.encoded_keys for block in blocks])
    has_only_str_keys = all(block.keys is None for block in blocks)
    keys = None if has_only_str_keys else concatenate_columns([block.get_keys() for block in blocks])
    values = concatenate_columns([block.values for block in blocks])
    rows, is_first = argsort_encoded_keys(encoded_keys)
    group_starts = np.flatnonzero(is_first)

    counts, value_order = np.diff(group_starts, append=len(rows)), rows
    if len(values) > len(rows):
        row_counts = np.concatenate([np.diff(block.offsets) for block in blocks])
        counts = np.add.reduceat(row_counts[rows], group_starts)
        value_order = binary.expand_ranges(binary.compute_offsets(row_counts)[rows], row_counts[rows])

    combined_values = None
    if kernel is not None:
        combined_values = kernel(
            GroupedValues([np.repeat(np.arange(len(counts)), counts)], values.take(value_order), counts)
        )
    if combined_values is None:
        sorted_view = SortedView(encoded_keys, keys, rows[group_starts], counts, values, value_order)
    else:
        sorted_view = SortedView(
            encoded_keys, keys, rows[group_starts], np.ones_like(counts), combined_values, None
        )
    return sorted_view.iterate_blocks(0, len(group_starts), block_bytes)


type BlockCombiner = Callable[[Iterable[KeyGroupBlock]], Iterable[KeyGroupBlock]]

# With one buffered block per run, a round could end after only a few keys of the other runs.
_BUFFERED_BLOCKS_PER_RUN = 2

# A block's `estimated_bytes` covers the merged copy. The block itself is also in memory.
_RUN_MEMORY_FACTOR = _BUFFERED_BLOCKS_PER_RUN * 3 / 2


def merge_segments(
    segments: Sequence[Segment],
    resources: TaskResources,
    kernel: AggregateKernel | None,
    combine_blocks: BlockCombiner,
    progress_fraction: float,
) -> Iterator[KeyGroupBlock]:
    """Merge `segments` into one sorted run, in several passes if they exceed the sort buffer.

    Every pass applies `kernel`. An intermediate pass also applies `combine_blocks` before it writes to
    scratch. The final pass counts as `progress_fraction` of the task's progress.
    """
    segments = [segment for segment in segments if segment.end > segment.start]
    temporary_paths: set[str] = set()
    while len(groups := _plan_merge_groups(segments, resources.buffer_bytes)) > 1:
        segments = []
        for group in groups:
            if len(group) == 1:
                segments += group
                continue
            blocks = combine_blocks(_merge_in_one_pass(group, resources, kernel, 0))
            output, _ = write_runs(((0, block) for block in blocks), 1, resources)
            for path in temporary_paths.intersection(segment.path for segment in group):
                Path(path).unlink()
            temporary_paths.add(output.path)
            segments.append(output.get_segment(0))
    yield from _merge_in_one_pass(segments, resources, kernel, progress_fraction)
    for path in temporary_paths.intersection(segment.path for segment in segments):
        Path(path).unlink()


def _plan_merge_groups(segments: Sequence[Segment], max_bytes: int) -> list[list[Segment]]:
    """Split `segments` into groups that can each be merged in `max_bytes`, or have two segments."""
    if len(segments) <= 2:
        return [list(segments)]
    groups: list[list[Segment]] = [[]]
    group_bytes = 0.0
    for segment in segments:
        required_bytes = (
            max((header.estimated_bytes for header in read_run_headers(segment)), default=0)
            * _RUN_MEMORY_FACTOR
        )
        if group_bytes + required_bytes > max_bytes and len(groups[-1]) >= 2:
            groups.append([])
            group_bytes = 0
        groups[-1].append(segment)
        group_bytes += required_bytes
    return groups


def _merge_in_one_pass(
    segments: Sequence[Segment],
    resources: TaskResources,
    kernel: AggregateKernel | None,
    progress_fraction: float,
) -> Iterator[KeyGroupBlock]:
    total_bytes = sum(segment.end - segment.start for segment in segments)
    readers = [
        read_run(segment, lambda size: resources.progress.advance(progress_fraction * size / total_bytes))
        for segment in segments
    ]
    if len(readers) == 1:
        yield from readers[0]
        return
    cursors = [_RunCursor(reader) for reader in readers]
    while cursors := [cursor for cursor in cursors if cursor.refill_buffer()]:
        # No unread block has a key below the minimum of the last buffered keys.
        upper_bound = min(
            (cursor.last_encoded_key for cursor in cursors if not cursor.is_exhausted), default=None
        )
        blocks = [block for cursor in cursors for block in cursor.pop_rows_up_to(upper_bound)]
        merged_blocks = merge_blocks(blocks, resources.block_bytes, kernel)
        del blocks
        yield from merged_blocks


class _RunCursor:
    """The read position in one sorted run, with its next blocks buffered."""

    def __init__(self, blocks: Iterator[KeyGroupBlock]) -> None:
        self._unread_blocks = blocks
        self._buffered_blocks: collections.deque[KeyGroupBlock] = collections.deque()
        self.is_exhausted = False

    @property
    def last_encoded_key(self) -> bytes:
        return self._buffered_blocks[-1].get_encoded_key(-1)

    def refill_buffer(self) -> bool:
        """Read blocks until the buffer is full or the run ends. Return whether any block is buffered."""
        while len(self._buffered_blocks) < _BUFFERED_BLOCKS_PER_RUN and not self.is_exhausted:
            block = next(self._unread_blocks, None)
            if block is None:
                self.is_exhausted = True
            else:
                self._buffered_blocks.append(block)
        return bool(self._buffered_blocks)

    def pop_rows_up_to(self, upper_bound: bytes | None) -> Iterator[KeyGroupBlock]:
        """Remove and yield the buffered rows whose key is at most `upper_bound`, or all if it is None."""
        while self._buffered_blocks and (
            upper_bound is None or self._buffered_blocks[0].get_encoded_key(-1) <= upper_bound
        ):
            yield self._buffered_blocks.popleft()
        if (
            self._buffered_blocks
            and upper_bound is not None
            and (row_count := self._buffered_blocks[0].count_rows_up_to(upper_bound))
        ):
            block = self._buffered_blocks[0]
            self._buffered_blocks[0] = block.slice_rows(row_count, len(block))
            yield block.slice_rows(0, row_count)
