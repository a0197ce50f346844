import errno
import itertools
import signal

import pytest

from podfold.common.errors import CommandError, JobError, RetryableError
from podfold.schema.process_config import WorkerConfig
from podfold.schema.worker_protocol import Endpoint
from podfold.worker.diagnostics import MAX_MESSAGE_CHARS, diagnose_error, diagnose_exit


def create_config(role="mapper", is_on_cluster=True):
    return WorkerConfig(
        Endpoint("pod-1", "uid", ":1", role), None, "scratch", "workspace", 1, 1, is_on_cluster
    )


@pytest.mark.parametrize(
    ("error", "config", "is_retryable", "expected_text"),
    [
        (RetryableError("the store is unavailable"), create_config(), True, "the store is unavailable"),
        (JobError("the key is a list"), create_config(), False, "the key is a list"),
        (OSError(errno.ENOSPC, ""), create_config(), True, "spec.mappers.scratch"),
        (OSError(errno.EDQUOT, ""), create_config("reducer"), True, "spec.reducers.scratch"),
        (OSError(errno.ENOSPC, ""), create_config(is_on_cluster=False), True, "TMPDIR"),
        (MemoryError(), create_config("coordinator"), True, "spec.coordinator.resources.limits.memory"),
        (SystemExit(3), create_config(), True, "SystemExit: 3"),
        (RetryableError("file \udcff"), create_config(), True, "file \\udcff"),
    ],
)
def test_error_determines_the_message_and_the_retry(error, config, is_retryable, expected_text):
    failure = diagnose_error(error, config)
    assert failure.is_retryable is is_retryable
    assert expected_text in failure.message


@pytest.mark.parametrize(
    ("exit_code", "config", "expected_text"),
    [
        (3, create_config(), "status 3"),
        (-signal.SIGKILL, create_config("reducer"), "spec.reducers.resources.limits.memory"),
        (-signal.SIGKILL, create_config(is_on_cluster=False), "--memory"),
        (-signal.SIGSEGV, create_config(), "Segmentation fault"),
    ],
)
def test_exit_code_determines_the_message(exit_code, config, expected_text):
    assert expected_text in diagnose_exit(exit_code, config).message


def test_long_message_is_truncated_in_the_middle():
    message = diagnose_error(RetryableError("start" + "x" * 10**6 + "end"), create_config()).message
    assert (message[:5], message[-3:]) == ("start", "end")
    assert len(message) < MAX_MESSAGE_CHARS + 10


def chain_errors(*errors):
    """Return the first of `errors`, each of which is caused by the next."""
    for error, cause in itertools.pairwise(errors):
        error.__cause__ = cause
    return errors[0]


class RateLimitError(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (chain_errors(RetryableError(), ConnectionError()), True),
        (chain_errors(RetryableError(), TimeoutError()), True),
        (chain_errors(RetryableError(), RateLimitError()), True),
        (chain_errors(RetryableError(), RuntimeError(), KeyError()), True),
        (chain_errors(RetryableError(), ValueError(), ConnectionResetError()), True),
        (RetryableError("The store returned 503."), True),
        (CommandError("", 7, "curl: (7) Failed to connect"), True),
        (CommandError("", 1, "ConnectionError: refused"), True),
        *[
            (chain_errors(RetryableError(), error_type()), False)
            for error_type in (
                ValueError,
                KeyError,
                TypeError,
                NameError,
                ZeroDivisionError,
                FileNotFoundError,
            )
        ],
        (CommandError("", 127, "sh: 1: awkk: not found"), False),
        (CommandError("", 1, "KeyError: 'a'"), False),
        (OSError(errno.ENOSPC, ""), False),
    ],
    ids=repr,
)
def test_only_a_transient_error_delays_the_retry(error, expected):
    assert diagnose_error(error, create_config()).is_transient is expected
