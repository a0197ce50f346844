"""Expands input paths, which may be files, directories or globs, to a list of files."""

import os
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import chain
from operator import attrgetter
from os import PathLike

import msgspec

from podfold.common.concurrency import map_parallel
from podfold.common.errors import JobError, RefusedError, RetryableError
from podfold.schema.files import SUCCESS_FILE, FileInfo
from podfold.storage import urls
from podfold.storage.globs import Glob, expand_braces, split_glob
from podfold.storage.partitions import add_partition_columns
from podfold.storage.registry import StoreRegistry
from podfold.storage.store import Store
from podfold.storage.tables import MetadataRecorder, check_not_in_table


def find_files(
    stores: StoreRegistry, paths: Iterable[str | PathLike[str]], *, exclude: str | None = None
) -> list[FileInfo]:
    """Return the files that `paths` match, without duplicates or files in the output directory `exclude`.

    Raise RefusedError if a path matches nothing, or only files in `exclude`.
    """
    input_paths = [os.fspath(path) for path in paths]
    try:
        matches = map_parallel(partial(_match_path, stores), input_paths)
    except RetryableError:
        raise
    except JobError as error:
        raise RefusedError(str(error)) from None

    resolve_file_url = partial(_resolve_file_url, cache(urls.resolve_url))
    output_url = urls.resolve_url(urls.normalize_url(exclude)) if exclude else None
    files: dict[str, FileInfo] = {}
    for input_path, matched_files in zip(input_paths, matches, strict=True):
        if matched_files is None:
            raise RefusedError(
                f"The input {input_path} does not exist, or matches no file. Check --input "
                "(spec.input.paths). In a directory, names that begin with _ or . are skipped."
            )
        resolved_files = [
            (resolve_file_url(file.url), file) for file in sorted(matched_files, key=attrgetter("url"))
        ]
        included_files = [
            (real_url, file)
            for real_url, file in resolved_files
            if output_url is None or not urls.is_below(output_url, real_url)
        ]
        if resolved_files and not included_files:
            raise RefusedError(
                f"The output directory {exclude} contains the input {input_path}. "
                "Change --output (spec.output.path)."
            )
        for real_url, file in included_files:
            files.setdefault(real_url, file)
    return list(files.values())


def _match_path(stores: StoreRegistry, path: str) -> list[FileInfo] | None:
    """Return the files of `path`, or None if it does not exist. A result without part files yields []."""
    url = urls.normalize_url(path)
    base_directory, files = _match_without_braces(stores, url, is_directory=path.endswith("/"))
    if files is None and len(patterns := expand_braces(url)) > 1:
        base_directory, _ = split_glob(url.replace("{", "*")) or (url, None)
        match_pattern = partial(_match_without_braces, stores, is_directory=path.endswith("/"))
        results = map_parallel(match_pattern, list(map(urls.normalize_url, patterns)))
        matches = [matched_files for _, matched_files in results if matched_files is not None]
        files = list(chain.from_iterable(matches)) if matches else None
    return files and add_partition_columns(base_directory, files)


def _match_without_braces(
    stores: StoreRegistry, url: str, *, is_directory: bool
) -> tuple[str, list[FileInfo] | None]:
    """Return the searched directory and its files. A `url` that exists is never treated as a glob."""
    store = stores.get_store(url)
    file = None if is_directory else store.stat(url)
    # In an object store, an empty file may be a marker for a directory of the same name.
    if not (file and file.size) and (files := _search_directory(store, url, Glob())) is not None:
        return url, files
    if file:
        return urls.get_parent_url(url.partition("::")[0]), [file]
    if glob := split_glob(url):
        return glob[0], _search_directory(store, *glob)
    return url, None


def _search_directory(store: Store, directory: str, glob: Glob) -> list[FileInfo] | None:
    recorder = MetadataRecorder(glob)
    if files := list(store.list_matching_files(directory, recorder)):
        check_not_in_table(store, directory, recorder, files)
        return files
    # A store does not list `_SUCCESS` under a prefix such as `part-`.
    success_paths = [SUCCESS_FILE] if glob.prefix.startswith("part") else recorder.success_paths
    return (
        [] if any(_is_empty_result(store, urls.join_url(directory, path)) for path in success_paths) else None
    )


def _is_empty_result(store: Store, success_url: str) -> bool:
    """Return whether `success_url` marks a Parquet result without records, which has no part files."""
    try:
        return msgspec.json.decode(store.get(success_url) or b"", type=dict[str, object]).get("files") == []
    except msgspec.DecodeError:
        return False


def _resolve_file_url(resolve_directory: Callable[[str], str], url: str) -> str:
    """Return `urls.resolve_url(url)`, with one system call per file if `resolve_directory` is cached."""
    if not urls.is_local(url) or os.path.islink(url):  # noqa: PTH114 - pathlib is ten times slower.
        return urls.resolve_url(url)
    return urls.join_url(resolve_directory(urls.get_parent_url(url)), urls.get_basename(url))
