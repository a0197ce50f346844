"""The progress fields of a job's status. Reports come from a pod with user code, so each value is bounded."""

import math

from msgspec.structs import replace

from podfold.common.limits import KIB, MAX_INTEGER_COUNT
from podfold.schema.counters import BUILT_IN_PREFIX, Counters
from podfold.schema.operator_protocol import JobStatusReport, PhaseProgress
from podfold.schema.status import JobStatus, Progress, TaskProgress
from podfold_operator.kube.objects import compute_max_json_size

# With the limits on the message, the conditions and the controller state, this keeps a status under 16 KiB.
MAX_COUNTER_BYTES = 5 * KIB


def apply_report(status: JobStatus, report: JobStatusReport) -> JobStatus:
    """Return `status` with the progress and counters of `report`. Progress resets the unhealthy count."""
    if report.step < 1:
        # A coordinator that finds the job already committed reports its counters, but no step.
        is_committed = report.state == "succeeded"
        return _apply_counters(_clear_task_progress(status), report) if is_committed else status
    maps, reduces = _convert_phase_progress(report.maps), _convert_phase_progress(report.reduces)
    step_count = None if report.steps is None else _clamp_count(report.steps)
    progress = Progress(
        _clamp_count(report.step), _clamp_count(report.input_bytes), maps, reduces, step_count
    )
    controller_state = status.controller_state
    if progress != status.progress:
        controller_state = replace(controller_state, unhealthy_worker_count=0, first_unhealthy_time=None)
    return replace(
        _apply_counters(status, report),
        progress=progress,
        step=f"{progress.step}/{'?' if step_count is None else step_count}",
        maps=f"{maps.done}/{maps.total}",
        reduces=f"{reduces.done}/{reduces.total}",
        controller_state=controller_state,
    )


def clear_rate_limited_fields(status: JobStatus) -> JobStatus:
    """Return `status` without the fields whose changes need not be written immediately."""
    controller_state = replace(status.controller_state, last_mapper_ordinal=0, last_reducer_ordinal=0)
    return replace(
        _clear_task_progress(status), counters={}, counters_omitted=0, controller_state=controller_state
    )


def _clear_task_progress(status: JobStatus) -> JobStatus:
    return replace(status, progress=None, step="", maps="", reduces="")


def _apply_counters(status: JobStatus, report: JobStatusReport) -> JobStatus:
    counters = _truncate_counters(report.counters)
    return replace(
        status,
        counters=counters,
        counters_omitted=len(report.counters) - len(counters),
        speculative_attempts=_clamp_count(report.speculative_attempts),
    )


def _convert_phase_progress(progress: PhaseProgress) -> TaskProgress:
    fraction = round(min(progress.fraction, 1), 3) if progress.fraction > 0 else 0
    return TaskProgress(_clamp_count(progress.done), _clamp_count(progress.total), fraction)


def _clamp_count(count: int) -> int:
    return min(max(0, count), MAX_INTEGER_COUNT)


def _truncate_counters(counters: Counters) -> Counters:
    """Return the valid `counters` that fit in MAX_COUNTER_BYTES: the built-in ones first, then by name."""
    retained_counters, remaining_bytes = {}, MAX_COUNTER_BYTES
    for name in sorted(counters, key=lambda name: (not name.startswith(BUILT_IN_PREFIX), name)):
        value = counters[name]
        entry_bytes = compute_max_json_size(f"{name}: {value}, ")
        if entry_bytes <= remaining_bytes and name.isprintable() and math.isfinite(value):
            retained_counters[name] = float(value) if abs(value) > MAX_INTEGER_COUNT else value
            remaining_bytes -= entry_bytes
    return retained_counters
