"""Split planning: the division of the input into map tasks. It uses only the listing and reads no file."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from podfold.common.limits import KIB, MIB
from podfold.common.quantity import parse_size
from podfold.formats.csv.dialect import parse_delimiter
from podfold.formats.file_names import get_codec, infer_format
from podfold.formats.streams import Encoding, find_encoding
from podfold.schema.files import FileInfo, FileSplit, InputSplit, SplitFormatName
from podfold.schema.formats import COMPRESSED_COST_FACTOR, INPUT_FORMATS
from podfold.schema.spec import InputSpec
from podfold.storage.urls import is_local

# The unit of cost is one byte of uncompressed text. Below the minimum, the overhead of a task dominates;
# above the maximum, a retry is too expensive.
_MIN_SPLIT_COST_BYTES = MIB
_MAX_SPLIT_COST_BYTES = 128 * MIB

# Without a combiner a large task has no benefit, and a small one sorts within the CPU cache.
# This applies up to the number of map outputs that a reduce task can merge in one pass.
_SORT_SPLIT_COST_BYTES = 32 * MIB
_MAX_SORT_SPLIT_COUNT = 32

# Each map task adds overhead to the scheduler and the shuffle, so beyond this count the splits grow instead.
_MAX_SPLIT_COUNT = 10_000

# Opening a file takes as long as mapping this many bytes.
_LOCAL_OPEN_COST_BYTES = 4 * KIB
_REMOTE_OPEN_COST_BYTES = 128 * KIB

# Hundreds of typical records, which is enough for one sample point.
_SAMPLE_BYTES = 64 * KIB


def plan_splits(
    files: Sequence[FileInfo],
    spec: InputSpec,
    slot_count: int,
    *,
    format: SplitFormatName | None = None,  # noqa: A002 - matches the field of the spec.
    is_sort_only: bool = False,
) -> list[InputSplit]:
    """Divide the concatenation of `files` into splits of equal cost, for `slot_count` parallel tasks.

    `format` overrides `spec.format` and the extensions. `is_sort_only` means that the stage shuffles without
    a combiner.
    """
    parse_delimiter(spec.delimiter)  # Reject an invalid delimiter before any task runs.
    encoding = find_encoding(spec.encoding)
    # Two input paths may list the same file with different partition columns.
    files = list({file.url: file for file in files}.values())
    full_splits = [
        FileSplit(file, format or spec.format or infer_format(file.url), 0, file.size) for file in files
    ]
    cost_factors = [1 if spec.split_size else _get_cost_factor(full_split) for full_split in full_splits]
    total_cost = sum(file.size * factor for file, factor in zip(files, cost_factors, strict=True))
    total_cost += sum(map(_get_open_cost, files))
    split_cost = (
        parse_size(spec.split_size)
        if spec.split_size
        else _compute_split_cost(total_cost, slot_count, is_sort_only)
    )
    split_cost = max(split_cost, math.ceil(total_cost / _MAX_SPLIT_COUNT))

    file_splits_by_index: defaultdict[int, list[FileSplit]] = defaultdict(list)
    preceding_cost = 0
    for full_split, cost_factor in zip(full_splits, cost_factors, strict=True):
        file_cost = full_split.end * cost_factor
        if file_cost > min(split_cost, _MIN_SPLIT_COST_BYTES) and _can_split(full_split, encoding):
            for index, file_split in _split_file(full_split, cost_factor, preceding_cost, split_cost):
                file_splits_by_index[index].append(file_split)
        else:
            file_splits_by_index[(preceding_cost + file_cost // 2) // split_cost].append(full_split)
        preceding_cost += file_cost + _get_open_cost(full_split.file)
    return [InputSplit(tuple(file_splits)) for file_splits in file_splits_by_index.values()]


def build_sample_split(splits: Sequence[InputSplit], count: int) -> InputSplit:
    """Return up to `count` disjoint file splits that start at evenly spaced sample points of `splits`."""
    format_names = {
        file_split.file: file_split.format for split in splits for file_split in split.file_splits
    }
    interval = max(1, math.ceil(sum(file.size for file in format_names) / count))
    samples: list[FileSplit] = []
    preceding_bytes = 0
    for file, format_name in format_names.items():
        if sample_points := range(-preceding_bytes % interval, file.size, interval):
            ranges = _select_sample_ranges(FileSplit(file, format_name, 0, file.size), sample_points)
            samples += (FileSplit(file, format_name, start, end) for start, end in ranges)
        preceding_bytes += file.size
    return InputSplit(tuple(samples))


def _select_sample_ranges(full_split: FileSplit, sample_points: range) -> list[tuple[int, int]]:
    input_format, file_size = INPUT_FORMATS[full_split.format], full_split.file.size
    if not _is_seekable(full_split):
        return [(0, file_size)]
    if input_format.has_contiguous_samples:
        return list(pairwise([0, *sample_points[1:], file_size]))
    length = min(sample_points.step, _SAMPLE_BYTES) * input_format.sample_stride
    return [(start, min(start + length, file_size)) for start in sample_points[:: input_format.sample_stride]]


def _compute_split_cost(total_cost: int, slot_count: int, is_sort_only: bool) -> int:
    """Return a cost that gives each slot the same number of tasks, so that none idles in the last wave."""
    slot_count = max(1, slot_count)
    sort_split_count = min(total_cost / _SORT_SPLIT_COST_BYTES, _MAX_SORT_SPLIT_COUNT) if is_sort_only else 0
    wave_count = math.ceil(max(total_cost / _MAX_SPLIT_COST_BYTES, sort_split_count) / slot_count)
    split_count = min(wave_count * slot_count, total_cost // _MIN_SPLIT_COST_BYTES)
    return max(1, math.ceil(total_cost / max(1, split_count)))


def _split_file(
    full_split: FileSplit, cost_factor: int, preceding_cost: int, split_cost: int
) -> Iterator[tuple[int, FileSplit]]:
    """Divide `full_split` at the multiples of `split_cost`. Yield each range with its input split's index."""
    start = 0
    while start < full_split.end:
        index = (preceding_cost + start * cost_factor) // split_cost
        end = min(full_split.end, math.ceil(((index + 1) * split_cost - preceding_cost) / cost_factor))
        yield index, FileSplit(full_split.file, full_split.format, start, end)
        start = end


def _is_seekable(file_split: FileSplit) -> bool:
    """Return whether the format and the compression allow a reader to start at any offset."""
    return INPUT_FORMATS[file_split.format].is_splittable and get_codec(file_split.file.url) is None


def _can_split(file_split: FileSplit, encoding: Encoding) -> bool:
    is_text = INPUT_FORMATS[file_split.format].is_text
    return _is_seekable(file_split) and (encoding.is_splittable or not is_text)


def _get_cost_factor(file_split: FileSplit) -> int:
    cost_factor = INPUT_FORMATS[file_split.format].cost_factor
    return max(cost_factor, COMPRESSED_COST_FACTOR) if get_codec(file_split.file.url) else cost_factor


def _get_open_cost(file: FileInfo) -> int:
    return _LOCAL_OPEN_COST_BYTES if is_local(file.url) else _REMOTE_OPEN_COST_BYTES
