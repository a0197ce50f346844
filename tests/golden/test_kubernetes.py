"""The resources of 0.1.0, and the contract between the operator and a job whose image is 0.1.0."""

import base64
import json

import msgspec
import pytest

from podfold.cli.cluster_display import build_job_json
from podfold.cluster.jobs import ClusterJob as ListedJob
from podfold.schema.operator_protocol import JobStatusReport, SyncRequest
from podfold.schema.pod_contract import COORDINATOR_PORT, TERMINATED_EXIT_STATUS, WORKER_PORT, PodJobConfig
from podfold.schema.spec import Code, JobSpec
from podfold.schema.status import CronJobSpec, CronJobStatus, JobStatus
from podfold_operator.config import Config
from podfold_operator.job.keys import derive_job_key
from podfold_operator.job.pods.manifests import build_pod_manifest, build_secret_manifest
from podfold_operator.job.resource import read_job
from tests.golden.files import GOLDEN_DIRECTORY, assert_contains, load_json

JOB_DOCUMENT = load_json("kubernetes/mapreducejob.json")
CRON_JOB_DOCUMENT = load_json("kubernetes/cronmapreducejob.json")
CONFIG_DOCUMENT = load_json("kubernetes/operator-config.json")


@pytest.fixture
def config():
    return msgspec.convert(CONFIG_DOCUMENT, Config)


@pytest.fixture
def job(config):
    job = read_job(JOB_DOCUMENT, config)
    assert not job.validation_error
    return job


def index_by_name(entries):
    return {entry["name"]: entry for entry in entries}


@pytest.mark.parametrize(
    ("document", "document_type"),
    [
        (JOB_DOCUMENT["spec"], JobSpec),
        (JOB_DOCUMENT["status"], JobStatus),
        (CRON_JOB_DOCUMENT["spec"], CronJobSpec),
        (CRON_JOB_DOCUMENT["status"], CronJobStatus),
        (load_json("kubernetes/code-sources.json"), list[Code]),
        (CONFIG_DOCUMENT, Config),
    ],
)
def test_document_is_decoded_without_loss(document, document_type):
    assert_contains(msgspec.to_builtins(msgspec.convert(document, document_type)), document)


def test_status_json_keeps_its_keys():
    assert_contains(build_job_json(ListedJob(JOB_DOCUMENT)), load_json("kubernetes/status-json-flag.json"))


@pytest.mark.parametrize(("name", "message_type"), [("requests", SyncRequest), ("reports", JobStatusReport)])
def test_sync_messages_are_decoded_and_encoded_with_same_fields(name, message_type):
    data = (GOLDEN_DIRECTORY / f"kubernetes/sync-{name}.msgpack").read_bytes()
    encoded = msgspec.msgpack.encode(msgspec.msgpack.decode(data, type=list[message_type]))
    assert_contains(msgspec.msgpack.decode(encoded), msgspec.msgpack.decode(data))


def test_secret_has_same_key_credentials_and_job_file(job):
    expected = load_json("kubernetes/secret.json")
    actual = build_secret_manifest(job, derive_job_key(b"root key", "job-uid"))
    expected_job, actual_job = (
        json.loads(base64.b64decode(secret["data"].pop("job.json"))) for secret in (expected, actual)
    )
    assert_contains(actual, expected)
    assert_contains(actual_job, expected_job)
    # 0.1.0 ignores an unknown field of job.json, but rejects one in the spec.
    assert actual_job["spec"] == expected_job["spec"]
    assert msgspec.convert(expected_job, PodJobConfig).spec == job.spec


@pytest.mark.parametrize("role", ["coordinator", "mapper", "reducer"])
def test_pod_keeps_its_name_labels_command_variables_and_mounts(job, config, role):
    expected, actual = load_json(f"kubernetes/pod-{role}.json"), build_pod_manifest(job, role, 3, config)
    assert_contains(actual["metadata"], expected["metadata"])
    assert_contains(index_by_name(actual["spec"]["volumes"]), index_by_name(expected["spec"]["volumes"]))
    [expected_container], [container] = expected["spec"]["containers"], actual["spec"]["containers"]
    for field in ("name", "image", "command", "envFrom"):
        assert container[field] == expected_container[field]
    for field in ("env", "volumeMounts"):
        assert_contains(index_by_name(container[field]), index_by_name(expected_container[field]))


def test_new_pod_needs_no_entry_that_existing_secret_lacks(config):
    variable = {"name": "dbPassword", "value": "example-password"}
    spec = JOB_DOCUMENT["spec"] | {"env": [variable]}
    manifest = build_pod_manifest(read_job(JOB_DOCUMENT | {"spec": spec}, config), "mapper", 3, config)
    assert variable in manifest["spec"]["containers"][0]["env"]


def test_ports_and_exit_status_are_unchanged():
    assert load_json("kubernetes/pod-constants.json") == {
        "coordinator_port": COORDINATOR_PORT,
        "worker_port": WORKER_PORT,
        "terminated_status": TERMINATED_EXIT_STATUS,
    }
