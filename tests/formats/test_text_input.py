import bz2
import gzip
import lzma
import random
import re
import tarfile
import tracemalloc
from codecs import BOM_UTF8
from compression import zstd

import pytest

from podfold.common.errors import JobError, RefusedError
from podfold.common.limits import GIB, MAX_RECORD_BYTES, MIB
from podfold.formats import lines
from podfold.formats.registry import read_split
from podfold.formats.split_planning import plan_splits
from podfold.formats.text import read_raw_lines
from podfold.schema.files import FileSplit
from podfold.schema.spec import InputSpec
from podfold.storage.listing import find_files
from podfold.storage.registry import StoreRegistry
from tests.formats.read_helpers import (
    read_at_every_split_size,
    read_items,
    read_pairs,
    read_values,
    separate_bad_records,
    write_file,
)

COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}


def test_only_lf_and_crlf_end_a_line(tmp_path):
    path = write_file(tmp_path, "a.txt", "a\r\nb\u2028c\r\n\r\nd\x0ce\x85\nlast")
    expected = [(0, "a"), (3, "b\u2028c"), (10, ""), (12, "d\x0ce\x85"), (18, "last")]
    assert read_at_every_split_size(path) == (expected, [])


@pytest.mark.parametrize("seed", range(40))
def test_random_lines_are_read_once_at_any_split_and_chunk_size(tmp_path, set_chunk_size, seed):
    rng = random.Random(seed)
    set_chunk_size(rng.choice([1, 2, 3, 7, 100]))
    data = ("-\n" + "".join(rng.choices(["a", "é", "\n", "\r\n", "\r", "long" * 3], k=12))).encode()
    path = write_file(tmp_path, "a.txt", data)
    expected = [
        (line.start(), re.sub(rb"\r?\n", b"", line[0]).decode()) for line in re.finditer(rb".*\n|.+", data)
    ]
    assert read_at_every_split_size(path) == (expected, [])
    items = read_items(path, split_size=5)
    assert [line for item in items for line in item.to_batch()["line"].to_pylist()] == read_values(path)
    assert sum(item.size for item in read_items(path)) == len(data)


@pytest.mark.parametrize(("name", "compress"), [("a.txt", bytes), ("a.txt.gz", gzip.compress)])
def test_a_byte_order_mark_is_not_part_of_the_first_record(tmp_path, name, compress):
    path = write_file(tmp_path, name, compress(BOM_UTF8 + b"a\nb\n"))
    assert read_at_every_split_size(path) == ([(0, "a"), (5, "b")], [])


@pytest.mark.parametrize("extension", ["txt", "jsonl", "csv", "txt.bz2", "csv.gz"])
def test_an_empty_file_has_no_records(tmp_path, extension):
    assert read_pairs(write_file(tmp_path, f"a.{extension}", b"")) == []


@pytest.mark.parametrize("extension", ["txt", "jsonl", "csv"])
def test_a_file_with_only_a_byte_order_mark_has_no_records(tmp_path, extension):
    assert read_at_every_split_size(write_file(tmp_path, f"a.{extension}", BOM_UTF8)) == ([], [])


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_concatenated_compressed_streams_are_all_read(tmp_path, extension):
    compress = COMPRESSORS[extension]
    path = write_file(tmp_path, f"a.{extension.upper()}", compress(b"a\nb") + compress(b"c\nd\n"))
    assert read_pairs(path, split_size=3) == [(0, "a"), (2, "bc"), (5, "d")]
    assert sum(item.size for item in read_items(path)) == path.stat().st_size


@pytest.mark.parametrize("extension", COMPRESSORS)
@pytest.mark.parametrize("corrupt", [lambda data: data[:-6], lambda data: b"plain text, not compressed\n"])
def test_corrupt_compressed_data_fails_the_job(tmp_path, extension, corrupt):
    path = write_file(tmp_path, f"a.{extension}", corrupt(COMPRESSORS[extension](b"some line\n" * 50)))
    with pytest.raises(JobError, match=f"Cannot decompress {path}"):
        read_pairs(path)


def test_invalid_utf8_affects_only_its_line(tmp_path):
    pairs, (bad_record,) = read_at_every_split_size(write_file(tmp_path, "a.txt", b"a\ncaf\xe9\nb"))
    assert pairs == [(0, "a"), (7, "b")]
    assert bad_record.location == "byte 2"
    assert "--encoding" in bad_record.reason


def test_a_single_byte_encoding_preserves_file_offsets(tmp_path):
    path = write_file(tmp_path, "a.txt", "café €\r\nb\n".encode("cp1252"))
    assert read_at_every_split_size(path, encoding="cp1252") == ([(0, "café €"), (8, "b")], [])
    assert read_items(path, encoding="cp1252")[0].to_batch()["line"].to_pylist() == ["café €", "b"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "shift_jis", "gb18030", "iso2022_jp"])
def test_multibyte_encodings_give_the_same_records_as_utf8(tmp_path, set_chunk_size, encoding):
    set_chunk_size(3)
    text = "上表\r\nb\n十"  # In UTF-16, the first character contains the byte 0x0A.
    path = write_file(tmp_path, "a.txt", text.encode(encoding))
    assert read_pairs(path, encoding=encoding, split_size=2) == read_pairs(
        write_file(tmp_path, "b.txt", text)
    )


def test_invalid_utf16_affects_only_its_line(tmp_path):
    path = write_file(tmp_path, "a.txt", "a\nb\ud800c\nd".encode("utf-16", "surrogatepass"))
    pairs, (bad_record,) = separate_bad_records(read_items(path, encoding="utf-16"))
    assert [line for _, line in pairs] == ["a", "d"]
    assert "UTF-16" in bad_record.reason


@pytest.mark.parametrize(
    ("content", "options", "hint"),
    [
        ("hello\n".encode("utf-16"), {}, "--encoding utf-16 "),
        ("hello\n".encode("utf-16-le"), {}, "--encoding utf-16-le"),
        ("hello\n".encode("utf-16-be"), {"encoding": "latin-1"}, "--encoding utf-16-be"),
        ("hello\n".encode("utf-32"), {}, "--encoding utf-32"),
        (b"hello!", {"encoding": "utf-16"}, "byte order mark"),
        (BOM_UTF8 + b"hello\n", {"encoding": "cp1252"}, "marked as UTF-8"),
        (gzip.compress(b"hello\n", mtime=0), {}, r"must end in \.gz"),
        (b"PK\x03\x04...", {}, "spreadsheet"),
        (b"one\rtwo\r", {}, "lone CR"),
        (b"one\rtwo\rthree\n", {}, "lone CR"),
    ],
)
def test_a_file_that_would_be_misread_fails_the_job_with_a_hint(tmp_path, content, options, hint):
    with pytest.raises(JobError, match=hint):
        read_pairs(write_file(tmp_path, "a.txt", content), **options)


@pytest.mark.parametrize("name", ["klingon", "base64"])
def test_an_unknown_encoding_is_rejected_during_planning(name):
    with pytest.raises(RefusedError, match="is not an encoding"):
        plan_splits([], InputSpec(paths=["x"], encoding=name), 1)


@pytest.mark.parametrize("chunk_size", [1, 3, 8])
def test_a_line_over_the_size_limit_is_one_bad_record(tmp_path, monkeypatch, set_chunk_size, chunk_size):
    monkeypatch.setattr(lines, "MAX_RECORD_BYTES", 8)
    set_chunk_size(chunk_size)
    pairs, bad_records = read_at_every_split_size(
        write_file(tmp_path, "a.txt", "12345678\n123456789\nz\n" + "x" * 20)
    )
    assert pairs == [(0, "12345678"), (19, "z")]
    assert [bad_record.location for bad_record in bad_records] == ["byte 9", "byte 21"]


def read_first_item_and_peak_memory(path, format_name):
    (file,) = find_files(StoreRegistry(), [path])
    tracemalloc.start()
    try:
        item = next(
            read_split(StoreRegistry(), [FileSplit(file, format_name, 0, file.size)], InputSpec(paths=["x"]))
        )
        return item, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("format_name", ["text", "jsonl", "file"])
@pytest.mark.parametrize("name", ["sparse", "bomb.zst"])
def test_a_ten_gigabyte_line_is_rejected_in_bounded_memory(tmp_path, name, format_name):
    with (tmp_path / name).open("wb") as file:
        if name == "sparse":
            file.truncate(10 * GIB)
        else:
            file.write(zstd.compress(bytes(10 * MIB)) * 1024)
    bad_record, peak_bytes = read_first_item_and_peak_memory(tmp_path / name, format_name)
    assert "64 MiB" in bad_record.reason
    assert peak_bytes < 1.5 * MAX_RECORD_BYTES


def test_the_file_format_yields_one_record_keyed_by_path(tmp_path):
    paths = [
        write_file(tmp_path, "a", b"\xff\n\0"),
        write_file(tmp_path, "b.gz", gzip.compress(b"b")),
        write_file(tmp_path, "c", b""),
    ]
    assert read_pairs(tmp_path, format="file", split_size=1) == list(
        zip(map(str, paths), [b"\xff\n\0", b"b", b""], strict=True)
    )
    assert read_items(paths[1], format="file")[0].to_batch().to_pylist() == [
        {"path": str(paths[1]), "content": b"b"}
    ]


@pytest.mark.parametrize(
    ("content", "encoding", "expected"),
    [
        (BOM_UTF8 + b"a\r\n\xff\rb\n\nlast", None, b"a\n\xff\rb\n\nlast\n"),
        ("é\r\nb".encode("latin-1"), "latin-1", "é\nb\n".encode()),
        ("é\r\nb".encode("utf-16"), "utf-16", "é\nb\n".encode()),
    ],
)
def test_streaming_reads_raw_lines_for_any_extension(tmp_path, content, encoding, expected):
    files = find_files(StoreRegistry(), [write_file(tmp_path, "a.csv", content)])
    for size in range(1, len(content) + 1):
        spec = InputSpec(paths=["x"], split_size=size, encoding=encoding)
        file_splits = [
            file_split
            for split in plan_splits(files, spec, 1, format="text")
            for file_split in split.file_splits
        ]
        assert (
            b"".join(block for _, block, _ in read_raw_lines(StoreRegistry(), file_splits, spec)) == expected
        )


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_compressed_streams_after_zero_padding_are_read(tmp_path, extension):
    compress = COMPRESSORS[extension]
    content = compress(b"a\n") + bytes(4) + compress(b"") + compress(b"b" * 3_000_000) + bytes(512)
    assert read_values(write_file(tmp_path, f"in.{extension}", content)) == ["a", "b" * 3_000_000]


@pytest.mark.parametrize("extension", COMPRESSORS)
@pytest.mark.parametrize(
    "corrupt", [lambda data: b"?" + data[1:], lambda data: data[:-5]], ids=["head", "end"]
)
def test_corruption_in_a_later_compressed_stream_fails_the_job(tmp_path, extension, corrupt):
    compress = COMPRESSORS[extension]
    with pytest.raises(JobError, match="Cannot decompress"):
        read_values(write_file(tmp_path, f"in.{extension}", compress(b"a\n") + corrupt(compress(b"b\n"))))


@pytest.mark.parametrize("tar_format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_tar_archive_is_not_read_as_text(tmp_path, tar_format):
    with tarfile.open(tmp_path / "in.tar.gz", "w:gz", format=tar_format) as archive:
        archive.add(write_file(tmp_path, "a.txt", "a\n"), "a.txt")
    with pytest.raises(JobError, match="is a tar archive"):
        read_values(tmp_path / "in.tar.gz")


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_a_zero_filled_compressed_file_fails_the_job(tmp_path, extension):
    with pytest.raises(JobError, match="Cannot decompress"):
        read_values(write_file(tmp_path, f"in.{extension}", bytes(512)))
