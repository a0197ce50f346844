import random
import threading
from contextlib import closing

import pytest

from podfold.common.limits import MIB
from podfold.formats.registry import read_split
from podfold.schema.files import FileInfo, FileSplit
from podfold.schema.spec import Code, InputSpec, JobSpec, OutputSpec, WorkerPods
from podfold.storage import read_ahead
from podfold.storage.fsspec_store import FsspecStore
from podfold.storage.read_ahead import ByteRange, ReadAhead
from podfold.storage.registry import StoreRegistry


@pytest.fixture
def fetched_ranges(tmp_path, monkeypatch):
    """Return the list in which the fsspec requests for this test's file are recorded."""
    ranges, original_fetch = [], FsspecStore._fetch_range

    def record_fetch(store, file, start, end):
        # A closed reader does not wait for its threads, so an earlier test's may still be fetching.
        if file.url == get_file_url(tmp_path):
            ranges.append((start, end))
        return original_fetch(store, file, start, end)

    monkeypatch.setattr(FsspecStore, "_fetch_range", record_fetch)
    return ranges


def get_file_url(tmp_path):
    return f"memory://{tmp_path}/a"


def put_file(tmp_path, content):
    url = get_file_url(tmp_path)
    store = StoreRegistry().get_store(url)
    store.put(url, content)
    return store.stat(url)


def test_small_files_are_requested_concurrently():
    files = [FileInfo(f"s3://b/{n}", 1, "") for n in range(8)]
    barrier = threading.Barrier(len(files), timeout=60)

    def read_range(file, start, end):
        barrier.wait()
        return b"x"

    with closing(ReadAhead(read_range)) as prefetcher:
        prefetcher.set_expected_ranges(ByteRange(file, 0, 1) for file in files)
        assert [prefetcher.read(file, 0, 1) for file in files] == [b"x"] * 8


def test_read_ahead_is_bounded():
    file = FileInfo("s3://b/k", 1000 * MIB, "")
    with closing(ReadAhead(lambda *_: b"")) as prefetcher:
        prefetcher.set_expected_ranges([ByteRange(file, 0, file.size)])
        assert prefetcher.find_request(file, 20 * MIB) is not None
        assert prefetcher.find_request(file, 32 * MIB) is None


def test_random_seeks_and_reads_return_the_file_content(tmp_path, monkeypatch):
    for name, size in {"REQUEST_BYTES": 7, "_READ_AHEAD_BYTES": 30, "_BUFFER_BYTES": 5}.items():
        monkeypatch.setattr(read_ahead, name, size)
    rng = random.Random(1)
    content = rng.randbytes(200)
    file = put_file(tmp_path, content)
    with read_ahead.open_file(StoreRegistry().get_store(file.url), file) as stream:
        for _ in range(100):
            start, size = rng.randrange(210), rng.randrange(60)
            stream.seek(start)
            assert stream.read(size) == content[start : start + size]


def test_a_split_is_fetched_in_few_large_requests(tmp_path, fetched_ranges):
    file = put_file(tmp_path, (b"x" * 1023 + b"\n") * 12 * 1024)
    record_batches = read_split(
        StoreRegistry(), [FileSplit(file, "text", 3 * MIB, 10 * MIB)], InputSpec(paths=["x"])
    )
    assert sum(map(len, record_batches)) == 7 * 1024
    assert len(fetched_ranges) == 3  # One for the file's head, and two for the split.


def test_range_cache_is_shared_and_bounded(tmp_path, fetched_ranges):
    file = put_file(tmp_path, random.Random(1).randbytes(3 * 4096))
    spec = JobSpec(
        Code(inline=""), InputSpec(paths=["x"]), OutputSpec("y"), mappers=WorkerPods(scratch="32Ki")
    )
    iterations = []
    for _ in range(2):
        store = StoreRegistry(spec).copy_with_cache(tmp_path / "cache").get_store(file.url)
        iterations.append([store.read(file, start, start + 4096) for start in (0, 4096, 8192)])
    assert iterations[0] == iterations[1]
    assert [start for start, _ in fetched_ranges] == [0, 4096, 8192, 8192]
