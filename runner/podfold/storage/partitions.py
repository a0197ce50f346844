"""Hive partition columns: the `name=value/` directories in an input file's path."""

from collections.abc import Iterable
from functools import cache
from urllib.parse import unquote

from podfold.schema.files import FileInfo, PartitionColumns
from podfold.storage.urls import get_relative_path

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"


def add_partition_columns(base_directory: str, files: Iterable[FileInfo]) -> list[FileInfo]:
    """Return `files` with the columns of their directories below `base_directory`."""
    parse_directory = cache(_parse_directory)
    return [
        FileInfo(
            file.url,
            file.size,
            file.version,
            parse_directory(get_relative_path(base_directory, file.url).rpartition("/")[0]),
        )
        if "=" in file.url
        else file
        for file in files
    ]


def _parse_directory(relative_path: str) -> PartitionColumns:
    columns = {}
    for component in relative_path.split("/"):
        name, equals, value = component.partition("=")
        if name and equals:
            columns[_decode_percent(name)] = None if value == _NULL_VALUE else _decode_percent(value)
    return tuple(columns.items())


def _decode_percent(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:  # The writer did not percent-encode, as in `sale=50%ab`.
        return text
