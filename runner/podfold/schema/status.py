"""The status of MapReduceJob, and the spec and status of CronMapReduceJob."""

from datetime import datetime
from typing import Annotated, Literal, dataclass_transform

import msgspec
from msgspec import Meta, field

from podfold.schema.spec import JobSpec, Name, NonNegativeInt, SpecStruct, describe_field

type Phase = Literal["Pending", "Running", "Suspended", "Succeeded", "Failed"]


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class StatusStruct(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """The base of status structs. Unknown fields are ignored, for compatibility between versions."""


class Condition(StatusStruct):
    type: Annotated[
        str,
        describe_field(
            "Complete, Failed, FailureTarget or Suspended, as in batch/v1; "
            "Reconciling or Stalled, which Helm and Flux read."
        ),
    ]
    status: Annotated[Literal["True", "False", "Unknown"], describe_field("Whether the condition is true.")]
    reason: Annotated[str, describe_field("The machine-readable cause, in CamelCase.")]
    last_transition_time: Annotated[datetime, describe_field("When the condition became true.")]
    message: Annotated[str, describe_field("The human-readable cause.")] = ""


class TaskProgress(StatusStruct, omit_defaults=False):
    done: Annotated[int, describe_field("The number of completed tasks.")] = 0
    total: Annotated[int, describe_field("The total number of tasks.")] = 0
    fraction: Annotated[float, describe_field("Progress from 0 to 1, including that of running tasks.")] = 0


class Progress(StatusStruct):
    step: Annotated[int, describe_field("The number of the current step, starting at 1.")]
    input_bytes: Annotated[int, describe_field("The current step's input size in bytes.")]
    maps: Annotated[TaskProgress, describe_field("The current step's map tasks.")]
    reduces: Annotated[TaskProgress, describe_field("The current step's reduce tasks.")]
    steps: Annotated[int | None, describe_field("The number of steps. Unset for a generator job.")] = None


class ControllerState(StatusStruct):
    """Controller state that must persist across operator restarts. Stored as `status.ledger`."""

    image: Annotated[
        str, describe_field("The default image when the job started. Operator upgrades do not change it.")
    ] = ""
    last_mapper_ordinal: Annotated[
        int, describe_field("The highest ordinal used in a mapper pod's name.")
    ] = field(default=0, name="lastMapper")
    last_reducer_ordinal: Annotated[
        int, describe_field("The highest ordinal used in a reducer pod's name.")
    ] = field(default=0, name="lastReducer")
    counted_failures: Annotated[
        dict[str, int], describe_field("The number of counted failures of each existing pod.")
    ] = {}
    unresponsive_coordinator_count: Annotated[
        int, describe_field("The number of coordinators replaced as unresponsive.")
    ] = field(default=0, name="silentCoordinators")
    unhealthy_worker_count: Annotated[
        int, describe_field("The number of workers replaced as unhealthy since the job last made progress.")
    ] = field(default=0, name="unusableWorkers")
    first_unhealthy_time: Annotated[
        datetime | None, describe_field("When the first of those workers was replaced.")
    ] = field(default=None, name="unusableSince")
    avoided_nodes: Annotated[
        list[str],
        describe_field("Nodes on which a pod was unresponsive or unhealthy. New pods prefer others."),
    ] = []
    stop_time: Annotated[
        datetime | None, describe_field("When the operator requested the coordinator to stop.")
    ] = None


class JobStatus(StatusStruct):
    phase: Annotated[Phase | None, describe_field("Pending, Running, Suspended, Succeeded or Failed.")] = None
    message: Annotated[str, describe_field("Why the job is waiting, or why it failed.")] = ""
    conditions: Annotated[list[Condition], describe_field("The conditions that are currently true.")] = []
    observed_generation: Annotated[
        int, describe_field("The metadata.generation that this status reflects.")
    ] = -1
    step: Annotated[str, describe_field("The current step and the step count, such as 2/3.")] = ""
    maps: Annotated[str, describe_field("The current step's map tasks, done/total.")] = ""
    reduces: Annotated[str, describe_field("The current step's reduce tasks, done/total.")] = ""
    progress: Annotated[Progress | None, describe_field("Step and task progress as numeric fields.")] = None
    counters: Annotated[dict[str, int | float], describe_field("User-defined and built-in counters.")] = {}
    counters_omitted: Annotated[
        int,
        describe_field("The number of counters omitted to limit the status size. _SUCCESS has all counters."),
    ] = 0
    speculative_attempts: Annotated[
        int, describe_field("The number of speculative attempts. Set when the job succeeds.")
    ] = 0
    run: Annotated[str, describe_field("The run's ID, as in _SUCCESS.")] = ""
    epoch: Annotated[
        int, describe_field("The current coordinator's epoch. Workers reject requests with a lower one.")
    ] = 0
    failures: Annotated[int, describe_field("Pod failures that count toward backoffLimit.")] = 0
    start_time: Annotated[datetime | None, describe_field("When the job started or was last resumed.")] = None
    completion_time: Annotated[datetime | None, describe_field("When the job succeeded or failed.")] = None
    controller_state: Annotated[ControllerState, describe_field("The operator's internal state.")] = field(
        default_factory=ControllerState, name="ledger"
    )


class TemplateMetadata(SpecStruct):
    labels: Annotated[dict[str, str], describe_field("Labels of each job.")] = {}
    annotations: Annotated[dict[str, str], describe_field("Annotations of each job.")] = {}


class JobTemplate(SpecStruct):
    spec: Annotated[
        JobSpec,
        describe_field("Each job's spec. Paths and params may contain {time:%H} and {yesterday:%Y-%m-%d}."),
    ]
    metadata: Annotated[TemplateMetadata, describe_field("Each job's metadata.")] = field(
        default_factory=TemplateMetadata
    )


class CronJobSpec(SpecStruct):
    schedule: Annotated[
        str,
        Meta(min_length=1, max_length=256),
        describe_field("Five cron fields, or a macro such as @daily."),
    ]
    job_template: Annotated[JobTemplate, describe_field("The job to create at each scheduled time.")]
    time_zone: Annotated[Name, describe_field("The schedule's time zone, such as Europe/Paris.")] = "UTC"
    concurrency_policy: Annotated[
        Literal["Allow", "Forbid", "Replace"],
        describe_field("If an earlier job is unfinished: run concurrently, wait for it, or delete it."),
    ] = "Allow"
    starting_deadline_seconds: Annotated[
        NonNegativeInt | None,
        describe_field("The maximum delay of a job after its scheduled time. Default: unlimited."),
    ] = None
    suspend: Annotated[bool, describe_field("Stop creating jobs. Running jobs are not affected.")] = False
    successful_jobs_history_limit: Annotated[
        NonNegativeInt, describe_field("The number of succeeded jobs to retain.")
    ] = 3
    failed_jobs_history_limit: Annotated[
        NonNegativeInt, describe_field("The number of failed jobs to retain.")
    ] = 1


class CronJobStatus(StatusStruct):
    message: Annotated[str, describe_field("Why no job is being created.")] = ""
    conditions: Annotated[
        list[Condition], describe_field("Contains Stalled while no job can be created.")
    ] = []
    observed_generation: Annotated[
        int, describe_field("The metadata.generation that this status reflects.")
    ] = -1
    active: Annotated[list[str], describe_field("The names of the most recent unfinished jobs.")] = []
    last_schedule_time: Annotated[
        datetime | None, describe_field("The scheduled time of the latest job.")
    ] = None
    last_successful_time: Annotated[datetime | None, describe_field("When a job last succeeded.")] = None
    next_schedule_time: Annotated[datetime | None, describe_field("The next scheduled time.")] = None
