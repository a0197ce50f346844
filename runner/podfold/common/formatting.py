"""Formatting of text, sizes, durations and counts for the terminal and the report."""

import re
import sys

# C0 and C1 control characters except tab and line feed, and the bidirectional formatting characters.
_CONTROL_CODES = [
    *range(9),
    *range(11, 32),
    *range(0x7F, 0xA0),
    *range(0x202A, 0x202F),
    *range(0x2066, 0x206A),
]
_ESCAPES = {code: chr(code).encode("unicode_escape").decode() for code in _CONTROL_CODES}


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, so that a key, name or log cannot inject terminal commands."""
    return text.translate(_ESCAPES).encode(errors="backslashreplace").decode()


def print_message(text: str) -> None:
    """Print `text` to standard error. Standard output is reserved for results."""
    print(escape_control_characters(text), file=sys.stderr, flush=True)


def format_size(size: float) -> str:
    """Format `size`, in bytes, with a binary unit, as in `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def format_seconds(seconds: float) -> str:
    """Format a duration, as in `2.5 s`, `3m 04s` or `1h 02m`."""
    minutes, remaining_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {remaining_seconds:02}s" if minutes else f"{seconds:.1f} s"


def format_number(number: float) -> str:
    return f"{number:,}" if isinstance(number, int) else f"{number:,.10g}"


def format_count(number: float, noun: str) -> str:
    """Format `number` and `noun`, which is pluralized unless `number` is 1."""
    return f"{format_number(number)} {noun}{'' if number == 1 else 's'}"


def summarize_error(message: str) -> str:
    """Return a one-line summary of `message`.

    This is the last exception line of a traceback. Otherwise it is the first line, joined with the second if
    it ends in a colon.
    """
    exception_lines = re.findall(r"^ {2,}.*\n(\S.*)", message, re.MULTILINE)
    if exception_lines:
        return str(exception_lines[-1])
    first_line, *other_lines = message.strip().split("\n")
    return f"{first_line} {other_lines[0]}" if other_lines and first_line.endswith(":") else first_line
