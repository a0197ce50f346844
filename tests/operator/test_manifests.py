"""The manifests of a job's pods and of its Secret."""

import base64
import json
import re

import msgspec
import pytest
from msgspec.structs import replace

from podfold.schema.pod_contract import PodJobConfig
from podfold_operator.job.keys import derive_job_key
from podfold_operator.job.pods.manifests import build_pod_manifest, build_secret_manifest
from tests.operator.state_builders import CONFIG, SPEC, build_job


def build_manifest(role="mapper", status=None, **fields):
    valid_job = build_job({"ledger": {"image": "podfold:1"} | (status or {})}, **fields)
    assert not valid_job.validation_error
    return build_pod_manifest(valid_job, role, 3, CONFIG)


def get_main_container(pod):
    return pod["spec"]["containers"][0]


def get_variables(pod):
    return {entry["name"]: entry.get("value") for entry in get_main_container(pod)["env"]}


@pytest.mark.parametrize("role", ["coordinator", "mapper", "reducer"])
def test_pods_are_restricted_and_have_no_service_account_token(role):
    sidecars = {
        "containers": [{"name": "proxy"}],
        "initContainers": [{"name": "fetch", "securityContext": None}],
    }
    pod = build_manifest(role, template={"spec": sidecars | {"securityContext": {"runAsNonRoot": None}}})
    spec = pod["spec"]
    assert spec["automountServiceAccountToken"] is False
    assert spec["securityContext"] == {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    assert get_main_container(pod)["securityContext"]["readOnlyRootFilesystem"]
    for container in spec["containers"] + spec["initContainers"]:
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert container["securityContext"]["allowPrivilegeEscalation"] is False


def test_code_params_and_key_are_only_in_secret():
    fields = {"code": {"inline": "print('$(HOME)')"}, "params": {"token": "hunter2"}}
    data = build_secret_manifest(build_job(**fields), b"the key")["data"]
    job_config = msgspec.json.decode(base64.b64decode(data["job.json"]), type=PodJobConfig)
    assert (base64.b64decode(data["key"]), job_config.spec, job_config.expected_slots) == (
        b"the key",
        build_job(**fields).spec,
        6,
    )
    assert not re.search("print|hunter2|the key", json.dumps(build_manifest("coordinator", **fields)))


@pytest.mark.parametrize("role", ["coordinator", "mapper", "reducer"])
def test_literal_credentials_are_passed_through_secret(role):
    credentials = {"AWS_SECRET_ACCESS_KEY": "hunter2", "DATABASE": "postgres://me:hunter3@db/"}
    public_variables = {"MODE": "fast", "EMPTY_KEY": "", "QUEUE": "amqp://me:$(PASSWORD)@queue/"}
    sidecar = {"name": "proxy", "env": [{"name": "AWS_SECRET_ACCESS_KEY", "value": "hunter4"}]}
    fields = {
        "env": [{"name": name, "value": value} for name, value in (credentials | public_variables).items()],
        "template": {"spec": {"initContainers": [sidecar]}},
    }
    pod, secret = build_manifest(role, **fields), build_secret_manifest(build_job(**fields), b"the key")

    def resolve_secret_references(container):
        references = {
            entry["name"]: entry.get("valueFrom", {}).get("secretKeyRef") for entry in container["env"]
        }
        return {
            name: base64.b64decode(secret["data"][reference["key"]]).decode()
            for name, reference in references.items()
            if reference and reference["name"] == secret["metadata"]["name"]
        }

    assert "hunter" not in json.dumps(pod)
    assert resolve_secret_references(get_main_container(pod)) == credentials
    assert resolve_secret_references(pod["spec"]["initContainers"][0]) == {"AWS_SECRET_ACCESS_KEY": "hunter4"}
    assert get_variables(pod).items() >= public_variables.items()


def test_key_differs_by_job_and_installation():
    assert len({derive_job_key(root_key, uid) for root_key in (b"one", b"two") for uid in ("a", "b")}) == 4


@pytest.mark.parametrize(
    "name", ["a", "x" * 63, "x" * 64, "x" * 253, "a." * 126 + "a", "a-" * 126 + "a", "7.days"]
)
@pytest.mark.parametrize("role", ["coordinator", "mapper"])
def test_pod_name_and_label_are_valid_for_any_job_name(name, role):
    metadata = build_manifest(role, metadata_fields={"name": name})["metadata"]
    assert re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", metadata["name"])
    label = metadata["labels"]["podfold.dev/job"]
    assert re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?", label)
    assert (label == name) is (len(name) <= 63)
    assert (
        metadata["name"]
        != build_manifest(role, metadata_fields={"name": name, "uid": "another"})["metadata"]["name"]
    )


@pytest.mark.parametrize(
    ("resources", "slot_count", "memory_mib", "requests"),
    [
        (None, 1, 512, {"cpu": "250m", "memory": "512Mi"}),
        ({"limits": {"cpu": 4, "memory": "8Gi"}}, 4, 8192, {}),
        ({"requests": {"cpu": "2500m", "memory": "1Gi"}}, 2, 1024, {"cpu": "2500m", "memory": "1Gi"}),
        ({"requests": {"cpu": 1}, "limits": {"cpu": 8, "memory": "768Mi"}}, 3, 768, {"cpu": 1}),
        ({"limits": {"memory": "128Mi"}}, 1, 128, {"cpu": "250m"}),
    ],
)
def test_slots_and_memory_use_limits_then_requests(resources, slot_count, memory_mib, requests):
    pod = build_manifest(mappers={"resources": resources})
    assert get_variables(pod)["PODFOLD_SLOTS"] == str(slot_count)
    assert get_variables(pod)["PODFOLD_MEMORY_BYTES"] == str(memory_mib << 20)
    assert get_main_container(pod)["resources"]["requests"] == requests


def test_job_can_enable_instance_metadata_but_not_override_required_fields():
    assert get_variables(build_manifest())["AWS_EC2_METADATA_DISABLED"] == "true"
    env = [{"name": name, "value": "false"} for name in ("AWS_EC2_METADATA_DISABLED", "PYTHONHASHSEED")]
    pod = build_manifest(env=env, template={"metadata": {"labels": {"podfold.dev/role": "coordinator"}}})
    assert (get_variables(pod)["AWS_EC2_METADATA_DISABLED"], get_variables(pod)["PYTHONHASHSEED"]) == (
        "false",
        "0",
    )
    assert pod["metadata"]["labels"]["podfold.dev/role"] == "mapper"


def test_role_template_overrides_job_template_which_overrides_defaults():
    def build_template(name):
        spec = {"nodeSelector": {"pool": name, name: "yes"}, "tolerations": [{"key": name}]}
        return {"spec": spec | {"containers": [{"name": "podfold", "env": [{"name": name, "value": "1"}]}]}}

    defaults = {
        "template": build_template("defaults"),
        "envFrom": [{"secretRef": {"name": "shared"}}],
        "image": "default:1",
    }
    fields = {
        "template": build_template("job"),
        "mappers": {"template": build_template("role")},
        "envFrom": [{"secretRef": {"name": "own"}}],
    }
    pod = build_manifest(config=replace(CONFIG, job_defaults=defaults), **fields)
    assert pod["spec"]["nodeSelector"] == {"pool": "role", "defaults": "yes", "job": "yes", "role": "yes"}
    assert [entry["key"] for entry in pod["spec"]["tolerations"]][-3:] == ["defaults", "job", "role"]
    assert {"defaults", "job", "role"} <= get_variables(pod).keys()
    assert [entry["secretRef"]["name"] for entry in get_main_container(pod)["envFrom"]] == ["shared", "own"]
    assert get_main_container(pod)["image"] == "default:1"
    assert build_manifest("reducer", **fields)["spec"]["nodeSelector"]["pool"] == "job"


def test_each_storage_secret_has_own_variable_prefix():
    def build_storage(name):
        return {"storage": {"secretRef": {"name": name}}}

    pod = build_manifest(
        input=SPEC["input"] | build_storage("a"),
        output=SPEC["output"] | build_storage("b"),
        **build_storage("c"),
    )
    prefixes = {entry["prefix"]: entry["secretRef"]["name"] for entry in get_main_container(pod)["envFrom"]}
    assert prefixes == {"PODFOLD_INPUT_": "a", "PODFOLD_OUTPUT_": "b", "PODFOLD_STORAGE_": "c"}


def test_scratch_volume_can_be_limited_or_replaced():
    assert {"name": "scratch", "emptyDir": {"sizeLimit": "1Gi"}} in build_manifest(
        mappers={"scratch": "1Gi"}
    )["spec"]["volumes"]
    volume = {"name": "scratch", "ephemeral": {}}
    assert volume in build_manifest(template={"spec": {"volumes": [volume]}})["spec"]["volumes"]


def test_only_kueue_labels_are_copied_to_pods():
    labels = build_manifest(metadata_fields={"labels": {"kueue.x-k8s.io/queue-name": "batch", "app": "web"}})[
        "metadata"
    ]["labels"]
    assert (labels["kueue.x-k8s.io/queue-name"], "app" in labels) == ("batch", False)


def test_avoided_node_gets_preferred_anti_affinity():
    [(affinity_type, [term])] = build_manifest(status={"avoidedNodes": ["node2"]})["spec"]["affinity"][
        "nodeAffinity"
    ].items()
    assert affinity_type.startswith("preferred")
    assert term["preference"] == {
        "matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["node2"]}]
    }
