"""The Events to post for a status transition."""

from podfold.schema.status import JobStatus
from podfold_operator.job.reconcile.state import PodDeletion
from podfold_operator.kube.objects import Event, find_condition

# Any other reason of the Reconciling condition is a pending reason, which is posted as a warning.
_NORMAL_REASONS = ("", "Starting", "Running", "Suspending", "Failing")

_LOST_POD_DESCRIPTIONS = {"silent": "unresponsive", "unusable": "unhealthy"}


def build_events(
    old_status: JobStatus, new_status: JobStatus, failure_messages: list[str], lost_pods: list[PodDeletion]
) -> list[Event]:
    """Return the Events for `failure_messages`, `lost_pods` and the change to `new_status`."""
    events = [Event("PodFailed", message, is_warning=True) for message in failure_messages]
    events += [
        Event("PodReplaced", f"Pod {pod.name} is {_LOST_POD_DESCRIPTIONS[cause]}.", is_warning=True)
        for pod, cause in lost_pods
    ]
    if new_status.epoch > old_status.epoch and old_status.phase == "Running":
        events.append(Event("CoordinatorReplaced", f"Starting a coordinator for epoch {new_status.epoch}."))
    reason = _get_condition_reason(new_status, "Reconciling")
    if reason not in (_get_condition_reason(old_status, "Reconciling"), *_NORMAL_REASONS):
        events.append(Event(reason, new_status.message, is_warning=True))
    if new_status.phase != old_status.phase:
        events += _build_phase_events(old_status, new_status)
    return events


def _build_phase_events(old_status: JobStatus, new_status: JobStatus) -> list[Event]:
    match new_status.phase:
        case "Pending" if old_status.phase == "Suspended":
            return [Event("Resumed", "The job is resumed.")]
        case "Running":
            return [Event("Started", "The coordinator is running.")]
        case "Suspended":
            return [Event("Suspended", new_status.message)]
        case "Succeeded":
            return [Event("Completed", "The output is committed.")]
        case "Failed":
            return [Event(_get_condition_reason(new_status, "Failed"), new_status.message, is_warning=True)]
        case _:
            return []


def _get_condition_reason(status: JobStatus, condition_type: str) -> str:
    condition = find_condition(status.conditions, condition_type)
    return condition.reason if condition else ""
