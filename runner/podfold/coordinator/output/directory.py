"""Access to the files of an output directory. A file's *name* is its path relative to that directory."""

import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from podfold.common.concurrency import map_parallel
from podfold.schema.files import WORK_DIRECTORY
from podfold.storage.store import Store
from podfold.storage.urls import get_relative_path, join_url

LEASES_DIRECTORY = f"{WORK_DIRECTORY}/claims"
RENEWALS_DIRECTORY = f"{WORK_DIRECTORY}/renewals"
JOURNAL_DIRECTORY = f"{WORK_DIRECTORY}/journal"
STAGING_DIRECTORY = f"{WORK_DIRECTORY}/staging"
DATA_DIRECTORY = f"{WORK_DIRECTORY}/data"


class ParallelMap(Protocol):
    """Calls `request` for every item, in any order or concurrently. The results are in item order."""

    def __call__[T, R](self, request: Callable[[T], R], items: Collection[T], /) -> list[R]: ...


@dataclass(frozen=True)
class OutputDirectory:
    """The directory `url` in `store`."""

    store: Store
    url: str
    map_parallel: ParallelMap = map_parallel

    def get_url(self, name: str) -> str:
        return join_url(self.url, name)

    def list_names(self, subdirectory: str | None = None) -> list[str]:
        """Return the sorted names of all files, recursively, or only of those in `subdirectory`."""
        files = self.store.walk(self.get_url(subdirectory) if subdirectory else self.url)
        return sorted(get_relative_path(self.url, file.url) for file in files)

    def get(self, name: str) -> bytes | None:
        return self.store.get(self.get_url(name))

    def put(self, name: str, data: bytes) -> None:
        self.store.put(self.get_url(name), data)

    def put_all(self, files: Mapping[str, bytes]) -> None:
        self.map_parallel(lambda name: self.put(name, files[name]), files)

    def delete(self, names: Collection[str]) -> None:
        if names:
            self.store.delete([self.get_url(name) for name in names])

    def run_parallel(self, *calls: Callable[[], object]) -> None:
        self.map_parallel(operator.call, calls)


def is_in_directory(directory: str, name: str) -> bool:
    return name.startswith(f"{directory}/")
