"""Writes a pending file on S3, which is a multipart upload that has not been completed."""

import secrets
from collections import deque
from collections.abc import Buffer
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING

from podfold.common.errors import JobError
from podfold.common.limits import MIB
from podfold.schema.files import PendingFile
from podfold.storage.s3.client import S3Connection, compute_content_md5, split_s3_url
from podfold.storage.store import ChecksumAccumulator, PendingWriter

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

# The object metadata key for `PendingFile.write_token`.
WRITE_TOKEN_METADATA_KEY = "podfold-stamp"

# S3 allows 10,000 parts of 5 MiB to 5 GiB. Doubling the size periodically reaches 8 TB within those limits,
# while the parts of a typical file stay small and of equal size, which some stores require.
_FIRST_PART_BYTES = 8 * MIB
_PARTS_PER_DOUBLING = 1000

# The limits on concurrent part uploads while the next part is buffered.
_MAX_PARTS_IN_FLIGHT = 3
_MAX_BYTES_IN_FLIGHT = _MAX_PARTS_IN_FLIGHT * _FIRST_PART_BYTES


def get_part_size(part_number: int) -> int:
    """Return the size in bytes of the part `part_number`, which counts from 1, unless it is the last."""
    return _FIRST_PART_BYTES << (part_number - 1) // _PARTS_PER_DOUBLING


def abort_multipart_upload(connection: S3Connection, url: str, upload_id: str) -> None:
    """Abort the upload `upload_id` of `url`, if it still exists."""
    bucket, key = split_s3_url(url)

    def send_abort(client: S3Client) -> None:
        with suppress(client.exceptions.NoSuchUpload):
            client.abort_multipart_upload(Bucket=bucket, Key=key, UploadId=upload_id)

    connection.send_request("abort the upload of", url, send_abort)


class MultipartUploadWriter(PendingWriter):
    """Buffers writes to `url` into parts, and uploads those on background threads."""

    def __init__(self, connection: S3Connection, url: str) -> None:
        self._connection = connection
        self._url = url
        self._bucket, self._key = split_s3_url(url)
        self._write_token = secrets.token_hex(16)
        self._may_have_duplicate_uploads = False
        self._accumulator = ChecksumAccumulator()
        self._part_buffer = bytearray()
        self._part_futures: deque[Future[str]] = deque()
        self._etags: list[str] = []
        self._pool = ThreadPoolExecutor(_MAX_PARTS_IN_FLIGHT, thread_name_prefix="upload")
        self._upload_id_future = self._pool.submit(self._create_upload)

    def write(self, data: Buffer) -> int:
        remaining_data = memoryview(data).cast("B")
        while len(remaining_data) >= (
            remaining_bytes := get_part_size(self._next_part_number) - len(self._part_buffer)
        ):
            self._part_buffer += remaining_data[:remaining_bytes]
            remaining_data = remaining_data[remaining_bytes:]
            self._submit_part()
        self._part_buffer += remaining_data
        return self._accumulator.update(data)

    def finish(self) -> PendingFile:
        if self._part_buffer or self._next_part_number == 1:  # An empty file is one empty part.
            self._submit_part()
        self._wait_for_parts(max_in_flight=0)
        self._pool.shutdown()
        size, checksum = self._accumulator.size, self._accumulator.checksum
        return PendingFile(
            self._url,
            self._upload_id_future.result(),
            size,
            checksum,
            tuple(self._etags),
            self._write_token,
            self._may_have_duplicate_uploads,
        )

    def abort(self) -> None:
        # A part that arrived after the abort would be retained and billed.
        self._pool.shutdown(cancel_futures=True)
        if not self._upload_id_future.cancelled():
            with suppress(JobError):  # Preserve the task's own error. `abort_all` retries.
                abort_multipart_upload(self._connection, self._url, self._upload_id_future.result())

    @property
    def _next_part_number(self) -> int:
        return len(self._etags) + len(self._part_futures) + 1

    def _submit_part(self) -> None:
        part_number = self._next_part_number
        self._wait_for_parts(max_in_flight=max(0, _MAX_BYTES_IN_FLIGHT // get_part_size(part_number) - 1))
        self._part_futures.append(self._pool.submit(self._upload_part, part_number, self._part_buffer))
        self._part_buffer = bytearray()

    def _wait_for_parts(self, max_in_flight: int) -> None:
        while len(self._part_futures) > max_in_flight:
            self._etags.append(self._part_futures[0].result())
            self._part_futures.popleft()

    def _create_upload(self) -> str:
        def send_create(client: S3Client) -> str:
            response = client.create_multipart_upload(
                Bucket=self._bucket, Key=self._key, Metadata={WRITE_TOKEN_METADATA_KEY: self._write_token}
            )
            self._may_have_duplicate_uploads = response["ResponseMetadata"]["RetryAttempts"] > 0
            return response["UploadId"]

        return self._connection.send_request("write", self._url, send_create)

    def _upload_part(self, part_number: int, part: bytearray) -> str:
        body = bytes(part)
        part.clear()

        def send_part(client: S3Client) -> str:
            return client.upload_part(
                Bucket=self._bucket,
                Key=self._key,
                UploadId=self._upload_id_future.result(),
                PartNumber=part_number,
                Body=body,
                ContentMD5=compute_content_md5(body),
            )["ETag"]

        return self._connection.send_request("write", self._url, send_part)
