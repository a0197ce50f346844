"""The content of a file as a stream of decompressed and, where necessary, transcoded bytes."""

import bz2
import codecs
import gzip
import lzma
import sys
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from functools import cache, partial
from io import RawIOBase
from typing import NamedTuple

from podfold.common.errors import JobError
from podfold.common.limits import KIB, MIB
from podfold.formats.file_names import Codec, get_codec
from podfold.job.validation.steps import find_codec
from podfold.schema.files import FileSplit
from podfold.storage.read_ahead import ByteRange, RangedFile, RangeReader

# Large enough to amortize each call over thousands of records, and small enough for the CPU cache.
CHUNK_BYTES = MIB

# How far a reader typically reads outside its split: for the header, and to the end of its last record.
MARGIN_BYTES = 64 * KIB

# The unused input is copied at the end of each compressed stream, and a file may have thousands of streams.
_COMPRESSED_READ_BYTES = 256 * KIB

# Replaces undecodable input with a byte that is invalid in UTF-8, so that only its own record is bad.
_INVALID_BYTE_ERROR_HANDLER = "podfold.invalid_byte"
codecs.register_error(_INVALID_BYTE_ERROR_HANDLER, lambda error: ("\udcff", getattr(error, "end", 0)))


class Encoding(NamedTuple):
    name: str
    # Whether line terminators, quotes and delimiters are single ASCII bytes that occur in no other character.
    # A file in any other encoding is transcoded to UTF-8 from its start.
    is_splittable: bool

    @property
    def stream_encoding(self) -> str:
        """The encoding of the bytes that a `Stream` returns."""
        return self.name if self.is_splittable else "utf-8"

    @property
    def decode_error_message(self) -> str:
        return (
            f"it is not valid {self.name.upper()}. "
            "Set --encoding (input.encoding) to the file's encoding, such as cp1252 or utf-16."
        )

    def convert_to_utf8(self, data: bytes) -> bytes:
        """Convert `data`, complete records in `stream_encoding`. Raise UnicodeDecodeError if invalid."""
        if data.isascii():
            return data
        text = data.decode(self.stream_encoding)
        return data if self.stream_encoding == "utf-8" else text.encode()

    def transcode_chunks(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for text in codecs.iterdecode(chunks, self.name, _INVALID_BYTE_ERROR_HANDLER):
            yield text.encode(errors="surrogateescape")


@cache
def find_encoding(name: str | None) -> Encoding:
    """Return the encoding `name`, or UTF-8 for None. Raise RefusedError if it is not a text encoding."""
    codec = find_codec(name)
    if codec.name in ("utf-8", "utf-8-sig"):
        return Encoding("utf-8", is_splittable=True)
    return Encoding(codec.name, is_splittable=_is_extended_ascii(codec))


def _is_extended_ascii(codec: codecs.CodecInfo) -> bool:
    try:
        characters = [codec.incrementaldecoder("replace").decode(bytes([byte])) for byte in range(256)]
    except UnicodeError:
        return False
    return all(characters) and "".join(characters[:128]) == bytes(range(128)).decode()


type Decompressor = bz2.BZ2Decompressor | lzma.LZMADecompressor | zstd.ZstdDecompressor

_DECOMPRESSION_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)

_DECOMPRESSORS: dict[Codec, Callable[[], Decompressor]] = {
    "bz2": bz2.BZ2Decompressor,
    "lzma": partial(lzma.LZMADecompressor, lzma.FORMAT_XZ),
    "zstd": zstd.ZstdDecompressor,
}


def _decompress_file(file: RawIOBase, codec: Codec, chunk_bytes: int) -> Iterator[bytes]:
    """Return the content of `file` in non-empty chunks of at most `chunk_bytes`, at any compression ratio."""
    if codec == "gzip":
        return iter(partial(gzip.GzipFile(fileobj=file).read, chunk_bytes), b"")
    return _decompress_streams(partial(file.read, _COMPRESSED_READ_BYTES), _DECOMPRESSORS[codec], chunk_bytes)


def _decompress_streams(
    read: Callable[[], bytes], create_decompressor: Callable[[], Decompressor], chunk_bytes: int
) -> Iterator[bytes]:
    """Decompress concatenated streams with optional zero padding.

    `bz2.open` and `lzma.open` silently treat padding or a corrupt later stream as the end of the file.
    """
    data = read()
    while data:
        decompressor = create_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not (data := data or read()):
                raise EOFError("unexpected end of the compressed stream")
            if chunk := decompressor.decompress(data, chunk_bytes):
                yield chunk
            data = b""
        data = decompressor.unused_data.lstrip(b"\0")
        while not data and (next_data := read()):
            data = next_data.lstrip(b"\0")


class Stream(ABC):
    """The content of a file. The split contains the records that start at a content offset in `start:end`."""

    url: str
    start: int
    end: int

    @abstractmethod
    def read_head(self, size: int) -> bytes:
        """Return the first `size` bytes of the content. Call this before `iterate_chunks`."""

    @abstractmethod
    def iterate_chunks(self, offset: int) -> Iterator[bytes]:
        """Yield the content from `offset` to the end of the file, in non-empty chunks."""

    @abstractmethod
    def take_stored_bytes(self, offset: int) -> int:
        """Return the number of stored bytes consumed to reach `offset` since the previous call."""


class SeekableStream(Stream):
    """A file that needs neither decompression nor transcoding, and so supports random access."""

    def __init__(self, read: RangeReader, file_split: FileSplit) -> None:
        self.url, self.start, self.end = file_split.file.url, file_split.start, file_split.end
        self._read = read
        self._file = file_split.file
        self._head = b""
        self._reported_offset = file_split.start

    def read(self, start: int, end: int) -> bytes:
        return self._read(self._file, start, end)

    def read_head(self, size: int) -> bytes:
        if len(self._head) < min(size, self._file.size):
            self._head = self.read(0, size)
        return self._head[:size]

    def iterate_chunks(self, offset: int) -> Iterator[bytes]:
        if offset < len(self._head) == self._file.size <= CHUNK_BYTES:  # Avoid reading a small file twice.
            yield self._head[offset:]
            return
        while offset < self._file.size:
            margin_end = self.end + MARGIN_BYTES
            end = offset + CHUNK_BYTES
            yield (chunk := self.read(offset, min(end, margin_end) if offset < margin_end else end))
            offset += len(chunk)

    def take_stored_bytes(self, offset: int) -> int:
        previous_offset, self._reported_offset = self._reported_offset, min(offset, self.end)
        return self._reported_offset - previous_offset


class DecodedStream(Stream):
    """A file that can only be read sequentially. The split that starts at offset 0 has all its records."""

    def __init__(self, read: RangeReader, file_split: FileSplit, encoding: Encoding | None = None) -> None:
        self.url, self.start, self.end = file_split.file.url, 0, 0 if file_split.start else sys.maxsize
        self._stored_file = RangedFile(read, file_split.file)
        self._reported_offset = 0
        self._peeked_chunks: deque[bytes] = deque()
        self._unread_chunks = self._decompress_chunks() if file_split.file.size else iter(())
        if encoding is not None:
            self._unread_chunks = self._transcode_chunks(self._unread_chunks, encoding)

    def read_head(self, size: int) -> bytes:
        while sum(map(len, self._peeked_chunks)) < size and (chunk := next(self._unread_chunks, None)):
            self._peeked_chunks.append(chunk)
        return b"".join(self._peeked_chunks)[:size]

    def iterate_chunks(self, offset: int) -> Iterator[bytes]:
        peeked_chunks = self._peeked_chunks
        while chunk := peeked_chunks.popleft() if peeked_chunks else next(self._unread_chunks, None):
            if offset < len(chunk):
                yield chunk[offset:]
            offset = max(0, offset - len(chunk))

    def take_stored_bytes(self, offset: int) -> int:
        previous_offset, self._reported_offset = self._reported_offset, self._stored_file.tell()
        return self._reported_offset - previous_offset

    def _decompress_chunks(self) -> Iterator[bytes]:
        if (codec := get_codec(self.url)) is None:
            yield from iter(partial(self._stored_file.read, CHUNK_BYTES), b"")
            return
        try:
            yield from _decompress_file(self._stored_file, codec, CHUNK_BYTES)
        except _DECOMPRESSION_ERRORS as error:
            raise JobError(
                f"Cannot decompress {self.url}: {error}. The file is corrupt or truncated, or it is not "
                f"the {codec} data that its extension denotes. Replace or rename it."
            ) from None

    def _transcode_chunks(self, chunks: Iterator[bytes], encoding: Encoding) -> Iterator[bytes]:
        try:
            yield from encoding.transcode_chunks(chunks)
        except UnicodeError as error:
            raise JobError(
                f"Cannot read {self.url} as {encoding.name}: {error}. Check --encoding (input.encoding). "
                "For a file without a byte order mark it must include the byte order, as in utf-16-le."
            ) from None


def open_stream(read: RangeReader, file_split: FileSplit, encoding: Encoding) -> Stream:
    """Return a stream over `file_split`, seekable if its compression and `encoding` allow it."""
    if not encoding.is_splittable:
        return DecodedStream(read, file_split, encoding)
    if get_codec(file_split.file.url):
        return DecodedStream(read, file_split)
    return SeekableStream(read, file_split)


def predict_read_ranges(file_split: FileSplit) -> Iterator[ByteRange]:
    """Yield the ranges that a stream over `file_split` reads, in order, unless a record is unusually long."""
    start = max(0, file_split.start - MARGIN_BYTES)
    if start > MARGIN_BYTES:
        yield ByteRange(file_split.file, 0, MARGIN_BYTES)
    yield ByteRange(file_split.file, start if start > MARGIN_BYTES else 0, file_split.end + MARGIN_BYTES)
