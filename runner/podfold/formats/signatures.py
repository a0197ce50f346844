"""Detection of files that are read as text, but whose signature shows another format or encoding.

Such a file fails the job. Skipping its invalid records as bad records would still misread the others.
"""

import codecs
import re

from podfold.common.errors import JobError
from podfold.formats.file_names import get_extension
from podfold.formats.streams import Encoding

_ENCODING_HINT = "Set --encoding {} (input.encoding)."
_UNSUPPORTED_CODEC_MESSAGE = (
    "is compressed with {}, which podfold cannot decompress. "
    "Decompress it, or recompress it as .gz, .bz2, .xz or .zst."
)
_BINARY_FORMAT_MESSAGE = (
    "is in the binary format {}, not text. Convert it, or parse it in a Python mapper "
    "with --input-format file (input.format)."
)
_MESSAGES_BY_SIGNATURE = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "is UTF-32 text. " + _ENCODING_HINT.format("utf-32"),
    rb"\xff\xfe|\xfe\xff": "is UTF-16 text. " + _ENCODING_HINT.format("utf-16"),
    rb"(?:[\t-~]\0){4}": "looks like UTF-16 text. " + _ENCODING_HINT.format("utf-16-le"),
    rb"(?:\0[\t-~]){4}": "looks like UTF-16 text. " + _ENCODING_HINT.format("utf-16-be"),
    rb"\x1f\x8b\x08": "contains gzip data. Its name must end in .gz.",
    rb"BZh[1-9]1AY&SY": "contains bzip2 data. Its name must end in .bz2.",
    rb"\xfd7zXZ\0": "contains xz data. Its name must end in .xz.",
    rb"\x28\xb5\x2f\xfd": "contains Zstandard data. Its name must end in .zst.",
    rb"PAR1\x15": "is a Parquet file. Set --input-format parquet (input.format).",
    rb"PK\x03\x04": "is a zip archive or a spreadsheet. Extract it, or save it as CSV.",
    rb"(?s:.){257}ustar[\0 ][0 ][0\0]": "is a tar archive. Extract it first.",
    rb"\x78\x9c": _UNSUPPORTED_CODEC_MESSAGE.format("deflate"),
    rb"\x04\x22\x4d\x18": _UNSUPPORTED_CODEC_MESSAGE.format("LZ4"),
    rb"\xff\x06\0\0sNaPpY|\x82SNAPPY\0": _UNSUPPORTED_CODEC_MESSAGE.format("Snappy"),
    rb"\x89LZO\0": _UNSUPPORTED_CODEC_MESSAGE.format("LZO"),
    rb"\x5d\0\0": _UNSUPPORTED_CODEC_MESSAGE.format("LZMA"),
    rb"\x1f\x9d": _UNSUPPORTED_CODEC_MESSAGE.format("LZW"),
    rb"7z\xbc\xaf\x27\x1c": _UNSUPPORTED_CODEC_MESSAGE.format("7-Zip"),
    rb"Obj\x01[\x01-\x08]": _BINARY_FORMAT_MESSAGE.format("Avro"),
    rb"ORC(?s:.){0,8}\0": _BINARY_FORMAT_MESSAGE.format("ORC"),
    rb"SEQ[\x04-\x06]": _BINARY_FORMAT_MESSAGE.format("SequenceFile"),
    rb"ARROW1\0\0": _BINARY_FORMAT_MESSAGE.format("Arrow"),
    rb"SQLite format 3\0": _BINARY_FORMAT_MESSAGE.format("SQLite"),
    rb"\x93NUMPY": _BINARY_FORMAT_MESSAGE.format("NumPy"),
    rb"\x89HDF\r\n": _BINARY_FORMAT_MESSAGE.format("HDF5"),
    rb"\xd0\xcf\x11\xe0": _BINARY_FORMAT_MESSAGE.format("Microsoft Office"),
    rb"%PDF-[12]\.[0-9][\r\n]": _BINARY_FORMAT_MESSAGE.format("PDF"),
    rb"\x89PNG\r\n": _BINARY_FORMAT_MESSAGE.format("PNG"),
    rb"\xff\xd8\xff": _BINARY_FORMAT_MESSAGE.format("JPEG"),
}
# Hadoop's codecs write no signature, and those of Avro and ORC are short.
_MESSAGES_BY_EXTENSION = {
    **{
        name: _UNSUPPORTED_CODEC_MESSAGE.format(name)
        for name in ("deflate", "snappy", "lz4", "lzo", "lzo_deflate")
    },
    "avro": _BINARY_FORMAT_MESSAGE.format("Avro"),
    "orc": _BINARY_FORMAT_MESSAGE.format("ORC"),
}
_SIGNATURE_PATTERN = re.compile(b"|".join(b"(%b)" % signature for signature in _MESSAGES_BY_SIGNATURE))
_SIGNATURE_MESSAGES = list(_MESSAGES_BY_SIGNATURE.values())


def check_is_text(url: str, head: bytes, encoding: Encoding) -> None:
    """Raise JobError if `head` or the extension of `url` shows that the file is not text in `encoding`."""
    if (match := _SIGNATURE_PATTERN.match(head)) and match.lastindex:
        raise JobError(f"{url} {_SIGNATURE_MESSAGES[match.lastindex - 1]}")
    if head and (message := _MESSAGES_BY_EXTENSION.get(get_extension(url))):
        raise JobError(f"{url} {message}")
    if encoding.stream_encoding != "utf-8" and head.startswith(codecs.BOM_UTF8):
        raise JobError(
            f"{url} is marked as UTF-8 by its byte order mark, but --encoding (input.encoding) is "
            f"{encoding.name}. Read it without that option."
        )


def check_line_endings(url: str, head: bytes) -> None:
    """Raise JobError if CR is the only line terminator in `head`.

    A CR within an LF-terminated line is data, as in the log of a progress bar.
    """
    if b"\r" not in head:
        return
    lines = head.rstrip(b"\r\n")
    # An editor may have added one LF at the end.
    if b"\n" not in lines and lines.count(b"\r") > head.endswith(b"\n"):
        raise JobError(
            f"The lines of {url} end in a lone CR, as on classic Mac OS; expected LF or CRLF. "
            r"Convert it with: tr '\r' '\n'"
        )
