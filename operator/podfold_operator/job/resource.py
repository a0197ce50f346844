"""Decoding of the MapReduceJob resource: defaulting and validation."""

import msgspec
from msgspec.structs import replace

from podfold.common.errors import RefusedError
from podfold.schema.manifests import Manifest, merge_manifests
from podfold.schema.spec import JobSpec
from podfold.schema.status import JobStatus
from podfold_operator.config import Config
from podfold_operator.job.model import Job
from podfold_operator.job.pods.admission import validate_pod_settings
from podfold_operator.kube.objects import KubernetesObject

# Only the required fields. It replaces an undecodable spec, so that the job can still be marked Failed.
_MINIMAL_SPEC = {"code": {}, "input": {"paths": ["-"]}, "output": {"path": "-"}}


def read_job(manifest: Manifest, config: Config) -> Job:
    """Decode `manifest` with `config.job_defaults` applied. An invalid spec sets `validation_error`."""
    metadata = msgspec.convert(manifest, KubernetesObject).metadata
    status = msgspec.convert(manifest.get("status", {}), JobStatus)
    try:
        spec = msgspec.convert(merge_manifests(config.job_defaults, manifest.get("spec", {})), JobSpec)
    except msgspec.ValidationError as error:
        minimal_spec = msgspec.convert(_MINIMAL_SPEC, JobSpec)
        return Job(metadata, minimal_spec, status, f"The spec is not valid: {error}.")
    try:
        validate_pod_settings(spec, metadata.namespace, config)
    except RefusedError as error:
        return Job(metadata, spec, status, str(error))
    return Job(metadata, spec, status)


def validate_job_defaults(config: Config) -> None:
    """Raise RefusedError if `config.job_defaults` is invalid.

    Invalid defaults would fail every unfinished job. Failing at startup leaves the old replica as the leader.
    """
    try:
        spec = msgspec.convert(merge_manifests(config.job_defaults, _MINIMAL_SPEC), JobSpec)
        validate_pod_settings(spec, "", replace(config, allowed_service_accounts=[]))
    except (msgspec.ValidationError, RefusedError) as error:
        raise RefusedError(f"jobDefaults is not valid: {error}") from None
