"""Tuning recommendations, derived from the history of a run. Each rule is a pure function."""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from podfold.common.formatting import format_count, format_seconds, format_size
from podfold.common.limits import MIB
from podfold.report.charts import StepMetrics, compute_attempt_seconds
from podfold.schema import counters
from podfold.schema.history import AttemptRecord, History

# In a smaller shuffle, the cost of skew or of a missing combiner is negligible.
MIN_SHUFFLED_RECORDS = 1000

# One reduce task processes all records of a key, so this fraction limits the reduce speedup to 4x.
HOT_KEY_FRACTION = 0.25

# A smaller reduction of the shuffle barely offsets the cost of calling the combiner.
MIN_COMBINER_REDUCTION_FACTOR = 3

# Tasks with equal work differ by less than this factor, even on a loaded machine.
OUTLIER_FACTOR = 3

# A shorter task does not noticeably delay the job.
SLOW_TASK_SECONDS = 10

# With at least this many splits below this size, task start-up takes longer than processing.
MIN_SMALL_SPLIT_COUNT = 500
SMALL_SPLIT_BYTES = MIB

# The fraction of the profiled time from which one profile entry is reported as a hotspot.
HOTSPOT_FRACTION = 0.5

# A shorter profile has too few samples to be reliable.
MIN_PROFILED_SECONDS = 1


@dataclass(frozen=True)
class Recommendation:
    finding: str
    remedy: str  # Backticks delimit code.
    subject: str = ""  # A key, attempt or function name from the run, displayed verbatim.
    step_number: int | None = None


def build_recommendations(history: History) -> list[Recommendation]:
    """Apply all rules to `history`.

    A step rule reports only the longest matching step, because the steps of an iterative job are similar.
    """
    attempts = [attempt for step in history.steps for attempt in step.attempts]
    recommendations = list(filter(None, (rule(history, attempts) for rule in _RUN_RULES)))
    steps = sorted(map(StepMetrics, history.steps), key=lambda step: -step.duration_seconds)
    for step_rule in _STEP_RULES:
        for step in steps:
            if recommendation := step_rule(step):
                step_number = step.record.number if len(steps) > 1 else None
                recommendations.append(replace(recommendation, step_number=step_number))
                break
    return recommendations


def _detect_deterministic_failure(history: History, attempts: list[AttemptRecord]) -> Recommendation | None:
    failures = Counter((attempt.kind, attempt.message) for attempt in attempts if attempt.state == "failed")
    if history.state != "failed" or not failures:
        return None
    [((kind, message), failure_count)] = failures.most_common(1)
    # A message without a traceback does not come from user code, and already contains a hint.
    if failure_count == 1 or "Traceback" not in message:
        return None
    remedy = (
        "The error is deterministic, so retries will not help. To debug it, add a `breakpoint()` to the job "
        "and pass the record to `podfold.testing.run`."
    )
    if kind == "map":
        remedy += " To skip a few invalid records, use `--max-bad-records N`."
    return Recommendation(f"{failure_count:,} {kind} attempts failed with the same error", remedy)


def _detect_retries(history: History, attempts: list[AttemptRecord]) -> Recommendation | None:
    failure_count = sum(attempt.state == "failed" for attempt in attempts)
    if history.state != "succeeded" or not failure_count:
        return None
    return Recommendation(
        f"The job recovered from {format_count(failure_count, 'failed attempt')}",
        "The output is correct, but the error can recur, and the job fails if one task fails `maxAttempts` "
        "times. See the Errors section.",
    )


def _detect_lost_work(_history: History, attempts: list[AttemptRecord]) -> Recommendation | None:
    # A successful task is rerun only if its output was lost with its worker.
    successful = [attempt for attempt in attempts if attempt.state == "done"]
    latest_by_task = {tuple(attempt.attempt.split("-")[:3]): attempt for attempt in successful}
    lost_attempts = [attempt for attempt in attempts if attempt.state == "lost"]
    lost_attempts += set(successful) - set(latest_by_task.values())
    if not lost_attempts:
        return None
    return Recommendation(
        f"Lost workers cost {format_count(len(lost_attempts), 'attempt')} and "
        f"{format_seconds(sum(map(compute_attempt_seconds, lost_attempts)))} of work",
        "These tasks are rerun on other workers. Unless the job was suspended, `kubectl get events` shows "
        "why the pods terminated.",
    )


def _detect_bad_records(history: History, _attempts: list[AttemptRecord]) -> Recommendation | None:
    if not (bad_record_count := history.counters.get(counters.BAD_RECORDS)):
        return None
    return Recommendation(
        f"The job skipped {format_count(bad_record_count, 'bad record')}",
        "The output excludes these records. The Errors section lists the first ones.",
    )


def _detect_empty_output(history: History, _attempts: list[AttemptRecord]) -> Recommendation | None:
    input_records = history.counters.get(counters.INPUT_RECORDS)
    if history.state != "succeeded" or not input_records or history.counters.get(counters.OUTPUT_RECORDS):
        return None
    return Recommendation(
        f"The job read {format_count(input_records, 'record')} and wrote none",
        "Test the mapper's conditions with a real record, and check that `--input-format` matches the files.",
    )


def _detect_hot_key(step: StepMetrics) -> Recommendation | None:
    if step.record.combines or step.shuffled_records < MIN_SHUFFLED_RECORDS or not step.record.hottest_keys:
        return None
    hottest_key = max(step.record.hottest_keys, key=lambda key: key.record_count)
    fraction = hottest_key.record_count / step.shuffled_records
    if fraction < HOT_KEY_FRACTION:
        return None
    return Recommendation(
        f"One key is {fraction:.0%} of the shuffle",
        "One reduce task processes all of its records, so more partitions will not help. If the key "
        "represents a missing value, filter it out in the mapper. Otherwise add a combiner, or salt the key "
        "as `(key, offset % 16)` and merge the 16 partial results in a second step.",
        hottest_key.key,
    )


def _detect_missing_combiner(step: StepMetrics) -> Recommendation | None:
    # With a combiner, a map task emits each key at most once.
    max_combined_records = step.record.counters.get(counters.REDUCE_KEYS, 0) * len(step.maps)
    if step.record.combines or step.shuffled_records < MIN_SHUFFLED_RECORDS or not max_combined_records:
        return None
    reduction_factor = int(step.shuffled_records / max_combined_records)
    if reduction_factor < MIN_COMBINER_REDUCTION_FACTOR:
        return None
    return Recommendation(
        f"A combiner would reduce the shuffle at least {reduction_factor:,}-fold",
        "If the reducer is associative and accepts its own output, like a sum or a maximum, add "
        "`combiner = reducer`. A built-in aggregate such as `reducer = Sum()` is even faster.",
    )


def _detect_partition_skew(step: StepMetrics) -> Recommendation | None:
    if step.shuffled_records < MIN_SHUFFLED_RECORDS or len(step.reduces) < 2 or _detect_hot_key(step):
        return None
    *other_reduces, largest = sorted(step.reduces, key=lambda attempt: attempt.input_bytes)
    mean_bytes = statistics.mean(attempt.input_bytes for attempt in other_reduces)
    if largest.input_bytes <= OUTLIER_FACTOR * mean_bytes:
        return None
    return Recommendation(
        f"Partition {largest.index} has {format_size(largest.input_bytes)}; "
        f"the mean of the others is {format_size(round(mean_bytes))}",
        "The largest partition determines the step's duration. Check the `partitioner` or `partition_by` "
        "for skew, and check whether a few keys have very large values.",
    )


def _detect_single_reduce(step: StepMetrics) -> Recommendation | None:
    key_count = step.record.counters.get(counters.REDUCE_KEYS, 0)
    if len(step.reduces) != 1 or key_count < 2 or _detect_hot_key(step):
        return None
    reduce_seconds = compute_attempt_seconds(step.reduces[0])
    if reduce_seconds < max(SLOW_TASK_SECONDS, step.duration_seconds / 2):
        return None
    return Recommendation(
        f"A single reduce task took {reduce_seconds / step.duration_seconds:.0%} of the time",
        "Increase `--partitions`. With `total_order = True`, the output is still globally sorted.",
    )


def _detect_map_straggler(step: StepMetrics) -> Recommendation | None:
    if len(step.maps) < 2:
        return None
    *other_maps, slowest = sorted(step.maps, key=compute_attempt_seconds)
    slowest_seconds = compute_attempt_seconds(slowest)
    median_seconds = statistics.median(map(compute_attempt_seconds, other_maps))
    if slowest_seconds < max(SLOW_TASK_SECONDS, OUTLIER_FACTOR * median_seconds):
        return None
    if slowest.input_bytes > OUTLIER_FACTOR * statistics.median(
        attempt.input_bytes for attempt in other_maps
    ):
        remedy = (
            f"It read {format_size(slowest.input_bytes)}. A compressed file cannot be split, "
            "so store the data as several smaller files."
        )
    else:
        remedy = (
            "Its input size was typical, so check for expensive records or a slow node. "
            "`--profile` shows which code takes the time."
        )
    return Recommendation(
        f"One map task took {format_seconds(slowest_seconds)}; "
        f"the median is {format_seconds(median_seconds)}",
        remedy,
        slowest.attempt,
    )


def _detect_small_splits(step: StepMetrics) -> Recommendation | None:
    if len(step.maps) < MIN_SMALL_SPLIT_COUNT:
        return None
    median_bytes = statistics.median(attempt.input_bytes for attempt in step.maps)
    if median_bytes >= SMALL_SPLIT_BYTES:
        return None
    return Recommendation(
        f"{len(step.maps):,} map tasks read only about {format_size(round(median_bytes))} each",
        "Unless each record is expensive to process, increase `--split-size` or use the default.",
    )


def _detect_hotspot(step: StepMetrics) -> Recommendation | None:
    total_seconds = sum(entry.seconds for entry in step.record.profile)
    if total_seconds < MIN_PROFILED_SECONDS:
        return None
    hotspot = max(step.record.profile, key=lambda entry: entry.seconds)
    if hotspot.seconds < HOTSPOT_FRACTION * total_seconds:
        return None
    return Recommendation(
        f"One hotspot takes {hotspot.seconds / total_seconds:.0%} of the time in your code",
        "Move computations that do not depend on the record to module level, or vectorize them "
        "with a `batch_mapper`.",
        f"{hotspot.function} at {hotspot.file}:{hotspot.line}",
    )


_RUN_RULES: tuple[Callable[[History, list[AttemptRecord]], Recommendation | None], ...] = (
    _detect_deterministic_failure,
    _detect_empty_output,
    _detect_bad_records,
    _detect_retries,
    _detect_lost_work,
)
_STEP_RULES: tuple[Callable[[StepMetrics], Recommendation | None], ...] = (
    _detect_hot_key,
    _detect_missing_combiner,
    _detect_partition_skew,
    _detect_single_reduce,
    _detect_map_straggler,
    _detect_small_splits,
    _detect_hotspot,
)
