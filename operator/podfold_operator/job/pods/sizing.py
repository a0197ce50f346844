"""Pod sizing: replica counts, default resource requests, and task slots per pod."""

from typing import NamedTuple

from kubernetes.utils.quantity import parse_quantity

from podfold.common.limits import MIB
from podfold.schema.manifests import Manifest
from podfold.schema.pod_template import (
    WORKER_ROLES,
    WorkerRole,
    build_user_template,
    get_main_container,
    get_worker_pods,
)
from podfold.schema.spec import JobSpec
from podfold.schema.worker_protocol import Role

# The defaults give some parallelism without exhausting a small cluster.
DEFAULT_REPLICAS: dict[WorkerRole, int] = {"mapper": 4, "reducer": 2}
DEFAULT_CPU_REQUESTS: dict[Role, str] = {"coordinator": "100m", "mapper": "250m", "reducer": "250m"}
DEFAULT_MEMORY_REQUEST = "512Mi"

# A slot is a Python process with Arrow loaded. With less memory, it spends most of its time spilling.
MIN_SLOT_BYTES = 256 * MIB


class PodCapacity(NamedTuple):
    slot_count: int
    memory_bytes: int


def get_replica_count(spec: JobSpec, role: WorkerRole) -> int:
    """Return the maximum number of `role` pods."""
    replica_count = get_worker_pods(spec, role).replicas
    return DEFAULT_REPLICAS[role] if replica_count is None else replica_count


def build_default_requests(resources: Manifest, role: Role) -> Manifest:
    """Return the default requests of `role` for the resources that have no limit in `resources`.

    Kubernetes defaults a request to its limit, and rejects a request that exceeds the limit.
    """
    defaults = {"cpu": DEFAULT_CPU_REQUESTS[role], "memory": DEFAULT_MEMORY_REQUEST}
    return {name: amount for name, amount in defaults.items() if name not in (resources.get("limits") or {})}


def compute_capacity(resources: Manifest) -> PodCapacity:
    """Return one slot per full CPU in `resources`, bounded by its memory. Limits override requests."""
    amounts = (resources.get("requests") or {}) | (resources.get("limits") or {})
    cpu_count = int(parse_quantity(amounts.get("cpu", 1)))
    memory_bytes = int(parse_quantity(amounts.get("memory", DEFAULT_MEMORY_REQUEST)))
    return PodCapacity(max(1, min(cpu_count, memory_bytes // MIN_SLOT_BYTES)), memory_bytes)


def compute_expected_slots(spec: JobSpec) -> int:
    """Return the total slot count of the workers of `spec` at full scale, and at least 1."""
    slot_count = 0
    for role in WORKER_ROLES:
        resources = get_main_container(build_user_template(spec, role)).get("resources", {})
        slot_count += get_replica_count(spec, role) * compute_capacity(resources).slot_count
    return max(1, slot_count)
