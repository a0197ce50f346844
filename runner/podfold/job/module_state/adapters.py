"""Reads and writes the state of one object, for each type that a snapshot supports."""

import array
import collections
import functools
import gc
import inspect
import io
import itertools
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence, MutableSet, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter, methodcaller
from typing import Any

import xxhash

from podfold.job.importer import JobImporter
from podfold.job.module_state import random_state
from podfold.job.module_state.object_memory import read_struct, rewind_counter

# Keys to remove, and then items to set.
type MappingPatch = tuple[list[Any], dict[Any, Any]]

CACHE_TYPE = type(functools.cache(len))


@dataclass(frozen=True, eq=False)
class ReferenceAdapter:
    """For state that consists of references to other objects, which are compared by identity."""

    read: Callable[[Any], Any]  # Returns a dict if `is_mapping`, and otherwise a collection.
    write: Callable[[Any, Any], object] | None = None  # Takes a MappingPatch or a list. None if immutable.
    is_mapping: bool = False
    has_attributes: bool = False  # The keys are attribute names, so their order is irrelevant.

    def read_all(self, targets: Sequence[Any]) -> list[Any]:
        return list(targets if self.read is _get_self else map(self.read, targets))


@dataclass(frozen=True, eq=False)
class ValueAdapter:
    """For state that is stored outside Python objects, which is compared by a fingerprint."""

    get_fingerprint: Callable[[Any], object]
    read: Callable[[Any], Any] | None = None
    # None, like a result of False, means that the state cannot be written.
    write: Callable[[Any, Any], object] | None = None
    get_copy_bytes: Callable[[Any], int] = lambda _: 0


type Adapter = ReferenceAdapter | ValueAdapter


def _get_self(target: Any) -> Any:
    return target


def _patch_mapping(
    remove: Callable[..., object], assign: Callable[..., object], target: Any, patch: MappingPatch
) -> None:
    removed_keys, items = patch
    for key in removed_keys:
        with suppress(KeyError, AttributeError):
            remove(target, key)
    for key, value in items.items():
        assign(target, key, value)


def _create_mapping_adapter(cls: Any, read: Callable[[Any], Any]) -> ReferenceAdapter:
    return ReferenceAdapter(read, functools.partial(_patch_mapping, cls.__delitem__, cls.__setitem__), True)


def _create_attribute_adapter(cls: Any, read: Callable[[Any], Any]) -> ReferenceAdapter:
    write = functools.partial(_patch_mapping, cls.__delattr__, cls.__setattr__)
    return ReferenceAdapter(read, write, is_mapping=True, has_attributes=True)


def _create_collection_adapter(cls: Any, extend: Callable[[Any, Any], object]) -> ReferenceAdapter:
    return ReferenceAdapter(_get_self, lambda target, items: (cls.clear(target), extend(target, items)))


def _create_link_adapter(*names: str) -> ReferenceAdapter:
    """Return an adapter for an immutable object that refers to others by the attributes `names`."""
    return ReferenceAdapter(lambda target: [getattr(target, name, None) for name in names])


@functools.lru_cache
def _find_slots(cls: type) -> list[tuple[str, types.MemberDescriptorType]]:
    attributes = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [(name, value) for name, value in attributes if isinstance(value, types.MemberDescriptorType)]


def _read_slots(target: Any) -> dict[str, Any]:
    values = {}
    for name, member in _find_slots(target.__class__):
        try:
            values[name] = member.__get__(target)
        except AttributeError:
            continue
    return values


def _read_cell(cell: types.CellType) -> dict[str, Any]:
    try:
        return {"cell_contents": cell.cell_contents}
    except ValueError:
        return {}


def _write_buffer(target: Any, contents: Any) -> None:
    target[:] = contents


def _write_array(target: Any, contents: Any) -> bool:
    if is_writable := target.shape == contents.shape and target.flags.writeable:
        target[...] = contents
    return bool(is_writable)


def _write_object_array(target: Any, items: list[Any]) -> None:
    for index, item in enumerate(items):
        target.flat[index] = item


def _compute_array_checksum(target: Any) -> int:
    """Iterate in memory order and in chunks, so that a strided `target` is never copied entirely."""
    checksum = xxhash.xxh3_64()
    flags = ["external_loop", "buffered", "zerosize_ok", "refs_ok"]
    for chunk in sys.modules["numpy"].nditer(target, flags, buffersize=65536):
        checksum.update(repr(chunk.tolist()).encode() if chunk.dtype.hasobject else chunk.tobytes())
    return checksum.intdigest()


def _get_iterator_fingerprint(iterator: Any) -> object:
    if isinstance(iterator, types.GeneratorType):
        frame = iterator.gi_frame
        return frame and (frame.f_lasti, list(map(id, gc.get_referents(iterator))))
    return read_struct(iterator)


def _read_file_position(file: Any) -> int | None:
    """Return None if `file` is closed or not seekable, or if `next(file)` has disabled `tell`."""
    with suppress(OSError, ValueError):
        return int(file.tell())
    return None


def _get_file_fingerprint(file: Any) -> object:
    if file.closed or not file.readable():
        return file.closed
    position = _read_file_position(file)
    if position is None and isinstance(file, io.TextIOWrapper):
        return read_struct(file), _read_file_position(file.buffer)
    return (position,)


def _seek_file(file: Any, position: int | None) -> bool:
    if is_seekable := position is not None and not file.closed and file.seekable():
        file.seek(position)
    return is_seekable


def _read_memory_file(file: Any) -> tuple[Any, int] | None:
    return None if file.closed else (file.getvalue(), file.tell())


def _write_memory_file(file: Any, state: tuple[Any, int] | None) -> bool:
    if state is None or file.closed:
        return False
    file.seek(0)
    file.truncate()
    file.write(state[0])
    file.seek(state[1])
    return True


def _get_database_path(connection: Any) -> str | None:
    """Return None for an in-memory database, whose rows are module state, unlike those in a file."""
    with suppress(sys.modules["sqlite3"].Error):
        cursor = connection.cursor()
        cursor.row_factory = None
        return cursor.execute("PRAGMA database_list").fetchall()[0][2] or None
    return None


def _is_database_file_open(connection: Any, path: str | None) -> bool:
    with suppress(sys.modules["sqlite3"].ProgrammingError):
        return path is not None and connection.total_changes is not None
    return False


class _FrameFingerprint:
    """A shallow copy of a pandas object, which copy-on-write keeps unchanged at no cost in memory."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame.copy(deep=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _FrameFingerprint) and bool(self._frame.equals(other._frame))


class _ChecksumWriter:
    def __init__(self) -> None:
        self.checksum = xxhash.xxh3_64()

    def write(self, data: Any) -> None:
        self.checksum.update(pickle.PickleBuffer(data).raw())


def _compute_pickle_checksum(target: object) -> int | None:
    """Return None if `target` cannot be pickled, as is usual for clients and locks."""
    writer = _ChecksumWriter()
    with suppress(Exception):
        pickle.dump(target, writer, pickle.HIGHEST_PROTOCOL)
        return writer.checksum.intdigest()
    return None


DICT = _create_mapping_adapter(dict, _get_self)
ORDERED_DICT = _create_mapping_adapter(
    collections.OrderedDict, lambda target: dict(collections.OrderedDict.items(target))
)
NAMESPACE = ReferenceAdapter(
    vars,
    lambda target, patch: _patch_mapping(dict.__delitem__, dict.__setitem__, vars(target), patch),
    is_mapping=True,
    has_attributes=True,
)
CLASS = _create_attribute_adapter(type, lambda cls: dict(vars(cls)))
SLOTS = _create_attribute_adapter(object, _read_slots)
CELL = _create_attribute_adapter(object, _read_cell)
DEFAULTS = _create_attribute_adapter(
    object, lambda function: {name: getattr(function, name) for name in ("__defaults__", "__kwdefaults__")}
)
LIST = _create_collection_adapter(list, list.extend)
SET = _create_collection_adapter(set, set.update)
DEQUE = _create_collection_adapter(collections.deque, collections.deque.extend)
OBJECT_ARRAY = ReferenceAdapter(lambda target: target.ravel().tolist(), _write_object_array)
TUPLE = ReferenceAdapter(_get_self)
FROZEN_SET = ReferenceAdapter(_get_self)
REFERENTS = ReferenceAdapter(gc.get_referents)
CLOSURE = _create_link_adapter("__closure__")
DEFINING_MODULE = ReferenceAdapter(lambda function: [sys.modules.get(function.__module__)])
INSTANCE_TYPE = ReferenceAdapter(lambda target: [type(target)])
BASES = ReferenceAdapter(lambda cls: [*cls.__bases__, type(cls)])
WRAPPER = _create_link_adapter("__wrapped__")
METHOD = _create_link_adapter("__self__", "__func__")
PARTIAL = _create_link_adapter("func", "args", "keywords")
PROPERTY = _create_link_adapter("fget", "fset")
DEFAULT_FACTORY = _create_link_adapter("default_factory")
NUMPY_GENERATOR = _create_link_adapter("bit_generator")

BUFFER = ValueAdapter(xxhash.xxh3_64_intdigest, lambda target: target[:], _write_buffer, sys.getsizeof)
CONTIGUOUS_ARRAY = ValueAdapter(
    xxhash.xxh3_64_intdigest, methodcaller("copy"), _write_array, attrgetter("nbytes")
)
STRIDED_ARRAY = ValueAdapter(
    _compute_array_checksum, methodcaller("copy"), _write_array, attrgetter("nbytes")
)
FRAME = ValueAdapter(
    _FrameFingerprint,
    methodcaller("copy", deep=False),
    lambda target, frame: target.__setstate__(frame.copy(deep=False).__getstate__()),
)
RANDOM_GENERATOR = ValueAdapter(
    lambda generator: pickle.dumps(random_state.get_state(generator)),
    random_state.get_seeded_state,
    random_state.set_state,
)
FILE = ValueAdapter(_get_file_fingerprint, _read_file_position, _seek_file)
MEMORY_FILE = ValueAdapter(_read_memory_file, _read_memory_file, _write_memory_file)
COUNTER = ValueAdapter(repr, repr, rewind_counter)
ITERATOR = ValueAdapter(_get_iterator_fingerprint)
HASH = ValueAdapter(methodcaller("digest"))
DATABASE = ValueAdapter(attrgetter("total_changes"), _get_database_path, _is_database_file_open)
PICKLED = ValueAdapter(_compute_pickle_checksum)

# Another process refers to an adapter by its name.
ADAPTERS: dict[str, Adapter] = {
    name: value
    for name, value in globals().copy().items()
    if isinstance(value, ReferenceAdapter | ValueAdapter)
}

# The first entry that matches applies. A type given by name is looked up only if its module is imported.
_ADAPTERS_BY_BASE: list[tuple[tuple[type | str, ...], tuple[Adapter, ...]]] = [
    ((collections.OrderedDict,), (ORDERED_DICT,)),
    ((collections.defaultdict,), (DICT, DEFAULT_FACTORY)),
    ((dict,), (DICT,)),
    ((list,), (LIST,)),
    ((set,), (SET,)),
    ((collections.deque,), (DEQUE,)),
    ((tuple,), (TUPLE,)),
    ((frozenset,), (FROZEN_SET,)),
    ((types.MappingProxyType, "builtins.frozendict"), (REFERENTS,)),
    ((types.CellType,), (CELL,)),
    ((types.MethodType, types.BuiltinMethodType, types.MethodWrapperType), (METHOD,)),
    ((staticmethod, classmethod), (WRAPPER,)),
    ((property,), (PROPERTY,)),
    ((functools.partial,), (PARTIAL,)),
    ((bytearray, array.array), (BUFFER,)),
    ((io.StringIO, io.BytesIO), (MEMORY_FILE,)),
    ((io.IOBase,), (FILE,)),
    ((itertools.count,), (COUNTER,)),
    (("numpy.random.Generator",), (NUMPY_GENERATOR,)),
    (("pandas.DataFrame", "pandas.Series"), (FRAME,)),
    (("_hashlib.HASH", "_blake2.blake2b", "_blake2.blake2s"), (HASH,)),
    (("sqlite3.Connection",), (DATABASE,)),
]

# Library types whose attributes are the job's data. Other library objects, such as clients, are opaque.
_DATA_CONTAINER_TYPES = (
    *(MutableMapping, MutableSequence, MutableSet, Iterator, types.SimpleNamespace, threading.local),
    *("argparse.Namespace", "queue.Queue", "_weakrefset.WeakSet"),
)
# Their attributes mirror state outside the process's heap, which a snapshot cannot restore.
_EXTERNAL_STATE_TYPES = (type(os.environ), io.IOBase, "shelve.Shelf", "dbm.dumb._Database")


def _is_subclass(cls: type, bases: tuple[type | str, ...]) -> bool:
    for base in bases:
        if isinstance(base, str):
            module_name, _, name = base.rpartition(".")
            base = getattr(sys.modules.get(module_name), name, ())  # type: ignore[arg-type]
        if issubclass(cls, base):  # type: ignore[arg-type]
            return True
    return False


def _is_builtin_iterator(cls: type) -> bool:
    """Return whether `cls` is a native iterator, except a database cursor, which each query resets."""
    is_native = isinstance(inspect.getattr_static(cls, "__next__", None), types.WrapperDescriptorType)
    return is_native and cls not in weakref.ProxyTypes and not hasattr(cls, "execute")


def may_be_mutable(cls: type) -> bool:
    """Return False for opaque types that are numerous or large, and known to be immutable."""
    immutable_bases = (
        "numpy.generic",
        "numpy.memmap",
        "pyarrow.Array",
        "pyarrow.ChunkedArray",
        "pyarrow.Table",
    )
    import_bases = ("importlib.machinery.ModuleSpec", "importlib.machinery.SourceFileLoader", JobImporter)
    return not _is_subclass(cls, (*immutable_bases, *import_bases))


def is_array_type(cls: type) -> bool:
    return _is_subclass(cls, ("numpy.ndarray",)) and not _is_subclass(cls, ("numpy.memmap",))


def select_array_adapters(target: Any) -> tuple[Adapter, ...]:
    if not target.flags.writeable:
        return ()
    if target.dtype.kind == "O":
        return (OBJECT_ARRAY,)
    return (
        CONTIGUOUS_ARRAY if target.flags.c_contiguous and target.dtype.kind in "biufcSU" else STRIDED_ARRAY,
    )


def select_instance_adapters(cls: type, *, is_job_class: bool) -> tuple[Adapter, ...]:
    """Return the adapters for instances of `cls`. The result is empty if they are opaque."""
    adapters = next((adapters for bases, adapters in _ADAPTERS_BY_BASE if _is_subclass(cls, bases)), ())
    if random_state.is_generator_type(cls):
        adapters = (RANDOM_GENERATOR,)
    elif not adapters and _is_builtin_iterator(cls):
        adapters = (ITERATOR, REFERENTS)
    if is_job_class or (
        _is_subclass(cls, _DATA_CONTAINER_TYPES) and not _is_subclass(cls, _EXTERNAL_STATE_TYPES)
    ):
        # The `__dict__` of a Counter or an OrderedDict is empty, and reading it would allocate it.
        has_dict = cls.__dictoffset__ and cls not in (collections.Counter, collections.OrderedDict)
        if has_dict or issubclass(cls, threading.local):
            adapters += (NAMESPACE,)
        if _find_slots(cls):
            adapters += (SLOTS,)
    return adapters
