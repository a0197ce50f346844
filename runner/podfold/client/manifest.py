"""Parsing a manifest file, in the format that `kubectl apply` accepts."""

import base64
import binascii
import difflib
import re
from pathlib import Path
from typing import NamedTuple

import msgspec

from podfold.common.errors import RefusedError
from podfold.schema.manifests import Manifest
from podfold.schema.spec import JOB_KIND, JobSpec


class ManifestFile(NamedTuple):
    """The `metadata` and `spec` of the file's MapReduceJob, and the file's other objects."""

    metadata: Manifest
    spec: Manifest
    other_objects: list[Manifest]  # For example, ConfigMaps and Secrets.

    @property
    def name(self) -> str | None:
        return self.metadata.get("name")

    def get_data(self, kind: str, name: str) -> dict[str, bytes] | None:
        """Return the decoded entries of the ConfigMap or Secret `name`, or None if it is not in the file."""
        text_field, base64_field = ("stringData", "data") if kind == "Secret" else ("data", "binaryData")
        for manifest in self.other_objects:
            if (manifest.get("kind"), (manifest.get("metadata") or {}).get("name")) != (kind, name):
                continue
            try:
                base64_entries, text_entries = (
                    manifest.get(base64_field) or {},
                    manifest.get(text_field) or {},
                )
                entries = {key: base64.b64decode(text) for key, text in base64_entries.items()}
                return entries | {key: text.encode() for key, text in text_entries.items()}
            except binascii.Error, TypeError, AttributeError:
                raise RefusedError(
                    f"{kind} {name} is invalid: expected quoted strings in `{text_field}` "
                    f"and base64 in `{base64_field}`."
                ) from None
        return None


def is_manifest(job: str) -> bool:
    return job.endswith((".yaml", ".yml", ".json"))


def load_manifest(job: str | None) -> ManifestFile:
    """Parse the file at the path `job`. Return an empty manifest if `job` is None or refers to code."""
    if not (job and is_manifest(job)):
        return ManifestFile({}, {}, [])
    path = Path(job)
    documents = _read_documents(path)
    jobs = [document for document in documents if document.get("kind") == JOB_KIND]
    if len(jobs) != 1:
        kinds = ", ".join(str(document.get("kind")) for document in documents) or "no objects"
        raise RefusedError(f"Expected exactly one {JOB_KIND} in {path}, found: {kinds}.")
    metadata, spec = jobs[0].get("metadata") or {}, jobs[0].get("spec")
    if not isinstance(spec, dict) or not isinstance(metadata, dict):
        raise RefusedError(f"{path}: the {JOB_KIND} needs a `spec` with `code`, `input` and `output`.")
    return ManifestFile(metadata, spec, [document for document in documents if document is not jobs[0]])


def parse_spec(spec: Manifest) -> JobSpec:
    """Convert `spec` to a JobSpec. Raise RefusedError with the path of the first invalid field."""
    try:
        return msgspec.convert(spec, JobSpec)
    except msgspec.ValidationError as error:
        message, _, field_path = str(error).partition(" - at `$")
        raise RefusedError(f"spec{field_path.rstrip('`')}: {message}.{_suggest_field(message)}") from None


def _read_documents(path: Path) -> list[Manifest]:
    import yaml

    try:
        with path.open("rb") as stream:
            return [document for document in yaml.safe_load_all(stream) if isinstance(document, dict)]
    except OSError as error:
        raise RefusedError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise RefusedError(f"{path} is not valid YAML: {error}") from None


def _suggest_field(error_message: str) -> str:
    """Return a hint with the closest valid name if `error_message` reports an unknown field, else ""."""
    match = re.search(r"unknown field `(.*)`", error_message)
    if not match:
        return ""
    struct_schemas = msgspec.json.schema(JobSpec)["$defs"].values()
    field_names = {name for schema in struct_schemas for name in schema.get("properties", ())} - {match[1]}
    similar_names = difflib.get_close_matches(match[1], field_names, n=1)
    return f" Did you mean `{similar_names[0]}`?" if similar_names else ""
