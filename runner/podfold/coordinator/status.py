"""Summaries of completed stages, and the status report of the job."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from msgspec.structs import replace

from podfold.coordinator.output.journal import Journal
from podfold.coordinator.scheduling.status import SchedulerStatus
from podfold.schema.counters import OUTPUT_BYTES, OUTPUT_RECORDS, is_counter_overflow, sum_counters
from podfold.schema.journal import StagePurpose, StageSummary
from podfold.schema.operator_protocol import FINAL_STATES, JobState, JobStatusReport, PhaseProgress
from podfold.schema.tasks import HotKey, ProfileEntry, TaskSuccess

# These lists are for display, so they are truncated.
MAX_REPORTED_BAD_RECORDS = 5
MAX_REPORTED_HOT_KEYS = 10
MAX_REPORTED_PROFILE_ENTRIES = 30


def summarize_stage(purpose: StagePurpose, results: Sequence[TaskSuccess]) -> StageSummary:
    """Merge the task `results` of a stage, keeping what applies to its `purpose`."""
    counters = sum_counters(result.counters for result in results)
    match purpose:
        case "sample":
            return StageSummary({}, bounds=results[0].bounds)
        case "export":  # It only copies pairs that the last step has counted.
            return StageSummary({name: counters.get(name, 0) for name in (OUTPUT_BYTES, OUTPUT_RECORDS)})
        case "step":
            return StageSummary(
                counters,
                merge_bad_records(result.bad_records for result in results),
                hottest_keys=_merge_hot_keys(results),
                profile=_merge_profiles(results),
            )


def merge_bad_records(record_lists: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Return the first MAX_REPORTED_BAD_RECORDS descriptions in `record_lists`."""
    return tuple(islice(chain.from_iterable(record_lists), MAX_REPORTED_BAD_RECORDS))


def _merge_hot_keys(results: Sequence[TaskSuccess]) -> tuple[HotKey, ...]:
    record_counts: Counter[str] = Counter()
    for result in results:
        record_counts.update({hot_key.key: hot_key.record_count for hot_key in result.hottest_keys})
    return tuple(HotKey(key, count) for key, count in record_counts.most_common(MAX_REPORTED_HOT_KEYS))


def _merge_profiles(results: Sequence[TaskSuccess]) -> tuple[ProfileEntry, ...]:
    seconds_by_location: Counter[tuple[str, str, int]] = Counter()
    for result in results:
        seconds_by_location.update(
            {(entry.function, entry.file, entry.line): entry.seconds for entry in result.profile}
        )
    slowest_locations = seconds_by_location.most_common(MAX_REPORTED_PROFILE_ENTRIES)
    return tuple(ProfileEntry(*location, seconds) for location, seconds in slowest_locations)


def build_report(journal: Journal, state: JobState, message: str = "") -> JobStatusReport:
    """Build a report from `journal` alone, which omits the tasks of a stage whose commit is undecided."""
    report = JobStatusReport(
        0,
        state,
        message,
        counters=journal.counters,
        bad_records=merge_bad_records(summary.bad_records for summary in journal.summaries),
    )
    if not journal.stages:
        return report
    stage = journal.stages[-1]
    if stage.plan.purpose == "export" and stage.summary:
        # A completed generator job reports its last step, not the stage that copied that step's pairs.
        stage = journal.stages[-2]
    plan = stage.plan
    maps, reduces = (
        PhaseProgress(count, count, 1 if count else 0) if stage.summary else PhaseProgress(0, count)
        for count in (len(plan.splits), plan.reduce_count)
    )
    return replace(
        report,
        step=plan.step,
        steps=plan.step_count,
        input_bytes=plan.input_bytes,
        maps=maps,
        reduces=reduces,
    )


def add_scheduler_status(report: JobStatusReport, status: SchedulerStatus) -> JobStatusReport:
    """Return `report` with the running stage's progress and the worker demand from `status`."""
    if status.step == report.step and not report.maps.done:
        # The RPC encoding has no integers beyond 64 bits, and the limit is enforced only at the commit.
        counters = {
            name: float(amount) if is_counter_overflow(amount) else amount
            for name, amount in sum_counters([report.counters, status.counters]).items()
        }
        report = replace(report, maps=status.maps, reduces=status.reduces, counters=counters)
    if report.state in FINAL_STATES:
        return report
    return replace(
        report,
        desired_mappers=status.desired_mappers,
        desired_reducers=status.desired_reducers,
        idle_workers=status.idle_workers,
        unhealthy_workers=status.unhealthy_workers,
    )
