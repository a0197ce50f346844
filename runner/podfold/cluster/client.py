"""A synchronous client of the Kubernetes API server, and kubeconfig loading."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
import urllib3
import yaml
from kubernetes.client import ApiClient, Configuration
from kubernetes.client.exceptions import ApiException
from kubernetes.config import ConfigException, load_incluster_config, new_client_from_config
from kubernetes.config.incluster_config import SERVICE_HOST_ENV_NAME, SERVICE_TOKEN_FILENAME
from kubernetes.config.kube_config import KubeConfigMerger

from podfold.cluster.options import ClusterOptions
from podfold.common.errors import JobError, KubernetesApiError, RefusedError
from podfold.schema.manifests import Manifest
from podfold.schema.spec import API_VERSION, JOB_PLURAL

CONNECT_TIMEOUT_SECONDS = 10

# Longer than the API server's own request timeout of 60 s.
READ_TIMEOUT_SECONDS = 65

PLURALS_BY_KIND = {"ConfigMap": "configmaps", "Secret": "secrets", "ServiceAccount": "serviceaccounts"}
CONFIG_MAP_PLURAL = PLURALS_BY_KIND["ConfigMap"]

INSTALL_OPERATOR_HINT = "Install it with the Helm chart, or with `kubectl apply -f manifests/install.yaml`."

_CONTENT_TYPES = {"PATCH": "application/merge-patch+json", "APPLY": "application/apply-patch+yaml"}


class ApiUnreachableError(RefusedError):
    """A transient failure: the API server returned no usable response."""


class KubernetesClient:
    """A client for one namespace.

    A `path` consists of a resource's plural, an optional object name and an optional subresource.
    A request that the API server rejects raises KubernetesApiError.
    """

    def __init__(self, options: ClusterOptions) -> None:
        # urllib3 would log a warning for every retry before the single error message of the command.
        logging.getLogger("urllib3").setLevel(logging.ERROR)
        self._api_client, context_namespace = create_api_client(options.kubeconfig, options.context)
        self.namespace = options.namespace or context_namespace
        self.options = options

    def request(self, method: str, *path: str, body: Manifest | None = None, **query: object) -> Manifest:
        """Send a request and return its JSON response. `method` "APPLY" is a server-side apply."""
        with self._translate_transport_errors():
            return msgspec.json.decode(
                self._send_request(method, path, body, query).data, type=dict[str, Any]
            )

    def find_object(self, plural: str, name: str) -> Manifest | None:
        """Return the object `name` of the resource `plural`, or None if it does not exist."""
        if not name.strip("."):  # As a path segment, "", "." and ".." would address a different resource.
            return None
        try:
            return self.request("GET", plural, name)
        except KubernetesApiError as error:
            if error.status_code != HTTPStatus.NOT_FOUND:
                raise
            return None

    def list_objects(self, plural: str, *, all_namespaces: bool = False, **query: object) -> list[Manifest]:
        with self._translate_transport_errors():
            response = self._send_request("GET", (plural,), None, query, all_namespaces=all_namespaces)
            return list(msgspec.json.decode(response.data)["items"])

    def stream_lines(self, *path: str, **query: object) -> Iterator[str]:
        """Yield the lines of a watch or a log as they arrive. Only a followed log has no read timeout."""
        timeout_seconds = None if query.get("follow") else READ_TIMEOUT_SECONDS
        with (
            self._translate_transport_errors(),
            self._send_request("GET", path, None, query, read_timeout_seconds=timeout_seconds) as response,
        ):
            for line in response:
                yield line.decode(errors="backslashreplace").removesuffix("\n")

    def _send_request(
        self,
        method: str,
        path: tuple[str, ...],
        body: Manifest | None,
        query: dict[str, object],
        *,
        all_namespaces: bool = False,
        read_timeout_seconds: int | None = READ_TIMEOUT_SECONDS,
    ) -> urllib3.HTTPResponse:
        api_prefix = f"apis/{API_VERSION}" if path[0] == JOB_PLURAL else "api/v1"
        scope = () if all_namespaces else ("namespaces", self.namespace)
        request = self._api_client.param_serialize(
            "PATCH" if method == "APPLY" else method,
            "/".join(["", api_prefix, *(quote(segment, safe="") for segment in (*scope, *path))]),
            query_params=list(query.items()),
            header_params={"Content-Type": _CONTENT_TYPES.get(method, "application/json")},
            body=body,
            auth_settings=["BearerToken"],
        )
        timeout = (CONNECT_TIMEOUT_SECONDS, read_timeout_seconds)
        response: urllib3.HTTPResponse = self._api_client.call_api(
            *request, _request_timeout=timeout
        ).response
        if response.status >= HTTPStatus.BAD_REQUEST:
            raise self._create_response_error(response, path[0])
        return response

    def _create_response_error(self, response: urllib3.HTTPResponse, plural: str) -> JobError:
        status_code, host = response.status, self._api_client.configuration.host
        is_json = response.headers.get("Content-Type", "").startswith("application/json")
        body = msgspec.json.decode(response.data) if is_json else {}
        message = body.get("message") or response.reason
        if status_code == HTTPStatus.TOO_MANY_REQUESTS or status_code >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return ApiUnreachableError(f"The API server at {host} returned HTTP {status_code}: {message}")
        if status_code == HTTPStatus.UNAUTHORIZED:
            return RefusedError(f"The API server at {host} rejected your credentials. Log in again.")
        # A 404 has `details` for a missing object, and none for a missing resource type.
        if status_code == HTTPStatus.NOT_FOUND and plural == JOB_PLURAL and not body.get("details"):
            return RefusedError(
                f"The podfold operator and its CRDs are not installed on the cluster at {host}. "
                f"{INSTALL_OPERATOR_HINT}"
            )
        return KubernetesApiError(
            f"The API server rejected the request: {message}", status_code, body.get("reason", "")
        )

    @contextmanager
    def _translate_transport_errors(self) -> Iterator[None]:
        try:
            yield
        except (urllib3.exceptions.HTTPError, ApiException, msgspec.DecodeError) as error:
            reason = getattr(error, "reason", error)
            cause = getattr(reason, "__cause__", None) or reason
            raise ApiUnreachableError(
                f"Cannot reach the cluster at {self._api_client.configuration.host}: {cause}. "
                "Check that the API server is running and that --context selects the right cluster."
            ) from error


def create_api_client(kubeconfig: str | None, context: str | None) -> tuple[ApiClient, str]:
    """Return a client for `context` in `kubeconfig`, and the namespace of that context.

    In a pod without a kubeconfig, use the pod's service account.
    """
    paths = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        configs = list(KubeConfigMerger(paths).config_files.values())
        if configs:
            context_name, namespace = _select_context(configs, context, paths)
            return new_client_from_config(paths, context_name), namespace
        if SERVICE_HOST_ENV_NAME in os.environ and not kubeconfig and not context:
            return _create_in_cluster_client()
    except (ConfigException, OSError, yaml.YAMLError, TypeError, KeyError) as error:
        # The message of a YAMLError quotes the file, which contains credentials.
        reason = "It is not valid YAML." if isinstance(error, yaml.YAMLError) else error
        raise RefusedError(f"Cannot use the kubeconfig {paths}. {reason}") from None
    raise RefusedError(
        f"There is no kubeconfig at {paths}. Set KUBECONFIG or --kubeconfig, "
        "or use `podfold run` to run the job locally."
    )


def _select_context(configs: list[Manifest], requested_name: str | None, paths: str) -> tuple[str, str]:
    """Return the name and namespace of the context `requested_name`, or of the current context.

    As in kubectl, the first of `configs` that sets a value takes precedence. The library would use the last.
    """
    contexts = {
        entry["name"]: entry["context"] for config in configs[::-1] for entry in config.get("contexts") or ()
    }
    name = requested_name or next(filter(None, (config.get("current-context") for config in configs)), None)
    if name is None or name not in contexts:
        description = f"context named {name}" if name else "current context"
        choices = ", ".join(sorted(contexts)) or "none is defined"
        raise RefusedError(f"{paths} has no {description}. Select one with --context: {choices}.")
    return name, contexts[name].get("namespace") or "default"


def _create_in_cluster_client() -> tuple[ApiClient, str]:
    configuration = Configuration()
    load_incluster_config(configuration)
    return ApiClient(configuration), Path(SERVICE_TOKEN_FILENAME).with_name("namespace").read_text()
