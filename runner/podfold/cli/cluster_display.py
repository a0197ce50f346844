"""Formatting cluster jobs for the terminal and as JSON."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec

from podfold.cluster.jobs import ClusterJob
from podfold.common.formatting import (
    escape_control_characters,
    format_number,
    format_seconds,
    summarize_error,
)
from podfold.schema.operator_protocol import JobStatusReport

# `podfold list` prints one line per job. `podfold status` prints the complete message.
MAX_LISTED_MESSAGE_CHARS = 80


def build_status_report(job: ClusterJob) -> JobStatusReport:
    """Convert the status of `job` to the report type that ProgressDisplay accepts."""
    fields = {"version": 0, "state": "planning" if job.phase == "Pending" else job.phase.lower()}
    progress = msgspec.structs.asdict(job.status.progress) if job.status.progress else {}
    fields |= progress | {"message": job.message, "counters": job.status.counters}
    fields["speculative_attempts"] = job.status.speculative_attempts
    return msgspec.convert(fields, JobStatusReport, from_attributes=True)


def build_job_json(job: ClusterJob) -> dict[str, Any]:
    """Return the `--json` output for `job`, which omits the operator's internal state."""
    status = {key: value for key, value in job.manifest.get("status", {}).items() if key != "ledger"}
    metadata = {key: job.metadata[key] for key in ("name", "namespace", "creationTimestamp")}
    defaults = {"output": job.output_path, "counters": {}}
    return metadata | defaults | status | {"phase": job.phase, "message": job.message}


def format_job_table(jobs: Sequence[ClusterJob], now: datetime, *, include_namespace: bool) -> str:
    """Return the table of `podfold list`. Unfinished `jobs` show their duration at `now`."""
    rows = [["NAMESPACE", "NAME", "PHASE", "STEP", "MAPS", "REDUCES", "TIME", "CREATED", "MESSAGE"]]
    rows += (
        [
            job.metadata["namespace"],
            job.name,
            job.phase,
            job.status.step,
            job.status.maps,
            job.status.reduces,
            format_seconds(job.compute_duration_seconds(now)),
            f"{job.creation_time.astimezone():%Y-%m-%d %H:%M}",
            summarize_error(job.message)[:MAX_LISTED_MESSAGE_CHARS],
        ]
        for job in jobs
    )
    return _format_table([row if include_namespace else row[1:] for row in rows])


def format_job_status(job: ClusterJob, now: datetime) -> str:
    """Return the output of `podfold status`. An unfinished `job` shows its duration at `now`."""
    status = job.status
    duration = format_seconds(job.compute_duration_seconds(now))
    fields = {
        "Job": f"{job.metadata['namespace']}/{job.name}",
        "Phase": job.phase,
        "Time": f"{duration}, from {job.creation_time.astimezone():%Y-%m-%d %H:%M:%S %Z}",
        "Step": status.step,
        "Maps": status.maps,
        "Reduces": status.reduces,
        "Pod failures": f"{status.failures} of {job.spec.backoff_limit} allowed" if status.failures else "",
        "Input": " ".join(job.spec.input.paths),
        "Output": job.output_path,
    }
    field_rows = [[label, value] for label, value in fields.items() if value]
    counter_rows = [[name, format_number(value)] for name, value in status.counters.items()]
    if status.counters_omitted:
        counter_rows.append([f"({status.counters_omitted} more)", "in _SUCCESS"])
    sections = [_format_table(field_rows), _format_table(counter_rows), job.message]
    return escape_control_characters("\n\n".join(filter(None, sections)))


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[escape_control_characters(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)
