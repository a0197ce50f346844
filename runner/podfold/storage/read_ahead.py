"""Prefetching of remote files, which overlaps network transfers with computation."""

import io
import os
from collections import deque
from collections.abc import Buffer, Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from podfold.common.concurrency import PARALLEL_REQUESTS
from podfold.common.limits import MIB
from podfold.schema.files import FileInfo
from podfold.storage.store import Store
from podfold.storage.urls import is_local

type RangeReader = Callable[[FileInfo, int, int], bytes]

# A request costs about 2 ms of CPU time, which is amortized over this many bytes.
REQUEST_BYTES = 4 * MIB

# Mapping this many bytes takes longer than a request to a high-latency store.
_READ_AHEAD_BYTES = 24 * MIB

_BUFFER_BYTES = MIB


class ByteRange(NamedTuple):
    file: FileInfo
    start: int
    end: int


class ReadAhead:
    """Prefetches a sequence of expected ranges with `read`, and serves reads from them. Not thread-safe."""

    def __init__(self, read: RangeReader) -> None:
        self._read = read
        self._expected_ranges: Iterator[ByteRange] = iter(())
        self._requests: deque[tuple[ByteRange, Future[bytes]]] = deque()
        self._pool = ThreadPoolExecutor(PARALLEL_REQUESTS, thread_name_prefix="read-ahead")

    def set_expected_ranges(self, ranges: Iterable[ByteRange]) -> None:
        """Replace the expected ranges with `ranges`, in read order. The kernel prefetches local files."""
        self._cancel_requests(len(self._requests))
        self._expected_ranges = (
            ByteRange(file, offset, min(offset + REQUEST_BYTES, end, file.size))
            for file, start, end in ranges
            if not is_local(file.url)
            for offset in range(start, min(end, file.size), REQUEST_BYTES)
        )
        self._submit_requests()

    def find_request(self, file: FileInfo, offset: int) -> int | None:
        """Return the queue index of the request that contains `offset` of `file`, or None."""
        for index, (byte_range, _) in enumerate(self._requests):
            if byte_range.start <= offset < byte_range.end and byte_range.file == file:
                return index
        return None

    def read(self, file: FileInfo, start: int, end: int) -> bytes:
        """Return the bytes `start:end` of `file`. Bytes that were not prefetched are read synchronously."""
        parts = []
        end = min(end, file.size)
        while start < end and (index := self.find_request(file, start)) is not None:
            if index:
                self._cancel_requests(index)
                self._submit_requests()
            byte_range, future = self._requests[0]
            parts.append(future.result()[start - byte_range.start : end - byte_range.start])
            start = byte_range.end
        if start < end:
            parts.append(self._read(file, start, end))
        return b"".join(parts)

    def close(self) -> None:
        self._requests.clear()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _cancel_requests(self, request_count: int) -> None:
        for _ in range(request_count):
            self._requests.popleft()[1].cancel()

    def _submit_requests(self) -> None:
        requested_bytes = sum(byte_range.end - byte_range.start for byte_range, _ in self._requests)
        while requested_bytes < _READ_AHEAD_BYTES and len(self._requests) < 2 * PARALLEL_REQUESTS:
            if (byte_range := next(self._expected_ranges, None)) is None:
                return
            self._requests.append((byte_range, self._pool.submit(self._read, *byte_range)))
            requested_bytes += byte_range.end - byte_range.start


class RangedFile(io.RawIOBase):
    """An unbuffered, seekable view of `file`. Each read is one call of the `read` argument."""

    def __init__(self, read: RangeReader, file: FileInfo) -> None:
        self._read = read
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = self._file.size if size < 0 else min(self._position + size, self._file.size)
        data = self._read(self._file, self._position, end) if end > self._position else b""
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)


class _SequentialFile(RangedFile):
    def __init__(self, store: Store, file: FileInfo) -> None:
        self._read_ahead = ReadAhead(store.read)
        super().__init__(self._read_range, file)

    def close(self) -> None:
        self._read_ahead.close()
        super().close()

    def _read_range(self, file: FileInfo, start: int, end: int) -> bytes:
        if self._read_ahead.find_request(file, start) is None:
            self._read_ahead.set_expected_ranges([ByteRange(file, start, file.size)])
        return self._read_ahead.read(file, start, end)


def open_file(store: Store, file: FileInfo) -> io.BufferedReader:
    """Open `file` as a buffered, seekable stream that prefetches from the current offset."""
    return io.BufferedReader(_SequentialFile(store, file), max(1, min(file.size, _BUFFER_BYTES)))
