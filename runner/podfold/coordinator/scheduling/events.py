"""The requests that the scheduler takes, and the commands and events that it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from podfold.schema.counters import Counters
from podfold.schema.history import AttemptRecord
from podfold.schema.journal import StagePlan
from podfold.schema.tasks import TaskSuccess


@dataclass(frozen=True, slots=True)
class StageSubmission:
    """A request to run a stage."""

    plan: StagePlan
    program: bytes
    # By task index: the results of final tasks that an earlier coordinator accepted.
    accepted_results: Mapping[int, TaskSuccess]
    is_resumed: bool = False  # Workers may already have some of the stage's map output.
    earlier_bad_record_count: int = 0  # Records that the previous stages skipped.


@dataclass(frozen=True, slots=True)
class RerunRequest:
    """A request to run accepted tasks again, because their part files cannot be committed."""

    indexes: Sequence[int]
    reason: str
    writer_state: bytes = b""  # The output format's initial state for the new attempts.


@dataclass(frozen=True, slots=True)
class SendHeartbeat:
    """The desired attempts of the worker `uid` have changed, so its pending long poll is outdated."""

    uid: str


@dataclass(frozen=True, slots=True)
class AttemptUpdated:
    """An attempt started or ended. A later event for the same attempt replaces this one."""

    step: int
    record: AttemptRecord
    log: str = ""
    counters: Counters | None = None  # Set if the attempt succeeded in one of the job's own steps.


@dataclass(frozen=True, slots=True)
class ResultAccepted:
    """A final task of the stage succeeded. The files of its other attempts must not be committed."""

    index: int
    result: TaskSuccess


@dataclass(frozen=True, slots=True)
class ResultInvalidated:
    """An accepted reduce read map output that differs from the output of a later attempt of that map."""

    index: int


@dataclass(frozen=True, slots=True)
class StageCompleted:
    """Every task has succeeded, and every reduce read exactly the output of the maps in `results`."""

    results: tuple[TaskSuccess, ...]
    has_no_orphan_uploads: bool  # Only accepted attempts can have started a part file.


@dataclass(frozen=True, slots=True)
class StageAborted:
    """The stage has failed, and with it the job."""

    message: str


type SchedulerEvent = AttemptUpdated | ResultAccepted | ResultInvalidated | StageCompleted | StageAborted
type SchedulerCommand = SendHeartbeat | SchedulerEvent
