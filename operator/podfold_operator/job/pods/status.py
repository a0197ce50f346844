"""The subset of a job's Pod that the operator caches, and the properties derived from it."""

from datetime import datetime
from typing import cast

import msgspec
from msgspec import field

from podfold.schema.manifests import Manifest
from podfold.schema.pod_contract import CONTAINER_NAME, ROLE_LABEL
from podfold.schema.pod_template import ROLES
from podfold.schema.worker_protocol import Endpoint, Role
from podfold_operator.kube.objects import KubernetesObject, PartialObject


class ContainerStateWaiting(PartialObject):
    reason: str = ""
    message: str = ""


class ContainerStateRunning(PartialObject):
    started_at: datetime | None = None


class ContainerStateTerminated(PartialObject):
    exit_code: int
    reason: str = ""
    message: str = ""
    finished_at: datetime | None = None


class ContainerState(PartialObject):
    waiting: ContainerStateWaiting | None = None
    running: ContainerStateRunning | None = None
    terminated: ContainerStateTerminated | None = None


class ContainerStatus(PartialObject):
    name: str
    image: str = ""
    restart_count: int = 0
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()


class PodCondition(PartialObject):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class PodStatus(PartialObject):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    pod_ip: str = field(default="", name="podIP")
    start_time: datetime | None = None  # When the kubelet acknowledged the pod.
    conditions: list[PodCondition] = []
    init_container_statuses: list[ContainerStatus] = []
    container_statuses: list[ContainerStatus] = []


class PodSpec(PartialObject):
    node_name: str = ""
    readiness_gates: list[Manifest] = []


class Pod(KubernetesObject):
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def uid(self) -> str:
        return self.metadata.uid

    @property
    def role(self) -> Role:
        return cast(Role, self.metadata.labels[ROLE_LABEL])

    @property
    def ordinal(self) -> int:
        """The name's suffix, which increases with each pod of a role. A coordinator's is its epoch."""
        return int(self.name.rpartition("-")[2])

    @property
    def main_container(self) -> ContainerStatus:
        """The podfold container. Sidecars do not reflect the job's state, and keep the pod Running."""
        statuses = (status for status in self.status.container_statuses if status.name == CONTAINER_NAME)
        return next(statuses, ContainerStatus(CONTAINER_NAME))

    @property
    def has_started(self) -> bool:
        container = self.main_container
        return bool(container.state.running or container.state.terminated or container.last_state.terminated)

    @property
    def is_deleted(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def has_terminated(self) -> bool:
        """Whether the pod will not run again. The kubelet restarts only a worker's container."""
        has_coordinator_exited = (
            self.role == "coordinator" and self.main_container.state.terminated is not None
        )
        return has_coordinator_exited or self.status.phase in ("Succeeded", "Failed")

    @property
    def is_rejected_by_kubelet(self) -> bool:
        """Whether the pod failed the kubelet's admission, which rechecks that it fits on the node."""
        return self.status.phase == "Failed" and self.status.message.startswith("Pod was rejected")

    @property
    def scheduled_time(self) -> datetime:
        condition = self.find_condition("PodScheduled", "True")
        return (condition and condition.last_transition_time) or self.metadata.creation_timestamp

    def find_condition(self, condition_type: str, status: str) -> PodCondition | None:
        for condition in self.status.conditions:
            if (condition.type, condition.status) == (condition_type, status):
                return condition
        return None

    def build_endpoint(self, port: int) -> Endpoint:
        """Return the pod's endpoint on `port`. The IP comes from the kubelet, never from the job."""
        host = f"[{self.status.pod_ip}]" if ":" in self.status.pod_ip else self.status.pod_ip
        return Endpoint(self.name, self.uid, f"{host}:{port}", self.role)


def read_pod(manifest: Manifest) -> Pod:
    """Decode `manifest`. Raise ValueError if it has a job's label but the operator did not create it."""
    pod = msgspec.convert(manifest, Pod)
    if pod.metadata.labels.get(ROLE_LABEL) not in ROLES or pod.ordinal < 1:
        raise ValueError(f"Pod {pod.name} needs a valid {ROLE_LABEL} label and a positive name suffix.")
    return pod
