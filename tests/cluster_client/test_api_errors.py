"""API server failures that the test cluster cannot produce: missing CRDs, denied access and outages."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from podfold.cli.cluster_commands import delete_jobs, list_jobs, submit_job, wait_for_job
from podfold.cli.main import EXIT_REFUSED
from podfold.client.options import JobOptions
from podfold.cluster import submit, watch
from podfold.cluster.options import ClusterOptions
from podfold.common.errors import KubernetesApiError, RefusedError
from tests.cli_helpers import run_cli
from tests.cluster_client.job_builders import build_job

JOB_NOT_FOUND_RESPONSE = (404, {"message": "not found", "details": {"name": "words"}})


def create_cluster_options(port, directory):
    config = {
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
    }
    (directory / "kubeconfig").write_text(json.dumps(config))
    return ClusterOptions(kubeconfig=str(directory / "kubeconfig"))


@pytest.fixture
def server(tmp_path):
    """A fake API server that returns `server.responses` in order and records `server.methods`."""

    class Handler(BaseHTTPRequestHandler):
        def send_next_response(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.methods.append(self.command)
            status, body = server.responses.pop(0)
            self.send_response(status)
            self.send_header("Content-Type", "text/plain" if isinstance(body, str) else "application/json")
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        do_GET = do_POST = do_DELETE = send_next_response  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.methods, server.cluster_options = [], create_cluster_options(server.server_port, tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("response", "error_type", "message"),
    [
        ((404, "404 page not found"), RefusedError, "CRDs are not installed.*install.yaml"),
        ((401, {"message": "Unauthorized"}), RefusedError, "rejected your credentials"),
        (
            (403, {"message": "User cannot list resource"}),
            KubernetesApiError,
            "rejected the request: User cannot list",
        ),
        ((200, "<html>A proxy's login page</html>"), RefusedError, "Cannot reach the cluster"),
    ],
)
def test_error_response_is_translated(response, error_type, message, server):
    server.responses = [response]
    with pytest.raises(error_type, match=message):
        list_jobs(cluster_options=server.cluster_options)


@pytest.mark.parametrize("name", ["", ".."])
def test_dot_segment_name_deletes_nothing(name, server):
    server.responses = [(200, {"items": [build_job().manifest]})]
    with pytest.raises(RefusedError, match="has no job named"):
        delete_jobs(name, cluster_options=server.cluster_options)
    assert server.methods == ["GET"]


def test_connection_error_names_the_host(tmp_path):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        with pytest.raises(RefusedError, match=r"Cannot reach the cluster at http://127.0.0.1.*refused"):
            list_jobs(cluster_options=create_cluster_options(closed_socket.getsockname()[1], tmp_path))


def test_job_is_deleted_after_the_operator_timeout(server, monkeypatch):
    monkeypatch.setattr(submit, "OPERATOR_TIMEOUT_SECONDS", -1)
    server.responses = [JOB_NOT_FOUND_RESPONSE, (201, build_job().manifest), (200, {})]
    job_options = JobOptions(mapper="cat", inputs=["s3://in"], output="s3://out")
    with pytest.raises(RefusedError, match="No operator reconciled job words"):
        submit_job(name="words", detach=True, job_options=job_options, cluster_options=server.cluster_options)
    assert server.methods == ["GET", "POST", "DELETE"]


def test_wait_survives_an_api_server_restart(server, monkeypatch):
    monkeypatch.setattr(watch, "WATCH_TIMEOUT_SECONDS", 0)
    server.responses = [
        (200, build_job({"phase": "Running"}).manifest),
        (503, "submit"),
        (200, {"type": "ERROR", "object": {"message": "too old"}}),
        (200, {"type": "ADDED", "object": build_job({"phase": "Succeeded"}).manifest}),
    ]
    assert wait_for_job("words", cluster_options=server.cluster_options) == 0
    assert server.responses == []


def test_rejected_request_exits_as_refused(server):
    server.responses = [(403, {"message": "User cannot list resource"})]
    result = run_cli("list", "--kubeconfig", server.cluster_options.kubeconfig, status=EXIT_REFUSED)
    assert "User cannot list resource" in result.stderr


def test_job_is_deleted_if_its_config_map_is_rejected(server, tmp_path):
    (tmp_path / "words.txt").write_text("a")
    server.responses = [JOB_NOT_FOUND_RESPONSE, (201, build_job().manifest), (403, {}), (200, {})]
    job_options = JobOptions(
        mapper="cat", inputs=["s3://in"], output="s3://out", files=[f"{tmp_path}/words.txt"]
    )
    with pytest.raises(KubernetesApiError):
        submit_job(name="words", job_options=job_options, cluster_options=server.cluster_options)
    assert server.methods == ["GET", "POST", "GET", "DELETE"]
