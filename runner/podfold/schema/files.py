"""Files, splits, and the layout of an output directory."""

from typing import Literal

import msgspec

from podfold.schema.spec import InputFormatName

SUCCESS_FILE = "_SUCCESS"
LOGS_DIRECTORY = "_logs"
WORK_DIRECTORY = "_podfold"  # The journal and the data between steps, until the job ends.


type PartitionColumns = tuple[tuple[str, str | None], ...]


class FileInfo(msgspec.Struct, frozen=True, array_like=True):
    url: str
    size: int
    version: str  # Changes with the content: an ETag, or a modification time.
    partition_columns: PartitionColumns = ()  # From an input file's `name=value/` directories.


class PendingFile(
    msgspec.Struct, frozen=True, rename={"write_token": "stamp", "may_have_duplicate_uploads": "has_twins"}
):
    """A fully written file that is not visible at `url` until it is committed."""

    url: str
    handle: str  # The upload's ID, or the temporary file's URL.
    size: int
    checksum: str
    parts: tuple[str, ...] = ()  # The ETags of a multipart upload.
    write_token: str = ""  # Distinguishes the committed file from any other file at `url`.
    # Starting the upload needed retries, and each failed request may have created an orphan upload.
    may_have_duplicate_uploads: bool = False


# `pairs` is `formats.INTERMEDIATE_FORMAT`, for the data between steps.
type SplitFormatName = InputFormatName | Literal["pairs"]


class FileSplit(msgspec.Struct, frozen=True, array_like=True):
    """The records of a file that belong to a range of its bytes."""

    file: FileInfo
    format: SplitFormatName
    start: int
    end: int


class InputSplit(msgspec.Struct, frozen=True, array_like=True):
    """The input of one map task: a range of a large file, or several small files."""

    file_splits: tuple[FileSplit, ...]

    @property
    def size(self) -> int:
        return sum(file_split.end - file_split.start for file_split in self.file_splits)
