"""Detection of Delta Lake, Hudi and Iceberg tables, whose directories also contain deleted rows."""

import re
from collections.abc import Iterator, Sequence
from itertools import compress, islice

from podfold.common.concurrency import map_parallel
from podfold.common.errors import JobError
from podfold.schema.files import SUCCESS_FILE, FileInfo
from podfold.storage.globs import Glob
from podfold.storage.store import Store
from podfold.storage.urls import get_basename, get_parent_url, is_below, join_url

_FORMAT_BY_METADATA_NAME = {
    "_delta_log": "Delta Lake",
    ".hoodie": "Hudi",
    ".hoodie_partition_metadata": "Hudi",
    "metadata": "Iceberg",
}
_METADATA_PATH = re.compile(
    r"(?:\A|/)(_delta_log|\.hoodie|\.hoodie_partition_metadata|metadata(?=/[^/]*\.metadata\.json))(?:/|\Z)"
)

# An unrelated directory named `metadata` may be of any size.
_MAX_PROBED_FILES = 10_000


class MetadataRecorder:
    """A `PathFilter` that delegates to `glob`, and records the metadata files among the listed paths."""

    def __init__(self, glob: Glob) -> None:
        self.prefix = glob.prefix
        self.table_metadata_paths: set[str] = set()
        self.possible_iceberg_paths: set[str] = set()  # Directories named `metadata` that were not listed.
        self.success_paths: list[str] = []
        self._glob = glob

    def may_contain_matches(self, directory: str) -> bool:
        self._record_path(directory)
        if get_basename(directory) == "metadata":
            self.possible_iceberg_paths.add(directory)
        return self._glob.may_contain_matches(directory)

    def matches(self, file: str) -> bool:
        self._record_path(file)
        if get_basename(file) == SUCCESS_FILE and self._glob.may_contain_matches(file.rpartition("/")[0]):
            self.success_paths.append(file)
        return self._glob.matches(file)

    def _record_path(self, path: str) -> None:
        if ("_delta_log" in path or ".hoodie" in path or "metadata" in path) and (
            match := _METADATA_PATH.search(path)
        ):
            self.table_metadata_paths.add(path[: match.end(1)])


def check_not_in_table(
    store: Store, directory: str, recorder: MetadataRecorder, files: Sequence[FileInfo]
) -> None:
    """Raise JobError if one of `files`, which a search of `directory` selected, is data of a table."""
    first_link, separator, other_links = directory.partition("::")
    chain = separator + other_links
    metadata_urls = {join_url(first_link, path) for path in recorder.table_metadata_paths}
    candidate_urls = [join_url(first_link, path) for path in recorder.possible_iceberg_paths]
    if any(".parquet" in file.url for file in files):
        candidate_urls += _list_unsearched_metadata_urls(first_link, is_fully_listed=not recorder.prefix)
    has_metadata = map_parallel(lambda url: _has_table_metadata(store, url, chain), candidate_urls)
    metadata_urls.update(compress(candidate_urls, has_metadata))
    for metadata_url in sorted(metadata_urls):
        table_url = get_parent_url(metadata_url)
        if any(is_below(table_url, file.url) and not is_below(metadata_url, file.url) for file in files):
            name = get_basename(metadata_url)
            raise JobError(
                f"The input {table_url} is a table in {_FORMAT_BY_METADATA_NAME[name]} format (it contains "
                f"{name}), so its files may include deleted and duplicate rows. Export the table to "
                "plain Parquet files, and pass those to --input (spec.input.paths)."
            )


def _list_unsearched_metadata_urls(directory: str, *, is_fully_listed: bool) -> Iterator[str]:
    """Yield the possible metadata of a table whose root, partition or `data/` is `directory`."""
    roots = [] if is_fully_listed else [directory]
    while "=" in get_basename(directory) or get_basename(directory) == "data":
        directory = get_parent_url(directory)
        if directory.endswith(":/"):  # The name was that of a bucket or a host.
            break
        roots.append(directory)
    return (join_url(root, name) for root in roots for name in ("_delta_log", ".hoodie", "metadata"))


def _has_table_metadata(store: Store, url: str, chain: str) -> bool:
    try:
        files = islice(store.walk(url + chain), _MAX_PROBED_FILES)
        return any(get_basename(url) != "metadata" or ".metadata.json" in file.url for file in files)
    except JobError:  # The credentials may permit listing only the input itself.
        return False
