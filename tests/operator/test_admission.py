"""Admission: a job's pod settings cannot escalate privileges beyond its namespace."""

import pytest
from msgspec.structs import replace

from podfold.common.errors import RefusedError
from podfold_operator.job.resource import validate_job_defaults
from tests.operator.state_builders import CONFIG, build_job, compute_plan, get_condition_reasons


def build_template(list_name="containers", **fields):
    return {"spec": {list_name: [{"name": "podfold"} | fields]}}


@pytest.mark.parametrize(
    ("template", "field"),
    [
        ({"spec": {"hostNetwork": True}}, "spec.hostNetwork"),
        ({"spec": {"hostPID": True}}, "spec.hostPID"),
        ({"spec": {"hostIPC": True}}, "spec.hostIPC"),
        ({"spec": {"volumes": [{"name": "v", "hostPath": {"path": "/data"}}]}}, "volumes[0].hostPath"),
        ({"spec": {"volumes": [{"name": "v", "nfs": {}}]}}, "volumes[0].nfs"),
        ({"spec": {"securityContext": {"runAsUser": 0}}}, "runAsUser"),
        ({"spec": {"securityContext": {"runAsNonRoot": False}}}, "runAsNonRoot"),
        ({"spec": {"securityContext": {"seccompProfile": {"type": "Unconfined"}}}}, "seccompProfile.type"),
        ({"spec": {"securityContext": {"sysctls": []}}}, "sysctls"),
        ({"spec": {"serviceAccount": "admin"}}, "spec.serviceAccount"),
        ({"spec": {"priorityClassName": "system-node-critical"}}, "priorityClassName"),
        ({"spec": {"unknownField": 1}}, "unknownField"),
        ({"spec": {"containers": {"name": "podfold"}}}, "spec.containers"),
        ({"spec": {"containers": [None]}}, "spec.containers[0]"),
        ({"metadata": {"namespace": "other"}}, "metadata.namespace"),
        (
            {"metadata": {"annotations": {"container.apparmor.security.beta.kubernetes.io/podfold": "x"}}},
            "annotations",
        ),
        (build_template(securityContext={"privileged": True}), "privileged"),
        (build_template("initContainers", securityContext={"privileged": True}), "privileged"),
        (build_template(securityContext={"allowPrivilegeEscalation": True}), "allowPrivilegeEscalation"),
        (build_template(securityContext={"capabilities": {"add": ["SYS_ADMIN"]}}), "capabilities.add[0]"),
        (build_template(securityContext={"capabilities": {"drop": []}}), "capabilities.drop"),
        (build_template(ports=[{"containerPort": 80, "hostPort": 80}]), "hostPort"),
        (build_template(livenessProbe={"httpGet": {"host": "example.test"}}), "httpGet.host"),
        (build_template(volumeMounts=[{"mountPropagation": "Bidirectional"}]), "mountPropagation"),
        (build_template(command=["sh"]), "command"),
    ],
)
@pytest.mark.parametrize("section", [None, "coordinator", "reducers"])
def test_field_outside_allow_list_is_rejected_with_its_path(template, field, section):
    plan = compute_plan(
        build_job(**({section: {"template": template}} if section else {"template": template}))
    )
    assert (get_condition_reasons(plan)["Failed"], plan.creations) == ("Refused", ())
    assert plan.status.message.startswith(f"spec.{section}.template" if section else "spec.template")
    assert field in plan.status.message


def test_common_pod_settings_are_allowed():
    spec = {
        "hostNetwork": False,
        "nodeSelector": {"pool": "spot"},
        "securityContext": {"runAsUser": 1000, "fsGroup": 1000},
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
        "containers": [
            {
                "name": "proxy",
                "image": "proxy",
                "command": ["run"],
                "readinessProbe": {"httpGet": {"port": 80}},
            }
        ],
    }
    assert build_job(template={"metadata": {"labels": {"team": "a"}}, "spec": spec}).validation_error == ""


@pytest.mark.parametrize("memory", ["invalid", "1GB", [], "NaN"])
def test_invalid_quantity_error_names_field(memory):
    assert build_job(reducers={"resources": {"limits": {"memory": memory}}}).validation_error.startswith(
        "spec.reducers.resources"
    )


@pytest.mark.parametrize(
    ("allowed_accounts", "account", "is_rejected"),
    [
        ([], "any", False),
        (["etl"], None, False),
        (["etl"], "etl", False),
        (["team/etl"], "etl", False),
        (["etl"], "admin", True),
        (["other/etl"], "etl", True),
    ],
)
def test_service_accounts_can_be_restricted_to_allow_list(allowed_accounts, account, is_rejected):
    config = replace(CONFIG, allowed_service_accounts=allowed_accounts)
    template_fields = {"mappers": {"template": {"spec": {"serviceAccountName": account}}}}
    for fields in ({"serviceAccountName": account}, template_fields):
        assert (
            "allowedServiceAccounts" in build_job(config=config, **fields).validation_error
        ) is is_rejected


@pytest.mark.parametrize(
    "fields",
    [
        {"serviceAccountName": "podfold"},
        {"envFrom": [{"secretRef": {"name": "podfold-key"}}]},
        {"storage": {"secretRef": {"name": "podfold-key"}}},
        {"template": {"spec": {"volumes": [{"name": "v", "secret": {"secretName": "podfold-key"}}]}}},
    ],
)
def test_job_in_operator_namespace_cannot_use_its_service_account_or_secret(fields):
    assert (
        "reserved for the operator"
        in build_job(metadata_fields={"namespace": CONFIG.namespace}, **fields).validation_error
    )
    assert build_job(**fields).validation_error == ""


@pytest.mark.parametrize("defaults", [{"mapers": {}}, {"template": {"spec": {"hostPID": True}}}])
def test_invalid_job_defaults_are_rejected_at_startup(defaults):
    validate_job_defaults(
        replace(CONFIG, job_defaults={"serviceAccountName": "a"}, allowed_service_accounts=["team/a"])
    )
    with pytest.raises(RefusedError, match=r"jobDefaults .*(mapers|hostPID)"):
        validate_job_defaults(replace(CONFIG, job_defaults=defaults))
