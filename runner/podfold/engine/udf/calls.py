"""Calls of user functions: instantiation, validation of their results, and error reporting."""

import contextlib
import errno
import reprlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from podfold.common.errors import JobError, RetryableError
from podfold.engine.context import BadRecordTracker, CorruptSegmentError, ProgressTracker
from podfold.job.step import Function
from podfold.job.tracebacks import format_user_traceback

format_repr = reprlib.Repr(maxstring=200, maxother=200, maxdict=12, maxlist=12, maxtuple=12).repr


class CallBatch(NamedTuple):
    """The arguments of a sequence of calls to a user function."""

    arguments: Iterable[tuple[Any, Any]]
    describe_call: Callable[[Any, Any], str]  # From a key and a value, such as "on the key 'a'".
    url: str | None = None
    function: Function | None = None  # If set, it is called instead of the user's function.
    get_progress: Callable[[], Hashable] = tuple  # Changes as `arguments` is consumed.


def describe_key(key: object, _: object = None) -> str:
    return f"on the key {format_repr(key)}"


class UserFunction:
    """A user's function for the duration of one task. A class is instantiated once.

    `role` names the function in errors. Without `bad_records`, any exception fails the task.
    """

    def __init__(self, role: str, function: Function, bad_records: BadRecordTracker | None = None) -> None:
        self.role = role
        self._bad_records = bad_records or BadRecordTracker()
        self.can_skip_records = self._bad_records.max_count > 0
        self.spool_directory = self._bad_records.spool_directory
        if isinstance(function, type):
            with wrap_user_errors(role, "while it was being created"):
                function = function()
        self.function = function
        self.close: Function | None = getattr(function, "close", None)

    def append_close_call(self, batches: Iterable[CallBatch]) -> Iterator[CallBatch]:
        """Yield `batches`, then a batch that calls the function's `close()` if it has one."""
        url = None
        for batch in batches:
            url = batch.url
            yield batch
        if (close := self.close) is not None:
            self._bad_records = (
                BadRecordTracker()
            )  # close() is not skippable: it may emit results of many records.
            self.can_skip_records = False
            yield CallBatch([(None, None)], lambda *_: "in close()", url, function=lambda *_: close())

    def handle_error(self, error: BaseException, batch: CallBatch, key: object, value: object) -> None:
        """Count the call with `key` and `value` as a bad record, or raise if `error` cannot be skipped."""
        _raise_or_skip(error, self.role, lambda: batch.describe_call(key, value), self._bad_records)


@contextlib.contextmanager
def wrap_user_errors(role: str, location: str) -> Iterator[None]:
    """Re-raise an exception from user code with `role` and `location` in its message."""
    try:
        yield
    except (Exception, SystemExit) as error:
        _raise_or_skip(error, role, lambda: location, BadRecordTracker())


def map_user_function(
    role: str,
    function: Function,
    items: list[Any],
    describe_item: Callable[[Any], str],
    progress: ProgressTracker,
) -> list[Any]:
    """Return `function(item)` for each of `items`. An error names `role` and `describe_item(item)`."""
    results: list[Any] = []
    try:
        # Not `map`, which would treat a StopIteration from `function` as the end of `items`.
        with progress.register_probe(lambda: len(results)):
            for item in items:
                results.append(function(item))
    except (Exception, SystemExit) as error:
        _raise_or_skip(error, role, lambda: describe_item(items[len(results)]), BadRecordTracker())
    return results


def _raise_or_skip(
    error: BaseException, role: str, describe_call: Callable[[], str], bad_records: BadRecordTracker
) -> None:
    """Propagate an infrastructure `error`, fail the job for a JobError, and pass others to `bad_records`."""
    is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    if is_disk_full or isinstance(error, CorruptSegmentError | MemoryError | RetryableError):
        raise error
    if isinstance(error, JobError):
        raise JobError(f"The {role} failed {describe_call()}:\n{error}") from error
    bad_records.skip_record(
        lambda: f"The {role} failed {describe_call()}:\n{format_user_traceback(error)}", RetryableError, error
    )


def convert_to_pairs(result: Any) -> Iterable[Any]:
    """Return a function's non-generator `result` as an iterable of pairs, or raise JobError."""
    if result is None:
        return ()
    if type(result) is list:
        return result
    # A tuple of two pairs is indistinguishable from one pair of tuples, so non-empty tuples are rejected.
    is_single_value = isinstance(result, str | bytes | Mapping) or (
        isinstance(result, tuple) and len(result) > 0
    )
    if is_single_value or not isinstance(result, Iterable):
        raise JobError(
            f"Expected an iterable of pairs, but the function returned {format_repr(result)}. "
            "Use `yield key, value`, or return a list of (key, value) pairs."
        )
    return result


def validate_pair(pair: object) -> None:
    """Raise JobError unless `pair` is a tuple or list of length 2. Unpacking alone would accept "ab"."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise JobError(
            f"Expected a (key, value) pair, got {type(pair).__name__} {format_repr(pair)}. "
            "Use `yield key, value`."
        ) from None
