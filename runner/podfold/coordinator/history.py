"""The contents of `_logs/`: the job history, the task logs and the coordinator log."""

import io
import re
from collections import defaultdict
from collections.abc import Buffer, Iterable
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from podfold.common.limits import MIB
from podfold.common.redaction import RedactingLineBuffer, redact_secrets, sanitize_message
from podfold.coordinator.output.directory import OutputDirectory
from podfold.coordinator.output.journal import Journal
from podfold.coordinator.scheduling.events import AttemptUpdated
from podfold.coordinator.status import merge_bad_records
from podfold.schema.counters import Counters, sum_counters
from podfold.schema.history import (
    COORDINATOR_LOG,
    HISTORY_FILE,
    AttemptRecord,
    History,
    RunState,
    StepRecord,
    get_task_log_path,
)
from podfold.schema.journal import StageSummary
from podfold.schema.spec import JobSpec

# Every update rewrites the coordinator log in full, so only this much of its tail is retained.
MAX_COORDINATOR_LOG_BYTES = MIB

_TASK_LOG_PATTERN = re.compile(get_task_log_path(r"step[0-9]+-[a-z]+-[0-9-]+"))


class LogBuffer(io.RawIOBase):
    """Redacts and buffers what the job's code prints in the coordinator, and copies it to `echo_stream`."""

    name = "<coordinator log>"

    def __init__(self, echo_stream: BinaryIO | None) -> None:
        self.data = bytearray()
        self.is_dirty = False
        self._echo_stream = echo_stream
        self._line_buffer = RedactingLineBuffer()

    def writable(self) -> bool:
        return True

    def write(self, data: Buffer, /) -> int:
        self._append_text(self._line_buffer.write(bytes(data)))
        return memoryview(data).nbytes

    def flush_partial_line(self) -> None:
        """Append the last line even though it has no newline yet."""
        self._append_text(self._line_buffer.flush())

    def _append_text(self, text: str) -> None:
        if not (data := text.encode()):
            return
        self.data += data
        del self.data[:-MAX_COORDINATOR_LOG_BYTES]
        self.is_dirty = True
        if self._echo_stream:
            self._echo_stream.write(data)
            self._echo_stream.flush()


class HistoryWriter:
    """Accumulates attempts and logs, and encodes them as files that the caller writes to the store."""

    def __init__(self, job_name: str, spec: JobSpec, now: float, echo_stream: BinaryIO | None = None) -> None:
        self._log_buffer = LogBuffer(echo_stream)
        self.log_stream = io.TextIOWrapper(self._log_buffer, "utf-8", "backslashreplace", write_through=True)
        self._job_name = job_name
        self._spec = spec
        self._start_time = now
        self._attempts_by_step: defaultdict[int, dict[str, AttemptRecord]] = defaultdict(dict)
        self._task_counters_by_step: defaultdict[int, dict[tuple[str, int], Counters]] = defaultdict(dict)
        self._new_task_logs: dict[str, bytes] = {}

    def initialize_logs(
        self, directory: OutputDirectory, names: Iterable[str], run_id: str, *, is_resumed: bool
    ) -> None:
        """Load the logs of `run_id` if `is_resumed`. Otherwise delete a previous run's logs among `names`."""
        log_names = [
            name
            for name in names
            if name in (HISTORY_FILE, COORDINATOR_LOG) or _TASK_LOG_PATTERN.fullmatch(name)
        ]
        if not is_resumed:
            directory.delete(log_names)
        elif log_names:
            history_data, log_data = directory.map_parallel(directory.get, [HISTORY_FILE, COORDINATOR_LOG])
            self._log_buffer.data[:0] = log_data or b""
            self._restore_history(history_data or b"", run_id)

    def record_attempt(self, event: AttemptUpdated) -> None:
        """Store the attempt's record, counters and log from `event`. Log a failed or lost attempt."""
        record = event.record
        self._attempts_by_step[event.step][record.attempt] = record
        if event.counters is not None:
            self._task_counters_by_step[event.step][record.kind, record.index] = event.counters
        if event.log:
            self._new_task_logs[get_task_log_path(record.attempt)] = event.log.encode(
                errors="backslashreplace"
            )
        if record.state in ("failed", "lost"):
            first_line = record.message.partition("\n")[0]
            print(f"{record.attempt} on {record.worker} {record.state}: {first_line}", file=self.log_stream)

    def count_speculative_attempts(self) -> int:
        return sum(
            record.is_speculative
            for records in self._attempts_by_step.values()
            for record in records.values()
        )

    def collect_logs(self) -> dict[str, bytes]:
        """Return the contents, by name, of the log files that have changed since the last call."""
        files, self._new_task_logs = self._new_task_logs, {}
        if self._log_buffer.is_dirty:
            self._log_buffer.is_dirty = False
            files[COORDINATOR_LOG] = self._log_buffer.data.decode(errors="replace").encode()
        return files

    def collect_logs_and_history(
        self, journal: Journal, state: RunState, now: float, message: str = ""
    ) -> dict[str, bytes]:
        """Return `collect_logs()` and the history file of the run in `journal`, which is in `state`."""
        end_time = None if state == "running" else now
        if end_time is not None:
            self._log_buffer.flush_partial_line()
        step_numbers = dict.fromkeys(stage.plan.step for stage in journal.stages)
        steps = tuple(self._build_step_record(journal, number, end_time) for number in step_numbers)
        history = History(
            run=journal.run_id,
            job_name=self._job_name,
            state=state,
            message=sanitize_message(message),
            started=self._start_time,
            ended=end_time,
            inputs=tuple(map(redact_secrets, self._spec.input.paths)),
            output=self._spec.output.path,
            steps=steps,
            counters=journal.counters
            if state == "succeeded"
            else sum_counters(step.counters for step in steps),
            bad_records=merge_bad_records(summary.bad_records for summary in journal.summaries),
        )
        return self.collect_logs() | {HISTORY_FILE: msgspec.json.encode(history)}

    def _build_step_record(self, journal: Journal, step_number: int, end_time: float | None) -> StepRecord:
        stages = [stage for stage in journal.stages if stage.plan.step == step_number]
        summaries = [stage.summary or StageSummary({}) for stage in stages]
        records = self._attempts_by_step[step_number].values()
        if any(stage.summary and stage.plan.purpose == "step" for stage in stages):
            counters = sum_counters(summary.counters for summary in summaries)
        else:
            counters = sum_counters(self._task_counters_by_step[step_number].values())
        return StepRecord(
            number=step_number,
            combines=any(stage.plan.has_combiner for stage in stages),
            attempts=tuple(_mark_stopped(record, end_time) if end_time else record for record in records),
            counters=counters,
            hottest_keys=tuple(hot_key for summary in summaries for hot_key in summary.hottest_keys),
            profile=tuple(entry for summary in summaries for entry in summary.profile),
        )

    def _restore_history(self, data: bytes, run_id: str) -> None:
        """Adopt the attempts and the start time from `data`, if it is a valid history of `run_id`."""
        try:
            history = msgspec.json.decode(data, type=History)
        except msgspec.DecodeError:
            return
        if history.run == run_id:
            for step in history.steps:
                self._attempts_by_step[step.number] = {
                    record.attempt: _mark_stopped(record, self._start_time) for record in step.attempts
                }
            self._start_time = history.started


def _mark_stopped(record: AttemptRecord, end_time: float) -> AttemptRecord:
    """Return `record` as stopped at `end_time` if it is still running."""
    return replace(record, state="stopped", ended=end_time) if record.state == "running" else record
