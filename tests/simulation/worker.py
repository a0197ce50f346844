"""A model of the worker protocol. Its tasks take simulated time, and write data with a checkable lineage.

Each map attempt selects a *nonce*, and adds it to a counter. A part file records the nonces that it was
computed from, so a result comes from one consistent set of attempts exactly if they match the counters.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

import msgspec

from podfold.common.errors import JobError
from podfold.formats.file_names import build_part_name
from podfold.schema.tasks import FetchFailed, MapTask, Stage, Task, TaskFailure, TaskSuccess
from podfold.schema.worker_protocol import (
    NOT_REGISTERED,
    STALE_EPOCH,
    AttemptCompletion,
    AttemptProgress,
    HeartbeatRequest,
    HeartbeatResponse,
    MapOutputInfo,
    MapOutputLocation,
    RegisterResponse,
    compute_map_output_digest,
)

TASK_ERROR = "The task's code raised an exception."
FETCH_ERROR = "Cannot fetch map output."


class PartContents(msgspec.Struct):
    run_id: str
    index: int
    lineage: frozenset[tuple[str, int]]  # Counter names, and the values that they must have.


@dataclass
class ReduceInput:
    """The aggregate of all map outputs. It is computed once, so that a large stage is fast to simulate."""

    attempts_by_worker: dict
    digest: int
    nonce_sum: int
    fetched_versions: dict = field(default_factory=dict)  # By worker: `map_output_version` at the last fetch.
    lineage: set = field(default_factory=set)


@dataclass(eq=False)
class SimulatedAttempt:
    task: Task
    start_time: float
    duration_seconds: float
    upload_id: str | None = None
    stall_time: float | None = None
    reduce_input: ReduceInput | None = None  # Set once it is fetched.
    result: object = None


class SimulatedWorker:
    """A worker pod of `job`. The functions in `faults` modify its public attributes."""

    def __init__(self, job, endpoint, slots):
        self.job, self.endpoint, self.slot_count = job, endpoint, slots
        self.loop, self.store = job.cluster.loop, job.cluster.store
        self.is_running = True
        self.partition_time = None  # Since when it is unreachable.
        self.slowdown_factor = 1
        self.fails_all_tasks = False
        self.can_fetch = self.can_serve = True  # Map output, from and to other workers.
        self.restart_count = self.epoch = self.map_output_version = 0
        self.map_outputs: dict[str, tuple[MapOutputInfo, set]] = {}  # By attempt, with the lineage.
        self.corrupt_outputs = set()
        self.attempts: dict[str, SimulatedAttempt] = {}
        self._open_polls = {}
        self._poll_ids = itertools.count()
        self._reset_registration()

    def __repr__(self):
        return self.endpoint.name

    def terminate(self, *, graceful):
        """End the process. If `graceful` (SIGTERM, not SIGKILL), running attempts abort their uploads."""
        for name in list(self.attempts) if graceful else ():
            self._cancel_attempt(name)
        self.is_running = False
        self.restart_count += 1
        self.attempts = {}
        self._reset_registration()
        for poll_id in list(self._open_polls):
            self._open_polls.pop(poll_id)(None)

    def handle_registration(self, epoch, send_response):
        if epoch < self.epoch:
            return send_response(STALE_EPOCH)
        if epoch > self.epoch or not self._is_registered:
            self._reset_registration()
            self.epoch, self._is_registered = epoch, True
        outputs = tuple(info for info, _ in self.map_outputs.values())
        return send_response(RegisterResponse(str(self.restart_count), self.slot_count, outputs))

    def handle_heartbeat(self, request: HeartbeatRequest, send_response):
        """Apply `request`, and respond as soon as an attempt has ended or the long poll times out."""
        if request.epoch < self.epoch:
            return send_response(STALE_EPOCH)
        if not self._is_registered or (request.epoch, request.incarnation) != (
            self.epoch,
            str(self.restart_count),
        ):
            return send_response(NOT_REGISTERED)
        if request.sequence >= self._sequence:
            self._sequence = request.sequence
            self._reconcile_attempts(request)
        poll_id = next(self._poll_ids)
        self._open_polls[poll_id] = lambda response: send_response(
            STALE_EPOCH if response and request.epoch < self.epoch else response
        )
        if any(attempt.result for attempt in self.attempts.values()):
            return self._complete_poll(poll_id)
        timeout_seconds = max(request.wait_seconds, self.job.cluster.min_interval_seconds)
        return self.loop.call_later(timeout_seconds, self._complete_poll, poll_id)

    def _reset_registration(self):
        self._is_registered, self._sequence = False, -1
        self._stage: Stage | None = None
        self._locations, self._reduce_input = [], None

    def _reconcile_attempts(self, request: HeartbeatRequest):
        desired_attempts = {task.attempt for task in request.tasks}
        for name in [name for name in self.attempts if name not in desired_attempts]:
            self._cancel_attempt(name)
        if not self._stage or self._stage.number != request.stage_number:
            self._stage, self._locations, self._reduce_input = request.stage, [], None
            self.map_outputs = {
                name: (info, lineage)
                for name, (info, lineage) in self.map_outputs.items()
                if info.stage_number == request.stage_number
            }
            self.map_output_version += 1
        if not self._stage or request.location_offset > len(self._locations):
            return
        if new_locations := request.locations[len(self._locations) - request.location_offset :]:
            self._locations += new_locations
            self._reduce_input = None
        for task in request.tasks:
            if task.attempt not in self.attempts:
                self._start_attempt(task)

    def _cancel_attempt(self, name):
        attempt = self.attempts.pop(name)
        if not attempt.result:
            self.store.uploads.pop(attempt.upload_id, None)

    def _complete_poll(self, poll_id):
        if not (send_response := self._open_polls.pop(poll_id, None)):
            return
        progress_reports, completions = [], []
        for name, attempt in self.attempts.items():
            if attempt.result:
                completions.append(AttemptCompletion(name, attempt.result))
            else:
                active_seconds = (attempt.stall_time or self.loop.now) - attempt.start_time
                fraction = 0 if self.job.record_seconds else min(1, active_seconds / attempt.duration_seconds)
                progress_counter = int(active_seconds / (self.job.record_seconds or 0.001))
                has_fetched = attempt.reduce_input is not None
                progress_reports.append(AttemptProgress(name, fraction, progress_counter, has_fetched))
        stage_number = self._stage.number if self._stage else None
        send_response(
            HeartbeatResponse(stage_number, len(self._locations), tuple(progress_reports), tuple(completions))
        )

    def _start_attempt(self, task: Task):
        stage, is_map = self._stage, isinstance(task, MapTask)
        excluded_roles = self.job.excluded_roles.get("mapper" if is_map else "reducer", ())
        assert self.endpoint.role not in excluded_roles, f"{task.attempt} runs on the excluded worker {self}."
        seconds = self.job.get_task_seconds(task) * self.slowdown_factor
        attempt = self.attempts[task.attempt] = SimulatedAttempt(task, self.loop.now, seconds)
        self.job.record_started_attempt(task.attempt)
        if stage.output_target and not (is_map and stage.partition_count):
            owner = self.job, self.epoch
            attempt.upload_id = self.store.begin_write(
                _get_part_url(stage, task), stage.output_target.staging_directory, owner
            )
        if not is_map:
            self.loop.call_later(seconds / 3, self._run_phase, attempt, self._fetch_map_outputs)
        self.loop.call_later(seconds, self._run_phase, attempt, self._run_map if is_map else self._run_reduce)

    def _run_phase(self, attempt, phase):
        """Call `phase(attempt)`, which returns the attempt's result, or None if the attempt continues."""
        is_current = self.attempts.get(attempt.task.attempt) is attempt and self._stage
        if not is_current or attempt.result or attempt.stall_time:
            return
        try:
            failure = self.job.get_failure and self.job.get_failure(attempt.task)
            attempt.result = (
                TaskFailure(TASK_ERROR, is_retryable=True)
                if self.fails_all_tasks
                else failure or phase(attempt)
            )
        except JobError as error:
            attempt.result = TaskFailure(str(error), is_retryable=False)
        if attempt.result:
            if not isinstance(attempt.result, TaskSuccess):
                self.store.uploads.pop(attempt.upload_id, None)
            for poll_id in list(self._open_polls):
                self._complete_poll(poll_id)

    def _run_map(self, attempt: SimulatedAttempt):
        task, stage = attempt.task, self._stage
        step, kind, *_ = task.attempt.split("-")
        if kind == "sample":
            return TaskSuccess({}, bounds=(b"m",))
        lineage = set()
        for file_split in task.split.file_splits:
            data = self.store.read(file_split.file, 0, file_split.file.size)
            if file_split.format == "pairs":
                lineage |= msgspec.json.decode(data, type=PartContents).lineage
        if kind == "export":
            return TaskSuccess({}, file=self._write_part(attempt, lineage))
        nonce = task.index + (0 if self.job.is_deterministic else self.loop.rng.randrange(3))
        if not stage.partition_count:
            counter_name = f"{step} nonce {task.index}"
            file = self._write_part(attempt, lineage | {(counter_name, nonce)})
            return TaskSuccess({counter_name: nonce, f"{step} maps": 1}, file=file)
        result = TaskSuccess({f"{step} nonce": nonce, f"{step} maps": 1}, checksum=nonce)
        self.map_outputs[task.attempt] = (
            MapOutputInfo(stage.number, task.index, task.attempt, result),
            lineage,
        )
        return result

    def _fetch_map_outputs(self, attempt):
        reduce_input = self._reduce_input = self._reduce_input or _build_reduce_input(self._locations)
        failed_names = []
        for uid, names in reduce_input.attempts_by_worker.items():
            host = self.job.all_workers[uid]
            is_blocked = not (self.can_fetch and host.can_serve) or self.partition_time or host.partition_time
            if not host.is_running or (is_blocked and host is not self):
                failed_names += names
            elif reduce_input.fetched_versions.get(host) != host.map_output_version:
                if invalid_names := [
                    name for name in names if name not in host.map_outputs or name in host.corrupt_outputs
                ]:
                    failed_names += invalid_names
                else:
                    reduce_input.fetched_versions[host] = host.map_output_version
                    reduce_input.lineage.update(*(host.map_outputs[name][1] for name in names))
        if failed_names:
            return FetchFailed(FETCH_ERROR, tuple(failed_names))
        attempt.reduce_input = reduce_input
        return None

    def _run_reduce(self, attempt: SimulatedAttempt):
        step, reduce_input = attempt.task.attempt.split("-")[0], attempt.reduce_input
        file = self._write_part(attempt, reduce_input.lineage | {(f"{step} nonce", reduce_input.nonce_sum)})
        return TaskSuccess({f"{step} reduces": 1}, reduce_input.digest, file)

    def _write_part(self, attempt, lineage):
        contents = PartContents(self.job.run_id, attempt.task.index, frozenset(lineage))
        data = msgspec.json.encode(contents, order="deterministic")
        return self.store.finish(attempt.upload_id, _get_part_url(self._stage, attempt.task), data)


def _build_reduce_input(location_log: list[MapOutputLocation]):
    """Aggregate the latest entry of `location_log` for each map task."""
    locations = {location.index: location for location in location_log}.values()
    attempts_by_worker = defaultdict(list)
    for location in locations:
        attempts_by_worker[location.worker.uid].append(location.attempt)
    checksums = [(location.index, location.checksum) for location in locations]
    return ReduceInput(
        attempts_by_worker, compute_map_output_digest(checksums), sum(nonce for _, nonce in checksums)
    )


def _get_part_url(stage: Stage, task: Task):
    destination = stage.output_target
    return (
        f"{destination.directory}/{build_part_name(task.index, destination.format, destination.compression)}"
    )
