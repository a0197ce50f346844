"""The base class of remote stores, and a worker's disk cache of the byte ranges read from them."""

import copy
import math
import secrets
from abc import abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Self

import xxhash

from podfold.schema.files import FileInfo
from podfold.storage.store import Store

_DISK_BLOCK_BYTES = 4096


class RangeCache:
    """A cache of byte ranges of remote files, in a `directory` that several processes share.

    At `max_bytes` it stops accepting entries. Iterative jobs scan their input cyclically, so LRU eviction
    would remove exactly the range that is needed next.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._directory = directory
        self._max_blocks = max_bytes // _DISK_BLOCK_BYTES

    def get_range(self, file: FileInfo, start: int, end: int) -> bytes | None:
        """Return the bytes `start:end` of `file`, or None on a cache miss."""
        with suppress(OSError):
            data = self._get_path(file, start, end).read_bytes()
            return data if len(data) == end - start else None
        return None

    def add_range(self, file: FileInfo, start: int, data: bytes) -> None:
        """Cache `data`, the bytes of `file` from offset `start`, if there is capacity."""
        temporary_path = self._directory / secrets.token_hex(8)
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            if self._reserve_blocks(math.ceil(len(data) / _DISK_BLOCK_BYTES)):
                temporary_path.write_bytes(data)
                temporary_path.replace(self._get_path(file, start, start + len(data)))
        except OSError:  # The cache is only an optimization.
            with suppress(OSError):
                temporary_path.unlink()

    def _reserve_blocks(self, block_count: int) -> bool:
        # The usage file has one byte per reserved block. Appending is atomic, so it needs no lock.
        with (self._directory / "usage").open("ab", buffering=0) as usage_file:
            if usage_file.tell() + block_count > self._max_blocks:
                return False
            usage_file.write(bytes(block_count))
            return usage_file.tell() <= self._max_blocks

    def _get_path(self, file: FileInfo, start: int, end: int) -> Path:
        return self._directory / xxhash.xxh3_128_hexdigest(ascii((file, start, end)).encode())


class RemoteStore(Store):
    """A store that is accessed over a network, optionally through a `RangeCache`."""

    _cache: RangeCache | None = None

    @abstractmethod
    def _fetch_range(self, file: FileInfo, start: int, end: int) -> bytes:
        """Download the bytes `start:end` of `file`. The range is non-empty and within the file."""

    def read(self, file: FileInfo, start: int, end: int) -> bytes:
        end = min(end, file.size)
        if start >= end:
            return b""
        if self._cache is None:
            return self._fetch_range(file, start, end)
        data = self._cache.get_range(file, start, end)
        if data is None:
            data = self._fetch_range(file, start, end)
            self._cache.add_range(file, start, data)
        return data

    def copy_with_cache(self, cache: RangeCache) -> Self:
        """Return a copy of this store that shares its connections and reads through `cache`."""
        store = copy.copy(self)
        store._cache = cache
        return store
