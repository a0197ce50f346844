"""An in-memory Kubernetes API server that implements only the requests that the operator sends."""

import asyncio
import contextlib
import json
import uuid
from collections import defaultdict
from datetime import UTC, datetime
from itertools import dropwhile

from aiohttp import web

KINDS = {
    "v1": {"pods": "Pod", "namespaces": "Namespace"},
    "podfold.dev/v1": {"mapreducejobs": "MapReduceJob", "cronmapreducejobs": "CronMapReduceJob"},
    "apiextensions.k8s.io/v1": {"customresourcedefinitions": "CustomResourceDefinition"},
}


class StatusError(Exception):
    def __init__(self, status_code, reason, message=""):
        self.response = web.json_response({"reason": reason, "message": message}, status=status_code)


class FakeApiServer:
    def __init__(self):
        self.objects = defaultdict(dict)  # By plural, then by namespace and name.
        self.writes = []  # The method and plural of each mutating request.
        self.listeners = []  # Called with the plural, the watch event type and the object.
        self.admission_hook = lambda method, plural, body: None  # May raise StatusError.
        self._history = []
        self._changed = asyncio.Event()

    def put_object(self, plural, manifest):
        """Create or replace `manifest`, as another client would."""
        metadata = manifest["metadata"]
        key = metadata["namespace"], metadata["name"]
        event_type = "MODIFIED" if key in self.objects[plural] else "ADDED"
        generated_fields = {
            "uid": str(uuid.uuid4()),
            "generation": 1,
            "creationTimestamp": format_current_time(),
        }
        self.objects[plural][key] = stored_object = self._record_change(
            plural, event_type, manifest | {"metadata": generated_fields | metadata}
        )
        return stored_object

    def remove_object(self, plural, namespace, name):
        return self._record_change(plural, "DELETED", self.objects[plural].pop((namespace, name)))

    @contextlib.asynccontextmanager
    async def serve(self):
        """Serve on a loopback port, and yield the URL."""
        runner = web.ServerRunner(
            web.Server(self._handle_request, handler_cancellation=True), shutdown_timeout=0.01
        )
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    def _record_change(self, plural, event_type, manifest):
        version = len(self._history) + 1
        manifest = manifest | {"metadata": manifest["metadata"] | {"resourceVersion": str(version)}}
        self._history.append((plural, event_type, manifest))
        self._changed.set()
        self._changed = asyncio.Event()
        for listener in self.listeners:
            asyncio.get_running_loop().call_soon(listener, plural, event_type, manifest)
        return manifest

    async def _handle_request(self, request):
        parts = request.path.strip("/").split("/")
        segments = parts[2 if parts[0] == "api" else 3 :]
        if not segments:
            return web.json_response(_build_discovery_document(parts))
        namespace, plural, *names = segments[1:] if segments[0] == "namespaces" else [None, *segments]
        if "watch" in request.query:
            return await self._stream_watch(request, plural, namespace)
        body = await request.json() if request.can_read_body else None
        try:
            self.admission_hook(request.method, plural, body)
            if request.method == "GET" and not names:
                return web.json_response(self._list_page(plural, namespace, request.query))
            if request.method != "GET":
                self.writes.append((request.method, plural))
            return web.json_response(self._apply_request(request.method, plural, namespace, names, body))
        except StatusError as error:
            return error.response

    def _apply_request(self, method, plural, namespace, names, body):
        name = names[0] if names else body["metadata"].setdefault("name", uuid.uuid4().hex)
        stored_object = self.objects[plural].get((namespace, name))
        if method == "POST":
            if stored_object:
                raise StatusError(409, "AlreadyExists")
            return self.put_object(plural, body)
        if not stored_object:
            raise StatusError(404, "NotFound")
        if method == "PUT":
            if body["metadata"]["resourceVersion"] != stored_object["metadata"]["resourceVersion"]:
                raise StatusError(409, "Conflict")
            return self.put_object(plural, stored_object | {"status": body["status"]} if names[1:] else body)
        return self.remove_object(plural, namespace, name) if method == "DELETE" else stored_object

    def _list_page(self, plural, namespace, query):
        keys = [key for key in sorted(self.objects[plural]) if namespace in (None, key[0])]
        keys = list(dropwhile(lambda key: key <= tuple(query.get("continue", "").split("/")), keys))
        page = keys[: int(query.get("limit", len(keys)))]
        continuation = {"continue": "/".join(page[-1])} if len(page) < len(keys) else {}
        metadata = {"resourceVersion": str(len(self._history))} | continuation
        return {"metadata": metadata, "items": [self.objects[plural][key] for key in page]}

    async def _stream_watch(self, request, plural, namespace):
        response = web.StreamResponse()
        await response.prepare(request)
        history_index = int(request.query["resourceVersion"])
        while True:
            if history_index == len(self._history):
                await self._changed.wait()
            event_plural, event_type, manifest = self._history[history_index]
            history_index += 1
            if event_plural == plural and namespace in (None, manifest["metadata"]["namespace"]):
                await response.write(json.dumps({"type": event_type, "object": manifest}).encode() + b"\n")


def format_current_time():
    return datetime.now(UTC).replace(microsecond=0).isoformat()


def _build_discovery_document(parts):
    if parts == ["api"]:
        return {"versions": ["v1"]}
    if parts == ["apis"]:
        names = [version.removesuffix("/v1") for version in KINDS if "/" in version]
        v1 = {"version": "v1"}
        return {"groups": [{"name": name, "preferredVersion": v1, "versions": [v1]} for name in names]}
    common_fields = {"singularName": "", "namespaced": True, "verbs": ["list", "watch", "patch"]}
    kinds = KINDS["/".join(parts[1:])]
    return {"resources": [{"name": plural, "kind": kind} | common_fields for plural, kind in kinds.items()]}
