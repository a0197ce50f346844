"""The store for every URL that is neither local nor on S3, implemented with fsspec."""

from collections.abc import Buffer, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import fsspec

from podfold.common.errors import JobError, RetryableError
from podfold.schema.files import FileInfo, PendingFile
from podfold.storage.range_cache import RemoteStore
from podfold.storage.read_ahead import REQUEST_BYTES, open_file
from podfold.storage.store import (
    ChecksumAccumulator,
    PendingWriter,
    RenamingStore,
    create_file_modified_error,
    create_staging_url,
    create_upload_lost_error,
)
from podfold.storage.urls import get_parent_url, join_url

# The metadata field that identifies a file's version differs between file systems.
_VERSION_FIELDS = ("etag", "ETag", "mtime", "LastModified", "last_modified", "updated", "modify", "CRC")


class FsspecStore(RemoteStore, RenamingStore):
    def stat(self, url: str) -> FileInfo | None:
        with (
            _open_file_system("read", url) as (file_system, path),
            suppress(FileNotFoundError, NotADirectoryError),
        ):
            details = file_system.info(path)
            return None if details["type"] == "directory" else _create_file_info(url, details)
        return None

    def walk(self, directory: str) -> Iterator[FileInfo]:
        with _open_file_system("list", directory) as (file_system, root):
            details_by_path = file_system.find(root, detail=True, on_error=_raise_unless_missing)
        # The path in a chained URL, as in zip://logs::/archive.zip, is in its first link.
        first_link, separator, other_links = directory.partition("::")
        for path, details in details_by_path.items():
            if name := path.lstrip("/").removeprefix(root.strip("/")).lstrip("/"):
                yield _create_file_info(join_url(first_link, name) + separator + other_links, details)

    def get(self, url: str) -> bytes | None:
        with _open_file_system("read", url) as (file_system, path), suppress(FileNotFoundError):
            return bytes(file_system.cat_file(path))
        return None

    def put(self, url: str, data: bytes) -> None:
        with _open_file_system("write", url) as (file_system, path):
            file_system.makedirs(get_parent_url(path), exist_ok=True)
            file_system.pipe_file(path, data)

    def delete(self, urls: Collection[str]) -> None:
        for url in urls:
            with _open_file_system("delete", url) as (file_system, path), suppress(FileNotFoundError):
                file_system.rm_file(path)

    def begin_write(self, url: str, staging_directory: str) -> PendingWriter:
        return _FsspecWriter(url, create_staging_url(url, staging_directory))

    def can_complete(self, file: PendingFile) -> bool:
        return self.stat(file.handle) is not None or self._is_completed(file)

    def complete(self, file: PendingFile) -> FileInfo:
        if self.stat(file.handle) is not None:
            with _open_file_system("write", file.url) as (file_system, path):
                file_system.makedirs(get_parent_url(path), exist_ok=True)
                file_system.mv(fsspec.url_to_fs(file.handle)[1], path)
        elif not self._is_completed(file):
            raise create_upload_lost_error(file)
        if completed_file := self.stat(file.url):
            return completed_file
        raise create_upload_lost_error(file)

    def _fetch_range(self, file: FileInfo, start: int, end: int) -> bytes:
        data = b""
        with _open_file_system("read", file.url) as (file_system, path), suppress(FileNotFoundError):
            try:
                data = file_system.cat_file(path, start=start, end=end)
            except ValueError:  # fsspec raises it if an HTTP server ignores the Range header.
                if not file.url.startswith(("http://", "https://")):
                    raise
                data = _read_range_sequentially(file_system, path, start, end)
        if len(data) != end - start or self.stat(file.url) != FileInfo(file.url, file.size, file.version):
            raise create_file_modified_error(file)
        return data

    def _is_completed(self, file: PendingFile) -> bool:
        """Return whether the file at `file.url` has the size and checksum of the pending `file`."""
        stored_file = self.stat(file.url)
        if stored_file is None or stored_file.size != file.size:
            return False
        accumulator = ChecksumAccumulator()
        with open_file(self, stored_file) as stream:
            while block := stream.read1():
                accumulator.update(block)
        return accumulator.checksum == file.checksum


class _FsspecWriter(PendingWriter):
    def __init__(self, url: str, staging_url: str) -> None:
        self._url = url
        self._staging_url = staging_url
        self._accumulator = ChecksumAccumulator()
        with _open_file_system("write", staging_url) as (file_system, path):
            file_system.makedirs(get_parent_url(path), exist_ok=True)
            self._file = file_system.open(path, "wb")

    def write(self, data: Buffer) -> int:
        with _translate_errors("write", self._url):
            self._file.write(bytes(data))
        return self._accumulator.update(data)

    def finish(self) -> PendingFile:
        with _translate_errors("write", self._url):
            self._file.close()
        return PendingFile(self._url, self._staging_url, self._accumulator.size, self._accumulator.checksum)

    def abort(self) -> None:
        with suppress(JobError):  # Preserve the task's own error. `abort_all` retries.
            self.finish()
            FsspecStore().delete([self._staging_url])


def _raise_unless_missing(error: OSError) -> None:
    """Raise `error` unless the path is missing. By default `find` omits a directory that it cannot list."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def _read_range_sequentially(file_system: Any, path: str, start: int, end: int) -> bytes:
    """Return the bytes `start:end` of a file by streaming it from offset 0."""
    with file_system.open(path, "rb", block_size=0) as stream:
        data, offset = bytearray(), 0
        while offset < end and (chunk := stream.read(min(REQUEST_BYTES, end - offset))):
            data += chunk[max(0, start - offset) :]
            offset += len(chunk)
    return bytes(data)


def _create_file_info(url: str, details: Mapping[str, Any]) -> FileInfo:
    if details.get("size") is None:
        raise JobError(
            f"Cannot read {url}: the server does not report its size. Copy it to a local disk or to S3."
        )
    version = next((details[name] for name in _VERSION_FIELDS if name in details), "")
    return FileInfo(url, details["size"], str(version))


@contextmanager
def _open_file_system(action: str, url: str) -> Iterator[tuple[Any, str]]:
    """Yield the file system of `url` and the path in it, and translate the errors of `action`."""
    with _translate_errors(action, url):
        file_system, path = fsspec.url_to_fs(url)
        file_system.invalidate_cache()  # Other processes also write to it.
        yield file_system, path


@contextmanager
def _translate_errors(action: str, url: str) -> Iterator[None]:
    """Convert an fsspec exception to a JobError or RetryableError that says "Cannot {action} {url}"."""
    try:
        yield
    except JobError:
        raise
    except (ImportError, ValueError, PermissionError, NotImplementedError) as error:
        reason = str(error) or "the file system does not support this operation"
        raise JobError(f"Cannot {action} {url}: {reason}") from error
    except Exception as error:  # Each file system has its own exception types.
        raise RetryableError(f"Cannot {action} {url}: {type(error).__name__}: {error}") from error
