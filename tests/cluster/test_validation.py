"""CRD validation and descriptions on the real API server. Every job here is suspended or a dry run."""

import re

import pytest
import yaml

from podfold.schema.pod_contract import FILES_DIRECTORY
from tests.cluster.kube import ApiError
from tests.cluster.subprocesses import ROOT, run_command

SPEC = {
    "code": {"inline": "reducer = None"},
    "input": {"paths": ["s3://bucket/in/"]},
    "output": {"path": "s3://bucket/out/"},
    "suspend": True,
}
LOCAL_PATH_ERROR = "pods cannot see local paths"
INVALID_FIELDS = [
    ({"code": {}}, "spec.code", "must set exactly one of inline, configMap, url, module, streaming"),
    ({"code": {"inline": "x", "module": "y"}}, "spec.code", "must set exactly one of"),
    ({"code": {"url": "job.py"}}, "spec.code.url", LOCAL_PATH_ERROR),
    ({"input": {"paths": ["s3://bucket/", "/data/books"]}}, "spec.input.paths[1]", LOCAL_PATH_ERROR),
    ({"output": {"path": "file:///tmp/out"}}, "spec.output.path", LOCAL_PATH_ERROR),
    ({"files": ["words.txt"]}, "spec.files[0]", LOCAL_PATH_ERROR),
    ({"input": {"paths": []}}, "spec.input.paths", "at least 1"),
    ({"input": SPEC["input"] | {"splitSize": "64 MB"}}, "spec.input.splitSize", "must be a size"),
    ({"mappers": {"scratch": 0}}, "spec.mappers.scratch", "must be a size"),
    ({"reducers": {"scratch": "0Gi"}}, "spec.reducers.scratch", "must be a size"),
    ({"output": SPEC["output"] | {"format": "csv"}}, "spec.output.format", "supported values"),
    ({"partitions": 0}, "spec.partitions", "only for Streaming"),
    ({"partitions": 100_001}, "spec.partitions", "less than or equal to 100000"),
    ({"mappers": {"replicas": -1}}, "spec.mappers.replicas", "greater than or equal to 0"),
    ({"maper": {}}, "spec.maper", "unknown field"),
]
FORBIDDEN_CHANGES = {
    "code": {"code": {"inline": "mapper = None"}},
    "input": {"input": {"paths": ["s3://bucket/other/"]}},
    "partitions": {"partitions": 3},
    "params": {"params": None},
    "env": {"env": [{"name": "A", "value": "changed"}]},
    "template": {"template": {"spec": {"nodeSelector": {"pool": "changed"}}}},
    "mappers.scratch": {"mappers": {"scratch": "2Gi"}},
    "reducers.resources": {"reducers": {"resources": {"limits": {"memory": "1Gi"}}}},
}


def create_dry_run(kube, kind, spec):
    body = {"apiVersion": "podfold.dev/v1", "kind": kind, "metadata": {"name": "dry-run"}, "spec": spec}
    return kube.request("POST", kube.build_path(kind), body, dryRun="All", fieldValidation="Strict")


@pytest.mark.parametrize(("fields", "field_path", "expected_text"), INVALID_FIELDS)
def test_invalid_spec_is_rejected_with_its_field_path_and_cause(operator, fields, field_path, expected_text):
    with pytest.raises(ApiError) as exc_info:
        create_dry_run(operator, "MapReduceJob", SPEC | fields)
    assert field_path in str(exc_info.value)
    assert expected_text in str(exc_info.value)


def test_cron_job_template_is_validated_like_a_job(operator):
    spec = {"schedule": "@daily", "jobTemplate": {"spec": SPEC | {"output": {"path": "out"}}}}
    with pytest.raises(ApiError, match=rf"spec\.jobTemplate\.spec\.output\.path.*{LOCAL_PATH_ERROR}"):
        create_dry_run(operator, "CronMapReduceJob", spec)


def test_spec_is_stored_unchanged_with_an_unobserved_generation(kube):
    spec = SPEC | {"mappers": {"scratch": "1.5Gi", "resources": {"requests": {"cpu": 1}}}}
    spec["files"] = [f"{FILES_DIRECTORY}/map.sh", "s3://bucket/words.txt#stop.txt"]
    job = kube.create("MapReduceJob", "job", spec=spec)
    assert job["spec"] == spec
    assert job["status"] == {"observedGeneration": -1}


def test_only_replicas_and_lifecycle_fields_can_change(kube):
    fields = {
        "params": {"word": "Waterloo"},
        "env": [{"name": "A", "value": "first"}],
        "template": {"spec": {"nodeSelector": {"pool": "first"}}},
        "mappers": {"scratch": "1Gi"},
    }
    kube.create("MapReduceJob", "job", spec=SPEC | fields)
    for field_path, change in FORBIDDEN_CHANGES.items():
        with pytest.raises(ApiError, match=rf"spec\.{field_path}: Forbidden: cannot be changed"):
            kube.patch("MapReduceJob", "job", spec=change)

    lifecycle = {"backoffLimit": 1, "activeDeadlineSeconds": 600, "ttlSecondsAfterFinished": 600}
    replicas = {"mappers": {"scratch": "1Gi", "replicas": 3}, "reducers": {"replicas": 1}}
    patched_job = kube.patch("MapReduceJob", "job", spec=lifecycle | replicas)
    assert patched_job["spec"] == SPEC | fields | lifecycle | replicas


def test_manifests_in_the_manual_are_valid(operator):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    documents = [document for block in blocks for document in yaml.safe_load_all(block)]
    manifests = [document for document in documents if document.get("apiVersion") == "podfold.dev/v1"]
    fragments = [document["spec"] for document in documents if list(document) == ["spec"]]
    assert manifests
    assert fragments
    for manifest in manifests:
        create_dry_run(operator, manifest["kind"], manifest["spec"])
    for fragment in fragments:
        create_dry_run(operator, "MapReduceJob", SPEC | fragment)


@pytest.mark.usefixtures("operator")
def test_kubectl_explains_the_fields():
    explanation = run_command("kubectl", "explain", "mapreducejob.spec").stdout
    assert "The number of failed attempts of one task that fails the job. Default: 4." in explanation
    assert "<no description>" not in explanation
