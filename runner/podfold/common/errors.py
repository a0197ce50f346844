"""Errors with a user-facing message, which names the problem, its location and the remedy."""


class JobError(Exception):
    """The job cannot succeed. If a task raises it, the job fails without a retry."""


class RefusedError(JobError):
    """The job was rejected before any task ran."""


class RetryableError(JobError):
    """The attempt failed, but a retry may succeed: user code raised, or a store is unavailable."""


class CommandError(RetryableError):
    """A Streaming command exited with `exit_status` after it wrote `last_error_line` to standard error."""

    def __init__(self, message: str, exit_status: int = 1, last_error_line: str = "") -> None:
        super().__init__(message)
        self.exit_status = exit_status
        self.last_error_line = last_error_line


class KubernetesApiError(JobError):
    """The API server rejected a request with the HTTP `status_code` and the Status `reason`."""

    def __init__(self, message: str, status_code: int, reason: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.status_code = status_code
        self.reason = reason
