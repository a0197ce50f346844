"""The input of a map task, and the sampling of its keys for `total_order`."""

import contextlib
import itertools
import random
from collections.abc import Generator, Iterator, Sequence

import pyarrow.compute as pc

from podfold.columnar.key_encoding import encode_sort_keys
from podfold.engine.context import BadRecordTracker, TaskEnvironment
from podfold.engine.udf.mappers import MapInput, apply_mappers
from podfold.engine.udf.projection import infer_used_fields
from podfold.formats.base import BadRecord, ReadOptions
from podfold.formats.intermediate import IntermediateRecords, sample_pair_batches
from podfold.formats.registry import read_split
from podfold.formats.text import read_raw_lines
from podfold.job.step import Step
from podfold.schema import counters
from podfold.schema.files import FileSplit, InputSplit
from podfold.schema.formats import INTERMEDIATE_FORMAT

# The fraction of a map task's progress that reading accounts for. The remainder is sorting and writing.
_READ_PROGRESS_FRACTION = 0.9

# Enough sampled keys to balance the partitions within a few percent.
_SAMPLE_KEYS_PER_PARTITION = 1000
_MAX_SAMPLE_KEY_COUNT = 200_000

# Any byte string can bound a key range, and truncation keeps the messages that carry the bounds small.
_MAX_BOUND_BYTES = 512

# Limits the sampling of a mapper that yields millions of pairs per record.
_MAX_SAMPLE_BATCHES_PER_SPLIT = 64


class SplitReader:
    """Reads `split` as the input of `first_step`, and updates the input counters and the task's progress."""

    def __init__(
        self, environment: TaskEnvironment, split: InputSplit, bad_records: BadRecordTracker, first_step: Step
    ) -> None:
        self.record_count = 0
        self._options = ReadOptions(first_step.batch_mapper is not None, infer_used_fields(first_step.mapper))
        self._environment, self._split, self._bad_records = environment, split, bad_records
        self._progress_per_byte = _READ_PROGRESS_FRACTION / max(split.size, 1)

    def __iter__(self) -> Generator[MapInput]:
        environment, file_splits = self._environment, self._split.file_splits
        # The input counters cover only the job's input files, and not the data between steps.
        if input_splits := tuple(split for split in file_splits if split.format != INTERMEDIATE_FORMAT):
            environment.counters[counters.INPUT_BYTES] += InputSplit(input_splits).size
        for records in read_split(environment.stores, file_splits, environment.spec.input, self._options):
            if isinstance(records, BadRecord):
                self._bad_records.skip_unreadable_record(records)
            elif isinstance(records, IntermediateRecords):
                self.record_count += len(records)
                yield records.pair_batch
                environment.progress.advance(records.size * self._progress_per_byte)
            else:
                yield records
                self._count_input(len(records), records.size)

    def read_lines(self) -> Iterator[tuple[str, bytes]]:
        """Yield blocks of raw lines with the URL of their file, for a Streaming command."""
        environment, file_splits = self._environment, self._split.file_splits
        environment.counters[counters.INPUT_BYTES] += self._split.size
        for url, block, stored_bytes in read_raw_lines(
            environment.stores, file_splits, environment.spec.input
        ):
            yield url, block
            self._count_input(block.count(b"\n"), stored_bytes)

    def _count_input(self, record_count: int, stored_bytes: int) -> None:
        self.record_count += record_count
        self._environment.counters[counters.INPUT_RECORDS] += record_count
        self._environment.progress.advance(stored_bytes * self._progress_per_byte)


def sample_bounds(
    environment: TaskEnvironment, steps: Sequence[Step], split: InputSplit
) -> tuple[bytes, ...]:
    """Map a sample of `split` through `steps`. Return the lower key bound of each partition but the first."""
    partition_count = environment.stage.partition_count
    key_count = min(partition_count * _SAMPLE_KEYS_PER_PARTITION, _MAX_SAMPLE_KEY_COUNT)
    keys_per_split = key_count // max(len(split.file_splits), 1) + 1
    encoded_keys = sorted(
        encoded_key
        for file_split in split.file_splits
        for encoded_key in _sample_keys(environment, steps, file_split, keys_per_split)
    )
    if not encoded_keys:
        return ()
    return tuple(
        encoded_keys[len(encoded_keys) * index // partition_count] for index in range(1, partition_count)
    )


def _sample_keys(
    environment: TaskEnvironment, steps: Sequence[Step], file_split: FileSplit, key_count: int
) -> Iterator[bytes]:
    """Yield approximately `key_count` encoded output keys of `steps` for `file_split`."""
    # These bad records are not reported: the map tasks read and count them again.
    bad_records = BadRecordTracker(environment.spec.input.max_bad_records, environment.scratch_directory)
    rng = random.Random(0)
    sample_input = _read_sample_input(environment, steps[0], file_split, bad_records)
    pair_batches = apply_mappers(steps, sample_input, bad_records, environment.progress)
    key_arrays = [
        pc.binary_slice(encode_sort_keys(pair_batch.keys), 0, _MAX_BOUND_BYTES)
        for pair_batch in itertools.islice(pair_batches, _MAX_SAMPLE_BATCHES_PER_SPLIT)
    ]
    total_key_count = sum(map(len, key_arrays))
    for encoded_keys in key_arrays:
        sample_size = min(len(encoded_keys), len(encoded_keys) * key_count // total_key_count + 1)
        yield from encoded_keys.take(rng.sample(range(len(encoded_keys)), sample_size)).to_pylist()


def _read_sample_input(
    environment: TaskEnvironment, first_step: Step, file_split: FileSplit, bad_records: BadRecordTracker
) -> Iterator[MapInput]:
    if file_split.format == INTERMEDIATE_FORMAT:
        yield from sample_pair_batches(environment.stores.get_store(file_split.file.url), file_split.file)
        return
    reader = SplitReader(environment, InputSplit((file_split,)), bad_records, first_step)
    with contextlib.closing(iter(reader)) as batches:
        yield from itertools.islice(batches, 1)
