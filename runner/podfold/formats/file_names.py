"""File name conventions: the extensions of formats and compression codecs, and the names of part files."""

import re
from typing import Literal

from podfold.schema.formats import INPUT_FORMATS, OUTPUT_FORMATS, TEXT_FORMAT, list_public_names
from podfold.schema.spec import Compression, InputFormatName, OutputFormatName
from podfold.storage.urls import get_basename

type Codec = Literal["gzip", "bz2", "lzma", "zstd"]  # Modules of the standard `compression` package.

_CODECS_BY_EXTENSION: dict[str, Codec] = {"gz": "gzip", "bz2": "bz2", "xz": "lzma", "zst": "zstd"}
_COMPRESSION_SUFFIXES: dict[Compression | None, str] = {None: "", "gzip": ".gz", "zstd": ".zst"}

_INPUT_FORMATS_BY_EXTENSION = {
    extension: name for name, input_format in INPUT_FORMATS.items() for extension in input_format.extensions
}
_OUTPUT_FORMATS_BY_EXTENSION = {
    OUTPUT_FORMATS[name].extension: name for name in list_public_names(OUTPUT_FORMATS)
}


def get_codec(url: str) -> Codec | None:
    """Return the compression codec that the last extension of `url` denotes, if any."""
    return _CODECS_BY_EXTENSION.get(_split_extensions(url)[-1])


def get_extension(url: str) -> str:
    """Return the extension of `url` in lower case, ignoring that of a codec: `csv` for `a.CSV.gz`."""
    extensions = _split_extensions(url)
    return extensions[-2] if extensions[-1] in _CODECS_BY_EXTENSION else extensions[-1]


def infer_format(url: str) -> InputFormatName:
    """Return the input format that is registered for the extension of `url`, or else `text`."""
    return _INPUT_FORMATS_BY_EXTENSION.get(get_extension(url), TEXT_FORMAT)


def infer_output_format(url: str) -> OutputFormatName:
    """Return the output format of the part file at `url`."""
    return _OUTPUT_FORMATS_BY_EXTENSION.get(get_extension(url), TEXT_FORMAT)


def _split_extensions(url: str) -> list[str]:
    # An HTTP URL may end in a query, and a chained fsspec URL in the URL of its archive.
    path = url.partition("?" if url.startswith(("http://", "https://")) else "::")[0]
    return ["", *get_basename(path).lower().split(".")[1:]]


def build_part_name(index: int, format_name: str, compression: Compression | None) -> str:
    """Return the name of the part file that task `index` writes in the output format `format_name`."""
    return f"part-{index:05}{_build_part_suffix(format_name, compression)}"


def _build_part_suffix(format_name: str, compression: Compression | None) -> str:
    output_format = OUTPUT_FORMATS[format_name]
    suffix = f".{output_format.extension}" if output_format.extension else ""
    return suffix + _COMPRESSION_SUFFIXES[compression] if output_format.is_text else suffix


_PART_NAME = re.compile(r"part-[0-9]{5}(.*)")
_PART_SUFFIXES = {
    _build_part_suffix(name, compression)
    for name in list_public_names(OUTPUT_FORMATS)
    for compression in _COMPRESSION_SUFFIXES
}


def is_part_name(name: str) -> bool:
    """Return whether `build_part_name` can produce `name` for the final output of a job."""
    match = _PART_NAME.fullmatch(name)
    return match is not None and match[1] in _PART_SUFFIXES
