"""The interfaces that format implementations provide. `podfold.schema.formats` registers them.

The coordinator imports this module, so it must not load pyarrow or numpy.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from podfold.common.errors import JobError
from podfold.formats.streams import Encoding, Stream, find_encoding, open_stream
from podfold.job.step import Pair
from podfold.schema.files import FileSplit
from podfold.schema.spec import Compression, InputSpec
from podfold.storage.read_ahead import RangeReader
from podfold.storage.registry import StoreRegistry
from podfold.storage.store import PendingWriter

if TYPE_CHECKING:
    import pyarrow as pa

    from podfold.columnar.values import PairBatch


class ReadOptions(NamedTuple):
    """How the mapper accesses the records, so that a reader can skip unnecessary work."""

    use_batches: bool = False  # Whether the caller uses `Records.to_batch` instead of `Records.values`.
    fields: frozenset[str] | None = None  # The projection: a reader may omit all other fields.


DEFAULT_READ_OPTIONS = ReadOptions()


class ReadContext(NamedTuple):
    """The argument of a `RecordReader`."""

    file_split: FileSplit
    read: RangeReader  # Reads a byte range of the file, from the prefetched data if possible.
    spec: InputSpec
    options: ReadOptions

    @property
    def encoding(self) -> Encoding:
        return find_encoding(self.spec.encoding)

    def open_stream(self) -> Stream:
        """Return the decompressed content of the file, transcoded if `encoding` is not splittable."""
        return open_stream(self.read, self.file_split, self.encoding)


class BadRecord(NamedTuple):
    """A record that could not be read. The engine skips it or fails the job, by input.maxBadRecords."""

    url: str
    location: str  # For example "byte 1024" or "row 7".
    reason: str  # The error and its remedy.


class Records(ABC):
    """Consecutive records of one file, few enough to keep in memory as Python objects."""

    url: str
    # The stored bytes of these records. The sum over a file split is approximately its length.
    size: int

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def keys(self) -> Sequence[Any]:
        """Return the key of each record, for `mapper`."""

    @abstractmethod
    def values(self) -> Iterable[Any]:
        """Return the value of each record, for `mapper`. A lazy result keeps only one value in memory."""

    @abstractmethod
    def to_batch(self) -> pa.RecordBatch:
        """Return the records as columns, for `batch_mapper`."""

    @abstractmethod
    def describe_location(self, key: Any) -> str:
        """Return the location of the record with `key` for an error message, such as "byte 1024"."""

    def add_columns(self, columns: Mapping[str, str | None]) -> None:
        """Add constant `columns` to the records that have fields, except where a record has that field."""
        return

    def get_full_value(self, key: Any, value: Any) -> Any:
        """Return the `value` at `key` without the projection, for an error message. This may be slow."""
        return value


# Yields the records of `ReadContext.file_split`. No `Records` of an input file may be empty.
type RecordReader = Callable[[ReadContext], Iterator[Records | BadRecord]]


class WriteResult(NamedTuple):
    # Opaque outside the format, such as the schema that the records need. Empty if the part has no records.
    writer_state: bytes = b""
    # Whether the file lacks records, so that the task must run again with a merged `writer_state`.
    needs_rewrite: bool = False


class WriteOptions(NamedTuple):
    compression: Compression | None = None  # output.compression.
    writer_state: bytes = b""  # For a rewritten part: `PartValidation.merged_state`.
    compress_intermediate: bool = False  # Whether the intermediate format compresses its frames.


class PartWriter(ABC):
    """Writes one part file. Its methods raise JobError for a pair that the format cannot represent."""

    @abstractmethod
    def write_batch(self, pair_batch: PairBatch) -> None:
        """Append the pairs of `pair_batch`, which may be empty."""

    @abstractmethod
    def close(self) -> WriteResult:
        """Flush the buffered data. The caller finishes or aborts the `PendingWriter`."""


type PartWriterFactory = Callable[[PendingWriter, WriteOptions], PartWriter]

# Yields the pairs of a part file, which the `FileSplit` covers entirely.
type PartReader = Callable[[StoreRegistry, FileSplit], Iterator[Pair]]


class PartValidation(NamedTuple):
    merged_state: bytes  # The `writer_state` that fits the records of all parts.
    valid_states: Collection[bytes]  # A part with any other state must be rewritten.


# Takes the distinct, non-empty `writer_state` values of a stage, in task order; there is at least one.
# Raises JobError if they cannot be merged.
type PartValidator = Callable[[Sequence[bytes]], PartValidation]


def create_part_modified_error(url: str) -> JobError:
    """Return the error for a part file at `url` that is not what the job committed."""
    return JobError(f"Part file {url} was changed or deleted after the job committed it. Run the job again.")
