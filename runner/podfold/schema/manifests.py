"""Kubernetes manifests as dicts, and the recursive merge of several manifests."""

from collections.abc import Callable
from typing import Any

type Manifest = dict[str, Any]

# Takes a field name, the base list and the overriding list. Returns the merged list.
type ListMergeRule = Callable[[str, list[Any], list[Any]], list[Any]]

# The merge key of each list in a pod template that is merged by entry. None: the entry is its own key.
_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
    "envFrom": None,
    "tolerations": None,
    "preferredDuringSchedulingIgnoredDuringExecution": None,
}

# Entries with equal keys are merged recursively only in these lists. In the others the later entry
# replaces the earlier one, because a variable or a volume must have exactly one source.
_RECURSIVELY_MERGED_LISTS = ("containers", "initContainers")


def merge_pod_lists(field_name: str, base: list[Any], override: list[Any]) -> list[Any]:
    """Merge `override` into `base` by the merge key of `field_name`. Without one, return `override`."""
    if field_name not in _MERGE_KEYS:
        return override
    merge_key = _MERGE_KEYS[field_name]
    entries: dict[str, Any] = {}
    for entry in (*base, *override):
        key = repr(entry.get(merge_key) if merge_key and isinstance(entry, dict) else entry)
        match entries.get(key), entry:
            case dict() as base_entry, dict() if field_name in _RECURSIVELY_MERGED_LISTS:
                entries[key] = merge_manifests(base_entry, entry)
            case _:
                entries[key] = entry
    return list(entries.values())


def merge_manifests(*layers: Manifest | None, merge_lists: ListMergeRule = merge_pod_lists) -> Manifest:
    """Merge `layers` recursively; later layers take precedence. `merge_lists` combines two lists.

    A None value means unset, so a layer cannot delete a field of an earlier layer.
    """
    merged: Manifest = {}
    for layer in layers:
        for field_name, value in (layer or {}).items():
            match merged.get(field_name), value:
                case _, None:
                    pass
                case dict() as base, dict():
                    merged[field_name] = merge_manifests(base, value, merge_lists=merge_lists)
                case list() as base, list():
                    merged[field_name] = merge_lists(field_name, base, value)
                case _:
                    merged[field_name] = value
    return merged
