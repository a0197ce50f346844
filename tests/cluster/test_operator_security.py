"""The operator's RBAC permissions, and isolation between jobs."""

import json

import pytest

from tests.cluster.jobs import build_blocking_word_count, upload_text_files

# Calls another job's worker as its own coordinator would, and its own worker for comparison.
CROSS_JOB_RPC_JOB = """
import asyncio, os, socket
from pathlib import Path
from podfold import rpc, task
from podfold.schema.worker_protocol import HEARTBEAT_PATH, Endpoint

async def get_rpc_error(address, uid):
    async with rpc.RpcClient(Path("/etc/podfold/job/key").read_bytes()) as client:
        try:
            endpoint = Endpoint("", uid, address, "mapper")
            await client.call(endpoint, HEARTBEAT_PATH, {}, dict, timeout_seconds=60)
        except rpc.UnreachableError as error:
            return str(error)

def mapper(offset, line):
    if offset == 0:
        yield "own", asyncio.run(get_rpc_error("127.0.0.1:7411", os.environ["PODFOLD_POD_UID"]))
        yield "other", asyncio.run(get_rpc_error(task.params["host"] + ":7411", task.params["uid"]))
        yield "listening", socket.socket().connect_ex((task.params["host"], 7411)) == 0
        yield "token", Path("/var/run/secrets/kubernetes.io").exists()
"""


def test_a_job_key_is_rejected_by_other_jobs_and_no_credential_is_exposed(
    jobs, kube, bucket, operator, s3_variables
):
    counts = upload_text_files(bucket, file_count=1)
    barrier = bucket.create_barrier()
    first_job = jobs.create(build_blocking_word_count(barrier), name="first")
    barrier.wait_for_pods()
    [mapper] = first_job.list_pods("mapper")
    params = {"host": mapper["status"]["podIP"], "uid": mapper["metadata"]["uid"]}
    jobs.create(
        CROSS_JOB_RPC_JOB, name="second", params=params, output={"path": bucket.build_url("responses")}
    ).wait_for_phase("Succeeded")
    responses = dict(line.split("\t") for line in bucket.read_lines("responses"))
    assert responses["own"] == "the response status is HTTP 400"
    assert responses["other"] in ("the TLS handshake failed", "cannot connect")  # An alert, or a reset.
    assert responses["listening"] == "true"
    assert responses["token"] == "false"

    logs = [kube.read_logs(pod["metadata"]["name"]) for pod in first_job.list_pods()]
    logs += [
        operator.read_logs(pod["metadata"]["name"])
        for pod in operator.list("Pod", "app.kubernetes.io/name=podfold")
    ]
    visible_text = json.dumps([logs, *map(kube.list, ("Pod", "MapReduceJob", "Event"))])
    keys = [secret["data"]["key"] for secret in kube.list("Secret", "podfold.dev/job")]
    assert len(set(keys)) == 2
    assert not any(secret in visible_text for secret in (s3_variables["AWS_SECRET_ACCESS_KEY"], *keys))
    barrier.release()
    first_job.wait_for_phase("Succeeded")
    assert bucket.read_counts() == counts


@pytest.mark.parametrize(
    ("verb", "resource", "allowed"),
    [
        ("create", "secrets", True),
        ("get", "secrets", False),
        ("list", "secrets", False),
        ("get", "configmaps", False),
        ("patch", "pods", False),
        ("create", "pods/exec", False),
        ("get", "pods/log", False),
        ("create", "serviceaccounts/token", False),
    ],
)
def test_the_operator_has_only_the_required_permissions(operator, verb, resource, allowed):
    [deployment] = operator.list("Deployment")
    account = deployment["spec"]["template"]["spec"]["serviceAccountName"]
    resource, _, subresource = resource.partition("/")
    spec = {
        "user": f"system:serviceaccount:{operator.namespace}:{account}",
        "resourceAttributes": {
            "namespace": "default",
            "verb": verb,
            "resource": resource,
            "subresource": subresource,
        },
    }
    review = operator.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
    assert review["status"]["allowed"] is allowed
