"""Pod failures that count toward spec.backoffLimit. Disruption, deletion and node loss do not count."""

from typing import NamedTuple

from msgspec.structs import replace

from podfold.schema.operator_protocol import WorkerFailure
from podfold.schema.pod_contract import TERMINATED_EXIT_STATUS
from podfold.schema.pod_template import get_role_section
from podfold.schema.status import JobStatus
from podfold_operator.job.pods.status import ContainerStateTerminated, ContainerStatus, Pod
from podfold_operator.job.reconcile.state import ObservedState
from podfold_operator.kube.objects import MAX_EVENT_MESSAGE_BYTES, truncate_message

# Bounds the size of `counted_failures`. Failures of further pods are counted once some of these are deleted.
MAX_COUNTED_PODS = 100

# The termination reasons of a container that the runtime lost track of, for example in a node restart.
_UNKNOWN_STATE_REASONS = ("Unknown", "ContainerStatusUnknown")


class PodFailures(NamedTuple):
    status: JobStatus  # With the new failures counted.
    last_failures: list[WorkerFailure]  # The last failure of each pod, whether or not it is new.
    new_messages: list[str]  # One for each failure that this reconcile counted.


def count_pod_failures(state: ObservedState, status: JobStatus) -> PodFailures:
    """Add the uncounted failures of `state.pods` to `status`.

    The count per pod is stored in the status, so each failure counts once across reconciles and leaders.
    """
    previous_counts = status.controller_state.counted_failures
    counts = {key: previous_counts[key] for key in map(_get_pod_key, state.pods) if key in previous_counts}
    last_failures, new_messages = [], []
    for pod in state.pods:
        if failure := find_last_failure(state, pod):
            last_failures.append(failure)
            key = _get_pod_key(pod)
            can_record = key in counts or len(counts) < MAX_COUNTED_PODS
            if can_record and failure.restart_count >= counts.get(key, 0):
                counts[key] = failure.restart_count + 1
                new_messages.append(f"Pod {pod.name} {failure.message}")
    status = replace(
        status,
        failures=status.failures + len(new_messages),
        controller_state=replace(status.controller_state, counted_failures=counts),
    )
    return PodFailures(status, last_failures, new_messages)


def find_last_failure(state: ObservedState, pod: Pod) -> WorkerFailure | None:
    """Return the last failure of `pod` that the job caused: a disk eviction, an OOM kill or a crash."""
    if pod.find_condition("DisruptionTarget", "True") or pod.is_rejected_by_kubelet:
        return None
    section_path, _ = get_role_section(state.job.spec, pod.role)
    if pod.status.reason == "Evicted":
        field = "resources" if pod.role == "coordinator" else "scratch"
        message = f"ran out of disk; raise {section_path}.{field}. {pod.status.message}"
        return _build_failure(pod, pod.main_container.restart_count, message)
    normal_exit_codes = (0, TERMINATED_EXIT_STATUS) if pod.has_started else (0,)
    for container in [pod.main_container] if pod.has_started else pod.status.init_container_statuses:
        termination, restart_count = _get_last_termination(container)
        if termination is None:
            continue
        if termination.reason == "OOMKilled":
            message = f"ran out of memory; raise {section_path}.resources.limits.memory."
            return _build_failure(pod, restart_count, message)
        if (
            termination.exit_code not in normal_exit_codes
            and termination.reason not in _UNKNOWN_STATE_REASONS
            and not pod.is_deleted
        ):
            message = f"crashed: container {container.name} exited with status {termination.exit_code}."
            return _build_failure(pod, restart_count, f"{message}\n{termination.message}")
    return None


def _build_failure(pod: Pod, restart_count: int, message: str) -> WorkerFailure:
    return WorkerFailure(pod.uid, restart_count, truncate_message(message.strip(), MAX_EVENT_MESSAGE_BYTES))


def _get_pod_key(pod: Pod) -> str:
    return f"{pod.role}-{pod.ordinal}"


def _get_last_termination(container: ContainerStatus) -> tuple[ContainerStateTerminated | None, int]:
    """Return the last termination of `container`, and its restart count at that time."""
    if container.state.running:
        return container.last_state.terminated, container.restart_count - 1
    return container.state.terminated or container.last_state.terminated, container.restart_count
