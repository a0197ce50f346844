"""The manifests of a job's Pods and of its Secret."""

import base64
import re

import msgspec

from podfold.schema import pod_contract as contract
from podfold.schema.manifests import Manifest, merge_manifests
from podfold.schema.pod_template import (
    ROLES,
    build_container_template,
    build_user_template,
    get_main_container,
    get_worker_pods,
)
from podfold.schema.spec import JOB_KIND
from podfold.schema.worker_protocol import Role
from podfold_operator.config import Config
from podfold_operator.job.model import Job
from podfold_operator.job.pods import sizing
from podfold_operator.job.pods.eligibility import can_run_tasks
from podfold_operator.kube.objects import build_owned_metadata, derive_name

# These patterns are part of the Secret's format, and narrower than those of redaction. A running job's
# Secret is immutable: if a newer operator matched more variables, the job's next pods would lack them.
_SECRET_NAME_PATTERN = re.compile(r"(SECRET|TOKEN|PASSWORD|_KEY|ACCESS_KEY_ID|CONNECTION_STRING)$")
_URL_PASSWORD_PATTERN = re.compile(r"://[^/:\s]*:[^/\s]+@")

# Job labels that are copied to its pods. Kueue's pod integration reads them.
INHERITED_LABELS = ("kueue.x-k8s.io/queue-name", "kueue.x-k8s.io/priority-class")

# The coordinator of a deleted job aborts its uploads within this time. A worker only stops its tasks.
COORDINATOR_GRACE_SECONDS = 30
WORKER_GRACE_SECONDS = 10

# With Kubernetes' default of 300 s, a pod that was starting when its node failed would block the job.
NODE_FAILURE_TOLERATION_SECONDS = 60

_CONTAINER_DEFAULTS = {
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    # A failed pod is deleted, so its last log lines are the only diagnostics available to the status.
    "terminationMessagePolicy": "FallbackToLogsOnError",
}


def build_secret_manifest(job: Job, key: bytes) -> Manifest:
    """Return the Secret with the spec of `job`, its TLS `key` and its literal credentials.

    The code is passed in a file because Kubernetes would expand `$(NAME)` in a variable or an argument.
    """
    job_config = contract.PodJobConfig(
        job.metadata.name,
        job.metadata.uid,
        job.spec,
        sizing.compute_expected_slots(job.spec),
        can_run_tasks(job.spec, "reducer", "mapper"),
    )
    secret_entries = {contract.KEY_FILE: key, contract.JOB_FILE: msgspec.json.encode(job_config)}
    for role in ROLES:
        secret_entries |= _build_role_template(job, role)[1]
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": _build_metadata(job, "job"),
        "immutable": True,
        "data": {name: base64.b64encode(content).decode() for name, content in secret_entries.items()},
    }


def build_pod_manifest(job: Job, role: Role, ordinal: int, config: Config) -> Manifest:
    """Return the `role` pod of `job` with `ordinal`.

    In increasing precedence, it merges podfold's defaults, the job's template and podfold's required fields.
    """
    template, _ = _build_role_template(job, role)
    resources = get_main_container(template).get("resources", {})
    pod = merge_manifests(
        _build_pod_defaults(job, role, config),
        build_container_template({"resources": {"requests": sizing.build_default_requests(resources, role)}}),
        template,
        _build_pod_overrides(job, role, ordinal, sizing.compute_capacity(resources)),
        _build_code_volume(job) if role == "coordinator" else None,
        _build_node_anti_affinity(job.status.controller_state.avoided_nodes),
    )
    for list_name in pod["spec"].keys() & {"containers", "initContainers"}:
        pod["spec"][list_name] = [
            merge_manifests(_CONTAINER_DEFAULTS, container) for container in pod["spec"][list_name]
        ]
    return pod


def _build_role_template(job: Job, role: Role) -> tuple[Manifest, dict[str, bytes]]:
    return _extract_credentials(build_user_template(job.spec, role), role, _build_object_name(job, "job"))


def _extract_credentials(
    template: Manifest, role: Role, secret_name: str
) -> tuple[Manifest, dict[str, bytes]]:
    """Replace the literal credentials in the `env` of `template` with references to the Secret `secret_name`.

    Return the new template, and the entries that the Secret must contain for `role`.
    """
    secret_entries = {}

    def convert_to_secret_reference(container: Manifest, variable: Manifest) -> Manifest:
        name, value = str(variable.get("name")), variable.get("value")
        # Kubernetes expands `$(OTHER)` only in a literal value, and then the credential is in OTHER.
        if not isinstance(value, str) or "$(" in value or not _is_stored_in_secret(name, value):
            return variable
        key = f"env-{contract.compute_short_hash(repr((role, container.get('name'), name)))}"
        secret_entries[key] = value.encode()
        # The Secret is written once, and `jobDefaults` may gain a variable while the job runs.
        return {
            "name": name,
            "valueFrom": {"secretKeyRef": {"name": secret_name, "key": key, "optional": True}},
        }

    def convert_container(container: Manifest) -> Manifest:
        env = [convert_to_secret_reference(container, variable) for variable in container.get("env") or ()]
        return container | {"env": env} if env else container

    containers = {
        list_name: list(map(convert_container, template["spec"][list_name]))
        for list_name in template["spec"].keys() & {"containers", "initContainers"}
    }
    return template | {"spec": template["spec"] | containers}, secret_entries


def _is_stored_in_secret(name: str, value: str) -> bool:
    return bool(value and (_SECRET_NAME_PATTERN.search(name) or _URL_PASSWORD_PATTERN.search(value)))


def _build_object_name(job: Job, name_suffix: str) -> str:
    unique_suffix = f"{contract.compute_short_hash(job.metadata.uid)}-{name_suffix}"
    return derive_name(job.metadata.name.replace(".", "-"), unique_suffix, contract.MAX_LABEL_CHARS)


def _build_metadata(job: Job, name_suffix: str) -> Manifest:
    labels = {
        "app.kubernetes.io/managed-by": "podfold",
        contract.JOB_LABEL: contract.build_job_label(job.metadata.name),
        contract.JOB_UID_LABEL: job.metadata.uid,
    }
    return {"name": _build_object_name(job, name_suffix), "labels": labels} | build_owned_metadata(
        JOB_KIND, job.metadata
    )


def _build_pod_defaults(job: Job, role: Role, config: Config) -> Manifest:
    scratch_size = None if role == "coordinator" else get_worker_pods(job.spec, role).scratch
    labels = {name: value for name, value in job.metadata.labels.items() if name in INHERITED_LABELS}
    container = {
        "image": job.status.controller_state.image,
        "imagePullPolicy": None if job.spec.image else config.image_pull_policy,
        # Without keys, boto3 would silently use the node's IAM role.
        "env": _build_env_entries({"HOME": "/tmp", "AWS_EC2_METADATA_DISABLED": "true"}),
        "securityContext": {"readOnlyRootFilesystem": True},
        "volumeMounts": [
            {"name": "scratch", "mountPath": contract.SCRATCH_DIRECTORY},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    }
    return {
        "metadata": {
            "labels": labels,
            "annotations": {"kubectl.kubernetes.io/default-container": contract.CONTAINER_NAME},
        }
    } | build_container_template(
        container,
        automountServiceAccountToken=False,
        enableServiceLinks=False,
        securityContext={"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        terminationGracePeriodSeconds=(
            COORDINATOR_GRACE_SECONDS if role == "coordinator" else WORKER_GRACE_SECONDS
        ),
        tolerations=[_build_toleration("unreachable"), _build_toleration("not-ready")],
        volumes=[
            {"name": "scratch", "emptyDir": {"sizeLimit": scratch_size} if scratch_size else {}},
            {"name": "tmp", "emptyDir": {}},
        ],
    )


def _build_pod_overrides(job: Job, role: Role, ordinal: int, capacity: sizing.PodCapacity) -> Manifest:
    """Return the pod fields that podfold requires, which the template of `job` cannot override."""
    is_coordinator = role == "coordinator"
    variables = {
        "PYTHONHASHSEED": 0,
        contract.SLOTS_VARIABLE: 1 if is_coordinator else capacity.slot_count,
        contract.MEMORY_VARIABLE: capacity.memory_bytes,
    } | ({contract.EPOCH_VARIABLE: ordinal} if is_coordinator else {})
    identity_env = [
        {"name": name, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.{field}"}}}
        for name, field in ((contract.NAME_VARIABLE, "name"), (contract.UID_VARIABLE, "uid"))
    ]
    metadata = merge_manifests(
        _build_metadata(job, f"{role}-{ordinal}"), {"labels": {contract.ROLE_LABEL: role}}
    )
    return merge_manifests(
        {"apiVersion": "v1", "kind": "Pod", "metadata": metadata},
        build_container_template(
            {"command": [*contract.COMMAND, role], "env": [*_build_env_entries(variables), *identity_env]},
            # A restarted worker container recovers its map outputs. A coordinator needs a new epoch.
            restartPolicy="Never" if is_coordinator else "Always",
        ),
        _build_volume_patch(
            "podfold-job", contract.SECRET_DIRECTORY, secret={"secretName": _build_object_name(job, "job")}
        ),
    )


def _build_code_volume(job: Job) -> Manifest | None:
    config_map = job.spec.code.config_map
    if config_map is None:
        return None
    return _build_volume_patch("podfold-code", contract.CODE_DIRECTORY, configMap={"name": config_map.name})


def _build_volume_patch(name: str, directory: str, **source: Manifest) -> Manifest:
    mount = {"name": name, "mountPath": directory, "readOnly": True}
    return build_container_template({"volumeMounts": [mount]}, volumes=[{"name": name, **source}])


def _build_node_anti_affinity(node_names: list[str]) -> Manifest | None:
    """Return a soft anti-affinity for `node_names`: such a node may have recovered, or be the only one."""
    if not node_names:
        return None
    requirements = [
        {"key": "metadata.name", "operator": "NotIn", "values": [node_name]} for node_name in node_names
    ]
    preferred_terms = [{"weight": 100, "preference": {"matchFields": requirements}}]
    return {
        "spec": {
            "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred_terms}}
        }
    }


def _build_toleration(taint: str) -> Manifest:
    return {
        "key": f"node.kubernetes.io/{taint}",
        "operator": "Exists",
        "effect": "NoExecute",
        "tolerationSeconds": NODE_FAILURE_TOLERATION_SECONDS,
    }


def _build_env_entries(values: Manifest) -> list[Manifest]:
    return [{"name": name, "value": str(value)} for name, value in values.items()]
