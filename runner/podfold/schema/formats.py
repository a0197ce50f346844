"""The registry of input and output formats.

The spec's enums, the CRD, the command-line choices, extension detection and split planning all derive from
these tables. An implementation is referenced as `module:attribute`, and `podfold.formats.registry` imports
it on first use, so that the operator and the coordinator can use the tables without loading pyarrow.
"""

import msgspec

# The format of a file without a registered extension, and of the input of Streaming commands.
TEXT_FORMAT = "text"

# The format of the data between steps. Users cannot select it.
INTERMEDIATE_FORMAT = "pairs"

# Compressed data has about this many times the records per byte of uncompressed text.
COMPRESSED_COST_FACTOR = 4


class InputFormat(msgspec.Struct, frozen=True, kw_only=True):
    """How the files of one format are detected, split, sampled and read."""

    # A `formats.base.RecordReader`.
    reader: str
    # The `RecordReader` for a `batch_mapper`, if it is not `reader`.
    batch_reader: str | None = None
    # The file extensions that select this format, in lower case and without the dot.
    extensions: tuple[str, ...] = ()
    # Whether input.encoding applies, and Streaming commands can read the files as lines.
    is_text: bool = False
    # Whether the reader can start at any offset of an uncompressed file.
    is_splittable: bool = False
    # The map cost of one stored byte, relative to uncompressed text.
    cost_factor: int = 1
    # Key sampling reads at every n-th sample point, and n times as many bytes.
    sample_stride: int = 1
    # Whether the sampled byte ranges must cover a file without gaps.
    has_contiguous_samples: bool = False
    # Whether the reader reads its split from start to end, so that the split can be prefetched.
    is_sequential: bool = True


class OutputFormat(msgspec.Struct, frozen=True, kw_only=True):
    """How the part files of one format are named, written, validated and read back."""

    # The extension of a part file, without the dot. Empty for none.
    extension: str
    # A `formats.base.PartWriterFactory`.
    writer: str
    # A `formats.base.PartReader`.
    part_reader: str
    # A `formats.base.PartValidator`, if the parts of a stage must agree on their `writer_state`.
    validator: str | None = None
    # Whether a part consists of lines. Such a file is compressed as one stream and gets the codec's
    # extension; other formats compress internally.
    is_text: bool = False


INPUT_FORMATS = {
    TEXT_FORMAT: InputFormat(reader="podfold.formats.text:read_text", is_text=True, is_splittable=True),
    "jsonl": InputFormat(
        reader="podfold.formats.jsonl.reader:read_jsonl",
        batch_reader="podfold.formats.jsonl.batches:read_jsonl_batches",
        extensions=("jsonl", "ndjson"),
        is_text=True,
        is_splittable=True,
    ),
    "csv": InputFormat(
        reader="podfold.formats.csv.reader:read_csv",
        extensions=("csv", "tsv"),
        is_text=True,
        is_splittable=True,
        sample_stride=4,  # Finding a row boundary at an arbitrary offset can require a long backward scan.
    ),
    "parquet": InputFormat(
        reader="podfold.formats.parquet.reader:read_parquet",
        extensions=("parquet",),
        is_splittable=True,
        cost_factor=COMPRESSED_COST_FACTOR,
        has_contiguous_samples=True,  # A row group belongs to the split that contains its midpoint.
        is_sequential=False,  # Only the footer gives the ranges to read.
    ),
    "file": InputFormat(reader="podfold.formats.whole_file:read_whole_file"),
    INTERMEDIATE_FORMAT: InputFormat(
        reader="podfold.formats.intermediate:read_intermediate", cost_factor=COMPRESSED_COST_FACTOR
    ),
}

OUTPUT_FORMATS = {
    TEXT_FORMAT: OutputFormat(
        extension="",
        writer="podfold.formats.line_writer:TextWriter",
        part_reader="podfold.formats.text:read_text_part",
        is_text=True,
    ),
    "jsonl": OutputFormat(
        extension="jsonl",
        writer="podfold.formats.line_writer:JsonLinesWriter",
        part_reader="podfold.formats.jsonl.reader:read_jsonl_part",
        is_text=True,
    ),
    "parquet": OutputFormat(
        extension="parquet",
        writer="podfold.formats.parquet.writer:ParquetWriter",
        part_reader="podfold.formats.parquet.reader:read_parquet_part",
        validator="podfold.formats.parquet.validation:validate_parts",
    ),
    INTERMEDIATE_FORMAT: OutputFormat(
        extension="pairs",
        writer="podfold.formats.intermediate:IntermediateWriter",
        part_reader="podfold.formats.intermediate:read_intermediate_part",
    ),
}


def list_public_names(formats: dict[str, InputFormat] | dict[str, OutputFormat]) -> tuple[str, ...]:
    """Return the names in `formats` that a spec may use."""
    return tuple(name for name in formats if name != INTERMEDIATE_FORMAT)
