"""A scheduler whose workers, sync requests and clock are controlled by the test."""

from podfold.coordinator.scheduling.events import StageAborted, StageCompleted, StageSubmission
from podfold.coordinator.scheduling.scheduler import Scheduler
from podfold.schema.files import FileInfo, FileSplit, InputSplit
from podfold.schema.journal import StagePlan
from podfold.schema.operator_protocol import SyncRequest
from podfold.schema.spec import Code, InputSpec, JobSpec, OutputSpec
from podfold.schema.tasks import OutputTarget, TaskSuccess
from podfold.schema.worker_protocol import (
    AttemptCompletion,
    AttemptProgress,
    Endpoint,
    HeartbeatResponse,
    MapOutputInfo,
    RegisterResponse,
    compute_map_output_digest,
)

ROLES = {"m": "mapper", "r": "reducer", "c": "coordinator"}


def build_plan(maps, reduces, *, number=1, final=True, **fields):
    file = FileInfo("/in", 100 * maps, "v")
    splits = tuple(
        InputSplit((FileSplit(file, "text", 100 * index, 100 * index + 100),)) for index in range(maps)
    )
    destination = OutputTarget("/out", "/staging", "text")
    return StagePlan(
        number=number,
        step=1,
        splits=splits,
        partitions=reduces,
        destination=destination,
        final=final,
        **fields,
    )


class SchedulerHarness:
    """Workers are named by their role's initial and a number. Tasks have short names: `map0`, `reduce2`."""

    def __init__(
        self,
        workers,
        maps,
        reduces,
        *,
        slots=1,
        max_bad_records=0,
        submission=None,
        excluded_roles=None,
        **settings,
    ):
        spec = JobSpec(
            Code(inline=""),
            InputSpec(["/in"], max_bad_records=max_bad_records),
            OutputSpec("/out"),
            **settings,
        )
        self.scheduler = Scheduler(spec, epoch=1, now=0)
        self.now = 0
        self.slot_count = slots
        self.excluded_roles = excluded_roles or {}
        self.commands = []
        self.workers = []
        self.map_outputs = {}
        self.checksums = {}
        self.add_workers(*workers.split())
        self.send_event("submit_stage", submission or StageSubmission(build_plan(maps, reduces), b"", {}))

    def send_event(self, name, *arguments):
        self.commands += getattr(self.scheduler, name)(*arguments, self.now)

    def sync_workers(self, **fields):
        endpoints = tuple(Endpoint(name, name, "", ROLES[name[0]]) for name in self.workers)
        self.send_event("handle_sync", SyncRequest(endpoints, excluded_roles=self.excluded_roles, **fields))

    def add_workers(self, *names):
        self.workers += names
        self.sync_workers()
        for name in names:
            if name in self.scheduler.registry.workers:
                self.register_worker(name)

    def remove_worker(self, name, **fields):
        self.workers.remove(name)
        self.sync_workers(**fields)

    def register_worker(self, name):
        self.send_event(
            "handle_registration",
            name,
            RegisterResponse("incarnation", self.slot_count, tuple(self.map_outputs.get(name, ()))),
        )

    def build_heartbeat_request(self, name):
        return self.scheduler.build_heartbeat_request(name)

    def get_attempts(self, name):
        request = self.build_heartbeat_request(name) if name in self.scheduler.registry.workers else None
        return {_format_task_name(task): task.attempt for task in request.tasks} if request else {}

    def get_running_tasks(self):
        """Return the tasks of each worker that has any, as in {"m1": "map0 map2"}."""
        return {name: " ".join(tasks) for name in self.workers if (tasks := self.get_attempts(name))}

    def send_heartbeat(self, name, running=(), completed=()):
        self.send_event(
            "handle_heartbeat", name, HeartbeatResponse(None, 0, tuple(running), tuple(completed))
        )

    def complete_attempt(self, name, result):
        """Complete the oldest attempt of the worker `name` with `result`."""
        self.send_heartbeat(
            name, completed=[AttemptCompletion(next(iter(self.get_attempts(name).values())), result)]
        )

    def finish_tasks(self, *names, checksum=0, counters=None):
        for name in names:
            task = self.build_heartbeat_request(name).tasks[0]
            if _format_task_name(task).startswith("map"):
                self.checksums[task.index] = checksum
                result = TaskSuccess(counters or {}, checksum)
                self.map_outputs.setdefault(name, []).append(
                    MapOutputInfo(1, task.index, task.attempt, result)
                )
            else:
                result = TaskSuccess(counters or {}, compute_map_output_digest(self.checksums.items()))
            self.complete_attempt(name, result)

    def advance_time(self, seconds, *, unresponsive=(), stalled=(), fraction=0.9, has_fetched_input=False):
        """Advance by `seconds`. Every second, each responsive worker reports progress, unless `stalled`."""
        for _ in range(seconds):
            self.now += 1
            for name in self.scheduler.registry.workers.keys() - unresponsive:
                progress_counter = 0 if name in stalled else self.now
                self.send_heartbeat(
                    name,
                    [
                        AttemptProgress(attempt, fraction, progress_counter, has_fetched_input)
                        for attempt in self.get_attempts(name).values()
                    ],
                )
            self.send_event("handle_tick")

    def get_last_map_attempt(self, name):
        return self.map_outputs[name][-1].attempt

    def list_commands(self, command_type):
        return [command for command in self.commands if isinstance(command, command_type)]

    @property
    def status(self):
        return self.scheduler.get_status(self.now)

    @property
    def failure(self):
        return next((event.message for event in self.list_commands(StageAborted)), None)

    @property
    def results(self):
        (completed,) = self.list_commands(StageCompleted)
        return completed.results


def _format_task_name(task):
    return f"{task.__struct_config__.tag}{task.index}"
