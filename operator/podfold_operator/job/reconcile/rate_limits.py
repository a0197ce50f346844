"""Rate limits for requeues, pod creation retries and status updates."""

from datetime import datetime

from podfold.common.backoff import Backoff
from podfold.schema.status import JobStatus
from podfold_operator.job.reconcile.progress import clear_rate_limited_fields
from podfold_operator.job.reconcile.state import CreateError, ObservedState

# Timeouts have a resolution of one second, so an unfinished job is reconciled at this interval.
REQUEUE_INTERVAL_SECONDS = 1

# Progress changes continuously, and each status update is written to etcd and sent to every watcher.
PROGRESS_UPDATE_INTERVAL_SECONDS = 2

# A rejected creation is retried after 20% of the time since the first rejection, within these bounds.
CREATE_BACKOFF = Backoff(initial_seconds=REQUEUE_INTERVAL_SECONDS, max_seconds=15, factor=1.2)


def get_remaining_backoff_seconds(state: ObservedState, create_error: CreateError | None) -> float:
    """Return the seconds from `state.now` until the creation that caused `create_error` may be retried."""
    if create_error is None:
        return 0
    elapsed_seconds = (create_error.last_failure_time - create_error.first_failure_time).total_seconds()
    delay_seconds = CREATE_BACKOFF.get_delay_after(elapsed_seconds)
    return max(0, delay_seconds - state.get_seconds_since(create_error.last_failure_time))


def is_status_update_due(
    state: ObservedState, new_status: JobStatus, last_update_time: datetime | None
) -> bool:
    """Return whether to write `new_status`. Only progress changes are rate-limited by `last_update_time`."""
    old_status = state.job.status
    if new_status == old_status:
        return False
    return (
        last_update_time is None
        or state.get_seconds_since(last_update_time) >= PROGRESS_UPDATE_INTERVAL_SECONDS
        or clear_rate_limited_fields(new_status) != clear_rate_limited_fields(old_status)
    )
