"""Redaction of the secrets in a job's variables and parameters from its logs and error messages."""

import codecs
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import quote, quote_plus

from podfold.common.limits import KIB
from podfold.common.secret_names import MIN_SECRET_CHARS, MIN_SHORT_SECRET_CHARS, find_secrets

# Truncation leaves a secret's prefix or suffix. Beside an ellipsis, even a short one is redacted.
MIN_FRAGMENT_CHARS = 12
_ANCHOR_CHARS = MIN_SHORT_SECRET_CHARS
_ELLIPSES = ("...", "…", " …", "… ")

# A longer line is split. Its last characters stay buffered, since a secret there may be incomplete.
MAX_LINE_CHARS = 64 * KIB
_RETAINED_CHARS = 8 * KIB

_LINE_BREAK = re.compile(r"[\r\n]|\\n")

_job_params: dict[str, str] = {}


class _Span(NamedTuple):
    start: int
    end: int
    name: str


def register_secrets(params: Mapping[str, str]) -> None:
    """Redact the secrets in `params` too, in this process and its forks."""
    if params != _job_params:
        _job_params.clear()
        _job_params.update(params)
        _get_secret_names.cache_clear()


def redact_secrets(text: str) -> str:
    """Replace each secret in `text` with `<NAME>`."""
    segments: list[str] = []
    offset = 0
    for span in _find_spans(text):
        segments += text[offset : span.start], f"<{span.name}>"
        offset = span.end
    return "".join([*segments, text[offset:]])


def sanitize_message(message: str) -> str:
    """Redact the secrets in `message`, and escape lone surrogates, which cannot be encoded as UTF-8."""
    return redact_secrets(message).encode(errors="backslashreplace").decode()


class RedactingLineBuffer:
    """Decodes a stream and redacts it by lines, so that a secret that spans two writes is still found."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._incomplete_line = ""

    def write(self, data: bytes) -> str:
        """Return the redacted lines that `data` completes, each with its newline."""
        lines, newline, line = (self._incomplete_line + self._decoder.decode(data)).rpartition("\n")
        text = redact_secrets(lines) + newline
        if len(line) > MAX_LINE_CHARS:
            offset = len(line) - _RETAINED_CHARS
            offset = next((span.end for span in _find_spans(line) if span.start < offset < span.end), offset)
            text, line = f"{text}{redact_secrets(line[:offset])}\n", line[offset:]
        self._incomplete_line = line
        return text

    def flush(self) -> str:
        line, self._incomplete_line = self._incomplete_line + self._decoder.decode(b"", final=True), ""
        return f"{redact_secrets(line)}\n" if line else ""


def _find_spans(text: str) -> list[_Span]:
    """Return the ranges of `text` to redact, sorted and disjoint."""
    spans = [
        _Span(start, end, name)
        for secret, name in _get_secret_names().items()
        for start, end in _find_occurrences(text, secret)
    ]
    merged: list[_Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if merged and span.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(span.end, merged[-1].end))
        else:
            merged.append(span)
    return merged


def _find_occurrences(text: str, secret: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end offset of each occurrence of `secret`, or of its prefix or suffix."""
    if len(secret) < MIN_SECRET_CHARS:
        # A short secret may be part of an ordinary word. After an escape such as `\n`, a word begins too.
        pattern = rf"(?:(?<![^\W_])|(?<=\\[nrt])|(?<=%[0-9A-F]{{2}})){re.escape(secret)}(?![^\W_])"
        yield from (match.span() for match in (re.finditer(pattern, text) if secret in text else ()))
        return
    min_length = min(len(secret), MIN_FRAGMENT_CHARS)
    start = text.find(secret[:_ANCHOR_CHARS])
    while start >= 0:
        end = start + _count_common_prefix(secret, text[start : start + len(secret)])
        if end - start >= min_length or text.startswith(_ELLIPSES, end):
            yield start, end
        start = text.find(secret[:_ANCHOR_CHARS], start + 1)
    end = text.find(secret[-_ANCHOR_CHARS:]) + _ANCHOR_CHARS
    while end >= _ANCHOR_CHARS:
        start = end - _count_common_prefix(secret[::-1], text[max(0, end - len(secret)) : end][::-1])
        if end - start >= min_length or text.endswith(_ELLIPSES, 0, start):
            yield start, end
        end = text.find(secret[-_ANCHOR_CHARS:], end - _ANCHOR_CHARS + 1) + _ANCHOR_CHARS


def _count_common_prefix(secret: str, text: str) -> int:
    if secret == text:
        return len(secret)
    return next((index for index, (a, b) in enumerate(zip(secret, text, strict=False)) if a != b), len(text))


@functools.cache
def _get_secret_names() -> dict[str, str]:
    """Map each spelling of each secret to the name of its variable or parameter."""
    return {
        spelling: name
        for name, value in (*os.environ.items(), *_job_params.items())
        for secret in find_secrets(name, value)
        for spelling in _list_spellings(secret)
        if len(spelling) >= MIN_SHORT_SECRET_CHARS
    }


def _list_spellings(secret: str) -> set[str]:
    """Return `secret` and its escaped variants, and each of its lines, since logs are redacted by line."""
    spellings = {secret, secret.strip()}
    data = secret.encode(errors="surrogateescape")
    spellings |= {quote(data), quote(data, safe=""), quote_plus(data), secret.replace("'", "'\"'\"'")}
    escaped = _list_escaped_variants(secret)
    # An exception often quotes text that is escaped already, such as a request's JSON body.
    spellings |= escaped.union(*map(_list_escaped_variants, escaped))
    return spellings | {line.strip() for line in _LINE_BREAK.split(secret)}


def _list_escaped_variants(text: str) -> set[str]:
    """Return `text` as it appears between the quotes of a repr or a JSON string."""
    # repr escapes `'` only if the string also contains `"`, which the text around a secret may supply.
    double_quoted = f'{text}"'
    return {
        repr(text)[1:-1],
        repr(double_quoted)[1:-2],
        ascii(text)[1:-1],
        repr(text.encode(errors="surrogateescape"))[2:-1],
        repr(double_quoted.encode(errors="surrogateescape"))[2:-2],
        json.dumps(text)[1:-1],
        json.dumps(text, ensure_ascii=False)[1:-1],
    }
