"""The input and the output of a reconcile: `ObservedState` and `ReconcilePlan`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Literal, NamedTuple

from podfold.schema.operator_protocol import JobStatusReport, SyncRequest
from podfold.schema.status import JobStatus
from podfold.schema.worker_protocol import Endpoint, Role
from podfold_operator.job.model import Job
from podfold_operator.job.pods.status import Pod
from podfold_operator.kube.objects import Event

# Python starts and listens well within this time, even on a loaded node.
STARTUP_TIMEOUT_SECONDS = 20

# A pod that the kubelet rejected counts as live this long, because its replacement may be rejected too.
KUBELET_REJECTION_BACKOFF_SECONDS = 10


class ConnectionState(NamedTuple):
    """The outcome of the sync requests to the coordinator of `epoch`."""

    epoch: int
    last_heartbeat_time: datetime  # The time of the last response or, before any, of the first request.
    report: JobStatusReport | None = None
    is_failing: bool = False  # The last request received no valid response.
    is_node_unreachable: bool = False  # A TCP connection is neither accepted nor refused.


class CreateError(NamedTuple):
    """The API server's rejection of the pod with `ordinal`, or of the Secret that it mounts."""

    ordinal: int
    status_code: int
    message: str
    first_failure_time: datetime
    last_failure_time: datetime


@dataclass(frozen=True)
class ObservedState:
    """A snapshot of a job, its pods and its coordinator connection at `now`."""

    job: Job
    now: datetime
    default_image: str
    pods: Sequence[Pod] = ()
    connection: ConnectionState | None = None
    create_errors: Mapping[Role, CreateError] = field(default_factory=dict)
    kubelet_warnings: Mapping[str, str] = field(default_factory=dict)  # The most recent, by pod UID.

    @cached_property
    def live_pods(self) -> list[Pod]:
        """The pods that count toward the job's replicas."""
        return [
            pod
            for pod in self.pods
            if not pod.is_deleted and (not pod.has_terminated or self._is_in_rejection_backoff(pod))
        ]

    @cached_property
    def current_connection(self) -> ConnectionState | None:
        """`connection`, unless it belongs to an earlier epoch."""
        return self.connection if self.connection and self.connection.epoch == self.job.status.epoch else None

    @property
    def report(self) -> JobStatusReport | None:
        """The last report of the current coordinator, even if its pod no longer exists."""
        return self.current_connection.report if self.current_connection else None

    def get_seconds_since(self, time: datetime) -> float:
        return (self.now - time).total_seconds()

    def _is_in_rejection_backoff(self, pod: Pod) -> bool:
        return (
            pod.is_rejected_by_kubelet
            and self.get_seconds_since(pod.scheduled_time) < KUBELET_REJECTION_BACKOFF_SECONDS
        )


class FailureReason(NamedTuple):
    """The reason and message of a job's Failed condition."""

    reason: str
    message: str


class PodDeletion(NamedTuple):
    pod: Pod
    # Except for `unneeded`, these are values of the public metric label `cause`.
    # `ended` means terminated, `silent` unresponsive, and `unusable` reported unhealthy by the coordinator.
    cause: Literal["unneeded", "ended", "silent", "unusable"]


class PodCreation(NamedTuple):
    role: Role
    ordinal: int


class SyncTarget(NamedTuple):
    """The `coordinator` to poll, and the `request` to send to it."""

    epoch: int
    coordinator: Endpoint
    request: SyncRequest


@dataclass(frozen=True)
class ReconcilePlan:
    """The controller applies `status`, `sync_target`, `deletions`, `creations` and `events` in that order."""

    status: JobStatus
    sync_target: SyncTarget | None = None
    deletions: Sequence[PodDeletion] = ()
    creations: Sequence[PodCreation] = ()
    events: Sequence[Event] = ()
    should_delete_job: bool = False
    requeue_after_seconds: float | None = None  # A watch event or a report triggers an earlier reconcile.
