"""Resolves the S3 endpoint, region, CA bundle and credentials from a spec and the environment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from podfold.schema.spec import Storage


@dataclass(frozen=True)
class Credentials:
    access_key_id: str
    secret_access_key: str | None = field(repr=False)
    session_token: str | None = field(repr=False)


@dataclass(frozen=True)
class S3Settings:
    """S3 client settings. boto3 resolves those that are None, from profiles or workload identity."""

    endpoint: str | None = None
    region: str | None = None
    ca_bundle: str | None = None
    credentials: Credentials | None = None
    attempts: int = 10  # Per request. boto3's default of 3 is too few under throttling.


def resolve_s3_settings(
    layers: Sequence[tuple[str, Storage | None]], environ: Mapping[str, str]
) -> S3Settings:
    """Take each setting from the first of `layers` that defines it, and otherwise from `environ`.

    A layer is a prefix of variable names in `environ`, and a `storage` section of the spec.
    """
    endpoint = region = ca_bundle = credentials = None
    for prefix, storage in layers:
        if storage is not None:
            endpoint = endpoint or storage.endpoint or _get_variable(environ, prefix, "ENDPOINT_URL")
            region = region or _get_region(environ, prefix)
            ca_bundle = ca_bundle or storage.ca_bundle
            credentials = credentials or _get_credentials(environ, prefix)
    return S3Settings(
        endpoint, region or _get_region(environ, ""), ca_bundle, credentials or _get_credentials(environ, "")
    )


def _get_region(environ: Mapping[str, str], prefix: str) -> str | None:
    # Every AWS SDK except boto3 reads AWS_REGION.
    return _get_variable(environ, prefix, "REGION") or _get_variable(environ, prefix, "DEFAULT_REGION")


def _get_credentials(environ: Mapping[str, str], prefix: str) -> Credentials | None:
    key_id, secret, token = (
        _get_variable(environ, prefix, name)
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")
    )
    return Credentials(key_id, secret, token) if key_id else None


def _get_variable(environ: Mapping[str, str], prefix: str, name: str) -> str | None:
    # A Secret that was created with `echo` ends in a newline.
    return "".join(environ.get(f"{prefix}AWS_{name}", "").split()) or None
