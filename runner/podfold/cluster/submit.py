"""Creating a packaged job and its ConfigMaps on the cluster."""

import time
from collections.abc import Sequence
from http import HTTPStatus

from msgspec.structs import replace

from podfold.client.environment import SourceReference, resolve_env
from podfold.client.options import make_paths_absolute
from podfold.cluster.client import CONFIG_MAP_PLURAL, INSTALL_OPERATOR_HINT, PLURALS_BY_KIND, KubernetesClient
from podfold.cluster.jobs import ClusterJob, delete_job
from podfold.cluster.packaging import Submission
from podfold.cluster.watch import detach_on_interrupt, watch_job
from podfold.common.errors import KubernetesApiError, RefusedError
from podfold.common.formatting import print_message
from podfold.schema.manifests import Manifest
from podfold.schema.pod_contract import JOB_UID_LABEL
from podfold.schema.pod_template import build_storage_env_from
from podfold.schema.spec import API_VERSION, JOB_KIND, JOB_PLURAL, JobSpec

# An operator sets a new job's status within a second, or after a standby acquires the 30 s leader lease.
# Users may lack permission to list its pods, so this timeout is the only way to detect a missing operator.
OPERATOR_TIMEOUT_SECONDS = 40

_CONFIG_MAP_DATA_FIELDS = ("data", "binaryData")

_KUBECTL_CREATE_ARGUMENTS = {
    "Secret": "secret generic {name} --from-env-file FILE",
    "ConfigMap": "configmap {name} --from-file FILE",
    "ServiceAccount": "serviceaccount {name}",
}


def submit_or_attach(client: KubernetesClient, submission: Submission) -> ClusterJob:
    """Create the job of `submission`, or return the existing job with the same name and spec."""
    manifest = client.find_object(JOB_PLURAL, submission.name)
    if manifest is None:
        _check_references_exist(client, submission)
        return _wait_for_operator(client, _create_job(client, submission, delete_on_failure=True))
    job = ClusterJob(manifest)
    if _normalize_spec(job.spec) != _normalize_spec(submission.spec):
        raise RefusedError(
            f"Job {job.name} already exists with a different spec. Change --name (metadata.name), "
            f"or delete that job with {client.options.format_command('delete', job.name)}."
        )
    if job.is_finished:
        print_message(
            f"Job {job.name} has already finished; its result follows. "
            f"To run it again: {client.options.format_command('rerun', job.name)}"
        )
    else:
        _apply_config_maps(client, submission.config_maps, job)
        print_message(f"Attached to {job.name} in namespace {client.namespace}.")
    return job


def resubmit_job(client: KubernetesClient, job: ClusterJob, *, overwrite: bool) -> ClusterJob:
    """Replace the finished `job` with a new job of the same name, and recreate the ConfigMaps that it owns.

    `overwrite` sets spec.output.overwrite on the new job.
    """
    if not job.is_finished:
        raise RefusedError(
            f"Job {job.name} has not finished. "
            f"Wait for it with {client.options.format_command('wait', job.name)}."
        )
    # Without overwrite, the rerun of a successful job would be refused because of that job's own output.
    overwrite = overwrite or job.spec.output.overwrite or job.phase == "Succeeded"
    spec = replace(job.spec, suspend=False, output=replace(job.spec.output, overwrite=overwrite))
    submission = Submission(
        _strip_server_metadata(job.metadata), spec, _copy_owned_config_maps(client, job), job.manifest["spec"]
    )
    _check_references_exist(client, submission)
    _dry_run_submission(client, submission)
    delete_job(client, job)
    # The new job is the only remaining copy of the spec, so it must not be deleted on any failure.
    return _create_job(client, submission, delete_on_failure=False)


def _normalize_spec(spec: JobSpec) -> JobSpec:
    """Return `spec` in a form whose equality ignores `suspend` and the spelling of paths."""
    return replace(make_paths_absolute(spec), suspend=False)


def _create_job(client: KubernetesClient, submission: Submission, *, delete_on_failure: bool) -> ClusterJob:
    """Create the job and then its ConfigMaps. If a ConfigMap fails, `delete_on_failure` deletes the job."""
    job = ClusterJob(
        client.request("POST", JOB_PLURAL, body=submission.job_manifest, fieldValidation="Strict")
    )
    try:
        _apply_config_maps(client, submission.config_maps, job)
    except RefusedError, KubernetesApiError, KeyboardInterrupt:
        if delete_on_failure:
            delete_job(client, job)
        raise
    print_message(f"Submitted {job.name} to namespace {client.namespace}.")
    return job


def _wait_for_operator(client: KubernetesClient, job: ClusterJob) -> ClusterJob:
    """Return `job` once it has a phase. After OPERATOR_TIMEOUT_SECONDS, delete it and raise RefusedError."""
    deadline = time.monotonic() + OPERATOR_TIMEOUT_SECONDS
    with detach_on_interrupt(client, job):
        for updated_job in watch_job(client, job):
            if updated_job.status.phase:
                return updated_job
            if time.monotonic() > deadline:
                break
    delete_job(client, job)
    raise RefusedError(
        f"No operator reconciled job {job.name} within {OPERATOR_TIMEOUT_SECONDS} s, so it was deleted. "
        f"Check that the podfold operator is running and watches namespace {client.namespace}: "
        f"`kubectl get pods -A -l app.kubernetes.io/name=podfold`. {INSTALL_OPERATOR_HINT}"
    )


def _dry_run_submission(client: KubernetesClient, submission: Submission) -> None:
    """Send every write of `submission` as a dry run.

    Deleting the previous job also deletes the ConfigMaps with its code, so no write may fail after that.
    """
    _dry_run_create(client, JOB_PLURAL, submission.job_manifest)
    for config_map in submission.config_maps:
        _dry_run_create(client, CONFIG_MAP_PLURAL, config_map)
        patch = {"metadata": {"ownerReferences": None}}
        client.request("PATCH", CONFIG_MAP_PLURAL, config_map["metadata"]["name"], body=patch, dryRun="All")


def _dry_run_create(client: KubernetesClient, plural: str, manifest: Manifest) -> None:
    try:
        client.request("POST", plural, body=manifest, dryRun="All")
    except KubernetesApiError as error:
        # The API server detects a name conflict last, so a conflict means that all other checks passed.
        if error.status_code != HTTPStatus.CONFLICT:
            raise


def _apply_config_maps(client: KubernetesClient, config_maps: Sequence[Manifest], job: ClusterJob) -> None:
    """Create `config_maps` with `job` as their owner.

    An existing ConfigMap is adopted only if its owner is a job of the same name, such as a deleted job whose
    dependents await garbage collection. Any other existing ConfigMap must have identical data.
    """
    for config_map in config_maps:
        name = config_map["metadata"]["name"]
        existing = client.find_object(CONFIG_MAP_PLURAL, name)
        owners = existing["metadata"].get("ownerReferences", ()) if existing else ()
        if existing is None or any(
            (owner["kind"], owner["name"]) == (JOB_KIND, job.name) for owner in owners
        ):
            body = _add_owner_reference(config_map, job)
            client.request("APPLY", CONFIG_MAP_PLURAL, name, body=body, fieldManager="podfold", force=True)
        elif any(existing.get(field, {}) != config_map.get(field, {}) for field in _CONFIG_MAP_DATA_FIELDS):
            raise RefusedError(
                f"ConfigMap {name} already exists in namespace {client.namespace} with different data. "
                "Rename it in the manifest, or replace the existing one with `kubectl apply`."
            )


def _copy_owned_config_maps(client: KubernetesClient, job: ClusterJob) -> list[Manifest]:
    """Return manifests from which the ConfigMaps of `job` can be recreated."""
    return [
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            **item,
            "metadata": _strip_server_metadata(item["metadata"]),
        }
        for item in client.list_objects(CONFIG_MAP_PLURAL, labelSelector=f"{JOB_UID_LABEL}={job.uid}")
    ]


def _strip_server_metadata(metadata: Manifest) -> Manifest:
    return {
        key: metadata[key] for key in ("name", "labels", "annotations", "ownerReferences") if key in metadata
    }


def _add_owner_reference(config_map: Manifest, job: ClusterJob) -> Manifest:
    metadata = _strip_server_metadata(config_map["metadata"])
    metadata["labels"] = metadata.get("labels", {}) | {JOB_UID_LABEL: job.uid}
    metadata["ownerReferences"] = [
        {"apiVersion": API_VERSION, "kind": JOB_KIND, "name": job.name, "uid": job.uid}
    ]
    return config_map | {"metadata": metadata}


def _check_references_exist(client: KubernetesClient, submission: Submission) -> None:
    """Raise RefusedError if an object that the pods require is neither in `submission` nor on the cluster."""
    packaged = {("ConfigMap", config_map["metadata"]["name"]) for config_map in submission.config_maps}
    for kind, name in sorted(_collect_required_objects(submission.spec) - packaged):
        if _is_missing(client, PLURALS_BY_KIND[kind], name):
            arguments = _KUBECTL_CREATE_ARGUMENTS[kind].format(name=name)
            raise RefusedError(
                f"Namespace {client.namespace} has no {kind} named {name}. "
                f"Create it with `kubectl create {arguments} -n {client.namespace}`."
            )


def _collect_required_objects(spec: JobSpec) -> set[tuple[str, str]]:
    """Return the kind and name of every object without which the pods of `spec` cannot start."""
    references: list[SourceReference] = []
    resolve_env(spec.env, [*spec.env_from, *build_storage_env_from(spec)], references.append)
    required: set[tuple[str, str]] = {
        (kind, name) for kind, name, is_optional in references if not is_optional
    }
    if spec.code.config_map:
        required.add(("ConfigMap", spec.code.config_map.name))
    if spec.service_account_name:
        required.add(("ServiceAccount", spec.service_account_name))
    return required


def _is_missing(client: KubernetesClient, plural: str, name: str) -> bool:
    try:
        return client.find_object(plural, name) is None
    except KubernetesApiError as error:
        # A pod can use an object that the submitting user has no permission to read.
        if error.status_code != HTTPStatus.FORBIDDEN:
            raise
        return False
