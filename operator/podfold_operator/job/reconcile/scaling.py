"""Scaling: the coordinator and worker pods to retain, create and delete."""

from collections.abc import Sequence
from typing import NamedTuple

from podfold.schema.pod_template import WORKER_ROLES, WorkerRole
from podfold_operator.job.pods.sizing import get_replica_count
from podfold_operator.job.pods.status import Pod
from podfold_operator.job.reconcile.pending_reasons import PendingReason, find_pod_pending_reason
from podfold_operator.job.reconcile.rate_limits import get_remaining_backoff_seconds
from podfold_operator.job.reconcile.state import ObservedState, PodCreation, PodDeletion

# Per role and reconcile, so that a large job cannot starve others. Each creation triggers the next reconcile.
MAX_CREATION_BATCH_SIZE = 16

# How long a replacement coordinator waits for capacity before started workers are deleted. The previous
# coordinator's pod takes a few seconds to terminate, and deleting a worker loses its map outputs.
WORKER_PREEMPTION_DELAY_SECONDS = 10


class CoordinatorPlan(NamedTuple):
    epoch: int
    pod: Pod | None  # The coordinator of `epoch`, if its pod exists.
    creations: list[PodCreation]
    deletions: list[PodDeletion]


class WorkerPlan(NamedTuple):
    retained_pods: list[Pod]
    creations: list[PodCreation]
    deletions: list[PodDeletion]
    no_schedulable_workers: bool = False


def plan_coordinator(state: ObservedState, healthy_pods: Sequence[Pod]) -> CoordinatorPlan:
    """Retain the current epoch's coordinator in `healthy_pods`, or create one. Delete all others."""
    epoch = state.job.status.epoch
    # A coordinator that has reported `suspended` does no further work, even if the job was resumed since.
    has_suspended = state.report is not None and state.report.state == "suspended"
    coordinators = [pod for pod in healthy_pods if pod.role == "coordinator"]
    current_pod = next((pod for pod in coordinators if pod.ordinal == epoch and not has_suspended), None)
    deletions = [PodDeletion(pod, "unneeded") for pod in coordinators if pod is not current_pod]
    if current_pod:
        return CoordinatorPlan(epoch, current_pod, [], deletions)

    # A deleted pod may still be running behind a network partition. So an epoch is
    # reused only if the API server is known to have rejected its pod.
    create_error = state.create_errors.get("coordinator")
    if create_error is None or create_error.ordinal != epoch:
        epoch += 1
    elif get_remaining_backoff_seconds(state, create_error):
        return CoordinatorPlan(epoch, None, [], deletions)
    return CoordinatorPlan(epoch, None, [PodCreation("coordinator", epoch)], deletions)


def plan_workers(
    state: ObservedState,
    healthy_pods: Sequence[Pod],
    pending_reasons: list[PendingReason],
    *,
    can_scale_up: bool,
) -> WorkerPlan:
    """Scale the workers in `healthy_pods` to the desired counts. Create pods only if `can_scale_up`.

    If `pending_reasons` shows that the coordinator lacks capacity, delete the workers to free it.
    """
    workers = [pod for pod in healthy_pods if pod.role != "coordinator"]
    for pending_reason in pending_reasons:
        if (pending_reason.role, pending_reason.kind) == ("coordinator", "capacity"):
            is_preemption_delayed = (
                state.job.status.phase == "Running"
                and state.get_seconds_since(pending_reason.start_time) < WORKER_PREEMPTION_DELAY_SECONDS
            )
            retained_pods = [pod for pod in workers if is_preemption_delayed and pod.has_started]
            return WorkerPlan(retained_pods, [], _plan_deletions(workers, retained_pods))

    retained_pods, creations, can_create_worker = [], [], False
    for role in WORKER_ROLES:
        role_pods = _select_retained_pods(state, role, [pod for pod in workers if pod.role == role])
        retained_pods += role_pods
        target_count = min(_get_desired_count(state, role), get_replica_count(state.job.spec, role))
        missing_count = target_count - len(role_pods)
        create_error = state.create_errors.get(role)
        can_create_worker |= missing_count > 0 and create_error is None
        if can_scale_up and not get_remaining_backoff_seconds(state, create_error):
            first_ordinal = get_last_ordinal(state, role) + 1
            batch_size = min(missing_count, MAX_CREATION_BATCH_SIZE)
            creations += [PodCreation(role, first_ordinal + index) for index in range(batch_size)]

    no_schedulable_workers = (
        any(_get_desired_count(state, role) for role in WORKER_ROLES)
        and not can_create_worker
        and all(_is_waiting_for_capacity(state, pod) for pod in retained_pods)
    )
    return WorkerPlan(
        retained_pods, creations, _plan_deletions(workers, retained_pods), no_schedulable_workers
    )


def get_last_ordinal(state: ObservedState, role: WorkerRole) -> int:
    """Return the highest ordinal that any `role` pod has had.

    Names are never reused, so a replacement does not wait for a pod that is terminating on a failed node.
    """
    controller_state = state.job.status.controller_state
    stored_ordinal = (
        controller_state.last_mapper_ordinal if role == "mapper" else controller_state.last_reducer_ordinal
    )
    return max([stored_ordinal, *(pod.ordinal for pod in state.pods if pod.role == role)])


def _get_desired_count(state: ObservedState, role: WorkerRole) -> int:
    """Return the number of `role` pods that the job can use, before the limit of `replicas` is applied."""
    report, job = state.report, state.job
    if report and report.state != "planning":
        return max(0, report.desired_mappers if role == "mapper" else report.desired_reducers)
    current_count = sum(pod.role == role for pod in state.live_pods)
    has_coordinator = any(pod.role == "coordinator" and pod.has_started for pod in state.live_pods)
    # A restarted operator does not scale until it receives a report.
    if report is None and has_coordinator and job.status.phase == "Running":
        return current_count
    # Almost every job needs one pod of each role, so those start in parallel with the coordinator.
    return max(current_count, 0 if role == "reducer" and job.spec.partitions == 0 else 1)


def _select_retained_pods(state: ObservedState, role: WorkerRole, pods: list[Pod]) -> list[Pod]:
    """Return the `pods` of `role` to retain.

    A started pod may have map outputs, so it is deleted only if it is reported idle or exceeds `replicas`.
    """
    idle_uids = set(state.report.idle_workers) if state.report else set()
    ranked_pods = sorted(
        (pod for pod in pods if pod.uid not in idle_uids),
        key=lambda pod: (not pod.has_started, _is_waiting_for_capacity(state, pod), pod.ordinal),
    )
    required_count = max(_get_desired_count(state, role), sum(pod.has_started for pod in ranked_pods))
    return ranked_pods[: min(required_count, get_replica_count(state.job.spec, role))]


def _is_waiting_for_capacity(state: ObservedState, pod: Pod) -> bool:
    pending_reason = find_pod_pending_reason(state, pod)
    return pending_reason is not None and pending_reason.kind == "capacity"


def _plan_deletions(workers: list[Pod], retained_pods: list[Pod]) -> list[PodDeletion]:
    retained_uids = {pod.uid for pod in retained_pods}
    return [PodDeletion(pod, "unneeded") for pod in workers if pod.uid not in retained_uids]
