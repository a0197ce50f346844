"""Liveness detection: pods that Kubernetes still lists, but that are unresponsive or unhealthy."""

from msgspec.structs import replace

from podfold.schema.status import JobStatus
from podfold_operator.job.pods.status import Pod
from podfold_operator.job.reconcile.state import STARTUP_TIMEOUT_SECONDS, ObservedState, PodDeletion
from podfold_operator.kube.objects import truncate_to_seconds

# Doubles with each replacement, so that a coordinator that is only slow eventually completes.
HEARTBEAT_TIMEOUT_SECONDS = 10

# An unreachable node cannot be mistaken for a slow process, so its timeout is shorter. The remainder of the
# documented 15 s recovery time is for starting the new pods.
NODE_UNREACHABLE_TIMEOUT_SECONDS = 7

# A kubelet acknowledges a new pod within seconds. The scheduler uses a failed node for almost a minute.
KUBELET_TIMEOUT_SECONDS = 30

# Failures on more nodes than this are unlikely to be caused by the nodes.
MAX_AVOIDED_NODES = 4


def find_lost_pods(state: ObservedState) -> list[PodDeletion]:
    """Return a deletion for each live pod in `state` that is unresponsive or reported unhealthy.

    This includes the workers on an unreachable coordinator's node, which the next coordinator would take
    long to detect.
    """
    unresponsive_pods = [pod for pod in state.live_pods if _is_unresponsive(state, pod)]
    connection = state.current_connection
    unreachable_nodes = {
        pod.spec.node_name
        for pod in unresponsive_pods
        if pod.role == "coordinator" and connection and connection.is_node_unreachable
    }
    unhealthy_uids = set(state.report.unhealthy_workers if state.report else ())
    lost_pods = []
    for pod in state.live_pods:
        if pod in unresponsive_pods or pod.spec.node_name in unreachable_nodes:
            lost_pods.append(PodDeletion(pod, "silent"))
        elif pod.role != "coordinator" and pod.uid in unhealthy_uids:
            lost_pods.append(PodDeletion(pod, "unusable"))
    return lost_pods


def record_lost_pods(state: ObservedState, status: JobStatus, lost_pods: list[PodDeletion]) -> JobStatus:
    """Return `status` with `lost_pods` counted, and their nodes added to `avoided_nodes`."""
    controller_state = status.controller_state
    node_names = dict.fromkeys(
        [*controller_state.avoided_nodes, *(deletion.pod.spec.node_name for deletion in lost_pods)]
    )
    coordinator_count = sum(deletion.pod.role == "coordinator" for deletion in lost_pods)
    unhealthy_count = sum(deletion.cause == "unusable" for deletion in lost_pods)
    unhealthy_time = truncate_to_seconds(state.now) if unhealthy_count else None
    controller_state = replace(
        controller_state,
        avoided_nodes=list(filter(None, node_names))[-MAX_AVOIDED_NODES:],
        unresponsive_coordinator_count=controller_state.unresponsive_coordinator_count + coordinator_count,
        unhealthy_worker_count=controller_state.unhealthy_worker_count + unhealthy_count,
        first_unhealthy_time=controller_state.first_unhealthy_time or unhealthy_time,
    )
    return replace(status, controller_state=controller_state)


def _is_unresponsive(state: ObservedState, pod: Pod) -> bool:
    """Return whether no kubelet acknowledged `pod`, or it is the coordinator and its heartbeat timed out."""
    if pod.spec.node_name and pod.status.start_time is None:
        return state.get_seconds_since(pod.scheduled_time) >= KUBELET_TIMEOUT_SECONDS
    connection, status = state.current_connection, state.job.status
    # A request must have failed. Elapsed time alone could mean that the operator itself was slow.
    if pod.role != "coordinator" or pod.ordinal != status.epoch or not (connection and connection.is_failing):
        return False
    base_timeout_seconds = (
        NODE_UNREACHABLE_TIMEOUT_SECONDS if connection.is_node_unreachable else HEARTBEAT_TIMEOUT_SECONDS
    )
    timeout_seconds = base_timeout_seconds << status.controller_state.unresponsive_coordinator_count
    heartbeat_time = connection.last_heartbeat_time
    if connection.report:
        return state.get_seconds_since(heartbeat_time) >= timeout_seconds
    if running_state := pod.main_container.state.running:
        start_time = max(heartbeat_time, running_state.started_at or heartbeat_time)
        has_timed_out = state.get_seconds_since(start_time) >= STARTUP_TIMEOUT_SECONDS + timeout_seconds
        return _is_node_lost(pod) or (status.phase == "Running" and has_timed_out)
    return False


def _is_node_lost(pod: Pod) -> bool:
    # The node controller clears only Ready, whereas a kubelet would also clear ContainersReady.
    readiness_mismatch = pod.find_condition("Ready", "False") and pod.find_condition(
        "ContainersReady", "True"
    )
    return bool(readiness_mismatch) and not pod.spec.readiness_gates
