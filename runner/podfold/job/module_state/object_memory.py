"""Access to the C structures of built-in objects, where CPython has no suitable interface."""

import ctypes
import sys
import threading
from collections.abc import Iterator
from typing import Any

import xxhash

_HEADER_BYTES = object.__basicsize__
_WORD_BYTES = ctypes.sizeof(ctypes.c_void_p)

# The field indexes below are verified for these builds only. On any other, callers take their slower path.
_IS_LAYOUT_KNOWN = sys.version_info[:2] in ((3, 14), (3, 15)) and not sys.abiflags

# The task's thread and the one that reports its progress. Another could free a table while it is being read.
_MAX_THREAD_COUNT = 2


def _get_field(target: object, index: int) -> ctypes.c_ssize_t:
    return ctypes.c_ssize_t.from_address(id(target) + _HEADER_BYTES + index * _WORD_BYTES)


def read_struct(target: object) -> bytes:
    """Return the fields of `target`, which include the position of a built-in iterator."""
    return ctypes.string_at(id(target) + _HEADER_BYTES, type(target).__basicsize__ - _HEADER_BYTES)


def compute_table_checksum(container: Any) -> int | None:
    """Return a checksum of the pointers in a list, set or dict, or None if there is no safe way to.

    This reads memory sequentially. Iteration is up to ten times slower, since it visits every element.
    """
    if not _IS_LAYOUT_KNOWN or threading.active_count() > _MAX_THREAD_COUNT:
        return None
    if isinstance(container, list):
        address, size_bytes = _get_field(container, 1).value, list.__len__(container) * _WORD_BYTES  # ob_item
    elif isinstance(container, set):
        entry_count = _get_field(container, 2).value + 1  # mask
        address, size_bytes = _get_field(container, 3).value, entry_count * 2 * _WORD_BYTES  # table
    elif isinstance(container, dict) and not _get_field(container, 3).value:  # ma_values
        address = _get_field(container, 2).value  # ma_keys
        size_bytes = dict.__sizeof__(container) - type(container).__basicsize__
    else:
        return None
    return (
        xxhash.xxh3_64_intdigest((ctypes.c_char * size_bytes).from_address(address)) if size_bytes else None
    )


def rewind_counter(counter: Iterator[int], start_text: str) -> bool:
    """Reset an `itertools.count` whose `repr` was `start_text`. Return False unless its step is 1."""
    start, current = (text.removeprefix("count(").removesuffix(")") for text in (start_text, repr(counter)))
    if not (_IS_LAYOUT_KNOWN and start.removeprefix("-").isdigit() and current.removeprefix("-").isdigit()):
        return False
    field = _get_field(counter, 0)  # cnt
    if is_writable := field.value == int(current) and abs(int(start)) < sys.maxsize:
        field.value = int(start)
    return is_writable
