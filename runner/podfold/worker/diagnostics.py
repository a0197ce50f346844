"""The diagnostics of a task attempt: its log, and the classification and message of its failure."""

import builtins
import errno
import re
import signal

from podfold.common.errors import CommandError, JobError, RetryableError
from podfold.common.limits import KIB
from podfold.common.redaction import RedactingLineBuffer, sanitize_message
from podfold.job.tracebacks import format_user_traceback
from podfold.schema.pod_contract import SPEC_FIELD_BY_ROLE
from podfold.schema.process_config import WorkerConfig
from podfold.schema.tasks import TaskFailure

# Logs are sent in heartbeats, so their size is bounded. The head shows what a task was doing, and the tail
# shows why it failed.
LOG_HEAD_CHARS = 32 * KIB
LOG_TAIL_CHARS = 96 * KIB

# Enough for a deep traceback. The text of an exception can be as long as the data that it quotes.
MAX_MESSAGE_CHARS = 16_000

# Errors that the same code raises again on the same input, however long the retry is delayed.
_PATH_ERRORS = (FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
_LOGIC_ERRORS = (
    *_PATH_ERRORS,
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    NotImplementedError,
    RecursionError,
    StopIteration,
    SyntaxError,
    SystemExit,
    TypeError,
    ValueError,
    re.PatternError,
)

# By shell convention: a usage or syntax error, a file that is not executable, and an unknown command.
_USAGE_EXIT_STATUSES = (2, 126, 127)


class TaskLog:
    """The redacted output of the attempt `attempt_id`, truncated to its head and tail.

    With `echo`, each complete line is also printed, prefixed with `attempt_id`.
    """

    def __init__(self, attempt_id: str, *, echo: bool) -> None:
        self._prefix = f"[{attempt_id}] "
        self._should_echo = echo
        self._line_buffer = RedactingLineBuffer()
        self._head = ""
        self._tail = ""
        self._total_chars = 0

    def write(self, data: bytes) -> None:
        self._append_lines(self._line_buffer.write(data))

    def finish(self) -> str:
        """Flush an unterminated last line, and return the text of the log."""
        self._append_lines(self._line_buffer.flush())
        return self.get_text()

    def get_text(self) -> str:
        tail = self._tail[-LOG_TAIL_CHARS:]
        omitted_chars = self._total_chars - len(self._head) - len(tail)
        return self._head + (f"\n… {omitted_chars:,} characters omitted …\n" if omitted_chars else "") + tail

    def _append_lines(self, text: str) -> None:
        if self._should_echo and text:
            print(self._prefix + text[:-1].replace("\n", f"\n{self._prefix}"), flush=True)
        self._total_chars += len(text)
        remaining_head_chars = LOG_HEAD_CHARS - len(self._head)
        self._head += text[:remaining_head_chars]
        self._tail += text[remaining_head_chars:]
        if len(self._tail) > 2 * LOG_TAIL_CHARS:
            self._tail = self._tail[-LOG_TAIL_CHARS:]


def is_transient(error: BaseException) -> bool:
    """Return whether a delayed retry may avoid `error`. An error of an unknown type counts as transient."""
    if isinstance(error, CommandError):
        # The last line of a Python script's traceback starts with the name of the exception.
        error_type = getattr(builtins, error.last_error_line.partition(":")[0], None)
        is_logic_error = isinstance(error_type, type) and issubclass(error_type, _LOGIC_ERRORS)
        return error.exit_status > 0 and error.exit_status not in _USAGE_EXIT_STATUSES and not is_logic_error
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__ or cause.__context__
    # A client library may wrap a network error in a ValueError, or derive one class from both.
    if any(isinstance(cause, OSError) and not isinstance(cause, _PATH_ERRORS) for cause in chain):
        return True
    original_error = next((cause for cause in chain if not isinstance(cause, JobError)), None)
    return not isinstance(original_error, _LOGIC_ERRORS)


def diagnose_error(error: BaseException, config: WorkerConfig) -> TaskFailure:
    """Return the failure of an attempt that raised `error`. `config` selects the setting to recommend."""
    match error:
        case RetryableError():
            return _build_failure(str(error), is_transient=is_transient(error))
        case JobError():
            return _build_failure(str(error), is_retryable=False)
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EFBIG):
            return _build_failure(
                f"The scratch space of {config.endpoint.name} is full. {_get_scratch_remedy(config)}"
            )
        case MemoryError():
            return _build_failure(f"The task ran out of memory. {_get_memory_remedy(config)}")
        case _:
            return _build_failure(format_user_traceback(error), is_transient=is_transient(error))


def diagnose_exit(exit_code: int, config: WorkerConfig) -> TaskFailure:
    """Return the failure of an attempt whose executor exited. A negative `exit_code` is a signal number."""
    if exit_code >= 0:
        return _build_failure(
            f"The task's process exited with status {exit_code} before the task completed. See the task log."
        )
    if exit_code == -signal.SIGKILL:
        return _build_failure(
            "The task was killed by SIGKILL, most likely for using too much memory. "
            f"{_get_memory_remedy(config)}"
        )
    return _build_failure(
        f"The task's process crashed ({signal.strsignal(-exit_code)}). The task log may contain a traceback. "
        f"Insufficient memory can also cause this. {_get_memory_remedy(config)}"
    )


def _get_memory_remedy(config: WorkerConfig) -> str:
    if config.is_on_cluster:
        return (
            f"Raise {SPEC_FIELD_BY_ROLE[config.endpoint.role]}.resources.limits.memory (--memory), "
            "or reduce the memory usage of the job's code."
        )
    return (
        "Lower --workers to leave more memory for each task, check --memory, "
        "or reduce the memory usage of the job's code."
    )


def _get_scratch_remedy(config: WorkerConfig) -> str:
    if not config.is_on_cluster:
        return "Free disk space, or set TMPDIR to a directory on a larger disk."
    if config.endpoint.role == "coordinator":
        return "Add cluster capacity for mapper pods, and raise spec.mappers.scratch."
    return f"Raise {SPEC_FIELD_BY_ROLE[config.endpoint.role]}.scratch, or use nodes with larger disks."


def _build_failure(message: str, *, is_retryable: bool = True, is_transient: bool = False) -> TaskFailure:
    """Return a failure whose `message` is sanitized, and truncated in the middle if it is too long."""
    message = sanitize_message(message)
    if len(message) > MAX_MESSAGE_CHARS:
        message = f"{message[: MAX_MESSAGE_CHARS // 2]} … {message[-MAX_MESSAGE_CHARS // 2 :]}"
    return TaskFailure(message, is_retryable, is_transient)
