"""Builds the pod template of one role from the pod settings in a job's spec."""

from typing import Literal

from podfold.schema.manifests import Manifest, merge_manifests
from podfold.schema.pod_contract import CONTAINER_NAME, SPEC_FIELD_BY_ROLE
from podfold.schema.spec import CoordinatorPod, JobSpec, PodFragment, WorkerPods
from podfold.schema.worker_protocol import Role

type WorkerRole = Literal["mapper", "reducer"]

WORKER_ROLES: tuple[WorkerRole, ...] = ("mapper", "reducer")
ROLES: tuple[Role, ...] = ("coordinator", *WORKER_ROLES)

# The keys of a `Storage.secretRef` become environment variables with one of these prefixes.
INPUT_PREFIX = "PODFOLD_INPUT_"
OUTPUT_PREFIX = "PODFOLD_OUTPUT_"
SHARED_PREFIX = "PODFOLD_STORAGE_"


def build_storage_env_from(spec: JobSpec) -> list[PodFragment]:
    """Return the container `envFrom` entries for the storage Secrets in `spec`."""
    storage_by_prefix = {
        INPUT_PREFIX: spec.input.storage,
        OUTPUT_PREFIX: spec.output.storage,
        SHARED_PREFIX: spec.storage,
    }
    return [
        {"prefix": prefix, "secretRef": {"name": storage.secret_ref.name}}
        for prefix, storage in storage_by_prefix.items()
        if storage and storage.secret_ref
    ]


def get_worker_pods(spec: JobSpec, role: WorkerRole) -> WorkerPods:
    return spec.mappers if role == "mapper" else spec.reducers


def get_role_section(spec: JobSpec, role: Role) -> tuple[str, CoordinatorPod]:
    """Return the field path of the section of `spec` that configures `role`, and that section."""
    return SPEC_FIELD_BY_ROLE[role], spec.coordinator if role == "coordinator" else get_worker_pods(
        spec, role
    )


def build_user_template(spec: JobSpec, role: Role) -> Manifest:
    """Merge the pod settings that `spec` has for `role` into one template, without podfold's defaults.

    In increasing precedence: the job's fields, its template, the role's template, the role's resources.
    """
    _, section = get_role_section(spec, role)
    return merge_manifests(
        build_container_template({}),
        build_container_template({"image": spec.image, "env": spec.env, "envFrom": spec.env_from}),
        build_container_template({"envFrom": build_storage_env_from(spec)}),
        {"spec": {"serviceAccountName": spec.service_account_name}},
        spec.template,
        section.template,
        build_container_template({"resources": section.resources}),
    )


def build_container_template(fields: Manifest, **pod_fields: object) -> Manifest:
    """Return a template that sets `fields` on the podfold container and `pod_fields` on the pod spec."""
    return {"spec": {"containers": [{"name": CONTAINER_NAME} | fields], **pod_fields}}


def get_main_container(template: Manifest) -> Manifest:
    """Return the podfold container of `template`, which `build_user_template` lists first."""
    container: Manifest = template["spec"]["containers"][0]
    return container
