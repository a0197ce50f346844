"""The `cat` command."""

import codecs
import sys
from collections.abc import Iterator
from itertools import batched

from podfold.common.formatting import escape_control_characters

# Large enough to amortize the per-call overhead, and small enough that `head` gets output immediately.
_RECORDS_PER_BATCH = 4096


def print_output(directory: str, /) -> int:
    """Print a finished job's output.

    The part files are decompressed and printed in partition order. Parquet is printed as JSON Lines.

    For example:

        podfold cat counts | sort -k2,2nr | head
        podfold cat s3://results/counts > counts.tsv

    Parameters
    ----------
    directory
        The job's output directory.
    """
    if sys.stdout.isatty():
        for text in codecs.iterdecode(_read_output_chunks(directory), "utf-8", "backslashreplace"):
            sys.stdout.write(escape_control_characters(text))
    else:
        sys.stdout.buffer.writelines(_read_output_chunks(directory))
    return 0


def _read_output_chunks(directory: str) -> Iterator[bytes]:
    from podfold.formats.results import find_parts, read_output
    from podfold.formats.streams import DecodedStream
    from podfold.schema.formats import OUTPUT_FORMATS
    from podfold.storage.registry import StoreRegistry
    from podfold.storage.urls import normalize_url

    stores, url = StoreRegistry(), normalize_url(directory)
    parts = find_parts(stores, url)
    if any(not OUTPUT_FORMATS[part.format].is_text for part in parts):
        from podfold.formats.line_writer import encode_json_lines  # Imports pyarrow.

        pairs = read_output(stores, url)
        records = (value if key is None else {"key": key, "value": value} for key, value in pairs)
        yield from map(encode_json_lines, batched(records, _RECORDS_PER_BATCH, strict=False))
    else:
        for part in parts:
            yield from DecodedStream(stores.get_store(url).read, part).iterate_chunks(0)
