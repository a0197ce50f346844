"""The translation of Hadoop Streaming commands and `-D` settings into a step."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from podfold.common.errors import RefusedError
from podfold.common.limits import MAX_PARTITIONS
from podfold.job.aggregates import Identity
from podfold.job.step import Step
from podfold.schema.spec import StreamingCode

# Hadoop still accepts the deprecated names of these settings, and many scripts use them.
_DEPRECATED_NAMES = {
    "mapred.reduce.tasks": "mapreduce.job.reduces",
    "map.output.key.field.separator": "mapreduce.map.output.key.field.separator",
    "mapred.text.key.partitioner.options": "mapreduce.partition.keypartitioner.options",
    "mapred.text.key.comparator.options": "mapreduce.partition.keycomparator.options",
    "mapred.textoutputformat.separator": "mapreduce.output.textoutputformat.separator",
}

_KEY_POSITION_PATTERN = r"([1-9]\d*)(?:\.(\d+))?([nr]*)"
_KEY_OPTION = re.compile(rf"\s*-(?:k\s*{_KEY_POSITION_PATTERN}(?:,{_KEY_POSITION_PATTERN})?|([nr]+))\s*")

# Each key field costs one pass over the lines.
_MAX_KEY_FIELDS = 1000


class LineFormat(NamedTuple):
    """The key of a line is its first `key_field_count` fields, or the entire line if it has fewer."""

    separator: bytes
    key_field_count: int


class KeyFieldRange(NamedTuple):
    """A key option such as `-k2.1,3nr`. Fields and characters count from 1, and 0 means "to the end"."""

    first_field: int = 1
    first_char: int = 1
    last_field: int = 0
    last_char: int = 0
    flags: str = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class StreamingStep(Step):
    """A step that runs the commands of `code`. Its `reducer` only tells the planner whether it shuffles."""

    code: StreamingCode
    map_output_format: LineFormat
    reduce_input_separator: bytes
    reduce_output_format: LineFormat
    output_separator: bytes
    key_separator: bytes
    partition_ranges: tuple[KeyFieldRange, ...]
    sort_ranges: tuple[KeyFieldRange, ...]
    checks_exit_status: bool


def build_streaming_step(code: StreamingCode, partitions: int | None) -> Step:
    """Return the step for `code`. If `partitions` is None, use the setting mapreduce.job.reduces."""
    settings = _Settings({_DEPRECATED_NAMES.get(name, name): value for name, value in code.options.items()})
    if partitions is None:
        partitions = settings.parse_integer(
            "mapreduce.job.reduces", default=1, minimum=0, maximum=MAX_PARTITIONS
        )
    has_shuffle = partitions > 0 and code.reducer != "NONE"
    partition_field_count = settings.parse_integer("num.key.fields.for.partition", default=0, minimum=0)
    return StreamingStep(
        reducer=Identity() if has_shuffle else None,
        partitions=partitions if has_shuffle else None,
        code=code,
        map_output_format=settings.parse_line_format("map"),
        reduce_input_separator=settings.parse_separator("stream.reduce.input.field.separator"),
        reduce_output_format=settings.parse_line_format("reduce"),
        output_separator=settings.parse_separator("mapreduce.output.textoutputformat.separator"),
        key_separator=settings.parse_separator("mapreduce.map.output.key.field.separator"),
        partition_ranges=(
            (KeyFieldRange(last_field=partition_field_count),)
            if partition_field_count
            else settings.parse_key_ranges("mapreduce.partition.keypartitioner.options")
        ),
        sort_ranges=settings.parse_key_ranges("mapreduce.partition.keycomparator.options"),
        checks_exit_status=settings.get("stream.non.zero.exit.is.failure", "true").lower() != "false",
    )


class _Settings(dict[str, str]):
    """The `-D` settings by name. Each parser raises RefusedError for an invalid value."""

    def parse_integer(self, name: str, *, default: int, minimum: int, maximum: int = _MAX_KEY_FIELDS) -> int:
        text = self.get(name, str(default)).strip()
        if not text.isdecimal() or not minimum <= int(text) <= maximum:
            raise RefusedError(f"-D {name}={text}: expected an integer from {minimum} to {maximum}.")
        return int(text)

    def parse_separator(self, name: str) -> bytes:
        if not (text := self.get(name, "\t")):
            raise RefusedError(f"-D {name}= is empty. Set a separator, or omit the setting to use a tab.")
        return text.encode()

    def parse_line_format(self, phase: str) -> LineFormat:
        return LineFormat(
            self.parse_separator(f"stream.{phase}.output.field.separator"),
            self.parse_integer(f"stream.num.{phase}.output.key.fields", default=1, minimum=1),
        )

    def parse_key_ranges(self, name: str) -> tuple[KeyFieldRange, ...]:
        text = self.get(name, "").strip()
        key_ranges, global_flags = [], ""
        for field, char, flags, last_field, last_char, end_flags, standalone_flags in _KEY_OPTION.findall(
            text
        ):
            global_flags += standalone_flags
            if field:
                positions = int(field), max(int(char or 1), 1), int(last_field or 0), int(last_char or 0)
                key_ranges.append(KeyFieldRange(*positions, flags + end_flags))
        if _KEY_OPTION.sub("", text) or any(
            max(key_range.first_field, key_range.last_field) > _MAX_KEY_FIELDS for key_range in key_ranges
        ):
            raise RefusedError(f"-D {name}={text}: expected key fields as in sort(1), such as -k1,1 -k2,2nr.")
        if global_flags and not key_ranges:
            key_ranges.append(KeyFieldRange())
        return tuple(key_range._replace(flags=key_range.flags or global_flags) for key_range in key_ranges)
