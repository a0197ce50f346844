"""Admission of a job's pod settings against an allow-list.

The operator creates the pods with its own RBAC permissions, so this check prevents privilege escalation.
"""

import json
from collections.abc import Callable
from typing import Any

from podfold.common.errors import RefusedError
from podfold.schema.manifests import Manifest
from podfold.schema.pod_contract import CONTAINER_NAME
from podfold.schema.pod_template import ROLES, build_user_template, get_main_container, get_role_section
from podfold.schema.spec import JobSpec
from podfold.schema.worker_protocol import Role
from podfold_operator.config import Config
from podfold_operator.job.pods.eligibility import split_resources
from podfold_operator.job.pods.sizing import compute_capacity

# A dict maps each allowed field to its rule, a list contains the rule for every item, a set enumerates the
# allowed values, and a callable is a predicate on the value.
type Rule = dict[str, Rule] | list[Rule] | set[Any] | Callable[[Any], bool]


def _allow_any(_value: Any) -> bool:
    return True


def _allow_fields(field_names: str) -> dict[str, Rule]:
    """Return a rule that allows any value in each of the space-separated `field_names`."""
    return dict.fromkeys(field_names.split(), _allow_any)


def _is_string(value: Any) -> bool:
    return isinstance(value, str)


def _is_string_map(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_string, value.values()))


def _is_allowed_annotation_map(value: Any) -> bool:
    return _is_string_map(value) and not any(
        "security." in name and ".kubernetes.io/" in name for name in value
    )


def _is_mapping(value: Any) -> bool:
    return isinstance(value, dict)


def _is_non_root_id(value: Any) -> bool:
    return isinstance(value, int) and value > 0


def _is_non_system_priority_class(value: Any) -> bool:
    return _is_string(value) and not value.startswith("system-")


def _has_all_capabilities_dropped(value: Any) -> bool:
    return isinstance(value, list) and "ALL" in value


_PROFILE_RULE: Rule = {"type": {"RuntimeDefault", "Localhost"}, "localhostProfile": _is_string}
_SECURITY_CONTEXT_RULE: dict[str, Rule] = {
    "runAsNonRoot": {True},
    "runAsUser": _is_non_root_id,
    "runAsGroup": _allow_any,
    "seccompProfile": _PROFILE_RULE,
    "appArmorProfile": _PROFILE_RULE,
    "seLinuxOptions": {"level": _is_string},
}

# Omits `host`, which would make the kubelet connect from the node to an address that the job chooses.
_HANDLER_RULE: dict[str, Rule] = _allow_fields("exec grpc sleep") | {
    "httpGet": _allow_fields("path port scheme httpHeaders"),
    "tcpSocket": _allow_fields("port"),
}
_PROBE_RULE = _HANDLER_RULE | _allow_fields(
    "initialDelaySeconds timeoutSeconds periodSeconds successThreshold failureThreshold "
    "terminationGracePeriodSeconds"
)

_RESOURCES_RULE: Rule = {"requests": _is_mapping, "limits": _is_mapping, "claims": _allow_any}

_CONTAINER_RULE: Rule = _allow_fields("image imagePullPolicy command args workingDir restartPolicy") | {
    "name": _is_string,
    "env": [_is_mapping],
    "envFrom": [_is_mapping],
    "volumeMounts": [_allow_fields("name mountPath readOnly recursiveReadOnly subPath subPathExpr")],
    "resources": _RESOURCES_RULE,
    "ports": [_allow_fields("name containerPort protocol")],
    "startupProbe": _PROBE_RULE,
    "livenessProbe": _PROBE_RULE,
    "readinessProbe": _PROBE_RULE,
    "lifecycle": {"postStart": _HANDLER_RULE, "preStop": _HANDLER_RULE},
    "securityContext": _SECURITY_CONTEXT_RULE
    | {
        "privileged": {False},
        "allowPrivilegeEscalation": {False},
        "readOnlyRootFilesystem": {True, False},
        "capabilities": {"drop": _has_all_capabilities_dropped, "add": [{"NET_BIND_SERVICE"}]},
    },
}

_TEMPLATE_RULE: Rule = {
    "metadata": {"labels": _is_string_map, "annotations": _is_allowed_annotation_map},
    "spec": _allow_fields(
        "nodeName nodeSelector topologySpreadConstraints schedulerName schedulingGates runtimeClassName "
        "resourceClaims imagePullSecrets dnsPolicy dnsConfig hostAliases hostUsers "
        "automountServiceAccountToken terminationGracePeriodSeconds"
    )
    | {
        "affinity": _is_mapping,
        "tolerations": [_is_mapping],
        "priorityClassName": _is_non_system_priority_class,
        "serviceAccountName": _is_string,
        "hostNetwork": {False},
        "hostPID": {False},
        "hostIPC": {False},
        "securityContext": _SECURITY_CONTEXT_RULE
        | _allow_fields("fsGroup fsGroupChangePolicy supplementalGroups"),
        "containers": [_CONTAINER_RULE],
        "initContainers": [_CONTAINER_RULE],
        "volumes": [
            _allow_fields("name configMap secret emptyDir projected downwardAPI")
            | _allow_fields("csi persistentVolumeClaim ephemeral image")
        ],
    },
}


def _validate_field(value: Any, rule: Rule, path: str) -> None:
    """Raise RefusedError for the first field of `value`, located at `path`, that `rule` does not allow."""
    match rule, value:
        case dict(), dict():
            for name, child in value.items():
                if name not in rule:
                    raise RefusedError(f"{path}.{name} is not allowed in a job's pods. Remove it.")
                if child is not None:
                    _validate_field(child, rule[name], f"{path}.{name}")
        case list(), list():
            for index, child in enumerate(value):
                _validate_field(child, rule[0], f"{path}[{index}]")
        case set(), str() | bool() if value in rule:
            pass
        case _ if callable(rule) and rule(value):
            pass
        case _:
            raise RefusedError(
                f"{path} has a value that is not allowed. "
                "A job's pods must comply with the restricted Pod Security profile."
            )


def validate_pod_settings(spec: JobSpec, namespace: str, config: Config) -> None:
    """Raise RefusedError, naming the field, if `spec` has a pod setting that is forbidden in `namespace`."""
    _validate_template(spec.template or {}, "spec.template")
    for role in ROLES:
        path, section = get_role_section(spec, role)
        _validate_template(section.template or {}, f"{path}.template")
        _validate_field(section.resources or {}, _RESOURCES_RULE, f"{path}.resources")
        template = build_user_template(spec, role)
        _validate_resources(spec, role, path)
        _validate_service_account(template["spec"].get("serviceAccountName"), namespace, config)
        if namespace == config.namespace:
            _validate_secret_references(template, config)


def _validate_template(template: Manifest, path: str) -> None:
    _validate_field(template, _TEMPLATE_RULE, path)
    for container in (template.get("spec") or {}).get("containers") or ():
        if container.get("name") == CONTAINER_NAME and container.keys() & {"command", "args"}:
            raise RefusedError(f"{path} cannot set the command or args of the container {CONTAINER_NAME}.")


def _validate_resources(spec: JobSpec, role: Role, path: str) -> None:
    try:
        compute_capacity(get_main_container(build_user_template(spec, role)).get("resources", {}))
        split_resources(spec, role)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise RefusedError(f"{path}.resources: {error}. Expected a quantity such as 500m or 2Gi.") from error


def _validate_service_account(account: str | None, namespace: str, config: Config) -> None:
    if (namespace, account or "default") == (config.namespace, config.service_account):
        raise RefusedError(
            f"The service account {account} is reserved for the operator. Change spec.serviceAccountName."
        )
    allowed_accounts = config.allowed_service_accounts
    if (
        account
        and allowed_accounts
        and account not in allowed_accounts
        and f"{namespace}/{account}" not in allowed_accounts
    ):
        raise RefusedError(
            f"The service account {account} is not allowed. "
            "Change spec.serviceAccountName, or add it to the operator's allowedServiceAccounts."
        )


def _validate_secret_references(template: Manifest, config: Config) -> None:
    """Raise RefusedError if `template` references the root key Secret `config.key_secret`."""
    # Many pod fields can reference a Secret, but each contains its full name as a JSON string.
    if json.dumps(config.key_secret) in json.dumps(template["spec"]):
        raise RefusedError(
            f"The Secret {config.key_secret} is reserved for the operator. Remove the reference to it."
        )
