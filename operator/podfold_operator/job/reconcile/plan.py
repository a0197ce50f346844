"""`plan_reconcile`, which combines the policies in this package into one reconcile plan."""

from msgspec.structs import replace

from podfold.schema.operator_protocol import StopRequest, SyncRequest, WorkerFailure
from podfold.schema.pod_contract import COORDINATOR_PORT, WORKER_PORT
from podfold_operator.job.model import is_finished
from podfold_operator.job.pods.eligibility import find_excluded_roles
from podfold_operator.job.pods.status import Pod
from podfold_operator.job.reconcile.events import build_events
from podfold_operator.job.reconcile.failures import count_pod_failures
from podfold_operator.job.reconcile.liveness import find_lost_pods, record_lost_pods
from podfold_operator.job.reconcile.pending_reasons import find_pending_reasons
from podfold_operator.job.reconcile.rate_limits import REQUEUE_INTERVAL_SECONDS
from podfold_operator.job.reconcile.scaling import WorkerPlan, plan_coordinator, plan_workers
from podfold_operator.job.reconcile.state import ObservedState, PodDeletion, ReconcilePlan, SyncTarget
from podfold_operator.job.reconcile.status import (
    build_active_status,
    build_base_status,
    build_terminated_status,
)
from podfold_operator.job.reconcile.termination import (
    build_stop_request,
    find_failure_reason,
    find_termination,
)
from podfold_operator.job.reconcile.versions import find_replacement_image


def plan_reconcile(state: ObservedState) -> ReconcilePlan:
    """Return the job's next status and the actions that `state` requires. This function does no I/O."""
    old_status = state.job.status
    if is_finished(old_status):
        return _plan_finished_job(state)

    pod_failures = count_pod_failures(state, build_base_status(state))
    status = pod_failures.status
    pending_reasons = find_pending_reasons(state)
    failure_reason = find_failure_reason(state, pod_failures, pending_reasons)
    if termination := find_termination(state, failure_reason, pod_failures, pending_reasons):
        status = build_terminated_status(state, status, termination)
        events = build_events(old_status, status, pod_failures.new_messages, [])
        return ReconcilePlan(status, deletions=_plan_pod_cleanup(state), events=events)

    if not failure_reason and (image := find_replacement_image(state)):
        status = replace(status, controller_state=replace(status.controller_state, image=image))
        return ReconcilePlan(
            status, deletions=_plan_pod_cleanup(state), requeue_after_seconds=REQUEUE_INTERVAL_SECONDS
        )

    stop_request = build_stop_request(state, failure_reason)
    live_uids = {pod.uid for pod in state.live_pods}
    terminated_pods = [
        PodDeletion(pod, "ended") for pod in state.pods if pod.uid not in live_uids and not pod.is_deleted
    ]
    lost_pods = find_lost_pods(state)
    lost_uids = {deletion.pod.uid for deletion in lost_pods}
    healthy_pods = [pod for pod in state.live_pods if pod.uid not in lost_uids]
    coordinator_plan = plan_coordinator(state, healthy_pods)
    worker_plan = plan_workers(
        state, healthy_pods, pending_reasons, can_scale_up=bool(coordinator_plan.pod) and not stop_request
    )

    status = replace(record_lost_pods(state, status, lost_pods), epoch=coordinator_plan.epoch)
    status = build_active_status(state, status, failure_reason, pending_reasons)
    return ReconcilePlan(
        status,
        sync_target=_build_sync_target(
            state, coordinator_plan.pod, worker_plan, pod_failures.last_failures, stop_request
        ),
        deletions=[*terminated_pods, *lost_pods, *coordinator_plan.deletions, *worker_plan.deletions],
        creations=[*coordinator_plan.creations, *worker_plan.creations],
        events=build_events(old_status, status, pod_failures.new_messages, lost_pods),
        requeue_after_seconds=REQUEUE_INTERVAL_SECONDS,
    )


def _build_sync_target(
    state: ObservedState,
    coordinator_pod: Pod | None,
    worker_plan: WorkerPlan,
    worker_failures: list[WorkerFailure],
    stop_request: StopRequest | None,
) -> SyncTarget | None:
    """Return the request for `coordinator_pod`, or None if there is no such pod or it has no IP yet."""
    if coordinator_pod is None or not coordinator_pod.status.pod_ip:
        return None
    # A worker that has not started is omitted, because the coordinator would consider it unresponsive.
    started_workers = [pod for pod in worker_plan.retained_pods if pod.has_started and pod.status.pod_ip]
    request = SyncRequest(
        tuple(pod.build_endpoint(WORKER_PORT) for pod in (coordinator_pod, *started_workers)),
        tuple(worker_failures),
        worker_plan.no_schedulable_workers,
        stop_request,
        excluded_roles={} if state.job.validation_error else find_excluded_roles(state.job.spec),
    )
    return SyncTarget(coordinator_pod.ordinal, coordinator_pod.build_endpoint(COORDINATOR_PORT), request)


def _plan_finished_job(state: ObservedState) -> ReconcilePlan:
    """Return a plan that deletes the remaining pods, and the job after spec.ttlSecondsAfterFinished."""
    job = state.job
    status = replace(job.status, observed_generation=job.metadata.generation)
    ttl_seconds = job.spec.ttl_seconds_after_finished
    if ttl_seconds is None or status.completion_time is None:
        return ReconcilePlan(status, deletions=_plan_pod_cleanup(state))
    remaining_seconds = ttl_seconds - state.get_seconds_since(status.completion_time)
    return ReconcilePlan(
        status,
        deletions=_plan_pod_cleanup(state),
        should_delete_job=remaining_seconds <= 0,
        requeue_after_seconds=remaining_seconds if remaining_seconds > 0 else None,
    )


def _plan_pod_cleanup(state: ObservedState) -> list[PodDeletion]:
    return [PodDeletion(pod, "unneeded") for pod in state.pods if not pod.is_deleted]
