"""The `file` format, in which a record is an entire file."""

import io
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from podfold.common.limits import MAX_RECORD_BYTES, MIB
from podfold.formats.base import BadRecord, ReadContext, Records
from podfold.formats.file_names import get_codec
from podfold.formats.streams import DecodedStream
from podfold.schema.files import FileSplit
from podfold.storage.read_ahead import RangeReader

_LOCATION = "the entire file"


class FileRecord(Records):
    def __init__(self, url: str, size: int, content: bytes) -> None:
        self.url = url
        self.size = size
        self._content = content

    def __len__(self) -> int:
        return 1

    def keys(self) -> list[str]:
        return [self.url]

    def values(self) -> list[bytes]:
        return [self._content]

    def to_batch(self) -> pa.RecordBatch:
        return pa.record_batch({"path": self.keys(), "content": self.values()})

    def describe_location(self, key: Any) -> str:
        return _LOCATION


def read_whole_file(context: ReadContext) -> Iterator[Records | BadRecord]:
    file = context.file_split.file
    content = read_file_content(context.read, context.file_split)
    if content is None:
        reason = (
            f"its content exceeds the record size limit of {MAX_RECORD_BYTES // MIB} MiB. "
            "Split the file, or choose another --input-format (input.format)."
        )
        yield BadRecord(file.url, _LOCATION, reason)
    else:
        yield FileRecord(file.url, file.size, content)


def read_file_content(read: RangeReader, file_split: FileSplit) -> bytes | None:
    """Return the decompressed content of `file_split.file`, or None if it exceeds MAX_RECORD_BYTES."""
    file = file_split.file
    if not get_codec(file.url):
        return read(file, 0, file.size) if file.size <= MAX_RECORD_BYTES else None
    content = io.BytesIO()
    for chunk in DecodedStream(read, file_split).iterate_chunks(0):
        content.write(chunk)
        if content.tell() > MAX_RECORD_BYTES:
            return None
    return content.getvalue()
