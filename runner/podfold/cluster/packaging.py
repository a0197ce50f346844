"""Packaging a job and its local files as a MapReduceJob and ConfigMaps, without contacting a cluster."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec
import yaml
from msgspec.structs import replace

from podfold.client.manifest import load_manifest, parse_spec
from podfold.client.options import JobOptions, build_raw_spec, build_spec
from podfold.cluster.options import PodOptions
from podfold.common.errors import RefusedError
from podfold.common.formatting import format_size
from podfold.common.limits import KIB, MIB
from podfold.common.quantity import parse_size
from podfold.job.bundle import (
    ENTRY_DIRECTORY,
    BundleFile,
    build_bundle,
    is_bundled_wheel,
    read_zip,
    split_side_file,
)
from podfold.job.validation.job_file import lint_job_source
from podfold.schema.manifests import Manifest, merge_manifests
from podfold.schema.pod_contract import FILES_DIRECTORY, compute_short_hash
from podfold.schema.pod_template import build_container_template
from podfold.schema.spec import (
    API_VERSION,
    DEFAULT_ENTRY,
    FILE_NAME_PATTERN,
    JOB_KIND,
    MAX_NAME_CHARS,
    Code,
    ConfigMapCode,
    JobSpec,
    SpecStruct,
    WorkerPods,
)
from podfold.storage.urls import is_below, is_local

# The limit that Kubernetes enforces.
MAX_CONFIG_MAP_BYTES = MIB

# Up to this total size, files are stored uncompressed and are readable in the manifest. `kubectl apply`
# copies the escaped object into an annotation, and annotations are limited to 256 KiB.
MAX_UNCOMPRESSED_BYTES = 96 * KIB

# Reserves space for the suffix of a ConfigMap name, which is limited to 253 characters.
MAX_NAME_PREFIX_CHARS = 230

# Users read generated job names in tables and type them in commands.
MAX_GENERATED_STEM_CHARS = 30

# The memory that Python and its libraries use before any task starts.
MIN_POD_MEMORY_BYTES = 128 * MIB

# The Kubernetes rules for the name of a custom resource (an RFC 1123 subdomain) and for a ConfigMap key.
_JOB_NAME_PATTERN = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
_CONFIG_MAP_KEY_PATTERN = r"[A-Za-z0-9_][-A-Za-z0-9_.]{0,252}"

_SIDE_FILES_VOLUME = "side-files"
_CREDENTIAL_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


@dataclass(frozen=True)
class Submission:
    """The objects to create for one job."""

    metadata: Manifest
    spec: JobSpec
    config_maps: list[Manifest]
    raw_spec: Manifest  # Only the fields that the user set.
    ignored_kinds: Sequence[str] = ()  # The kinds of the manifest file's objects that are not submitted.

    @property
    def name(self) -> str:
        return str(self.metadata["name"])

    @property
    def exposed_credentials(self) -> list[str]:
        """The names of the credential variables whose values are in the spec as plaintext."""
        return [
            entry["name"]
            for entry in self.spec.env
            if entry.get("name") in _CREDENTIAL_VARIABLES and entry.get("value")
        ]

    @property
    def job_manifest(self) -> Manifest:
        encoded_spec = _encode_section(self.spec, self.raw_spec)
        spec = {field: value for field, value in encoded_spec.items() if value != {}}
        return {"apiVersion": API_VERSION, "kind": JOB_KIND, "metadata": self.metadata, "spec": spec}

    def format_yaml(self) -> str:
        """Return the ConfigMaps and the job as a multi-document manifest for `kubectl apply`."""
        namespace_field = {key: value for key, value in self.metadata.items() if key == "namespace"}
        config_maps = [
            config_map | {"metadata": config_map["metadata"] | namespace_field}
            for config_map in self.config_maps
        ]
        documents = [*config_maps, self.job_manifest]
        return yaml.dump_all(documents, Dumper=_ManifestDumper, sort_keys=False, allow_unicode=True)


class _ManifestDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        """Use the literal block style for a multi-line `value`, so that code is readable and diffable."""
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def _encode_section(section: SpecStruct, raw_section: Manifest) -> Manifest:
    """Convert `section` to a dict, and retain the default values that `raw_section` sets explicitly.

    If such a field were omitted, the operator would apply its `jobDefaults` to it.
    """
    encoded: Manifest = msgspec.to_builtins(section)
    for field in msgspec.structs.fields(section):
        name, value = field.encode_name, getattr(section, field.name)
        if name in raw_section and isinstance(value, SpecStruct):
            encoded[name] = _encode_section(value, raw_section[name] or {})
        elif name in raw_section and isinstance(value, int | str):
            encoded[name] = value
    return encoded


def build_submission(
    job: str | None, job_options: JobOptions, pod_options: PodOptions, name: str | None, namespace: str | None
) -> Submission:
    """Validate and package `job`. If `job` is a manifest, the other arguments override its fields."""
    spec = _apply_pod_options(build_spec(job, job_options), job_options, pod_options)
    _validate_remote_paths(spec)
    manifest = load_manifest(job)
    name = name or manifest.name or _generate_job_name(job, spec)
    if len(name) > MAX_NAME_CHARS or not re.fullmatch(_JOB_NAME_PATTERN, name):
        raise RefusedError(
            f"Invalid job name {name!r}. --name (metadata.name) must be at most {MAX_NAME_CHARS} lowercase "
            "letters, digits, dashes and dots, and must start and end with a letter or digit."
        )
    metadata = manifest.metadata | {"name": name} | ({"namespace": namespace} if namespace else {})
    spec, config_maps = _package_local_files(spec, name)
    ignored_kinds = []
    for other_object in manifest.other_objects:
        if other_object.get("kind") == "ConfigMap":
            config_maps.append(other_object)
        else:
            ignored_kinds.append(str(other_object.get("kind")))
    validated_spec = parse_spec(msgspec.to_builtins(spec))
    return Submission(metadata, validated_spec, config_maps, build_raw_spec(job, job_options), ignored_kinds)


def _apply_pod_options(spec: JobSpec, job_options: JobOptions, pod_options: PodOptions) -> JobSpec:
    mapper_replicas = job_options.workers if pod_options.mapper_pods is None else pod_options.mapper_pods
    return replace(
        spec,
        env_from=[*spec.env_from, *({"secretRef": {"name": name}} for name in pod_options.secrets or ())],
        service_account_name=pod_options.service_account or spec.service_account_name,
        image=pod_options.image or spec.image,
        mappers=_resize_worker_pods(spec.mappers, mapper_replicas, job_options.memory),
        reducers=_resize_worker_pods(spec.reducers, pod_options.reducer_pods, job_options.memory),
    )


def _resize_worker_pods(pods: WorkerPods, replicas: int | None, memory: str | None) -> WorkerPods:
    """Return `pods` with `replicas`, and with `memory` as request and limit. None changes nothing."""
    if replicas is not None:
        pods = replace(pods, replicas=replicas)
    if memory is None:
        return pods
    if parse_size(memory) < MIN_POD_MEMORY_BYTES:
        raise RefusedError(f"--memory is {memory}, which is too small for a pod to start. Use 256Mi or more.")
    resources = pods.resources or {}
    overrides = {field: resources.get(field, {}) | {"memory": memory} for field in ("requests", "limits")}
    return replace(pods, resources=resources | overrides)


def _validate_remote_paths(spec: JobSpec) -> None:
    for path in (*spec.input.paths, spec.output.path):
        if is_local(path):
            raise RefusedError(
                f"{path} is a local path, which pods cannot access. Pass a URL such as s3://BUCKET/PREFIX "
                "to -i and -o, or use `podfold run` to run the job locally."
            )


def _generate_job_name(job: str | None, spec: JobSpec) -> str:
    """Return a name that consists of the stem of `job` and a hash of the packaged `spec`.

    Repeating a command therefore attaches to the same job, and any change to the job gives a new name.
    """
    path = PurePosixPath(spec.code.url or job or "streaming")
    words = re.findall(r"[a-z0-9]+", (path.parent.name if path.name == DEFAULT_ENTRY else path.stem).lower())
    stem = "-".join(words)[:MAX_GENERATED_STEM_CHARS].rstrip("-") or "job"
    packaged_spec, _ = _package_local_files(spec, stem)
    return f"{stem}-{compute_short_hash(repr(packaged_spec))}"


def _package_local_files(spec: JobSpec, job_name: str) -> tuple[JobSpec, list[Manifest]]:
    """Return a copy of `spec` that references no file on the client, and the ConfigMaps that it needs."""
    wheels = [path for path in spec.requirements if is_bundled_wheel(path) and _is_client_path(path)]
    requirements = [PurePosixPath(entry).name if entry in wheels else entry for entry in spec.requirements]
    spec = replace(spec, files=[*spec.files, *wheels], requirements=requirements)
    config_maps: list[Manifest] = []
    if spec.code.inline is not None or (spec.code.url and _is_client_path(spec.code.url)):
        spec = _package_code(spec, job_name, config_maps)
    return _package_side_files(spec, job_name, config_maps), config_maps


def _is_client_path(url: str) -> bool:
    """Return whether `url` is a file on the client, as opposed to a remote or a pod-mounted file."""
    return is_local(url) and not is_below(FILES_DIRECTORY, url)


def _package_code(spec: JobSpec, job_name: str, config_maps: list[Manifest]) -> JobSpec:
    """Inline the code of `spec`, or append a ConfigMap with it and the local side files to `config_maps`."""
    local_files, remote_files = _partition_side_files(spec)
    bundle, files = _build_local_bundle(replace(spec, files=local_files))
    entry_path = next((name for name in files if name.startswith(f"{ENTRY_DIRECTORY}/")), DEFAULT_ENTRY)
    key, source = PurePosixPath(entry_path).name, files.pop(entry_path)
    lint_job_source(source, key)
    is_small = len(source) + sum(map(len, files.values())) <= MAX_UNCOMPRESSED_BYTES
    if not files and (text := _decode_text(source)) is not None and (is_small or spec.code.inline):
        file_name = key if re.fullmatch(FILE_NAME_PATTERN, key) else DEFAULT_ENTRY
        return replace(spec, code=Code(inline=text), file_name=file_name, files=remote_files)
    has_valid_keys = all(re.fullmatch(_CONFIG_MAP_KEY_PATTERN, name) for name in (key, *files))
    if is_small and key not in files and has_valid_keys:
        entries = {key: source} | files
    else:
        key, entries = "job.zip", {"job.zip": bundle}
    config_maps.append(_build_config_map(job_name, "code", entries))
    code = ConfigMapCode(config_maps[-1]["metadata"]["name"], key)
    return replace(spec, code=Code(config_map=code), files=remote_files)


def _package_side_files(spec: JobSpec, job_name: str, config_maps: list[Manifest]) -> JobSpec:
    """Append a ConfigMap to `config_maps` for the local side files that were not packaged with code.

    It is mounted in the coordinator pod, which adds the files to the bundle.
    """
    local_files, remote_files = _partition_side_files(spec)
    if not local_files:
        return spec
    _, files = _build_local_bundle(replace(spec, code=Code(), files=local_files))
    keys = {
        name: name if re.fullmatch(_CONFIG_MAP_KEY_PATTERN, name) else f"file-{compute_short_hash(name)}"
        for name in files
    }
    config_maps.append(
        _build_config_map(job_name, "files", {keys[name]: data for name, data in files.items()})
    )
    entries = [name if key == name else f"{key}#{name}" for name, key in keys.items()]
    template = _add_side_files_volume(spec.coordinator.template, config_maps[-1]["metadata"]["name"])
    return replace(
        spec,
        files=[*remote_files, *(f"{FILES_DIRECTORY}/{entry}" for entry in entries)],
        coordinator=replace(spec.coordinator, template=template),
    )


def _partition_side_files(spec: JobSpec) -> tuple[list[str], list[str]]:
    """Return the entries of `spec.files` that are on the client, and the remaining entries."""
    local_files = [entry for entry in spec.files if _is_client_path(split_side_file(entry)[0])]
    return local_files, [entry for entry in spec.files if entry not in local_files]


def _build_local_bundle(spec: JobSpec) -> tuple[bytes, dict[str, bytes]]:
    """Return the bundle of `spec` as a zip archive, and as file contents by name."""
    bundle = build_bundle(replace(spec, requirements=[]), lambda path: Path(path).read_bytes(), None)
    return bundle, {file.name: file.data for file in read_zip(BundleFile("the job", bundle))}


def _build_config_map(job_name: str, purpose: str, entries: dict[str, bytes]) -> Manifest:
    """Return a ConfigMap of `entries`. Its name includes their hash, so changed code changes the spec."""
    total_bytes = sum(len(key) + len(data) for key, data in entries.items())
    if total_bytes > MAX_CONFIG_MAP_BYTES:
        raise RefusedError(
            f"The job's local files total {format_size(total_bytes)}, which exceeds the ConfigMap limit of "
            f"{format_size(MAX_CONFIG_MAP_BYTES)}. Upload the large files and pass them with "
            "--file s3://BUCKET/NAME, or upload the entire job as a zip and submit its URL."
        )
    text_data = {key: text for key, data in entries.items() if (text := _decode_text(data)) is not None}
    binary_data = {
        key: base64.b64encode(data).decode() for key, data in entries.items() if key not in text_data
    }
    name = f"{job_name[:MAX_NAME_PREFIX_CHARS].rstrip('.')}-{purpose}-{compute_short_hash(repr(entries))}"
    data_fields = {field: data for field, data in (("data", text_data), ("binaryData", binary_data)) if data}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, **data_fields}


def _decode_text(data: bytes) -> str | None:
    """Decode `data` as UTF-8. Return None if it is binary."""
    try:
        return None if b"\0" in data else data.decode()
    except UnicodeDecodeError:
        return None


def _add_side_files_volume(template: Manifest | None, config_map_name: str) -> Manifest:
    mount = {"name": _SIDE_FILES_VOLUME, "mountPath": FILES_DIRECTORY}
    volume = {"name": _SIDE_FILES_VOLUME, "configMap": {"name": config_map_name}}
    return merge_manifests(template, build_container_template({"volumeMounts": [mount]}, volumes=[volume]))
