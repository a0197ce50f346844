"""The informer: a cache of one resource, updated by its watch, by relists and by the operator's writes."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec

from podfold.schema.manifests import Manifest
from podfold_operator.kube.client import KubernetesClient, Resource
from podfold_operator.kube.objects import KubernetesObject, Metadata, ObjectKey, build_log_fields

logger = logging.getLogger(__name__)


class Informer[T: KubernetesObject]:
    """Caches the objects of `resource`, decoded by `decode_object`, and calls `on_change` for each change.

    Updates from the three sources arrive out of order. So the higher resourceVersion takes precedence, and a
    tombstone keeps a stale update from restoring a deleted object.
    """

    def __init__(
        self,
        client: KubernetesClient,
        resource: Resource,
        decode_object: Callable[[Manifest], T],
        on_change: Callable[[Metadata], None],
    ) -> None:
        self.resource = resource
        self.objects: dict[ObjectKey, T] = {}
        self._client = client
        self._decode_object = decode_object
        self._on_change = on_change
        self._objects_by_owner: defaultdict[ObjectKey | None, dict[ObjectKey, T]] = defaultdict(dict)
        # For each change that a relist found after the last watch event, the monotonic time of that relist.
        self._missed_change_times: dict[ObjectKey, float] = {}
        # A tombstone expires at the second relist after the deletion.
        self._tombstones: set[ObjectKey] = set()
        self._previous_tombstones: set[ObjectKey] = set()

    def list_by_owner(self, owner_key: ObjectKey) -> list[T]:
        return list(self._objects_by_owner.get(owner_key, {}).values())

    def get_watch_lag_seconds(self) -> float:
        """Return how long the watch has delivered no event since a relist found a change, or 0."""
        now = time.monotonic()
        return now - min(self._missed_change_times.values(), default=now)

    def handle_watch_event(self, manifest: Manifest, *, is_deleted: bool) -> None:
        self._missed_change_times.clear()
        if is_deleted:
            self._mark_deleted(_decode_metadata(manifest).key)
        else:
            self._store_object(manifest)

    async def relist_objects(self, namespaces: Sequence[str | None]) -> None:
        """List `namespaces` (None means all), and apply the changes that the watch missed.

        kopf misses deletions whenever it restarts a watch from a new list.
        """
        self._previous_tombstones, self._tombstones = self._tombstones, set()
        missing_keys = set(self.objects)
        for namespace in namespaces:
            async for page in self._client.list_pages(self.resource, namespace):
                for manifest in page["items"]:
                    key = _decode_metadata(manifest).key
                    missing_keys.discard(key)
                    if self._store_object(manifest):
                        self._missed_change_times.setdefault(key, time.monotonic())
        for key in missing_keys:
            self._mark_deleted(key)

    async def create_object(self, manifest: Manifest) -> bool:
        """Create and cache `manifest`. Return False if its name already exists."""
        response = await self._client.create_object(self.resource, manifest)
        if response:
            self._store_object(response)
        return response is not None

    async def delete_object(self, metadata: Metadata) -> None:
        """Delete the object with `metadata`. It remains cached while it is terminating."""
        response = await self._client.delete_object(self.resource, metadata)
        if response and response["metadata"].get("deletionTimestamp"):
            self._store_object(response)
        else:
            self._mark_deleted(metadata.key)

    async def update_status(self, kind: str, metadata: Metadata, status: msgspec.Struct) -> None:
        """Write `status`. A stale `metadata.resource_version` raises, so no stale plan is applied."""
        manifest = {
            "apiVersion": self.resource.api_version,
            "kind": kind,
            "metadata": {
                "namespace": metadata.namespace,
                "name": metadata.name,
                "resourceVersion": metadata.resource_version,
            },
            "status": msgspec.to_builtins(status),
        }
        self._store_object(await self._client.replace_object(self.resource, manifest, "status"))

    def _store_object(self, manifest: Manifest) -> bool:
        """Cache `manifest` unless it is stale, deleted or undecodable. Return whether the cache changed."""
        metadata = _decode_metadata(manifest)
        key = metadata.key
        if key in self._tombstones or key in self._previous_tombstones:
            return False
        cached_object = self.objects.get(key)
        if cached_object and int(cached_object.metadata.resource_version) >= int(metadata.resource_version):
            return False
        try:
            new_object = self._decode_object(manifest)
        except Exception as error:  # One invalid object must not abort a relist.
            logger.warning("Ignoring an undecodable object: %r", error, extra=build_log_fields(metadata))
            return False
        self._evict_object(key)
        self.objects[key] = self._objects_by_owner[metadata.owner_key][key] = new_object
        self._on_change(metadata)
        return True

    def _mark_deleted(self, key: ObjectKey) -> None:
        self._tombstones.add(key)
        self._missed_change_times.pop(key, None)
        self._evict_object(key)

    def _evict_object(self, key: ObjectKey) -> None:
        if cached_object := self.objects.pop(key, None):
            owner_key = cached_object.metadata.owner_key
            siblings = self._objects_by_owner[owner_key]
            del siblings[key]
            if not siblings:
                del self._objects_by_owner[owner_key]
            self._on_change(cached_object.metadata)


def _decode_metadata(manifest: Manifest) -> Metadata:
    return msgspec.convert(manifest["metadata"], Metadata)
