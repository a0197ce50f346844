"""The local file system store. It uses str paths, since pathlib costs more than reading a small file."""
# ruff: noqa: PTH103, PTH105, PTH106, PTH108, PTH112, PTH116, PTH123

import errno
import fcntl
import os
import secrets
import stat
from collections.abc import Buffer, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from podfold.common.errors import JobError, RefusedError, RetryableError
from podfold.schema.files import WORK_DIRECTORY, FileInfo, PendingFile
from podfold.storage.store import (
    ChecksumAccumulator,
    PathFilter,
    PendingWriter,
    RenamingStore,
    create_file_modified_error,
    create_staging_url,
    create_upload_lost_error,
)
from podfold.storage.urls import get_basename, get_parent_url, is_below, join_url

# Files in a directory of this name are intermediate data, which can be recomputed and need no fsync.
_WORK_DIRECTORY_COMPONENT = f"/{WORK_DIRECTORY}/"

# A network file system or an overloaded machine may recover from these.
_TRANSIENT_ERRNOS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE, errno.ENOMEM)

# Another process may prune an empty directory between its creation and its use.
_MAX_CREATE_ATTEMPTS = 5


class LocalStore(RenamingStore):
    def stat(self, url: str) -> FileInfo | None:
        with _translate_errors("read", url), suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(url)
            return None if stat.S_ISDIR(status.st_mode) else _create_file_info(url, status)
        return None

    def walk(self, directory: str) -> Iterator[FileInfo]:
        for entry in _list_entries(directory):
            if entry.is_dir(follow_symlinks=False):
                yield from self.walk(entry.path)
            else:
                with _translate_errors("read", entry.path), suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=entry.is_file())
                    yield FileInfo(entry.path, status.st_size, _get_version(status))

    def list_matching_files(self, directory: str, path_filter: PathFilter) -> Iterator[FileInfo]:
        return _search_directory(directory, "", path_filter, (os.path.realpath(directory),))

    def read(self, file: FileInfo, start: int, end: int) -> bytes:
        try:
            descriptor = os.open(file.url, os.O_RDONLY)
            try:
                data = os.pread(descriptor, max(0, min(end, file.size) - start), start)
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            raise create_file_modified_error(file) from None
        except OSError as error:
            raise _translate_error(error, "read", file.url) from error
        if status.st_size != file.size or _get_version(status) != file.version:
            raise create_file_modified_error(file)
        return data

    def get(self, url: str) -> bytes | None:
        suppress_missing = suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError)
        with _translate_errors("read", url), suppress_missing, open(url, "rb") as file:
            return file.read()
        return None

    def put(self, url: str, data: bytes) -> None:
        temporary_path = join_url(get_parent_url(url), f".{get_basename(url)}.{secrets.token_hex(8)}.tmp")
        with _translate_errors("write", url):
            file = _create_file(temporary_path)
            try:
                with file:
                    file.write(data)
                    _sync_file(file, url)
                os.replace(temporary_path, url)
            finally:
                _remove_file(temporary_path)
            _sync_parent_directory(url)

    def delete(self, urls: Collection[str]) -> None:
        for url in urls:
            with _translate_errors("delete", url):
                _remove_file(url)
        for directory in set(map(get_parent_url, urls)):
            _prune_work_directories(directory)

    def begin_write(self, url: str, staging_directory: str) -> PendingWriter:
        return _LocalWriter(url, create_staging_url(url, staging_directory))

    def can_complete(self, file: PendingFile) -> bool:
        return any(self._stat_if_same_file(url, file) for url in (file.handle, file.url))

    def complete(self, file: PendingFile) -> FileInfo:
        if self._stat_if_same_file(file.handle, file):
            with _translate_errors("write", file.url), suppress(FileNotFoundError):
                os.makedirs(get_parent_url(file.url), exist_ok=True)
                os.replace(file.handle, file.url)
                _sync_parent_directory(file.url)
            _prune_work_directories(get_parent_url(file.handle))
        if completed_file := self._stat_if_same_file(file.url, file):
            return completed_file
        raise create_upload_lost_error(file)

    def abort_all(self, urls: Collection[str], staging_directory: str) -> None:
        super().abort_all(urls, staging_directory)
        _prune_work_directories(staging_directory)

    def _stat_if_same_file(self, url: str, file: PendingFile) -> FileInfo | None:
        """Return the file at `url` if it has the size and write token of the pending `file`, else None."""
        stored_file = self.stat(url)
        return stored_file if stored_file == FileInfo(url, file.size, file.write_token) else None


class _LocalWriter(PendingWriter):
    def __init__(self, url: str, temporary_path: str) -> None:
        self._url = url
        self._temporary_path = temporary_path
        self._accumulator = ChecksumAccumulator()
        with _translate_errors("write", url):
            self._file = _create_file(temporary_path)

    def write(self, data: Buffer) -> int:
        with _translate_errors("write", self._url):
            self._file.write(data)
        return self._accumulator.update(data)

    def finish(self) -> PendingFile:
        with _translate_errors("write", self._url), self._file:
            _sync_file(self._file, self._url)
            write_token = _get_version(os.fstat(self._file.fileno()))
        return PendingFile(
            self._url,
            self._temporary_path,
            self._accumulator.size,
            self._accumulator.checksum,
            write_token=write_token,
        )

    def abort(self) -> None:
        with suppress(OSError):  # Closing flushes, which fails again on a full disk.
            self._file.close()
        LocalStore().delete([self._temporary_path])


@contextmanager
def lock_directory(directory: str) -> Iterator[None]:
    """Create `directory` and hold an exclusive flock on it. The kernel releases it if the process exits."""
    with _translate_errors("write", directory):
        os.makedirs(directory, exist_ok=True)
        descriptor = os.open(directory, os.O_RDONLY)
    try:
        with _translate_errors("lock", directory):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RefusedError(
                    f"Another job is writing to {directory}. Wait for that job, "
                    "or change --output (spec.output.path)."
                ) from None
        yield
    finally:
        os.close(descriptor)


def _search_directory(
    directory: str, relative_prefix: str, path_filter: PathFilter, ancestors: tuple[str, ...]
) -> Iterator[FileInfo]:
    """Yield the files below `directory` whose path, after `relative_prefix`, matches `path_filter`.

    Symbolic links are followed, unless the target contains one of `ancestors`, the real paths of the
    directories that are being traversed.
    """
    for entry in _list_entries(directory):
        path = relative_prefix + entry.name
        try:
            if os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir():
                if path_filter.may_contain_matches(path):
                    real_path = os.path.realpath(entry.path)
                    if not any(is_below(real_path, ancestor) for ancestor in ancestors):
                        yield from _search_directory(
                            entry.path, path + "/", path_filter, (*ancestors, real_path)
                        )
            elif path_filter.matches(path):
                yield _create_file_info(entry.path, entry.stat())
        except OSError as error:
            raise _translate_error(
                error, "follow the link" if entry.is_symlink() else "read", entry.path
            ) from error


def _list_entries(directory: str) -> list[os.DirEntry[str]]:
    with _translate_errors("list", directory), suppress(FileNotFoundError, NotADirectoryError):
        return list(os.scandir(directory))
    return []


def _create_file_info(url: str, status: os.stat_result) -> FileInfo:
    """Return the FileInfo of `url`. Raise JobError unless it is a regular file with a UTF-8 name."""
    if not stat.S_ISREG(status.st_mode):
        raise JobError(f"{url} is a pipe or a device, which cannot be reread. Save its data to a file.")
    try:
        url.encode()
    except UnicodeEncodeError:
        raise JobError(f"The name of {os.fsencode(url)!r} is not valid UTF-8. Rename the file.") from None
    return FileInfo(url, status.st_size, _get_version(status))


def _get_version(status: os.stat_result) -> str:
    return str(status.st_mtime_ns)


def _create_file(path: str) -> BinaryIO:
    for _ in range(_MAX_CREATE_ATTEMPTS):
        with suppress(FileNotFoundError):
            os.makedirs(get_parent_url(path), exist_ok=True)
            return open(path, "xb")
    return open(path, "xb")


def _remove_file(path: str) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        os.unlink(path)


def _prune_work_directories(directory: str) -> None:
    """Remove `directory` and its parents while they are empty work directories, as an object store would."""
    with suppress(OSError):
        while _WORK_DIRECTORY_COMPONENT in directory + "/":
            with suppress(FileNotFoundError):
                os.rmdir(directory)
            directory = get_parent_url(directory)


def _sync_file(file: BinaryIO, url: str) -> None:
    file.flush()
    if _WORK_DIRECTORY_COMPONENT not in url:
        os.fsync(file.fileno())


def _sync_parent_directory(url: str) -> None:
    if _WORK_DIRECTORY_COMPONENT not in url:
        descriptor = os.open(get_parent_url(url), os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _translate_errors(action: str, url: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _translate_error(error, action, url) from error


def _translate_error(error: OSError, action: str, url: str) -> JobError:
    error_type = RetryableError if error.errno in _TRANSIENT_ERRNOS else JobError
    reason = "A parent path is a file, not a directory" if error.errno == errno.EEXIST else error.strerror
    return error_type(f"Cannot {action} {url}: {reason}.")
