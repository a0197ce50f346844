"""Printing the progress of a running job and the summary of a finished job to standard error."""

import sys
from time import monotonic
from typing import TYPE_CHECKING, Self

from podfold.common.formatting import (
    escape_control_characters,
    format_count,
    format_number,
    format_seconds,
    format_size,
    print_message,
)
from podfold.schema import counters
from podfold.schema.operator_protocol import JobStatusReport, PhaseProgress

if TYPE_CHECKING:
    from podfold.cli.bars import ProgressBars

# Frequent enough to show in a CI log that the job is running, without flooding the log.
LINE_INTERVAL_SECONDS = 5

# The throughput and the remaining time are unstable at the start of a phase.
ESTIMATE_DELAY_SECONDS = 0.5


class ProgressDisplay:
    """Displays progress bars if standard error is a terminal, and periodic text lines otherwise."""

    def __init__(self) -> None:
        self._bars: ProgressBars | None = None
        self._last_line_time = monotonic()
        # (step number, phase name) -> the (time, fraction) from which throughput is measured.
        self._baselines: dict[tuple[int, str], tuple[float, float]] = {}

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            from podfold.cli.bars import ProgressBars

            self._bars = ProgressBars()
        return self

    def __exit__(self, *_exc_info: object) -> None:
        if self._bars:
            self._bars.close()

    def update(self, report: JobStatusReport) -> None:
        """Display `report`. Without a terminal, print at most one line per LINE_INTERVAL_SECONDS."""
        rows = [
            (phase_name, progress, self._format_estimate(report, phase_name, progress))
            for phase_name, progress in (("map", report.maps), ("reduce", report.reduces))
            if progress.total
        ]
        title = _format_title(report)
        if self._bars:
            self._bars.update(title, rows)
        elif monotonic() - self._last_line_time >= LINE_INTERVAL_SECONDS:
            self._last_line_time = monotonic()
            print_message("; ".join([title, *(_format_phase(*row) for row in rows)]))

    def _format_estimate(self, report: JobStatusReport, phase_name: str, progress: PhaseProgress) -> str:
        """Return the throughput and remaining time of `phase_name`, or "" if they are not yet known."""
        now, key = monotonic(), (report.step, phase_name)
        if key not in self._baselines or not progress.fraction:
            self._baselines[key] = now, progress.fraction
        start_time, start_fraction = self._baselines[key]
        if now - start_time < ESTIMATE_DELAY_SECONDS or not start_fraction < progress.fraction < 1:
            return ""
        fraction_per_second = (progress.fraction - start_fraction) / (now - start_time)
        # Both phases report throughput in bytes of the step's input, so that they are comparable.
        throughput = (
            f"{format_size(fraction_per_second * report.input_bytes)}/s, " if report.input_bytes else ""
        )
        return f"{throughput}{format_seconds((1 - progress.fraction) / fraction_per_second)} left"


def _format_title(report: JobStatusReport) -> str:
    if report.state != "running" or not report.step:
        title = report.state.capitalize()
    else:
        title = f"Step {report.step} of {report.steps}" if report.steps else f"Step {report.step}"
    has_pending_reason = report.state in ("planning", "running") and report.message
    return escape_control_characters(f"{title}: {report.message}" if has_pending_reason else title)


def _format_phase(phase_name: str, progress: PhaseProgress, estimate: str) -> str:
    text = f"{phase_name} {progress.done}/{progress.total} ({progress.fraction:.0%})"
    return f"{text}, {estimate}" if estimate else text


def print_summary(report: JobStatusReport, output_directory: str, duration_seconds: float) -> None:
    """Print `duration_seconds`, `output_directory`, and the counters and bad records of `report`."""

    def format_volume(records_counter: str, bytes_counter: str) -> str:
        records = format_count(report.counters.get(records_counter, 0), "record")
        return f"{records}, {format_size(report.counters.get(bytes_counter, 0))}"

    rows = [("Read", format_volume(counters.INPUT_RECORDS, counters.INPUT_BYTES))]
    if report.counters.get(counters.SHUFFLE_RECORDS):
        rows.append(("Shuffled", format_volume(counters.SHUFFLE_RECORDS, counters.SHUFFLE_BYTES)))
    rows.append(("Wrote", format_volume(counters.OUTPUT_RECORDS, counters.OUTPUT_BYTES)))
    rows += [
        (name, format_number(value))
        for name, value in report.counters.items()
        if not name.startswith(counters.BUILT_IN_PREFIX)
    ]
    if bad_record_count := report.counters.get(counters.BAD_RECORDS):
        rows.append(("Bad records", f"{format_number(bad_record_count)} skipped"))
    if report.speculative_attempts:
        rows.append(("Speculation", format_count(report.speculative_attempts, "speculative attempt")))
    label_width = max(len(label) for label, _ in rows)
    lines = [f"Done in {format_seconds(duration_seconds)}: {output_directory}"]
    lines += [f"  {label:{label_width}}  {text}" for label, text in rows]
    lines += ["    " + record.replace("\n", "\n    ") for record in report.bad_records]
    print_message("\n".join(lines))
