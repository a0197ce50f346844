"""Speculative execution: a second attempt of a straggler. The first attempt to finish is accepted."""

from statistics import median

from podfold.coordinator.scheduling.placement import iterate_free_workers
from podfold.coordinator.scheduling.stage_state import StageState
from podfold.coordinator.scheduling.state import RunningAttempt, TaskSet

# Starting a slot, importing a library or CPU contention can delay a healthy attempt by a second or two.
SPECULATION_DELAY_SECONDS = 3

# An interval without progress is a stall only beyond this multiple of the longest one that ended by itself.
STALL_FACTOR = 2

# Speculation does not help a phase in which every task is slow. These are Hadoop's limits.
MIN_SPECULATIVE_ATTEMPTS = 10
MAX_SPECULATIVE_FRACTION = 0.1


def find_stragglers(task_set: TaskSet, max_attempts: int, now: float) -> list[RunningAttempt]:
    """Return the attempts that a restart is expected to overtake, least advanced first.

    The finished tasks of `task_set` are the only evidence of how long a restart takes, so without any
    there are no stragglers.
    """
    if task_set.pending_count or not task_set.timings:
        return []
    candidates = [attempt for attempt in task_set.running if _is_candidate(attempt, max_attempts, now)]
    if not candidates:
        return []
    timings = [timing for timing in task_set.timings if timing.input_bytes] or task_set.timings
    median_seconds = median(timing.seconds for timing in timings)
    median_bytes = max(1, median(timing.input_bytes for timing in timings))
    longest_pause = max(timing.longest_pause for timing in timings)
    stragglers = [
        attempt
        for attempt in candidates
        if _is_straggler(
            attempt, median_seconds * max(1, attempt.task.input_bytes / median_bytes), longest_pause, now
        )
    ]
    allowed_count = max(MIN_SPECULATIVE_ATTEMPTS, int(MAX_SPECULATIVE_FRACTION * len(task_set.running)))
    running_count = sum(
        len(attempt.task.attempts) > 1 and attempt.is_speculative for attempt in task_set.running
    )
    return sorted(stragglers, key=lambda attempt: attempt.fraction)[: max(0, allowed_count - running_count)]


def start_speculative_attempts(state: StageState, task_set: TaskSet, max_attempts: int, now: float) -> int:
    """Start a speculative attempt for each straggler. Return the number for which no slot was free."""
    unplaced_count = 0
    for attempt in find_stragglers(task_set, max_attempts, now):
        free_workers = list(iterate_free_workers(state.registry, task_set))
        # The straggler's own machine may be the cause.
        if worker := min(free_workers, key=lambda candidate: candidate is attempt.worker, default=None):
            attempt.has_been_speculated = True
            state.start_attempt(attempt.task, worker, now)
        else:
            unplaced_count += 1
    return unplaced_count


def _is_candidate(attempt: RunningAttempt, max_attempts: int, now: float) -> bool:
    """Return whether `attempt` is eligible for speculation at `now`.

    A task that has failed is a candidate only while two more failures would fit in `max_attempts`.
    """
    task = attempt.task
    return (
        now - attempt.start_time >= SPECULATION_DELAY_SECONDS
        and not attempt.has_been_speculated
        and len(task.attempts) == 1
        and (not task.failure_count or task.failure_count + 2 <= max_attempts)
    )


def _is_straggler(
    attempt: RunningAttempt, restart_seconds: float, longest_reference_pause: float, now: float
) -> bool:
    """Return whether `attempt` is expected to run for longer than `restart_seconds` from `now`."""
    if now - attempt.start_time < restart_seconds:
        return False
    pause = now - attempt.progress_time
    normal_pause = SPECULATION_DELAY_SECONDS + STALL_FACTOR * max(
        longest_reference_pause, attempt.longest_pause
    )
    # A stall is expected to last as long again, which must exceed the work that a restart repeats.
    if pause >= max(normal_pause, attempt.fraction * restart_seconds):
        return True
    if not attempt.fraction:
        return False
    # The fraction advances a block of input at a time, so the rate is known only at its last change.
    expected_end = attempt.start_time + (attempt.fraction_time - attempt.start_time) / attempt.fraction
    return expected_end - now > restart_seconds + SPECULATION_DELAY_SECONDS
