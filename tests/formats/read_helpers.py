"""Helpers that read files through split planning, as the map tasks of a job do."""

from podfold.formats.base import BadRecord, ReadOptions
from podfold.formats.registry import read_split
from podfold.formats.split_planning import plan_splits
from podfold.schema.files import FileSplit
from podfold.schema.spec import InputSpec
from podfold.storage.listing import find_files
from podfold.storage.registry import StoreRegistry


def write_file(directory, name, content):
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_items(path, *, use_batches=False, **options):
    """Return the `Records` and `BadRecord` items of all splits of `path`. `options` are InputSpec fields."""
    stores, spec = StoreRegistry(), InputSpec(paths=[str(path)], **options)
    splits = plan_splits(find_files(stores, spec.paths), spec, slot_count=1)
    return [
        item
        for split in splits
        for item in read_split(stores, split.file_splits, spec, ReadOptions(use_batches))
    ]


def read_range(path, format_name, start, end):
    (file,) = find_files(StoreRegistry(), [path])
    return separate_bad_records(
        read_split(StoreRegistry(), [FileSplit(file, format_name, start, end)], InputSpec(paths=[str(path)]))
    )[0]


def separate_bad_records(items):
    """Return the (key, value) pairs and the bad records of `items`."""
    pairs, bad_records = [], []
    for item in items:
        if isinstance(item, BadRecord):
            bad_records.append(item)
        else:
            assert len(item) == len(item.keys()) > 0
            pairs += zip(item.keys(), item.values(), strict=True)
    return pairs, bad_records


def read_pairs(path, **options):
    pairs, bad_records = separate_bad_records(read_items(path, **options))
    assert bad_records == []
    return pairs


def read_values(path, **options):
    return [value for _, value in read_pairs(path, **options)]


def read_at_every_split_size(path, **options):
    """Return the pairs and the bad records of `path`, asserting that they are equal for every split size."""
    expected = separate_bad_records(read_items(path, **options))
    for size in range(1, path.stat().st_size + 1):
        assert separate_bad_records(read_items(path, split_size=size, **options)) == expected, (
            f"split_size={size}"
        )
    return expected
