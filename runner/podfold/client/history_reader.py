"""Reading the history and the logs of a run from its output directory."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self

import msgspec

from podfold.common.errors import RefusedError
from podfold.schema.history import COORDINATOR_LOG, HISTORY_FILE, AttemptRecord, History, get_task_log_path
from podfold.storage.registry import StoreRegistry
from podfold.storage.store import Store
from podfold.storage.urls import join_url, normalize_url

COORDINATOR_SOURCE = "coordinator"

# Prevents path traversal: an attempt name becomes part of a path, and any writer of the directory can set it.
ATTEMPT_NAME_PATTERN = r"[\w-]+"

# Each log takes one round trip, and a job can have thousands of logs.
LOG_PREFETCH_COUNT = 32


class LogLine(NamedTuple):
    source: str  # An attempt name, a pod name or COORDINATOR_SOURCE.
    text: str


@dataclass(frozen=True)
class HistoryReader:
    """The parsed `history` of the output directory at `url`, and access to its logs."""

    store: Store
    url: str
    history: History

    @classmethod
    def open(cls, output_directory: str, store: Store | None = None) -> Self:
        """Read the history in `output_directory`. The default `store` uses the user's credentials."""
        url = normalize_url(output_directory)
        history_url = join_url(url, HISTORY_FILE)
        store = store or StoreRegistry().get_store(url)
        data = store.get(history_url)
        if data is None:
            raise RefusedError(
                f"{url} has no {HISTORY_FILE}. Expected the output directory of a job that has started. "
                "If a cluster job did not start, `podfold status NAME` shows the reason."
            )
        try:
            return cls(store, url, msgspec.json.decode(data, type=History))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise RefusedError(f"{history_url} is not a valid history file: {error}.") from error

    @property
    def attempts(self) -> list[AttemptRecord]:
        return [attempt for step in self.history.steps for attempt in step.attempts]

    def read_coordinator_log(self) -> str:
        return self._read_text(COORDINATOR_LOG)

    def read_attempt_log(self, attempt: AttemptRecord) -> str:
        """Return the log of `attempt`, or "" if it has no log or an invalid name."""
        is_readable = attempt.has_log and re.fullmatch(ATTEMPT_NAME_PATTERN, attempt.attempt)
        return self._read_text(get_task_log_path(attempt.attempt)) if is_readable else ""

    def read_log_lines(self, is_selected: Callable[[str], bool]) -> Iterator[LogLine]:
        """Yield the coordinator's log and then the attempts' logs, for sources that pass `is_selected`.

        Failed attempts come last, so that they remain visible in a terminal.
        """
        if is_selected(COORDINATOR_SOURCE):
            yield from split_log_lines(COORDINATOR_SOURCE, self.read_coordinator_log())
        attempts = [attempt for attempt in self.attempts if is_selected(attempt.attempt)]
        attempts.sort(key=lambda attempt: attempt.state == "failed")
        with ThreadPoolExecutor() as pool:
            logs = pool.map(self.read_attempt_log, attempts, buffersize=LOG_PREFETCH_COUNT)
            for attempt, log in zip(attempts, logs, strict=True):
                yield from split_log_lines(attempt.attempt, log)
                if attempt.state in {"failed", "lost"} and attempt.message not in log:
                    yield from split_log_lines(attempt.attempt, attempt.message)

    def _read_text(self, relative_path: str) -> str:
        return (self.store.get(join_url(self.url, relative_path)) or b"").decode(errors="backslashreplace")


def split_log_lines(source: str, text: str) -> list[LogLine]:
    return [LogLine(source, line) for line in text.removesuffix("\n").split("\n")] if text else []


def is_task_match(source: str, task_filter: str | None) -> bool:
    """Return whether `task_filter` is None or equals consecutive dash-separated components of `source`.

    Leading zeros are ignored: `map-3` matches `step1-map-00003-2`, but not `step1-map-00030-2`.
    """
    return task_filter is None or _normalize_name(task_filter) in _normalize_name(source)


def _normalize_name(name: str) -> str:
    return "".join(f"-{component.lstrip('0') or '0'}" for component in name.split("-")) + "-"
