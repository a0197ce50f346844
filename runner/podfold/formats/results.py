"""Reading the committed output of a job."""

from collections.abc import Iterator
from os import PathLike

import msgspec

from podfold.common.concurrency import map_parallel
from podfold.common.errors import JobError, RefusedError
from podfold.formats.base import create_part_modified_error
from podfold.formats.file_names import infer_output_format, is_part_name
from podfold.formats.registry import read_part
from podfold.job.step import Pair
from podfold.schema.files import SUCCESS_FILE, FileSplit
from podfold.schema.history import SuccessManifest
from podfold.storage.registry import StoreRegistry
from podfold.storage.urls import get_basename, get_parent_url, join_url, normalize_url


def read_output(stores: StoreRegistry, directory: str | PathLike[str]) -> Iterator[Pair]:
    """Yield the pairs of the part files in `directory`, in order. Text parts yield only strings."""
    for part in find_parts(stores, normalize_url(directory)):
        yield from read_part(stores, part)


def find_parts(stores: StoreRegistry, directory: str) -> list[FileSplit]:
    """Return the part files that `_SUCCESS` in `directory` lists. Raise JobError if a size differs."""
    store = stores.get_store(directory)
    encoded_manifest = store.get(join_url(directory, SUCCESS_FILE))
    if encoded_manifest is None and is_part_name(get_basename(directory)):
        raise RefusedError(f"{directory} is a part file. Pass its directory, {get_parent_url(directory)}.")
    if encoded_manifest is None:
        raise RefusedError(
            f"{directory} is not the output directory of a finished job: it has no _SUCCESS file."
        )
    try:
        entries = msgspec.json.decode(encoded_manifest, type=SuccessManifest).files
    except msgspec.DecodeError:
        raise JobError(
            f"{directory} is another program's output: its _SUCCESS file is not a podfold manifest."
        ) from None
    urls = [join_url(directory, entry.name) for entry in entries]
    parts = []
    for url, entry, file in zip(urls, entries, map_parallel(store.stat, urls), strict=True):
        if file is None or file.size != entry.size:
            raise create_part_modified_error(url)
        parts.append(FileSplit(file, infer_output_format(url), 0, file.size))
    return parts
