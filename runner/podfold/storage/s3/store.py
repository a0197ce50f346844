"""The store for Amazon S3 and S3-compatible servers."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ClientError, HTTPClientError, IncompleteReadError, SSLError
from urllib3.exceptions import SSLError as BodySSLError

from podfold.common.concurrency import map_parallel
from podfold.common.errors import RetryableError
from podfold.common.limits import KIB
from podfold.schema.files import FileInfo, PendingFile
from podfold.storage.range_cache import RemoteStore
from podfold.storage.s3.client import (
    S3Connection,
    compute_content_md5,
    get_error_code,
    get_http_status,
    split_s3_url,
)
from podfold.storage.s3.settings import S3Settings
from podfold.storage.s3.upload import WRITE_TOKEN_METADATA_KEY, MultipartUploadWriter, abort_multipart_upload
from podfold.storage.store import (
    PathFilter,
    PendingWriter,
    create_file_modified_error,
    create_upload_lost_error,
)
from podfold.storage.urls import get_relative_path

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client
    from types_boto3_s3.type_defs import HeadObjectOutputTypeDef

# botocore retries a request, but not a failed read of its response body.
_BODY_READ_ERRORS = (HTTPClientError, IncompleteReadError, SSLError, BodySSLError)
_MAX_BODY_READ_ATTEMPTS = 10

# An interrupted read discards at most this many received bytes.
_BODY_CHUNK_BYTES = 1024 * KIB

_MAX_KEYS_PER_DELETE = 1000  # S3's limit.

# Web consoles and Hadoop write objects with these suffixes to represent directories.
_DIRECTORY_MARKERS = ("/", "_$folder$")


class S3Store(RemoteStore):
    def __init__(self, settings: S3Settings) -> None:
        self._connection = S3Connection(settings)

    def stat(self, url: str) -> FileInfo | None:
        head = self._connection.send_request("read", url, partial(_head_object, url))
        return FileInfo(url, head["ContentLength"], head["ETag"]) if head else None

    def walk(self, directory: str) -> Iterator[FileInfo]:
        return self._list_objects(directory, "")

    def list_matching_files(self, directory: str, path_filter: PathFilter) -> Iterator[FileInfo]:
        files = self._list_objects(directory, path_filter.prefix)
        return (file for file in files if path_filter.matches(get_relative_path(directory, file.url)))

    def get(self, url: str) -> bytes | None:
        return self._connection.send_request("read", url, partial(_get_object, url))

    def put(self, url: str, data: bytes) -> None:
        self._connection.send_request("write", url, partial(_put_object, url, data))

    def delete(self, urls: Collection[str]) -> None:
        keys_by_bucket = defaultdict(list)
        for bucket, key in map(split_s3_url, urls):
            keys_by_bucket[bucket].append(key)
        for bucket, keys in keys_by_bucket.items():
            for key_batch in batched(keys, _MAX_KEYS_PER_DELETE, strict=False):
                request = partial(_delete_objects, bucket, key_batch)
                remaining_keys = self._connection.send_request("delete objects in", f"s3://{bucket}", request)
                map_parallel(partial(self._delete_object, bucket), remaining_keys)

    def begin_write(self, url: str, staging_directory: str) -> PendingWriter:
        return MultipartUploadWriter(self._connection, url)

    def can_complete(self, file: PendingFile) -> bool:
        return self._connection.send_request(
            "check the upload of", file.url, partial(_can_complete_upload, file)
        )

    def complete(self, file: PendingFile) -> FileInfo:
        completed_file = self._connection.send_request(
            "complete the upload of", file.url, partial(_complete_upload, file)
        )
        if file.may_have_duplicate_uploads:
            # Before completion, duplicates were indistinguishable from another attempt's upload.
            self._abort_uploads(file.url)
        return completed_file

    def abort(self, file: PendingFile) -> None:
        abort_multipart_upload(self._connection, file.url, file.handle)

    def abort_all(self, urls: Collection[str], staging_directory: str) -> None:
        # One listing per URL, since MinIO lists uploads only by their exact key.
        map_parallel(self._abort_uploads, urls)

    def _fetch_range(self, file: FileInfo, start: int, end: int) -> bytes:
        return self._connection.send_request("read", file.url, partial(_read_range, file, start, end))

    def _list_objects(self, directory: str, prefix: str) -> Iterator[FileInfo]:
        bucket, key = split_s3_url(directory.rstrip("/") + "/")
        query: dict[str, Any] = {"Bucket": bucket, "Prefix": key + prefix}
        while True:
            page = self._connection.send_request(
                "list", directory, lambda client: client.list_objects_v2(**query)
            )
            for entry in page.get("Contents", ()):
                if not entry["Key"].endswith(_DIRECTORY_MARKERS):
                    yield FileInfo(f"s3://{bucket}/{entry['Key']}", entry["Size"], entry["ETag"])
            if not page["IsTruncated"]:
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def _delete_object(self, bucket: str, key: str) -> None:
        def send_delete(client: S3Client) -> None:
            with suppress(client.exceptions.NoSuchKey):
                client.delete_object(Bucket=bucket, Key=key)

        self._connection.send_request("delete", f"s3://{bucket}/{key}", send_delete)

    def _abort_uploads(self, url: str) -> None:
        for upload_id in self._connection.send_request(
            "list the uploads of", url, partial(_list_upload_ids, url)
        ):
            abort_multipart_upload(self._connection, url, upload_id)


def _head_object(url: str, client: S3Client) -> HeadObjectOutputTypeDef | None:
    """Return the metadata of the object at `url`, or None if it does not exist."""
    bucket, key = split_s3_url(url)
    if not key:
        return None
    try:
        return client.head_object(Bucket=bucket, Key=key)
    except ClientError as error:
        if get_http_status(error) == 404:
            return None
        if get_http_status(error) in (400, 403):
            # A HEAD response has no body, so only a GET returns the error code.
            with suppress(client.exceptions.NoSuchKey):
                client.get_object(Bucket=bucket, Key=key)["Body"].close()
                return client.head_object(Bucket=bucket, Key=key)
            return None
        raise


def _read_range(file: FileInfo, start: int, end: int, client: S3Client) -> bytes:
    """Return the bytes `start:end` of `file`. An interrupted download resumes at the last received chunk."""
    bucket, key = split_s3_url(file.url)
    parts = []
    for _ in range(_MAX_BODY_READ_ATTEMPTS):
        try:
            range_header = f"bytes={start}-{end - 1}"
            response = client.get_object(Bucket=bucket, Key=key, Range=range_header, IfMatch=file.version)
        except ClientError as error:
            if get_http_status(error) in (412, 416) or get_error_code(error) == "NoSuchKey":
                raise create_file_modified_error(file) from None
            raise
        with closing(response["Body"]) as body, suppress(*_BODY_READ_ERRORS):
            if response["ContentLength"] != end - start:
                raise create_file_modified_error(file)
            for part in body.iter_chunks(_BODY_CHUNK_BYTES):
                parts.append(part)
                start += len(part)
        if start == end:
            return b"".join(parts)
    raise _create_body_read_error(file.url)


def _get_object(url: str, client: S3Client) -> bytes | None:
    bucket, key = split_s3_url(url)
    for _ in range(_MAX_BODY_READ_ATTEMPTS):
        try:
            response = client.get_object(Bucket=bucket, Key=key)
        except client.exceptions.NoSuchKey:
            return None
        with closing(response["Body"]) as body, suppress(*_BODY_READ_ERRORS):
            return body.read()
    raise _create_body_read_error(url)


def _create_body_read_error(url: str) -> RetryableError:
    return RetryableError(
        f"Cannot read {url}: the response body was interrupted {_MAX_BODY_READ_ATTEMPTS} times."
    )


def _put_object(url: str, data: bytes, client: S3Client) -> None:
    bucket, key = split_s3_url(url)
    client.put_object(Bucket=bucket, Key=key, Body=data, ContentMD5=compute_content_md5(data))


def _delete_objects(bucket: str, keys: Collection[str], client: S3Client) -> Collection[str]:
    """Delete `keys` in one request. Return the keys that remain and must be deleted individually."""
    if len(keys) == 1:
        return keys
    try:
        response = client.delete_objects(
            Bucket=bucket, Delete={"Objects": [{"Key": key} for key in keys], "Quiet": True}
        )
    except ClientError:  # Older stores lack this request, or require a checksum that boto3 no longer sends.
        return keys
    return [failure["Key"] for failure in response.get("Errors", ())]


def _can_complete_upload(file: PendingFile, client: S3Client) -> bool:
    bucket, key = split_s3_url(file.url)
    try:
        client.list_parts(Bucket=bucket, Key=key, UploadId=file.handle, MaxParts=1)
    except client.exceptions.NoSuchUpload:
        return _find_completed_file(file, client) is not None
    return True


def _complete_upload(file: PendingFile, client: S3Client) -> FileInfo:
    bucket, key = split_s3_url(file.url)
    try:
        response = client.complete_multipart_upload(
            Bucket=bucket,
            Key=key,
            UploadId=file.handle,
            MultipartUpload={
                "Parts": [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(file.parts, 1)]
            },
        )
    except client.exceptions.NoSuchUpload:
        # S3 returns this both for an upload that is already completed and for one that was aborted.
        if completed_file := _find_completed_file(file, client):
            return completed_file
        raise create_upload_lost_error(file) from None
    return FileInfo(file.url, file.size, response["ETag"])


def _find_completed_file(file: PendingFile, client: S3Client) -> FileInfo | None:
    """Return the object at `file.url` if it has the size and write token of `file`, else None."""
    head = _head_object(file.url, client)
    if head is None or head["ContentLength"] != file.size:
        return None
    metadata = {name.lower(): value for name, value in head["Metadata"].items()}
    return (
        FileInfo(file.url, file.size, head["ETag"])
        if metadata.get(WRITE_TOKEN_METADATA_KEY) == file.write_token
        else None
    )


def _list_upload_ids(url: str, client: S3Client) -> list[str]:
    bucket, key = split_s3_url(url)
    pages = client.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=key)
    return [
        upload["UploadId"] for page in pages for upload in page.get("Uploads", ()) if upload["Key"] == key
    ]
