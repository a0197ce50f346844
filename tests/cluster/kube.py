"""A Kubernetes API client that uses dicts, since each `kubectl` call takes a second on the lab."""

import json
from dataclasses import dataclass, replace
from http import HTTPStatus

from kubernetes.client import ApiClient

REQUEST_TIMEOUT_SECONDS = 60

_KINDS_BY_API_VERSION = {
    "apiextensions.k8s.io/v1": ["CustomResourceDefinition"],
    "apps/v1": ["Deployment"],
    "batch/v1": ["Job"],
    "coordination.k8s.io/v1": ["Lease"],
    "networking.k8s.io/v1": ["NetworkPolicy"],
    "podfold.dev/v1": ["MapReduceJob", "CronMapReduceJob"],
    "rbac.authorization.k8s.io/v1": ["Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"],
    "scheduling.k8s.io/v1": ["PriorityClass"],
}
_API_VERSIONS = {kind: version for version, kinds in _KINDS_BY_API_VERSION.items() for kind in kinds}
_CLUSTER_SCOPED_KINDS = {
    "ClusterRole",
    "ClusterRoleBinding",
    "CustomResourceDefinition",
    "Namespace",
    "Node",
    "PriorityClass",
}


class ApiError(Exception):
    def __init__(self, status, text):
        super().__init__(text)
        self.status = status


@dataclass(frozen=True)
class KubeClient:
    """A client for one namespace. A kind that _KINDS_BY_API_VERSION omits belongs to the core group."""

    client: ApiClient
    namespace: str = "default"

    def select_namespace(self, namespace):
        """Return a client for `namespace` that shares this client's connections."""
        return replace(self, namespace=namespace)

    def request(self, method, path, body=None, *, headers=None, **query):
        """Send a request and return the decoded JSON response, or its text. Raise ApiError on 4xx or 5xx."""
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = self.client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Content-Type": content_type} | (headers or {}),
            body=body,
            auth_settings=["BearerToken"],
        )
        response = self.client.call_api(*request, _request_timeout=REQUEST_TIMEOUT_SECONDS).response
        text = response.data.decode(errors="replace")
        payload = json.loads(text) if response.headers.get("Content-Type") == "application/json" else text
        if response.status >= HTTPStatus.BAD_REQUEST:
            raise ApiError(response.status, payload["message"] if isinstance(payload, dict) else payload)
        return payload

    def build_path(self, kind, *names):
        """Return the API path of the collection of `kind`, or of the object or subresource `names` in it."""
        group = f"apis/{_API_VERSIONS[kind]}" if kind in _API_VERSIONS else "api/v1"
        scope = [] if kind in _CLUSTER_SCOPED_KINDS else ["namespaces", self.namespace]
        plural = {"NetworkPolicy": "networkpolicies", "PriorityClass": "priorityclasses"}.get(kind)
        return "/".join(["", group, *scope, plural or f"{kind.lower()}s", *names])

    def create(self, kind, name, /, *, metadata=None, **fields):
        body = {"apiVersion": _API_VERSIONS.get(kind, "v1"), "kind": kind, **fields}
        body["metadata"] = {"name": name} | (metadata or {})
        return self.request("POST", self.build_path(kind), body, fieldValidation="Strict")

    def get(self, kind, name):
        """Return the object, or None if it does not exist."""
        try:
            return self.request("GET", self.build_path(kind, name))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    def list(self, kind, label_selector=""):
        return self.request("GET", self.build_path(kind), labelSelector=label_selector)["items"]

    def patch(self, kind, name, /, **fields):
        return self.request("PATCH", self.build_path(kind, name), fields, fieldValidation="Strict")

    def delete(self, kind, name, **options):
        return self.request("DELETE", self.build_path(kind, name), **options)

    def read_logs(self, pod_name, **options):
        return self.request("GET", self.build_path("Pod", pod_name, "log"), **options)

    def get_via_proxy(self, pod_name, port, path):
        """GET `path` from a pod through the API server's proxy, since pod IPs are unreachable on kind."""
        return self.request("GET", self.build_path("Pod", f"{pod_name}:{port}", "proxy") + path)
