"""The bundle: a zip of a job's code and side files. Identical files produce identical bytes."""

import io
import os
import shlex
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from podfold.common.errors import RefusedError
from podfold.common.limits import MAX_BUNDLE_BYTES, MIB
from podfold.schema.files import LOGS_DIRECTORY, SUCCESS_FILE, WORK_DIRECTORY
from podfold.schema.spec import DEFAULT_ENTRY, ConfigMapCode, JobSpec, StreamingCode

type UrlFetcher = Callable[[str], bytes]

# Contains only the job file. It is not on `sys.path`, so a job named `csv.py` shadows no module.
ENTRY_DIRECTORY = ".podfold"

# Directories that tools generate. Hidden files such as `.env` are excluded: they may contain credentials.
_EXCLUDED_NAMES = ("__pycache__", "__MACOSX", "node_modules")

# A directory that contains one of these is a virtual environment or the output of a job.
_EXCLUDED_DIRECTORY_MARKERS = ("pyvenv.cfg", SUCCESS_FILE, WORK_DIRECTORY, LOGS_DIRECTORY)

# Object stores and ConfigMaps have no executable bit, so executables are detected by their magic number.
_EXECUTABLE_MAGIC_NUMBERS = (b"#!", b"\x7fELF")


class BundleFile(NamedTuple):
    name: str
    data: bytes
    executable: bool = False


def build_bundle(spec: JobSpec, fetch_url: UrlFetcher, code_directory: str | None) -> bytes:
    """Return the zip of the code and side files of `spec`.

    `fetch_url` downloads a remote file. `code_directory` is the mount path of `spec.code.configMap`.
    """
    files: dict[str, BundleFile] = {}
    total_bytes = 0
    for file in chain(_read_code(spec, fetch_url, code_directory), _read_side_files(spec, fetch_url)):
        if files.setdefault(file.name, file).data != file.data:
            raise RefusedError(
                f"Two of the job's files are named {file.name}. "
                "Rename one with PATH#NAME in --file (spec.files)."
            )
        total_bytes += len(file.data)
        check_bundle_size(total_bytes, file.name)
    return _create_zip(files.values(), split_command_words(spec.code.streaming))


def check_bundle_size(size_bytes: int, name: str) -> None:
    """Raise RefusedError if `size_bytes`, which includes the file `name`, exceeds MAX_BUNDLE_BYTES."""
    if size_bytes > MAX_BUNDLE_BYTES:
        raise RefusedError(
            f"With {name}, the job's code and side files exceed {MAX_BUNDLE_BYTES // MIB} MiB. "
            "Read large data with --input (spec.input.paths), or build it into the image."
        )


def validate_bundle_path(name: str, origin: str) -> str:
    """Return `name` normalized. Raise RefusedError, which cites `origin`, if it escapes the bundle."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise RefusedError(
            f"{origin}: {name!r} is outside the job's working directory. "
            "Expected a relative path without `..`."
        )
    return str(path)


def split_side_file(entry: str) -> tuple[str, str]:
    """Split `entry`, which is `URL` or `URL#NAME`, into the URL and the name in the working directory."""
    url, _, name = entry.rpartition("#")
    if not url or Path(entry).exists():
        return entry, PurePosixPath(entry).name
    return url, validate_bundle_path(name, entry)


def is_bundled_wheel(requirement: str) -> bool:
    """Return whether `requirement` is a wheel that pip cannot fetch on a worker, such as one on S3."""
    scheme, separator, _ = requirement.partition("://")
    is_store_url = bool(separator) and scheme.isalnum() and scheme not in ("http", "https")
    return requirement.endswith(".whl") and (is_store_url or requirement.startswith("/"))


def split_command_words(code: StreamingCode | None) -> set[str]:
    """Return the shell words of the Streaming commands in `code`, which include the names of its scripts."""
    words: set[str] = set()
    for command in (code.mapper, code.combiner, code.reducer) if code else ():
        lexer = shlex.shlex(command or "", posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            words.update(word.removeprefix("./") for word in lexer)
        except ValueError:
            continue  # The shell may accept quoting that shlex rejects.
    return words


def read_zip(archive: BundleFile) -> Iterator[BundleFile]:
    """Yield the files in `archive`. A single top-level directory that contains job.py is stripped."""
    try:
        with zipfile.ZipFile(io.BytesIO(archive.data)) as zip_file:
            members = {
                validate_bundle_path(member.filename, archive.name): member
                for member in zip_file.infolist()
                if not member.is_dir() and set(member.filename.split("/")).isdisjoint(_EXCLUDED_NAMES)
            }
            check_bundle_size(sum(member.file_size for member in members.values()), archive.name)
            top_level_names = {name.partition("/")[0] for name in members}
            root = top_level_names.pop() if len(top_level_names) == 1 else ""
            prefix = f"{root}/" if f"{root}/job.py" in members and not root.startswith(".") else ""
            for name, member in members.items():
                yield BundleFile(name.removeprefix(prefix), zip_file.read(member), is_executable(member))
    except (zipfile.BadZipFile, RuntimeError) as error:
        raise RefusedError(f"{archive.name} cannot be read as a zip: {error}.") from None


def is_executable(member: zipfile.ZipInfo) -> bool:
    return bool(member.external_attr >> 16 & 0o111)


def _read_code(spec: JobSpec, fetch_url: UrlFetcher, code_directory: str | None) -> Iterator[BundleFile]:
    code = spec.code
    if code.inline is not None:
        yield from _expand_job_file(BundleFile(spec.file_name, code.inline.encode()))
    elif code.config_map and code_directory:
        yield from _read_config_map(code.config_map, Path(code_directory))
    elif code.url and Path(code.url).is_dir():
        if not Path(code.url, DEFAULT_ENTRY).is_file():
            raise _create_missing_entry_error(code.url)
        yield from _read_directory(Path(code.url), [*spec.input.paths, spec.output.path])
    elif code.url:
        yield from _expand_job_file(_read_file(code.url, PurePosixPath(code.url).name, fetch_url))


def _read_config_map(config_map: ConfigMapCode, mount_directory: Path) -> Iterator[BundleFile]:
    files = {file.name: file for file in _read_directory(mount_directory)}
    key = config_map.key or (next(iter(files)) if len(files) == 1 else DEFAULT_ENTRY)
    if key not in files:
        raise RefusedError(
            f"The ConfigMap {config_map.name} has no key {key}. "
            f"Set spec.code.configMap.key to one of: {', '.join(sorted(files))}."
        )
    yield from _expand_job_file(files.pop(key))
    yield from files.values()


def _expand_job_file(file: BundleFile) -> list[BundleFile]:
    """Return the members of `file` if it is a zip, and otherwise `file` itself in ENTRY_DIRECTORY."""
    if not file.name.endswith(".zip"):
        return [BundleFile(f"{ENTRY_DIRECTORY}/{file.name}", file.data)]
    files = list(read_zip(file))
    if not any(name == DEFAULT_ENTRY or name.startswith(f"{ENTRY_DIRECTORY}/") for name, *_ in files):
        raise _create_missing_entry_error(file.name)
    return files


def _create_missing_entry_error(origin: str) -> RefusedError:
    return RefusedError(f"{origin} has no {DEFAULT_ENTRY}, the entry point of a job directory or zip.")


def _read_side_files(spec: JobSpec, fetch_url: UrlFetcher) -> Iterator[BundleFile]:
    for entry in chain(spec.files, filter(is_bundled_wheel, spec.requirements)):
        url, name = split_side_file(entry)
        if Path(url).is_dir():
            for file in _read_directory(Path(url), [spec.output.path]):
                yield file._replace(name=f"{name}/{file.name}")
        else:
            yield _read_file(url, name, fetch_url)


def _read_file(url: str, name: str, fetch_url: UrlFetcher) -> BundleFile:
    return BundleFile(name, fetch_url(url)) if "://" in url else _read_local_file(Path(url), name)


def _read_local_file(path: Path, name: str) -> BundleFile:
    try:
        status = path.stat()
        check_bundle_size(status.st_size, str(path))
        return BundleFile(name, path.read_bytes(), bool(status.st_mode & 0o111))
    except OSError as error:
        raise RefusedError(f"Cannot read {path}: {error.strerror}.") from None


def _read_directory(directory: Path, data_patterns: Collection[str] = ()) -> Iterator[BundleFile]:
    """Yield the files below `directory`, except hidden ones and matches of `data_patterns`."""
    for parent_name, subdirectory_names, file_names in os.walk(directory, followlinks=True):
        parent = Path(parent_name)
        subdirectory_names[:] = [
            name
            for name in subdirectory_names
            if _is_included(parent / name, data_patterns) and _is_code_directory(parent / name)
        ]
        for name in file_names:
            if _is_included(path := parent / name, data_patterns) and path.is_file():
                yield _read_local_file(path, path.relative_to(directory).as_posix())


def _is_included(path: Path, data_patterns: Collection[str]) -> bool:
    """Return whether to bundle `path`. `data_patterns` are the job's input and output paths or globs."""
    if path.name.startswith(".") or path.name in _EXCLUDED_NAMES:
        return False
    return path.suffix == ".py" or not any(
        str(path) == pattern or path.full_match(pattern) for pattern in data_patterns
    )


def _is_code_directory(directory: Path) -> bool:
    is_cycle = directory.is_symlink() and directory.parent.resolve().is_relative_to(directory.resolve())
    return not is_cycle and not any(os.path.lexists(directory / name) for name in _EXCLUDED_DIRECTORY_MARKERS)


def _create_zip(files: Iterable[BundleFile], command_words: set[str]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data, has_executable_bit in sorted(files):
            member = zipfile.ZipInfo(name)
            is_program = (
                has_executable_bit or name in command_words or data.startswith(_EXECUTABLE_MAGIC_NUMBERS)
            )
            member.external_attr = (0o100755 if is_program else 0o100644) << 16
            archive.writestr(member, data, zipfile.ZIP_ZSTANDARD)
    return buffer.getvalue()
