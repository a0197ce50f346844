"""The delimiter and the quoting of a CSV file, and the validation of their options."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from podfold.common.errors import RefusedError
from podfold.formats.file_names import infer_format
from podfold.schema.files import FileInfo
from podfold.schema.spec import CsvQuoting, JobSpec


def parse_delimiter(delimiter: str | None) -> str | None:
    """Return the character that the option value `delimiter` denotes. Raise RefusedError if invalid."""
    if delimiter in ("tab", r"\t"):
        return "\t"
    if delimiter is None or (len(delimiter) == 1 and delimiter.isascii() and delimiter not in '"\r\n\0'):
        return delimiter
    raise RefusedError(
        f"--delimiter (input.delimiter) is {delimiter!r}, which cannot separate CSV fields. "
        "Expected one ASCII character, or the word tab."
    )


# An escaped backslash, or a backslash that escapes nothing. Both decode to one backslash.
_LITERAL_BACKSLASH = re.compile(rb'\\(?:\\|(?!"))')


class Dialect(NamedTuple):
    delimiter: str
    quoting: CsvQuoting | None = None  # None is rfc4180, plus a check for unquoted tab-separated files.

    def mask_literal_quotes(self, data: bytes) -> bytes:
        """Return `data` with the same length, in which every remaining quote follows RFC 4180.

        `data` must not start at an escaped byte.
        """
        filler = b"x" if self.delimiter == "_" else b"_"
        if self.quoting == "none":
            return data.replace(b'"', filler)
        if self.quoting == "backslash":
            return data.replace(b"\\\\", filler * 2).replace(b'\\"', filler * 2)
        return data

    def escape_literal_backslashes(self, data: bytes) -> bytes:
        """Prepare `data` for Arrow and the csv module, which drop a backslash before any character."""
        return _LITERAL_BACKSLASH.sub(rb"\\\\", data) if self.quoting == "backslash" else data

    @property
    def escape_character(self) -> str | None:
        return "\\" if self.quoting == "backslash" else None

    def parse_rows(self, data: bytes, encoding: str = "utf-8") -> Iterator[list[str]]:
        """Return the fields of each non-empty row in `data`."""
        reader = csv.reader(
            io.StringIO(self.escape_literal_backslashes(data).decode(encoding), newline=""),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_NONE if self.quoting == "none" else csv.QUOTE_MINIMAL,
            escapechar=self.escape_character,
        )
        return filter(None, reader)


def validate_csv_options(spec: JobSpec, input_files: Sequence[FileInfo]) -> None:
    """Raise RefusedError if the CSV options of `spec` are invalid, or apply to none of `input_files`."""
    options = spec.input
    for name, count in Counter(options.columns or ()).items():
        if not name or count > 1:
            description = f"the name {name!r} {count} times" if name else "an empty name"
            raise RefusedError(
                f"--columns (input.columns) has {description}. Give each column a unique name, as in a,b,c."
            )
    if options.quoting == "backslash" and parse_delimiter(options.delimiter) == "\\":
        raise RefusedError("--quoting backslash (input.quoting) needs a --delimiter other than a backslash.")
    values_by_flag = {
        "--columns (input.columns)": options.columns,
        "--skip-rows (input.skipRows)": options.skip_rows,
        "--quoting (input.quoting)": options.quoting,
    }
    flag = next((flag for flag, value in values_by_flag.items() if value), None)
    if flag and spec.code.streaming:
        raise RefusedError(
            f"{flag} applies to CSV records, but Streaming commands read raw lines. Remove it."
        )
    if (
        flag
        and input_files
        and all((options.format or infer_format(file.url)) != "csv" for file in input_files)
    ):
        raise RefusedError(
            f"{flag} applies only to CSV, but no input is read as CSV (the first is {input_files[0].url}). "
            "Set --input-format csv (input.format), or remove it."
        )
