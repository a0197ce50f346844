"""A minimal asynchronous Kubernetes API client that sends and returns dicts.

The generated client's typed methods are not used because they would validate a job's pod template against
the Kubernetes version that the client was generated from.
"""

from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import NamedTuple

import aiohttp
import msgspec
from kubernetes.aio.client import ApiClient

from podfold.common.errors import KubernetesApiError
from podfold.schema.manifests import Manifest
from podfold.schema.pod_contract import JOB_UID_LABEL
from podfold.schema.spec import API_VERSION, CRON_JOB_PLURAL, JOB_PLURAL
from podfold_operator.kube.objects import Metadata

# Admission webhooks may take 30 s.
REQUEST_TIMEOUT_SECONDS = 35

# Objects per list response. Bounds the memory that listing thousands of jobs uses.
PAGE_SIZE = 250

# The `status_code` of a request without a response. The API server may still have applied the request.
_NO_RESPONSE_STATUS_CODE = 0
_TRANSIENT_STATUS_CODES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)


class Resource(NamedTuple):
    api_version: str
    plural: str
    label_selector: str = ""  # Applied to lists and watches.

    def build_path(self, namespace: str | None, *segments: str) -> str:
        """Return the URL path in `namespace`, or across all namespaces if None, followed by `segments`."""
        root = "/apis" if "/" in self.api_version else "/api"
        scope = ["namespaces", namespace] if namespace else []
        return "/".join([root, self.api_version, *scope, self.plural, *segments])


JOBS = Resource(API_VERSION, JOB_PLURAL)
CRON_JOBS = Resource(API_VERSION, CRON_JOB_PLURAL)
PODS = Resource("v1", "pods", JOB_UID_LABEL)
SECRETS = Resource("v1", "secrets")
EVENTS = Resource("v1", "events")
LEASES = Resource("coordination.k8s.io/v1", "leases")


def is_request_rejected(error: KubernetesApiError) -> bool:
    """Return whether `error` is caused by the request itself, as opposed to a transient condition."""
    return (
        error.status_code >= HTTPStatus.BAD_REQUEST
        and error.status_code not in _TRANSIENT_STATUS_CODES
        and error.reason != "Timeout"
    )


class _Status(msgspec.Struct):
    """The meta/v1 Status in the body of an error response."""

    reason: str = ""
    message: str = ""


class KubernetesClient:
    """Sends requests through `api_client`. A failed request raises KubernetesApiError."""

    def __init__(self, api_client: ApiClient) -> None:
        self._api_client = api_client

    async def get_object(self, resource: Resource, namespace: str, name: str) -> Manifest | None:
        """Return the object `name` in `namespace`, or None if it does not exist."""
        return await self._try_request("NotFound", "GET", resource.build_path(namespace, name))

    async def list_pages(
        self, resource: Resource, namespace: str | None, **query: str
    ) -> AsyncIterator[Manifest]:
        """Yield each page of the list of `resource` in `namespace`. `query` adds URL parameters."""
        query |= {"limit": str(PAGE_SIZE), "labelSelector": resource.label_selector}
        while True:
            page = await self._send_request("GET", resource.build_path(namespace), None, query)
            yield page
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                return

    async def create_object(self, resource: Resource, manifest: Manifest) -> Manifest | None:
        """Create `manifest` and return it, or None if its name exists. Unknown fields are an error."""
        path = resource.build_path(manifest["metadata"]["namespace"])
        return await self._try_request("AlreadyExists", "POST", path, manifest, fieldValidation="Strict")

    async def replace_object(self, resource: Resource, manifest: Manifest, *subresource: str) -> Manifest:
        """Replace the object or its `subresource`. A stale resourceVersion fails with the reason Conflict."""
        metadata = manifest["metadata"]
        path = resource.build_path(metadata["namespace"], metadata["name"], *subresource)
        return await self._send_request("PUT", path, manifest, {})

    async def delete_object(self, resource: Resource, metadata: Metadata) -> Manifest | None:
        """Delete the object with `metadata.uid`, never a newer one of the same name. None if not found."""
        options = {"preconditions": {"uid": metadata.uid}, "propagationPolicy": "Background"}
        path = resource.build_path(metadata.namespace, metadata.name)
        return await self._try_request("NotFound", "DELETE", path, options)

    async def _try_request(
        self, ignored_reason: str, method: str, path: str, body: Manifest | None = None, **query: str
    ) -> Manifest | None:
        """Send a request, and return None if it fails with the Status reason `ignored_reason`."""
        try:
            return await self._send_request(method, path, body, query)
        except KubernetesApiError as error:
            if error.reason == ignored_reason:
                return None
            raise

    async def _send_request(
        self, method: str, path: str, body: Manifest | None, query: dict[str, str]
    ) -> Manifest:
        request = await self._api_client.param_serialize(
            method, path, query_params=list(query.items()), body=body, auth_settings=["BearerToken"]
        )
        try:
            response = await self._api_client.call_api(*request, _request_timeout=REQUEST_TIMEOUT_SECONDS)
            content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            message = f"{method} {path}: {type(error).__name__}"
            raise KubernetesApiError(message, _NO_RESPONSE_STATUS_CODE, "Unreachable") from error
        if response.status < HTTPStatus.BAD_REQUEST:
            return msgspec.json.decode(content, type=dict)
        try:
            status = msgspec.json.decode(content, type=_Status)
        except msgspec.DecodeError:
            status = _Status(message=f"{method} {path}: HTTP {response.status}")
        raise KubernetesApiError(status.message, response.status, status.reason)
