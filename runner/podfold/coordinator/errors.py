"""Exceptions other than `JobError` that end a coordinator's run early."""

from typing import Literal

from podfold.common.errors import RefusedError
from podfold.schema.operator_protocol import StopRequest


class FencedError(Exception):
    """A coordinator with a higher epoch owns this run. This one must exit without any further write."""


class LeaseConflictError(RefusedError):
    """Another job holds the lease on the output directory, so this job must not even clean up."""


class StoppedError(Exception):
    """The coordinator received `stop_request`. `state` is the job state to report."""

    def __init__(self, stop_request: StopRequest) -> None:
        super().__init__(stop_request.message)
        self.state: Literal["failed", "suspended"] = "failed" if stop_request.kind == "fail" else "suspended"
