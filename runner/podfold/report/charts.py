"""The data behind the report's charts: step metrics and the timeline layout."""

import heapq
import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from podfold.common.formatting import format_seconds
from podfold.schema.counters import SHUFFLE_RECORDS
from podfold.schema.history import AttemptRecord, History, StepRecord

# With more columns, each would be only a few pixels wide.
MAX_PARTITION_COLUMNS = 100

# With more ticks, the labels overlap in a narrow window.
MAX_TICKS = 8

# Round intervals for the time axis. Longer intervals are multiples of an hour.
_TICK_INTERVALS_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800)
_SECONDS_PER_MINUTE = 60
_SECONDS_PER_HOUR = 3600


@dataclass(frozen=True)
class PartitionColumn:
    """A column for a range of partitions. It shows the maximum, because a mean would hide skew."""

    first_index: int
    last_index: int
    largest_reduce: AttemptRecord


@dataclass(frozen=True)
class StepMetrics:
    """Values derived from the `record` of one step."""

    record: StepRecord

    @cached_property
    def maps(self) -> list[AttemptRecord]:
        return self._select_accepted_attempts("map")

    @cached_property
    def reduces(self) -> list[AttemptRecord]:
        return self._select_accepted_attempts("reduce")

    @cached_property
    def duration_seconds(self) -> float:
        attempts = self.record.attempts
        end_time = max((attempt.ended or attempt.started for attempt in attempts), default=0)
        return end_time - min((attempt.started for attempt in attempts), default=0)

    @property
    def shuffled_records(self) -> float:
        return self.record.counters.get(SHUFFLE_RECORDS, 0)

    @cached_property
    def partition_columns(self) -> list[PartitionColumn]:
        partitions_per_column = max(math.ceil(len(self.reduces) / MAX_PARTITION_COLUMNS), 1)
        return [
            PartitionColumn(
                group[0].index, group[-1].index, max(group, key=lambda attempt: attempt.input_bytes)
            )
            for group in itertools.batched(self.reduces, partitions_per_column, strict=False)
        ]

    def _select_accepted_attempts(self, kind: str) -> list[AttemptRecord]:
        """Return the last successful attempt of each task of `kind`, ordered by task index."""
        # Sampling attempts also have the kind "map"; only the attempt name distinguishes them.
        successful = (
            attempt
            for attempt in self.record.attempts
            if f"-{kind}-" in attempt.attempt and attempt.state == "done"
        )
        latest = {
            attempt.index: attempt for attempt in sorted(successful, key=lambda attempt: attempt.started)
        }
        return [latest[index] for index in sorted(latest)]


def compute_attempt_seconds(attempt: AttemptRecord) -> float:
    """Return the duration of `attempt`, or 0 if it is still running."""
    return (attempt.ended or attempt.started) - attempt.started


@dataclass(frozen=True)
class TimelineBar:
    attempt: AttemptRecord
    duration_seconds: float
    left_percent: float
    width_percent: float
    lane_index: int


@dataclass(frozen=True)
class TimelineRow:
    worker: str
    label: str
    lane_count: int  # The worker's maximum number of concurrent attempts.
    bars: list[TimelineBar]


@dataclass(frozen=True)
class AxisTick:
    label: str
    left_percent: float


@dataclass(frozen=True)
class Timeline:
    rows: list[TimelineRow]
    ticks: list[AxisTick]


def compute_end_time(history: History) -> float:
    """Return the end time of `history` or, for an unfinished run, its latest timestamp."""
    times = (attempt.ended or attempt.started for step in history.steps for attempt in step.attempts)
    return max(history.ended or history.started, max(times, default=history.started))


def build_timeline(history: History) -> Timeline:
    """Lay out `history` with one row per worker and one bar per attempt."""
    attempts_by_worker: defaultdict[str, list[AttemptRecord]] = defaultdict(list)
    for step in history.steps:
        for attempt in step.attempts:
            attempts_by_worker[attempt.worker].append(attempt)
    workers = sorted(attempts_by_worker, key=_build_natural_sort_key)
    job_prefix = _find_job_prefix(workers)
    start_time, end_time = history.started, compute_end_time(history)
    span_seconds = max(end_time - start_time, _TICK_INTERVALS_SECONDS[0])
    rows = []
    for worker in workers:
        bars = _build_bars(attempts_by_worker[worker], start_time, end_time, span_seconds)
        lane_count = 1 + max(bar.lane_index for bar in bars)
        rows.append(TimelineRow(worker, worker.removeprefix(job_prefix), lane_count, bars))
    return Timeline(rows, _build_ticks(span_seconds))


def _build_bars(
    attempts: Sequence[AttemptRecord], start_time: float, end_time: float, span_seconds: float
) -> list[TimelineBar]:
    """Assign each of `attempts` to the free lane with the lowest index."""
    busy_lanes: list[tuple[float, int]] = []  # A heap of (end time, lane index).
    free_lanes: list[int] = []
    bars = []
    for attempt in sorted(attempts, key=lambda attempt: attempt.started):
        while busy_lanes and busy_lanes[0][0] <= attempt.started:
            heapq.heappush(free_lanes, heapq.heappop(busy_lanes)[1])
        lane_index = heapq.heappop(free_lanes) if free_lanes else len(busy_lanes)
        heapq.heappush(busy_lanes, (attempt.ended or math.inf, lane_index))
        seconds = max((attempt.ended or end_time) - attempt.started, 0)
        left_percent = 100 * (attempt.started - start_time) / span_seconds
        bars.append(TimelineBar(attempt, seconds, left_percent, 100 * seconds / span_seconds, lane_index))
    return bars


def _build_ticks(span_seconds: float) -> list[AxisTick]:
    min_interval = span_seconds / MAX_TICKS
    interval = next(
        (candidate for candidate in _TICK_INTERVALS_SECONDS if candidate >= min_interval),
        _SECONDS_PER_HOUR * math.ceil(min_interval / _SECONDS_PER_HOUR),
    )
    return [
        AxisTick(_format_tick_label(index * interval), 100 * index * interval / span_seconds)
        for index in range(math.ceil(span_seconds / interval))
    ]


def _format_tick_label(seconds: float) -> str:
    return f"{seconds:g} s" if seconds < _SECONDS_PER_MINUTE else format_seconds(seconds)


def _build_natural_sort_key(name: str) -> list[str | int]:
    """Return a key for `name` that sorts `mapper-2` before `mapper-10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,9})", name))]


def _find_job_prefix(workers: Sequence[str]) -> str:
    """Return the job name prefix of `workers`. Labels omit it, so that truncation keeps them distinct."""
    prefixes = [re.sub(r"[a-z]+[-0-9]*$", "", worker) for worker in workers]
    common_prefix = os.path.commonprefix(prefixes)  # noqa: RUF071
    return common_prefix[: common_prefix.rfind("-") + 1]
