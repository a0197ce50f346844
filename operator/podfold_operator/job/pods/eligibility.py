"""Eligibility of one role's pods for another role's tasks, from the user's settings without the defaults."""

from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from podfold.schema.manifests import Manifest, merge_manifests
from podfold.schema.pod_template import (
    ROLES,
    WORKER_ROLES,
    WorkerRole,
    build_user_template,
    get_main_container,
    get_worker_pods,
)
from podfold.schema.spec import JobSpec
from podfold.schema.worker_protocol import Role
from podfold_operator.job.pods.sizing import get_replica_count


def find_excluded_roles(spec: JobSpec) -> dict[Role, tuple[Role, ...]]:
    """Return for each worker role the roles whose pods must not run its tasks, if there are any."""
    excluded_roles: dict[Role, tuple[Role, ...]] = {}
    for task_role in WORKER_ROLES:
        reduces_on_mappers = task_role == "reducer" and get_replica_count(spec, "reducer") == 0
        pod_roles = [
            role for role in ROLES if role != task_role and not (reduces_on_mappers and role == "mapper")
        ]
        if ineligible_roles := tuple(role for role in pod_roles if not can_run_tasks(spec, role, task_role)):
            excluded_roles[task_role] = ineligible_roles
    return excluded_roles


def can_run_tasks(spec: JobSpec, pod_role: Role, task_role: WorkerRole) -> bool:
    """Return whether a `pod_role` pod has the image, template fields and resources of `task_role`."""
    available_template, available_amounts = split_resources(spec, pod_role)
    required_template, required_amounts = split_resources(spec, task_role)
    return (
        get_main_container(available_template).get("image")
        == get_main_container(required_template).get("image")
        # The merge is a no-op if and only if each required field is already set to the same value.
        and merge_manifests(available_template, required_template)
        == merge_manifests(available_template, available_template)
        and all(available_amounts.get(name, 0) >= amount for name, amount in required_amounts.items())
    )


def split_resources(spec: JobSpec, role: Role) -> tuple[Manifest, dict[tuple[str, str], Decimal]]:
    """Return the template of `role` without its requests and limits, and those amounts by kind and name."""
    template = build_user_template(spec, role)
    container = dict(get_main_container(template))
    resources = dict(container.pop("resources", None) or {})
    requests, limits = resources.pop("requests", None) or {}, resources.pop("limits", None) or {}
    # Kubernetes defaults a request to its limit. Without a limit, only the request is guaranteed.
    quantities = {("requests", name): quantity for name, quantity in (limits | requests).items()}
    quantities |= {("limits", name): quantity for name, quantity in (requests | limits).items()}
    if role != "coordinator" and (scratch := get_worker_pods(spec, role).scratch):
        quantities["limits", "scratch"] = scratch
    containers = [container | {"resources": resources}, *template["spec"]["containers"][1:]]
    template = template | {"spec": template["spec"] | {"containers": containers}}
    return template, {
        key: parse_quantity(quantity) for key, quantity in quantities.items() if quantity is not None
    }
