"""Opening the output directory of a cluster job.

The job's endpoint and output URL are untrusted, because the job's author chose them. The user's credentials
are therefore sent only to the user's S3 endpoint, and the job's endpoint receives only the job's credentials.
"""

import base64
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from podfold.client.environment import SourceLookup, SourceReference, resolve_env
from podfold.client.history_reader import HistoryReader
from podfold.cluster.client import PLURALS_BY_KIND, KubernetesClient
from podfold.cluster.jobs import ClusterJob
from podfold.common.errors import JobError, RefusedError
from podfold.schema.pod_template import INPUT_PREFIX, OUTPUT_PREFIX, SHARED_PREFIX, build_storage_env_from
from podfold.schema.spec import JobSpec, Storage
from podfold.storage.s3.settings import S3Settings, resolve_s3_settings
from podfold.storage.s3.store import S3Store
from podfold.storage.urls import normalize_url

# Fail fast: the command is interactive, and an in-cluster endpoint is often unreachable from the client.
MAX_REQUEST_ATTEMPTS = 2


def open_job_history(client: KubernetesClient, job: ClusterJob) -> HistoryReader:
    """Open the history of `job` with the user's S3 settings or, if that fails, with the job's."""
    url = normalize_url(job.output_path)
    if not url.startswith("s3://"):
        raise RefusedError(
            f"Job {job.name} writes to {url}, but only S3 URLs from a job's spec are opened automatically. "
            "If you trust that URL, pass it to `podfold logs` or `podfold report`."
        )
    settings_providers: dict[str, Callable[[], S3Settings]] = {
        "your AWS settings": lambda: resolve_s3_settings([], os.environ),
        "the job's Secret": lambda: resolve_job_s3_settings(job.spec, partial(_read_source, client)),
    }
    error_messages = []
    for description, get_settings in settings_providers.items():
        try:
            reader = HistoryReader.open(url, S3Store(replace(get_settings(), attempts=MAX_REQUEST_ATTEMPTS)))
        except JobError as error:
            error_messages.append(f"With {description}: {error}")
            continue
        if reader.history.run == job.uid:
            return reader
        error_messages.append(f"With {description}: {url} contains the history of a different run.")
    raise RefusedError("\n  ".join([f"Cannot read the history of job {job.name}.", *error_messages]))


def resolve_job_s3_settings(spec: JobSpec, lookup: SourceLookup) -> S3Settings:
    """Return the S3 settings that the pods of `spec` use for the output.

    `lookup` is called only for the Secrets and ConfigMaps that can affect these settings.
    """
    aws_env = [entry for entry in spec.env if entry.get("name", "").startswith("AWS_")]
    storage_env_from = [entry for entry in build_storage_env_from(spec) if entry["prefix"] != INPUT_PREFIX]
    resolved = resolve_env(aws_env, [*spec.env_from, *storage_env_from], lookup)
    variables = {name: str(value) for name, value in resolved.variables.items()}
    layers = [(OUTPUT_PREFIX, spec.output.storage), (SHARED_PREFIX, spec.storage), ("", Storage())]
    settings = resolve_s3_settings(layers, variables)
    # Without both keys, boto3 would fall back to the user's credentials.
    if not (settings.credentials and settings.credentials.secret_access_key):
        raise RefusedError("the spec references no Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    return settings


def _read_source(client: KubernetesClient, reference: SourceReference) -> Mapping[str, str]:
    manifest = client.find_object(PLURALS_BY_KIND[reference.kind], reference.name) or {}
    data: dict[str, str] = manifest.get("data", {})
    if reference.kind != "Secret":
        return data
    return {key: base64.b64decode(text).decode(errors="replace") for key, text in data.items()}
