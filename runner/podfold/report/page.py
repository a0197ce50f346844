"""Rendering the HTML report of a run."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from podfold.client.history_reader import COORDINATOR_SOURCE, HistoryReader
from podfold.common.concurrency import map_parallel
from podfold.report.charts import StepMetrics, build_timeline, compute_end_time
from podfold.report.recommendations import build_recommendations
from podfold.report.templating import render_template
from podfold.schema import counters
from podfold.schema.history import AttemptRecord

# These limit the logs and errors in a report to about 1 MB. `podfold logs` prints all of them.
MAX_LOGS = 50
MAX_LOG_CHARS = 16_000
MAX_ERROR_GROUPS = 25


@dataclass(frozen=True)
class LogExcerpt:
    source: str
    state: str  # Empty for the coordinator.
    tail: str
    is_truncated: bool


def render_report(reader: HistoryReader, job_list_url: str | None = None) -> str:
    """Render the run of `reader`. If `job_list_url` is set, the page links back to the dashboard."""
    history, attempts = reader.history, reader.attempts
    error_groups = _group_errors(attempts)
    return render_template(
        "report.html",
        history=history,
        job_list_url=job_list_url,
        duration_seconds=compute_end_time(history) - history.started,
        counter_names=counters,
        attempt_count=len(attempts),
        state_counts=Counter(attempt.state for attempt in attempts),
        speculative_count=sum(attempt.is_speculative for attempt in attempts),
        timeline=build_timeline(history),
        steps=[StepMetrics(step) for step in history.steps],
        error_groups=error_groups[:MAX_ERROR_GROUPS],
        omitted_error_count=len(error_groups[MAX_ERROR_GROUPS:]),
        logs=_read_log_excerpts(reader),
        omitted_log_count=max(sum(attempt.has_log for attempt in attempts) - MAX_LOGS, 0),
        recommendations=build_recommendations(history),
    )


def _group_errors(attempts: Sequence[AttemptRecord]) -> list[list[AttemptRecord]]:
    """Group failed and lost `attempts` by message. Sort failed before lost, then by descending size."""
    groups: defaultdict[tuple[str, str], list[AttemptRecord]] = defaultdict(list)
    for attempt in attempts:
        if attempt.state in {"failed", "lost"}:
            groups[attempt.state, attempt.message].append(attempt)
    return sorted(groups.values(), key=lambda group: (group[0].state != "failed", -len(group)))


def _read_log_excerpts(reader: HistoryReader) -> dict[str, LogExcerpt]:
    """Return excerpts by source: up to MAX_LOGS of attempts, failed ones first, and the coordinator's."""
    attempts = (attempt for attempt in reader.attempts if attempt.has_log)
    excerpts = map_parallel(
        lambda attempt: _build_excerpt(attempt.attempt, attempt.state, reader.read_attempt_log(attempt)),
        sorted(attempts, key=lambda attempt: attempt.state != "failed")[:MAX_LOGS],
    )
    excerpts.append(_build_excerpt(COORDINATOR_SOURCE, "", reader.read_coordinator_log()))
    return {excerpt.source: excerpt for excerpt in excerpts if excerpt.tail}


def _build_excerpt(source: str, state: str, text: str) -> LogExcerpt:
    return LogExcerpt(source, state, text[-MAX_LOG_CHARS:], len(text) > MAX_LOG_CHARS)
