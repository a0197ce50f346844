"""Formats an exception from user code as a traceback of the user's frames, with a remedy if one is known."""

import os
import re
import traceback
from pathlib import Path

from podfold.common.redaction import redact_secrets
from podfold.job.ignored_names import MRJOB_REMEDY, find_step_argument_remedy

_PODFOLD_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"
_STANDARD_LIBRARY_PREFIX = f"{Path(os.__file__).parent}{os.sep}"
_GENERATED_CODE_PREFIXES = ("<frozen ", "<string>")
_PACKAGE_DIRECTORIES = {"site-packages", "dist-packages"}
_DICT_USED_AS_STR = re.compile(r"got 'dict'|'dict' object has no attribute '(split|lower|strip|startswith)'")
_ITERATOR_USED_AS_LIST = re.compile(r"(_iterator|itertools\.chain)' (has no len|object is not subscriptable)")

# An exception's text may contain an entire record, but must fit in a terminal and in a job's status.
MAX_MESSAGE_CHARS = 2000


def format_user_traceback(error: BaseException) -> str:
    """Format `error` and its chained exceptions with only the user's frames, and with secrets redacted."""
    summary = traceback.TracebackException.from_exception(error)
    pending = [summary]
    while pending:
        exception = pending.pop()
        exception.stack = _filter_user_frames(exception.stack)
        if getattr(exception, "filename", None):
            exception.filename = _strip_working_directory(exception.filename or "")
        pending += filter(None, [exception.__cause__, exception.__context__, *(exception.exceptions or ())])
    parts = [
        part if len(part) <= MAX_MESSAGE_CHARS else f"{part[:MAX_MESSAGE_CHARS]}…\n"
        for part in map(redact_secrets, summary.format())
    ]
    return ("".join(parts) + _find_remedy(error, summary.stack)).rstrip()


def get_user_file_name(filename: str) -> str | None:
    """Return `filename` relative to the working directory, or None if it is podfold's or a library's."""
    is_library = filename.startswith(
        (_PODFOLD_PREFIX, _STANDARD_LIBRARY_PREFIX, *_GENERATED_CODE_PREFIXES)
    ) or _is_installed(filename)
    return None if is_library else _strip_working_directory(filename)


def _find_remedy(error: BaseException, stack: traceback.StackSummary) -> str:
    """Return a remedy, or "", for an `error` that the same code would not raise as a standalone script."""
    match error:
        case ModuleNotFoundError(name="mrjob"):
            return f"podfold does not run mrjob's classes. {MRJOB_REMEDY}"
        case TypeError(args=(str(text),)) if remedy := find_step_argument_remedy(text):
            return remedy
        case ModuleNotFoundError():
            return (
                "Declare a package in the job file's `# /// script` header or with --requirement "
                "(spec.requirements). Add your own module with --file (spec.files), or make the job a "
                "directory that contains job.py."
            )
        case FileNotFoundError(filename=str(name)) if not Path(name).is_absolute():
            return "A job runs in its own working directory. Add the file to it with --file (spec.files)."
        case KeyError(args=(str(name),)) if stack and _is_parameter_lookup(stack[-1], name):
            return f"Set the parameter with -p {name}=VALUE (spec.params)."
        case TypeError(args=(str(text),)) if _ITERATOR_USED_AS_LIST.search(text):
            return "If that object is a key's `values`: it is a single-pass iterator. Use list(values)."
        case TypeError(args=(str(text),)) | AttributeError(args=(str(text),)) if _DICT_USED_AS_STR.search(
            text
        ):
            return (
                "If that object is the record: CSV, JSON Lines and Parquet records are dicts. To read lines, "
                "set --input-format text (spec.input.format), or exclude such files with a glob."
            )
        case SystemExit() if stack and "breakpoint()" in (stack[-1].line or ""):
            return "A task has no terminal. To stop in a debugger, run the job with podfold.testing.run."
    return ""


def _is_parameter_lookup(frame: traceback.FrameSummary, name: str) -> bool:
    return f"params[{name!r}]" in (frame.line or "").replace('"', "'")


def _filter_user_frames(stack: traceback.StackSummary) -> traceback.StackSummary:
    # If no frame is the user's, the job itself is an installed module.
    frames = [frame for frame in stack if get_user_file_name(frame.filename)] or [
        frame
        for frame in stack
        if _is_installed(frame.filename) and not frame.filename.startswith(_PODFOLD_PREFIX)
    ]
    for frame in frames:
        frame.filename = _strip_working_directory(frame.filename)
    return traceback.StackSummary.from_list(frames)


def _is_installed(filename: str) -> bool:
    return not _PACKAGE_DIRECTORIES.isdisjoint(Path(filename).parts)


def _strip_working_directory(filename: str) -> str:
    return filename.removeprefix(f"{Path.cwd()}{os.sep}")
