"""The fields common to Kubernetes objects: metadata, names, conditions and size-limited messages."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import dataclass_transform

import msgspec

from podfold.common.limits import KIB
from podfold.schema.manifests import Manifest
from podfold.schema.spec import API_VERSION
from podfold.schema.status import Condition

type ObjectKey = tuple[str, str]  # (namespace, UID). A name is not a key, because it can be reused.

# Kubernetes' limit for the message of an Event. The operator also applies it to conditions.
MAX_EVENT_MESSAGE_BYTES = KIB

_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TRUNCATION_MARKER = "\n[...]\n"


@dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
class PartialObject(msgspec.Struct, frozen=True, rename="camel"):
    """A subset of an object's fields. Decoding drops the others, which keeps the informer caches small."""


class OwnerReference(PartialObject):
    uid: str
    controller: bool = False


class Metadata(PartialObject):
    name: str
    namespace: str
    uid: str
    resource_version: str
    creation_timestamp: datetime
    generation: int = 0
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    owner_references: list[OwnerReference] = []

    @property
    def key(self) -> ObjectKey:
        return self.namespace, self.uid

    @property
    def owner_key(self) -> ObjectKey | None:
        """The key of the controlling owner, if there is one."""
        keys = ((self.namespace, owner.uid) for owner in self.owner_references if owner.controller)
        return next(keys, None)


class KubernetesObject(PartialObject):
    metadata: Metadata


class Event(PartialObject):
    reason: str
    message: str
    is_warning: bool = False


def build_owned_metadata(owner_kind: str, owner: Metadata) -> Manifest:
    """Return the namespace and ownerReferences of an object that is garbage-collected with `owner`."""
    reference = {"apiVersion": API_VERSION, "kind": owner_kind, "name": owner.name, "uid": owner.uid}
    return {
        "namespace": owner.namespace,
        "ownerReferences": [reference | {"controller": True, "blockOwnerDeletion": True}],
    }


def build_log_fields(metadata: Metadata) -> dict[str, str]:
    return {"namespace": metadata.namespace, "object": metadata.name, "uid": metadata.uid}


def derive_name(base_name: str, suffix: str, max_chars: int) -> str:
    """Return the valid name `base_name`-`suffix`, with `base_name` truncated to fit in `max_chars`."""
    return f"{base_name[: max_chars - len(suffix) - 1].rstrip('.-')}-{suffix}"


def build_conditions(
    details_by_type: Mapping[str, tuple[str, str]], previous_conditions: list[Condition], now: datetime
) -> list[Condition]:
    """Return a True condition for each type in `details_by_type`, whose values are (reason, message).

    A type that is in `previous_conditions` retains its lastTransitionTime. The others transition at `now`.
    """
    transition_times = {condition.type: condition.last_transition_time for condition in previous_conditions}
    return [
        Condition(
            condition_type,
            "True",
            reason,
            transition_times.get(condition_type, truncate_to_seconds(now)),
            truncate_message(message, MAX_EVENT_MESSAGE_BYTES),
        )
        for condition_type, (reason, message) in details_by_type.items()
    ]


def find_condition(conditions: list[Condition], condition_type: str) -> Condition | None:
    return next((condition for condition in conditions if condition.type == condition_type), None)


def truncate_to_seconds(time: datetime) -> datetime:
    return time.replace(microsecond=0)


def truncate_message(message: str, max_bytes: int) -> str:
    """Replace the control characters in `message`, and truncate its JSON encoding to `max_bytes`.

    The middle is removed, because the first and last lines of a traceback are the most informative.
    """
    message = _CONTROL_CHARACTER_PATTERN.sub("\N{REPLACEMENT CHARACTER}", message)
    result, chars_per_side = message, min(len(message), max_bytes) // 2
    while compute_max_json_size(result) > max_bytes:
        chars_per_side = chars_per_side * 9 // 10
        result = message[:chars_per_side] + _TRUNCATION_MARKER + message[-chars_per_side:]
    return result


def compute_max_json_size(text: str) -> int:
    """Return an upper bound on the bytes of `text` in JSON. The API server's encoder escapes <, > and &."""
    return len(json.dumps(text)) + len("u003c") * sum(map(text.count, "<>&"))
