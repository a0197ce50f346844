import json
import sys

import pytest

from podfold.cluster.client import create_api_client
from podfold.common.errors import RefusedError


@pytest.fixture(autouse=True)
def isolate_from_user_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


def write_kubeconfig(directory, name, user=None, **context):
    config = {
        "current-context": name,
        "clusters": [{"name": name, "cluster": {"server": f"https://{name}.invalid"}}],
        "users": [{"name": name, "user": user or {"token": name}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name} | context}],
    }
    (directory / name).write_text(json.dumps(config))
    return str(directory / name)


@pytest.mark.parametrize(
    ("context", "host", "namespace"),
    [(None, "first.invalid", "team"), ("second", "second.invalid", "default")],
)
def test_files_are_merged_as_in_kubectl(context, host, namespace, tmp_path, monkeypatch):
    files = [write_kubeconfig(tmp_path, "first", namespace="team"), write_kubeconfig(tmp_path, "second")]
    monkeypatch.setenv("KUBECONFIG", ":".join(files))
    client, actual_namespace = create_api_client(None, context)
    assert (client.configuration.host, actual_namespace) == (f"https://{host}", namespace)


def test_exec_plugin_provides_the_token(tmp_path):
    version = "client.authentication.k8s.io/v1"
    credential = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": "fresh"}})
    plugin = {"apiVersion": version, "command": sys.executable, "args": ["-c", f"print({credential!r})"]}
    client, _ = create_api_client(write_kubeconfig(tmp_path, "cloud", {"exec": plugin}), None)
    assert client.configuration.auth_settings()["BearerToken"]["value"] == "Bearer fresh"


def test_error_names_the_missing_file():
    with pytest.raises(RefusedError, match=r"no kubeconfig at .*absent"):
        create_api_client(None, None)


def test_unknown_context_error_lists_the_choices(tmp_path):
    with pytest.raises(RefusedError, match=r"no context named prod.*--context: lab\."):
        create_api_client(write_kubeconfig(tmp_path, "lab"), "prod")


@pytest.mark.parametrize("text", ["", "users: [token: 'hunter2", "hunter2", "contexts: [hunter2]"])
def test_invalid_file_is_refused_without_quoting_its_content(text, tmp_path):
    (tmp_path / "config").write_text(text)
    with pytest.raises(RefusedError, match="Cannot use the kubeconfig") as exc_info:
        create_api_client(str(tmp_path / "config"), None)
    assert "hunter2" not in str(exc_info.value)
