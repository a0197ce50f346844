import random
from collections import defaultdict

import pytest

from podfold.common.limits import GIB, KIB, MIB
from podfold.formats.file_names import build_part_name, infer_format, is_part_name
from podfold.formats.split_planning import build_sample_split, plan_splits
from podfold.schema.files import FileInfo
from podfold.schema.spec import InputSpec


def plan_file_splits(sizes, slot_count=2, extension="txt", **options):
    files = [FileInfo(f"/in/{index}.{extension}", size, "") for index, size in enumerate(sizes)]
    return plan_splits(files, InputSpec(paths=["/in"], **options), slot_count)


@pytest.mark.parametrize(
    ("sizes", "slot_count", "split_count"),
    [
        ([0], 2, 1),
        ([KIB], 8, 1),
        ([3 * MIB], 8, 3),
        ([200 * MIB], 2, 2),
        ([300 * MIB], 2, 4),
        ([60 * MIB] * 3, 2, 2),
        ([2 * KIB] * 10_000, 2, 2),
        ([10_000 * GIB], 20, 10_000),
    ],
)
def test_default_splits_are_balanced_across_slots(sizes, slot_count, split_count):
    splits = plan_file_splits(sizes, slot_count)
    assert len(splits) == split_count
    assert max(split.size for split in splits) <= 1.01 * min(split.size for split in splits)


@pytest.mark.parametrize(
    ("size", "split_count"), [(20 * MIB, 2), (500 * MIB, 16), (2 * GIB, 32), (10 * GIB, 80)]
)
def test_a_sort_only_step_gets_smaller_splits_up_to_the_merge_fan_in(size, split_count):
    files = [FileInfo("/in/0.txt", size - 4 * KIB, "")]
    assert len(plan_splits(files, InputSpec(paths=["/in"]), 2, is_sort_only=True)) == split_count


def test_an_explicit_split_size_applies_up_to_the_split_count_limit():
    assert [split.size for split in plan_file_splits([100], split_size=32)] == [32, 32, 32, 4]
    assert len(plan_file_splits([GIB], split_size=1)) <= 10_000


def test_parquet_has_a_higher_cost_per_byte_than_text():
    assert len(plan_file_splits([200 * MIB], extension="parquet")) > len(plan_file_splits([200 * MIB]))


@pytest.mark.parametrize("options", [{"extension": "csv.gz"}, {"format": "file"}, {"encoding": "utf-16"}])
def test_non_seekable_files_are_not_split(options):
    assert [split.size for split in plan_file_splits([GIB, GIB], **options)] == [GIB, GIB]


@pytest.mark.parametrize("seed", range(30))
def test_file_splits_cover_every_file_once_and_in_order(seed):
    rng = random.Random(seed)
    sizes = [int(10 ** rng.uniform(0, 9)) - 1 for _ in range(rng.randrange(1, 20))]
    splits = plan_file_splits(
        sizes, rng.randrange(1, 9), rng.choice(["txt", "parquet", "gz"]), split_size=rng.choice([None, "5M"])
    )
    end_offsets = defaultdict(int)
    for file_split in (file_split for split in splits for file_split in split.file_splits):
        assert file_split.start == end_offsets[file_split.file]
        end_offsets[file_split.file] = file_split.end
    assert list(end_offsets.values()) == sizes


def test_sample_ranges_are_small_and_evenly_spaced():
    file_splits = build_sample_split(plan_file_splits([400 * MIB]), 4).file_splits
    assert [(file_split.start, file_split.end - file_split.start) for file_split in file_splits] == [
        (n * 100 * MIB, 64 * KIB) for n in range(4)
    ]


def test_a_sample_includes_each_compressed_file_entirely_and_once():
    assert [
        (file_split.start, file_split.end)
        for file_split in build_sample_split(plan_file_splits([900, 100], extension="gz"), 10).file_splits
    ] == [
        (0, 900),
        (0, 100),
    ]


@pytest.mark.parametrize(
    ("url", "format_name"),
    [
        ("/a.b/csv", "text"),
        ("/a.JSONL.gz", "jsonl"),
        ("s3://b/a.tsv", "csv"),
        ("/a.snappy.parquet", "parquet"),
        ("/a.json", "text"),
        ("https://host/a.csv.gz?signature=a.b/c", "csv"),
    ],
)
def test_the_format_is_inferred_from_the_extension(url, format_name):
    assert infer_format(url) == format_name


@pytest.mark.parametrize(
    ("format_name", "compression", "name"),
    [
        ("text", None, "part-00007"),
        ("text", "gzip", "part-00007.gz"),
        ("jsonl", "zstd", "part-00007.jsonl.zst"),
        ("parquet", "gzip", "part-00007.parquet"),
    ],
)
def test_part_names(format_name, compression, name):
    assert build_part_name(7, format_name, compression) == name
    assert is_part_name(name)


@pytest.mark.parametrize(
    "name",
    [
        "part-1",
        "part-00000.bak",
        "part-00000.csv",
        "part-r-00000",
        "part-00000\n",
        "part-00000.pairs",
        "part-00000.parquet.gz",
    ],
)
def test_foreign_file_names_are_not_part_names(name):
    assert not is_part_name(name)
