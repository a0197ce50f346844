"""The protocol between a coordinator and its workers' manager: the operator or the local supervisor."""

from typing import Literal

from podfold.schema.counters import Counters
from podfold.schema.message import Message
from podfold.schema.worker_protocol import Endpoint, Role

SYNC_PATH = "/sync"

type JobState = Literal["planning", "running", "committing", "succeeded", "failed", "refused", "suspended"]

# A coordinator reports these only after it has committed or cleaned up the output directory.
FINAL_STATES: frozenset[JobState] = frozenset({"succeeded", "failed", "refused", "suspended"})


class WorkerFailure(Message, rename={"restart_count": "restarts"}):
    """A worker exit that its tasks caused, and that counts as a failure of their attempts.

    A worker that is only removed from `SyncRequest.workers` does not count against any task.
    """

    uid: str
    restart_count: int  # The restarts before this failure, which distinguishes successive failures.
    message: str  # The cause and the remedy: "ran out of memory; raise spec.mappers.resources…".


class StopRequest(Message):
    """A request to end the job early. A commit that is already decided completes first."""

    kind: Literal["suspend", "fail"]  # `suspend` retains the journal; `fail` deletes it.
    message: str = ""


class SyncRequest(
    Message,
    rename={"worker_failures": "losses", "no_schedulable_workers": "starved", "known_version": "seen"},
):
    """The current workers and their failures. The coordinator responds with a JobStatusReport."""

    workers: tuple[Endpoint, ...]
    worker_failures: tuple[WorkerFailure, ...] = ()
    no_schedulable_workers: bool = False  # If so, the slot in the coordinator's pod runs the tasks.
    stop: StopRequest | None = None
    known_version: int = -1  # The version of the last report that the caller received.
    wait_seconds: float = 0  # How long the coordinator delays its response while `known_version` is current.
    # For each role, the other roles whose pods lack a resource that its tasks require.
    excluded_roles: dict[Role, tuple[Role, ...]] = {}


class PhaseProgress(Message):
    done: int = 0
    total: int = 0
    fraction: float = 0  # The completed fraction of the phase, including the progress of running tasks.


class JobStatusReport(
    Message,
    rename={
        "desired_mappers": "wanted_mappers",
        "desired_reducers": "wanted_reducers",
        "idle_workers": "idle",
        "unhealthy_workers": "unusable",
    },
):
    version: int
    state: JobState
    message: str = ""
    step: int = 0  # 1-based.
    steps: int | None = None  # None if the job's `steps` is a generator.
    maps: PhaseProgress = PhaseProgress()
    reduces: PhaseProgress = PhaseProgress()
    input_bytes: int = 0  # The input size of the current step.
    counters: Counters = {}
    bad_records: tuple[str, ...] = ()
    desired_mappers: int = 0  # The number for which there are tasks, not capped by `replicas`.
    desired_reducers: int = 0
    idle_workers: tuple[str, ...] = ()  # UIDs of workers with no data and no further tasks, safe to delete.
    unhealthy_workers: tuple[str, ...] = ()  # UIDs of unresponsive or excluded workers, to be replaced.
    incompatible_workers: tuple[str, ...] = ()  # UIDs of workers with a different PROTOCOL_VERSION.
    speculative_attempts: int = 0  # Only in a final report.
    resume_message: str = ""  # Whether a local run resumes an interrupted run, and if not, why.
