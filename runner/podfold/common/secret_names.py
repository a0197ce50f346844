"""Decides which variables and parameters contain secrets, from their names and values."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

# Redacting a shorter value can corrupt unrelated text, so it needs an unambiguous name.
MIN_SECRET_CHARS = 8
MIN_SHORT_SECRET_CHARS = 4

# These patterns match a name as lower-case words joined by `_`.
_PASSWORD_NAME = re.compile(
    r"(pass_?(word|wd|phrase|code)|secret)s?(_|$)|(^|_)(pwd|pw)(_|$)|(^|_)pass$|[gb]pass$"
)
_CREDENTIAL_NAME = re.compile(
    r"(token|credentials?|connection_?string)(_|$)|(^|_)(o?auth|authorization|bearer|creds|jwt)(_|$)|_pat$"
    r"|(api|access|private|secret|auth|signing|encryption|license|master|account|ssh)_?keys?(_|$)"
    r"|(api|access|auth)_?tokens(_|$)|(session|auth)_?cookie$"
)
# Such as `token_file` and `max_token`: the value describes a secret, or is unrelated to one.
_DESCRIPTIVE_NAME = re.compile(
    r"_(file|path|dir|url|uri|endpoint|host|port|sock|name|user|username|type|mode|method|provider|count|length"
    r"|size|limit|ttl|timeout|seconds|column|field|pattern|regex|enabled)$"
    r"|^(max|min|num|use|stop|eos|bos|pad|unk|sep|mask)_|^(first|second)_pass$"
)
_DATA_KEY_NAME = re.compile(
    r"(^|_)(sort|order|group|join|partition|shard|primary|foreign|lookup|cache|object|input|output|row|public)"
    r"(_by)?_key$"
)
_NAME_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_RANDOM_VALUE = re.compile(r"(?=.*[0-9])(?=.*[A-Za-z])\S{16,}")
_NON_SECRET_VALUE = re.compile(r"true|false|none|null|[/.~][\w./-]*/[\w.-]+\.[a-z]{2,4}", re.IGNORECASE)

_URL_SECRET = re.compile(r"://(?:[^/:\s]*:([^/\s]+)|([^/:\s]{16,}))@")
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])([\w-]++)(?:=|["']\s*:\s*)(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^\s;&?"'{]+))"""
)
_AUTHORIZATION = re.compile(r"\b(?:Bearer|Basic|Token) (\S*[0-9=]\S*)")


def find_secrets(name: str, value: str) -> Iterator[str]:
    """Yield `value` if `name` is that of a secret, and each secret inside a URL, DSN, header or JSON text."""
    if _is_secret(name, value):
        yield value
    for password, token in _URL_SECRET.findall(value):
        if len(secret := password or token) >= MIN_SHORT_SECRET_CHARS:
            yield from (secret, unquote(secret))
    for field_name, *alternatives in _ASSIGNMENT.findall(value):
        if _is_secret(field_name, field_value := "".join(alternatives)):
            yield from (field_value, unquote(field_value))
    yield from (token for token in _AUTHORIZATION.findall(value) if len(token) >= MIN_SECRET_CHARS)


def _is_secret(name: str, value: str) -> bool:
    words = "_".join(_NAME_WORD.findall(name)).lower()
    is_shell_directory = name == "PWD" and value.startswith("/")
    if is_shell_directory or _DESCRIPTIVE_NAME.search(words) or _NON_SECRET_VALUE.fullmatch(value):
        return False
    if _PASSWORD_NAME.search(words):
        return len(value) >= MIN_SHORT_SECRET_CHARS
    if _CREDENTIAL_NAME.search(words):
        is_ambiguous = words in ("token", "auth") and value.isalpha()
        return len(value) >= (MIN_SECRET_CHARS if is_ambiguous else MIN_SHORT_SECRET_CHARS)
    if words.rpartition("_")[2] != "key" or _DATA_KEY_NAME.search(words):
        return False
    # In a job's parameters, `key` more often names a field than a credential.
    return len(value) >= MIN_SECRET_CHARS and (name.endswith("_KEY") or bool(_RANDOM_VALUE.fullmatch(value)))
