"""A boto3 client wrapper that retries transient errors and translates the others to `JobError`."""

import base64
import hashlib
import os
import tempfile
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import boto3
import botocore.session
from botocore import exceptions
from botocore.config import Config
from botocore.handlers import add_expect_header

from podfold.common.backoff import Backoff
from podfold.common.concurrency import PARALLEL_REQUESTS
from podfold.common.errors import JobError, RetryableError
from podfold.storage.s3.settings import S3Settings

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

_CLIENT_CONFIG = Config(
    connect_timeout=5,
    read_timeout=30,
    max_pool_connections=2 * PARALLEL_REQUESTS,
    # Many stores reject boto3's checksum trailers. Every store checks the Content-MD5 that is sent instead.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)

# Expired credentials are reloaded immediately, and then with backoff, since their rotation may be late.
_MAX_CREDENTIAL_RELOADS = 3
_CREDENTIAL_RELOAD_BACKOFF = Backoff(initial_seconds=0.5, max_seconds=2, factor=4)

_EXPIRED_CREDENTIALS_CODES = ("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired")
_INVALID_CREDENTIALS_CODES = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId")
_TRANSIENT_CODES = ("RequestTimeout", "BadDigest", "IncompleteBody", "NoSuchUpload")
_CREDENTIALS_REMEDY = "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN."


class S3Connection:
    """Creates a boto3 client on the first request, and a new one when its credentials have expired."""

    def __init__(self, settings: S3Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._client: S3Client | None = None
        self._ca_path = None
        if settings.ca_bundle:
            # botocore reads certificates only from a file, which is deleted with this object.
            self._ca_file = tempfile.NamedTemporaryFile("w", suffix=".pem")  # noqa: SIM115
            self._ca_file.write(settings.ca_bundle)
            self._ca_file.flush()
            self._ca_path = self._ca_file.name

    def send_request[T](self, action: str, url: str, request: Callable[[S3Client], T]) -> T:
        """Return `request(client)`. On failure, raise a JobError that says "Cannot {action} {url}"."""
        reload_count = 0
        client = None
        while True:
            try:
                client = self._get_client(stale_client=client)
                return request(client)
            except exceptions.ClientError as error:
                if (
                    get_error_code(error) not in _EXPIRED_CREDENTIALS_CODES
                    or reload_count == _MAX_CREDENTIAL_RELOADS
                ):
                    error_type, reason = _classify_error_response(error)
                    raise error_type(f"Cannot {action} {url}: {reason}") from None
                if reload_count:
                    time.sleep(_CREDENTIAL_RELOAD_BACKOFF.get_delay(reload_count - 1))
                reload_count += 1
            except exceptions.BotoCoreError as error:
                error_type, reason = _classify_botocore_error(error)
                raise error_type(f"Cannot {action} {url}: {reason}") from None

    def _get_client(self, stale_client: S3Client | None) -> S3Client:
        """Return the shared client, after replacing it if it is `stale_client`."""
        with self._lock:
            if self._client is None or self._client is stale_client:
                self._client = _create_client(self._settings, self._ca_path)
            return self._client


def split_s3_url(url: str) -> tuple[str, str]:
    """Return the bucket and the key of `url`."""
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def get_error_code(error: exceptions.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def get_http_status(error: exceptions.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def compute_content_md5(data: bytes | bytearray) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def _create_client(settings: S3Settings, ca_path: str | None) -> S3Client:
    session = botocore.session.get_session()
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        # Otherwise a pod without credentials would silently assume its node's IAM role.
        session.get_component("credential_provider").remove("iam-role")
    credentials = settings.credentials
    try:
        client = boto3.Session(botocore_session=session).client(
            "s3",
            endpoint_url=settings.endpoint,
            region_name=settings.region,
            verify=ca_path,
            aws_access_key_id=credentials.access_key_id if credentials else None,
            aws_secret_access_key=credentials.secret_access_key if credentials else None,
            aws_session_token=credentials.session_token if credentials else None,
            config=_CLIENT_CONFIG.merge(
                Config(retries={"mode": "standard", "total_max_attempts": settings.attempts})
            ),
        )
    except ValueError as error:
        raise JobError(
            f"{error}. Set AWS_ENDPOINT_URL (spec.storage.endpoint) to a URL such as "
            "https://s3.example.com:9000."
        ) from None
    # Waiting for "100 Continue" would add a round trip to every write.
    client.meta.events.unregister("before-call.s3", add_expect_header)
    client.meta.events.register_first("needs-retry.s3", _stop_retries_if_expired)  # type: ignore[arg-type]
    return client


def _stop_retries_if_expired(response: tuple[Any, dict[str, Any]] | None, **_: Any) -> bool | None:
    """Prevent botocore from retrying with expired credentials from a file. `send_request` reloads them."""
    return (
        False if response and response[1].get("Error", {}).get("Code") in _EXPIRED_CREDENTIALS_CODES else None
    )


def _classify_error_response(error: exceptions.ClientError) -> tuple[type[JobError], str]:
    """Return the exception type and the reason to report for the server's error response `error`."""
    code, status = get_error_code(error), get_http_status(error)
    if code in _EXPIRED_CREDENTIALS_CODES:
        return JobError, f"the credentials have expired ({code}). Renew them, and rerun the job."
    if code in _INVALID_CREDENTIALS_CODES:
        return JobError, f"the store does not accept the credentials ({code}). {_CREDENTIALS_REMEDY}"
    if code == "AccessDenied":
        return (
            JobError,
            f"permission denied ({code}). Check the credentials' IAM policy and the bucket policy.",
        )
    if code == "NoSuchBucket":
        return JobError, "there is no such bucket. Check its name and the endpoint, or create it."
    reason = f"the store returned {code} ({error.response.get('Error', {}).get('Message', status)})."
    is_transient = code in _TRANSIENT_CODES or status in (200, 408, 429) or (status >= 500 and status != 501)
    return RetryableError if is_transient else JobError, reason


def _classify_botocore_error(error: exceptions.BotoCoreError) -> tuple[type[JobError], str]:
    """Return the exception type and the reason to report for the client-side or network `error`."""
    match error:
        case exceptions.NoCredentialsError():
            return JobError, (
                "there are no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (on Kubernetes, "
                "from a Secret), or AWS_EC2_METADATA_DISABLED=false to use the instance's IAM role."
            )
        case exceptions.SSLError() if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return JobError, "the store's certificate is not trusted. Set AWS_CA_BUNDLE (storage.caBundle)."
        case exceptions.HTTPClientError() if "Invalid header value" in str(error):
            # The error's own text would include the credentials.
            return JobError, "the credentials contain a line break."
        case exceptions.ConnectionError():
            return RetryableError, f"{error}. Check the endpoint (AWS_ENDPOINT_URL) and the network."
        case exceptions.HTTPClientError() | exceptions.IncompleteReadError():
            return RetryableError, str(error)
        case exceptions.CredentialRetrievalError():
            return RetryableError, str(error)
        case exceptions.ParamValidationError():
            return JobError, "it is not a valid S3 URL. Expected s3://bucket/key."
        case _:
            return JobError, str(error)
