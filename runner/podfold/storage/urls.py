"""String operations on URLs. The URL of a local file is its absolute path."""

import os
import re
from os import PathLike
from urllib.parse import unquote

_SCHEME = re.compile(r"([A-Za-z][\w+.:-]*)://")
_S3_SCHEMES = ("s3", "s3a", "s3n")


def normalize_url(path: str | PathLike[str]) -> str:
    """Return the canonical URL of `path`: absolute, with `s3` for `s3a`, and without a trailing slash."""
    path = os.fspath(path)
    match = _SCHEME.match(path)
    if match is None:
        return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 - pathlib keeps "..".
    scheme, location = match[1].lower(), path[match.end() :]
    if scheme == "file":
        return normalize_url(unquote(location))
    return f"{'s3' if scheme in _S3_SCHEMES else scheme}://{location.rstrip('/')}"


def is_local(url: str) -> bool:
    match = _SCHEME.match(url)
    return match is None or match[1].lower() == "file"


def join_url(directory: str, *names: str) -> str:
    return "/".join((directory.removesuffix("/"), *names))


def get_basename(url: str) -> str:
    return url.rpartition("/")[2]


def get_parent_url(url: str) -> str:
    return url.rpartition("/")[0] or "/"


def resolve_url(url: str) -> str:
    """Return `url` with its symbolic links resolved."""
    return os.path.realpath(url) if is_local(url) else url


def is_below(directory: str, url: str) -> bool:
    """Return whether `url` is `directory` or a descendant of it, without resolving symbolic links."""
    return url == directory or url.startswith(join_url(directory, ""))


def contains_url(directory: str, url: str) -> bool:
    """Return whether `url` is `directory` or a descendant of it, lexically or through symbolic links."""
    directory, url = normalize_url(directory), normalize_url(url)
    return is_below(directory, url) or is_below(resolve_url(directory), resolve_url(url))


def get_relative_path(directory: str, url: str) -> str:
    """Return the path of `url` relative to its ancestor `directory`."""
    first_link, separator, other_links = directory.partition("::")  # As in zip://logs::/archive.zip.
    return url.removesuffix(separator + other_links).removeprefix(join_url(first_link, ""))
