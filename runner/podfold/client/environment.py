"""Resolution of a container's `env` and `envFrom`, and the emulated pod environment of a local run."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from podfold.client.manifest import ManifestFile
from podfold.common.errors import RefusedError
from podfold.job.bundle import validate_bundle_path
from podfold.schema.manifests import Manifest
from podfold.schema.pod_template import build_storage_env_from
from podfold.schema.spec import JobSpec

type SourceKind = Literal["Secret", "ConfigMap"]

_ENV_FROM_KINDS: dict[str, SourceKind] = {"secretRef": "Secret", "configMapRef": "ConfigMap"}
_VALUE_FROM_KINDS: dict[str, SourceKind] = {"secretKeyRef": "Secret", "configMapKeyRef": "ConfigMap"}


class SourceReference(NamedTuple):
    """A reference from `env` or `envFrom` to a Secret or ConfigMap."""

    kind: SourceKind
    name: str
    is_optional: bool


# Returns the entries of the referenced object, or None if the object is unavailable.
type SourceLookup = Callable[[SourceReference], Mapping[str, str] | None]


class ResolvedEnv(NamedTuple):
    variables: dict[str, Any]  # A literal `value` keeps its YAML type.
    missing_sources: list[SourceReference]  # The `envFrom` objects that are unavailable.
    unresolved_names: list[str]  # The `env` variables whose required `valueFrom` is unavailable.


def resolve_env(env: Sequence[Manifest], env_from: Sequence[Manifest], lookup: SourceLookup) -> ResolvedEnv:
    """Resolve `env` and `env_from`, and call `lookup` for every Secret or ConfigMap reference.

    As in Kubernetes, `env` takes precedence over `env_from`, and a later entry over an earlier one.
    """
    resolved = ResolvedEnv({}, [], [])
    try:
        for entry in env_from:
            for field, kind in _ENV_FROM_KINDS.items():
                if field in entry:
                    reference = _parse_reference(kind, entry[field])
                    if (data := lookup(reference)) is None:
                        resolved.missing_sources.append(reference)
                    for key, value in (data or {}).items():
                        resolved.variables[entry.get("prefix", "") + key] = value
        for name, values in {entry["name"]: _resolve_entry(entry, lookup) for entry in env}.items():
            if values is None:
                resolved.unresolved_names.append(name)
            else:
                resolved.variables.update(values)
    except KeyError, TypeError, AttributeError:
        raise RefusedError(
            "spec.env or spec.envFrom is malformed. Expected the schema of a container's env and envFrom."
        ) from None
    return resolved


def _resolve_entry(entry: Manifest, lookup: SourceLookup) -> dict[str, Any] | None:
    """Return the variable that the `env` item `entry` defines.

    If its source is unavailable, return an empty dict for an optional source and None for a required one.
    """
    if not (source := entry.get("valueFrom")):
        return {entry["name"]: entry.get("value", "")}
    for field, kind in _VALUE_FROM_KINDS.items():
        if selector := source.get(field):
            reference = _parse_reference(kind, selector)
            if (value := (lookup(reference) or {}).get(selector["key"])) is not None:
                return {entry["name"]: value}
            if reference.is_optional:
                return {}
    return None


def _parse_reference(kind: SourceKind, selector: Manifest) -> SourceReference:
    return SourceReference(kind, selector["name"], bool(selector.get("optional")))


class JobEnvironment(NamedTuple):
    """What Kubernetes would provide to a job's pods, emulated for a local run."""

    variables: dict[str, str]  # Overrides of this process's environment.
    code: dict[str, bytes]  # The files of the ConfigMap in spec.code.configMap.
    notes: list[str]  # Warnings for the user.


def build_environment(spec: JobSpec, manifest: ManifestFile) -> JobEnvironment:
    """Build the environment of a local run of `spec` from the Secrets and ConfigMaps in `manifest`.

    A variable whose source is not in `manifest` is inherited from this process.
    """

    def read_source(reference: SourceReference) -> dict[str, str] | None:
        data = manifest.get_data(reference.kind, reference.name)
        return None if data is None else {key: os.fsdecode(value) for key, value in data.items()}

    resolved = resolve_env(spec.env, [*spec.env_from, *build_storage_env_from(spec)], read_source)
    for name, value in resolved.variables.items():
        if not isinstance(value, str):
            raise RefusedError(
                f"spec.env: expected a string as the value of {name}, got {type(value).__name__}. "
                "Put it in quotes."
            )
    for name in resolved.unresolved_names:
        if not isinstance(name, str) or name not in os.environ:
            raise RefusedError(
                f"spec.env: the valueFrom of {name} can be resolved only on a cluster. "
                f"For a local run, pass --env {name}=VALUE."
            )
    notes = [
        f"{source.kind} {source.name} is not in the manifest; using this shell's environment instead."
        for source in resolved.missing_sources
    ]
    return JobEnvironment(resolved.variables, _read_code_files(spec, manifest), list(dict.fromkeys(notes)))


def _read_code_files(spec: JobSpec, manifest: ManifestFile) -> dict[str, bytes]:
    if not (source := spec.code.config_map):
        return {}
    files = manifest.get_data("ConfigMap", source.name)
    if files is None:
        raise RefusedError(
            f"spec.code.configMap references ConfigMap {source.name}, which is not in the manifest. "
            "Add it as another YAML document, or run the job file directly."
        )
    return {validate_bundle_path(name, f"ConfigMap {source.name}"): data for name, data in files.items()}
