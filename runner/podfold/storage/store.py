"""The `Store` interface. Every method takes full URLs; the URL of a local file is its absolute path."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Buffer, Collection, Iterator
from typing import Protocol

import xxhash

from podfold.common.errors import JobError
from podfold.schema.files import FileInfo, PendingFile
from podfold.storage.urls import get_basename, get_relative_path, join_url


class PathFilter(Protocol):
    """Selects files below a directory. Paths are relative to that directory."""

    prefix: str  # A prefix of every matching path.

    def may_contain_matches(self, directory: str) -> bool: ...

    def matches(self, file: str) -> bool: ...


class PendingWriter(ABC):
    """Writes a `PendingFile`, which is invisible at its URL until `Store.complete`."""

    @abstractmethod
    def write(self, data: Buffer) -> int:
        """Append `data`, and return its size in bytes. The upload may continue asynchronously."""

    @abstractmethod
    def finish(self) -> PendingFile:
        """Wait until all data is stored, and return the pending file."""

    @abstractmethod
    def abort(self) -> None:
        """Discard the data that has been written."""


class Store(ABC):
    """A file system or object store. Methods are blocking and thread-safe, and raise only `JobError`."""

    @abstractmethod
    def stat(self, url: str) -> FileInfo | None:
        """Return the size and version of the file at `url`, or None if it is missing or a directory."""

    @abstractmethod
    def walk(self, directory: str) -> Iterator[FileInfo]:
        """Yield every file below `directory`, including hidden ones. A missing directory yields nothing."""

    def list_matching_files(self, directory: str, path_filter: PathFilter) -> Iterator[FileInfo]:
        """Yield the files below `directory` that match `path_filter`. Overrides prune the listing."""
        return (
            file
            for file in self.walk(directory)
            if path_filter.matches(get_relative_path(directory, file.url))
        )

    @abstractmethod
    def read(self, file: FileInfo, start: int, end: int) -> bytes:
        """Return the bytes `start:end` of `file`. Raise JobError if it has changed since it was listed."""

    @abstractmethod
    def get(self, url: str) -> bytes | None:
        """Return the content of the small file at `url`, or None if it does not exist."""

    @abstractmethod
    def put(self, url: str, data: bytes) -> None:
        """Atomically write `data` as the small file at `url`."""

    @abstractmethod
    def delete(self, urls: Collection[str]) -> None:
        """Delete the files at `urls`, ignoring missing ones."""

    @abstractmethod
    def begin_write(self, url: str, staging_directory: str) -> PendingWriter:
        """Start a pending file for `url`. A `RenamingStore` writes it in `staging_directory`."""

    @abstractmethod
    def can_complete(self, file: PendingFile) -> bool:
        """Return whether the store still has the pending `file`, or has already completed it."""

    @abstractmethod
    def complete(self, file: PendingFile) -> FileInfo:
        """Atomically publish `file` at its URL. This is idempotent."""

    @abstractmethod
    def abort(self, file: PendingFile) -> None:
        """Discard the pending `file`. This is idempotent, and has no effect on a completed file."""

    @abstractmethod
    def abort_all(self, urls: Collection[str], staging_directory: str) -> None:
        """Discard every pending file for one of `urls`, regardless of the process that started it."""


def create_file_modified_error(file: FileInfo) -> JobError:
    """Return the non-retryable error for a `file` that no longer matches its listed size and version."""
    return JobError(
        f"Input file {file.url} was changed or deleted after listing (expected size={file.size}, "
        f"version={file.version!r}). Rerun the job when no process is writing to the input."
    )


def create_upload_lost_error(file: PendingFile) -> JobError:
    """Return the non-retryable error for a pending `file` that the store no longer has."""
    return JobError(f"The store dropped the pending upload of {file.url} before its commit. Rerun the job.")


class ChecksumAccumulator:
    """The running size and checksum of a byte stream."""

    def __init__(self) -> None:
        self.size = 0
        self._hash = xxhash.xxh3_64()

    def update(self, data: Buffer) -> int:
        """Add `data` to the stream, and return its size in bytes."""
        view = memoryview(data)
        self._hash.update(view)
        self.size += view.nbytes
        return view.nbytes

    @property
    def checksum(self) -> str:
        return f"xxh3:{self._hash.hexdigest()}"


class RenamingStore(Store):
    """A store whose pending files are regular files at `create_staging_url`, completed by a rename."""

    def abort(self, file: PendingFile) -> None:
        self.delete([file.handle])

    def abort_all(self, urls: Collection[str], staging_directory: str) -> None:
        url_hashes = set(map(_hash_url, urls))
        self.delete(
            [
                file.url
                for file in self.walk(staging_directory)
                if get_basename(file.url).partition(".")[0] in url_hashes
            ]
        )


def create_staging_url(url: str, staging_directory: str) -> str:
    """Return a unique temporary URL in `staging_directory` whose name begins with the hash of `url`."""
    return join_url(staging_directory, f"{_hash_url(url)}.{secrets.token_hex(8)}.pending")


def _hash_url(url: str) -> str:
    return xxhash.xxh3_64_hexdigest(url.encode(errors="surrogateescape"))
