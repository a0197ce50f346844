"""Fixtures for tests against a real cluster and S3 server. `make test-cluster` provides both."""

import itertools
import os
import secrets

import boto3
import pytest
from kubernetes.config import new_client_from_config

from tests.cluster import release
from tests.cluster.bucket import Bucket
from tests.cluster.diagnostics import describe_events, describe_jobs, describe_pods
from tests.cluster.fault_proxy import FaultInjectingProxy
from tests.cluster.jobs import S3_SECRET, JobFactory
from tests.cluster.kube import KubeClient
from tests.cluster.nodes import FaultInjectedNode
from tests.cluster.waiting import WAIT_TIMEOUT_SECONDS, wait_until

S3_VARIABLES = [
    "AWS_ENDPOINT_URL",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_DEFAULT_REGION",
    "AWS_EC2_METADATA_DISABLED",
]


def pytest_configure(config):
    config.addinivalue_line("markers", "disruptive: affects a node or the shared operator; runs serially")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # A cluster test polls many times, and its fixtures may install the operator.
        item.add_marker(pytest.mark.timeout(5 * WAIT_TIMEOUT_SECONDS))
        if "faulty_node" in item.fixturenames:
            item.add_marker("disruptive")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when == "call" and (kube := item.funcargs.get("kube")):
        report.sections += [
            ("operator", describe_pods(kube.select_namespace(release.NAMESPACE))),
            ("pods", describe_pods(kube)),
            ("events", describe_events(kube)),
            ("jobs", describe_jobs(kube)),
        ]
    return report


@pytest.fixture(scope="session")
def s3_variables():
    """The S3 environment. Every other fixture depends on this one, so none can reach a production system."""
    if "PODFOLD_TEST_CLUSTER" not in os.environ:
        pytest.exit(
            "These tests need a test cluster: use `make test-cluster`, or see tests/lab/README.md.", 2
        )
    return {name: os.environ[name] for name in S3_VARIABLES}


@pytest.fixture(scope="session")
def host_address(s3_variables):
    """The address at which pods reach a server that a test starts."""
    return os.environ["PODFOLD_TEST_HOST"]


@pytest.fixture(scope="session")
def operator(s3_variables):
    """A client for the shared operator's namespace."""
    with new_client_from_config() as client:
        yield KubeClient(client, release.NAMESPACE)


@pytest.fixture(scope="session")
def s3(s3_variables):
    return boto3.client("s3")


@pytest.fixture
def bucket(s3):
    bucket = Bucket(s3, f"test-{secrets.token_hex(4)}")
    s3.create_bucket(Bucket=bucket.name)
    yield bucket
    bucket.delete_objects()


@pytest.fixture
def proxy(s3_variables, s3, monkeypatch):
    """A proxy for every S3 client that this process or a child process creates during the test."""
    with FaultInjectingProxy(s3_variables["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def create_namespace(operator, s3_variables):
    """A factory of clients for new namespaces, which enforce `restricted` and contain the S3 Secret."""
    clients = []

    def create_client():
        kube = operator.select_namespace(f"test-{secrets.token_hex(4)}")
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        kube.create("Namespace", kube.namespace, metadata={"labels": labels})
        clients.append(kube)
        kube.create("Secret", S3_SECRET, stringData=s3_variables)
        wait_until(lambda: kube.get("ServiceAccount", "default"), "the default service account")
        return kube

    yield create_client
    # Delete only the workloads. Deleting a namespace costs the lab's API server seconds of CPU.
    for kube, kind in itertools.product(clients, ["CronMapReduceJob", "MapReduceJob", "Job", "Pod"]):
        kube.request("DELETE", kube.build_path(kind))


@pytest.fixture
def kube(create_namespace):
    """A client for the test's own namespace."""
    return create_namespace()


@pytest.fixture
def jobs(bucket, kube):
    return JobFactory(kube, bucket)


@pytest.fixture
def faulty_node(operator):
    node = FaultInjectedNode(operator)
    yield node
    node.restore()
