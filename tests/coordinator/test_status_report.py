"""Stage summaries and the job's status report."""

import msgspec
import pytest

from podfold import JobError
from podfold.coordinator.scheduling.status import SchedulerStatus
from podfold.coordinator.status import MAX_REPORTED_BAD_RECORDS, add_scheduler_status, summarize_stage
from podfold.schema.counters import MAP_OUTPUT_RECORDS, OUTPUT_BYTES, OUTPUT_RECORDS, check_counter_limits
from podfold.schema.operator_protocol import JobStatusReport
from podfold.schema.tasks import HotKey, ProfileEntry, TaskSuccess


def test_step_summary_merges_task_results():
    results = [
        TaskSuccess(
            {"n": amount},
            bad_records=("bad",) * 2,
            hottest_keys=(HotKey(f"k{amount}", amount),),
            profile=(ProfileEntry("f", "job.py", 1, amount),),
        )
        for amount in range(4)
    ]
    summary = summarize_stage("step", results)
    assert (summary.counters, len(summary.bad_records)) == ({"n": 6}, MAX_REPORTED_BAD_RECORDS)
    assert (summary.hottest_keys[0], summary.profile) == (
        HotKey("k3", 3),
        (ProfileEntry("f", "job.py", 1, 6),),
    )


@pytest.mark.parametrize(
    ("purpose", "counters"), [("sample", {}), ("export", {OUTPUT_BYTES: 9, OUTPUT_RECORDS: 1})]
)
def test_sampling_and_export_count_no_record_twice(purpose, counters):
    result = TaskSuccess({MAP_OUTPUT_RECORDS: 1, OUTPUT_RECORDS: 1, OUTPUT_BYTES: 9})
    assert summarize_stage(purpose, [result]).counters == counters


def test_counter_overflow_names_the_counter_and_can_still_be_reported():
    counters = {"huge": 2**64}
    with pytest.raises(JobError, match="'huge' overflows"):
        check_counter_limits(counters)
    report = add_scheduler_status(
        JobStatusReport(0, "running", step=1), SchedulerStatus(step=1, counters=counters)
    )
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(report), type=JobStatusReport).counters == counters
