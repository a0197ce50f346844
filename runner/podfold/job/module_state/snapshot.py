"""A shallow copy of each mutable object that is reachable from a job's modules.

Objects of one type are stored in batches, as flat lists of references. Comparing an unchanged batch runs no
Python code per object, and the copy costs one pointer per reference.
"""

import builtins
import datetime
import decimal
import functools
import gc
import inspect
import re
import sys
import threading
import types
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, batched, chain, compress, count, filterfalse, repeat
from operator import is_, is_not, not_
from pathlib import PosixPath
from typing import Any, NamedTuple

from podfold.common.limits import MIB
from podfold.job.module_state import adapters
from podfold.job.module_state.adapters import Adapter, MappingPatch, ReferenceAdapter, ValueAdapter
from podfold.job.module_state.lazy_imports import is_lazy_import
from podfold.job.module_state.object_memory import compute_table_checksum

_ATOMIC_TYPES = frozenset(
    {
        *(type(None), bool, int, float, complex, str, bytes, range, decimal.Decimal, re.Pattern, PosixPath),
        *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, types.CodeType),
    }
)

_BATCH_OBJECTS = 1024

# A longer container is a batch of its own, so that a change to another object does not copy it again.
_MAX_BATCHED_LENGTH = 1024

# Arrays beyond these limits have only a checksum, so a change to one cannot be reverted.
_MAX_ARRAY_COPY_BYTES = 32 * MIB
_MAX_TOTAL_COPY_BYTES = 64 * MIB

_MISSING: Any = object()


@dataclass(frozen=True)
class Change:
    """An object whose state differs from the snapshot's."""

    target: Any
    adapter: Adapter
    saved: Any  # Keys and values for a mapping, a list for a collection, or the result of `adapter.read`.

    @property
    def is_saved(self) -> bool:
        return self.saved is not _MISSING

    def revert(self) -> bool:
        """Write the saved state to `target`. Return False if that is impossible."""
        if self.adapter.write is None or not self.is_saved:
            return False
        patch = self.saved
        if isinstance(self.adapter, ReferenceAdapter) and self.adapter.is_mapping:
            patch = self._diff_mapping(self._read_mapping(), self.saved)
        return self.adapter.write(self.target, patch) is not False

    def create_patch(self) -> Any:
        """Return the argument for `adapter.write` that converts the saved state to the current one."""
        if isinstance(self.adapter, ValueAdapter):
            return self.adapter.read and self.adapter.read(self.target)
        if self.adapter.is_mapping:
            return self._diff_mapping(self.saved, self._read_mapping())
        return list(self.adapter.read(self.target))

    def _read_mapping(self) -> tuple[list[Any], list[Any]]:
        assert isinstance(self.adapter, ReferenceAdapter)
        mapping = self.adapter.read(self.target)
        return list(dict.keys(mapping)), list(dict.values(mapping))

    def _diff_mapping(self, old: Sequence[list[Any]], new: Sequence[list[Any]]) -> MappingPatch:
        (old_keys, old_values), (new_keys, new_values) = old, new
        if isinstance(self.adapter, ReferenceAdapter) and self.adapter.has_attributes:
            return _diff_attributes(self.target, dict(zip(*old, strict=True)), dict(zip(*new, strict=True)))
        # Keys after the common prefix are removed and inserted again, which reproduces their order.
        shorter_length = min(len(old_keys), len(new_keys))
        prefix_length = next(compress(count(), map(is_not, old_keys, new_keys, strict=False)), shorter_length)
        is_updated = chain(map(is_not, old_values[:prefix_length], new_values, strict=False), repeat(True))
        return old_keys[prefix_length:], dict(compress(zip(new_keys, new_values, strict=True), is_updated))


def _diff_attributes(target: Any, old: dict[str, Any], new: dict[str, Any]) -> MappingPatch:
    """Return the patch from the `old` attributes of `target` to the `new` ones.

    Attributes that the interpreter or the import system adds on first use do not count as changes.
    """
    removed = [name for name in old if name not in new and not _is_implicit(target, name, old[name])]
    updated = {
        name: value
        for name, value in new.items()
        if value is not old.get(name, _MISSING)
        and (name in old or not _is_implicit(target, name, value))
        and not (is_lazy_import(old.get(name)) and _is_resolved_to(old[name], value))
    }
    # A `cached_property` is retained like any functools cache, unless it may depend on a changed attribute.
    if not updated and all(
        isinstance(getattr(type(target), name, None), functools.cached_property) for name in removed
    ):
        return [], {}
    return removed, updated


def _is_implicit(target: Any, name: str, value: object) -> bool:
    if isinstance(target, types.ModuleType) and value is sys.modules.get(
        f"{target.__name__}.{name}", _MISSING
    ):
        return True
    return name in ("__warningregistry__", "__slotnames__", "__annotations__", "__annotations_cache__")


def _is_resolved_to(proxy: Any, value: object) -> bool:
    try:
        return proxy.resolve() is value
    except ImportError:
        return False


class Reference(NamedTuple):
    """`adapter.read(owner)[key]` was `target` at the time of the snapshot."""

    owner: Any
    adapter: ReferenceAdapter
    key: Any
    target: Any
    has_stable_key: bool  # False for set members and dict keys, whose index differs between processes.


class _ReferenceBatch:
    def __init__(self, adapter: ReferenceAdapter, owners: Sequence[Any]) -> None:
        self.adapter = adapter
        self.owners = owners
        containers = adapter.read_all(owners)
        self._lengths = list(map(len, containers))
        self.columns = list(map(list, self._iterate_columns(containers)))

    def recapture(self, owner_ids: Collection[int]) -> None:
        start = 0
        for index, owner in enumerate(self.owners):
            if id(owner) in owner_ids:
                container = self.adapter.read(owner)
                for column, items in zip(self.columns, self._iterate_columns([container]), strict=True):
                    column[start : start + self._lengths[index]] = items
                self._lengths[index] = len(container)
            start += self._lengths[index]

    def _iterate_columns(self, containers: list[Any]) -> list[Iterable[Any]]:
        views: Any = (dict.keys, dict.values) if self.adapter.is_mapping else (iter,)
        if len(containers) == 1:
            return [view(containers[0]) for view in views]
        return [chain.from_iterable(map(view, containers)) for view in views]

    def _is_equal(self, containers: list[Any], lengths: list[int], columns: list[list[Any]]) -> bool:
        return list(map(len, containers)) == lengths and all(
            all(map(is_, current, saved, strict=True))
            for current, saved in zip(self._iterate_columns(containers), columns, strict=True)
        )

    def find_changes(self) -> Iterator[Change]:
        if self.adapter.write is None:
            return
        containers = self.adapter.read_all(self.owners)
        if self._is_equal(containers, self._lengths, self.columns):
            return
        ends = accumulate(self._lengths)
        for owner, container, length, end in zip(self.owners, containers, self._lengths, ends, strict=True):
            columns = [column[end - length : end] for column in self.columns]
            if not self._is_equal([container], [length], columns):
                yield Change(owner, self.adapter, columns if self.adapter.is_mapping else columns[0])

    def find_references(self, target_ids: Collection[int]) -> Iterator[Reference]:
        starts = [0, *accumulate(self._lengths)]
        is_set = self.adapter in (adapters.SET, adapters.FROZEN_SET)
        for column in self.columns:
            for index in compress(count(), map(target_ids.__contains__, map(id, column))):
                owner_index = bisect_right(starts, index) - 1
                key = self.columns[0][index] if self.adapter.is_mapping else index - starts[owner_index]
                is_stable = column is self.columns[-1] and not is_set and _is_atomic(key)
                yield Reference(self.owners[owner_index], self.adapter, key, column[index], is_stable)


def _is_atomic(key: object) -> bool:
    return type(key) in _ATOMIC_TYPES or (type(key) is tuple and all(map(_is_atomic, key)))


def _read_values(read: Callable[[Any], Any], owners: Sequence[Any]) -> list[Any]:
    """Return `read(owner)` for each owner, or _MISSING where that fails, as it does on a closed object."""
    try:
        return list(map(read, owners))
    except Exception:
        return [_MISSING] if len(owners) == 1 else [_read_values(read, [owner])[0] for owner in owners]


class _ValueBatch:
    columns: Sequence[list[Any]] = ()

    def __init__(self, adapter: ValueAdapter, owners: Sequence[Any], *, has_copies: bool) -> None:
        self.adapter = adapter
        self.owners = owners
        self._read = adapter.read if has_copies and adapter.read else lambda _: _MISSING
        self._fingerprints = _read_values(adapter.get_fingerprint, owners)
        self._copies = _read_values(self._read, owners)

    def recapture(self, owner_ids: Collection[int]) -> None:
        for index, owner in enumerate(self.owners):
            if id(owner) in owner_ids:
                (self._fingerprints[index],) = _read_values(self.adapter.get_fingerprint, [owner])
                (self._copies[index],) = _read_values(self._read, [owner])

    def find_changes(self) -> Iterator[Change]:
        fingerprints = _read_values(self.adapter.get_fingerprint, self.owners)
        if fingerprints != self._fingerprints:
            for owner, old, new, saved in zip(
                self.owners, self._fingerprints, fingerprints, self._copies, strict=True
            ):
                if old != new:
                    yield Change(owner, self.adapter, saved)


class _PrecheckedBatch(_ReferenceBatch):
    """Skips the comparison while the result of `get_fingerprint`, which is cheaper, stays the same."""

    def __init__(
        self, adapter: ReferenceAdapter, owners: Sequence[Any], get_fingerprint: Callable[[], int | None]
    ) -> None:
        super().__init__(adapter, owners)
        self._get_fingerprint = get_fingerprint
        self._fingerprint = get_fingerprint()

    def find_changes(self) -> Iterator[Change]:
        fingerprint = self._get_fingerprint()
        if fingerprint is None or fingerprint != self._fingerprint:
            changes = list(super().find_changes())
            self._fingerprint = None if changes else fingerprint
            yield from changes

    def recapture(self, owner_ids: Collection[int]) -> None:
        super().recapture(owner_ids)
        self._fingerprint = None


def _hash_referents(owners: Sequence[Any]) -> int:
    return hash(tuple(map(id, gc.get_referents(*owners))))


def _are_unshared(chunk: Sequence[Any]) -> bool:
    """Return whether each object has one referrer, besides a batch's column, `chunk` and this call."""
    return max(map(sys.getrefcount, chunk)) <= 4


type _Batch = _ReferenceBatch | _ValueBatch


class Snapshot:
    """Library modules, classes, functions and clients are opaque, and so are functools caches.

    With `is_revertible=False`, the snapshot only detects changes: it copies no arrays, and it also detects
    changes to opaque objects that can be pickled.
    """

    def __init__(self, is_job_module: Callable[[str], bool], *, is_revertible: bool = True) -> None:
        self._is_job_module = is_job_module
        self._is_revertible = is_revertible
        self._batches: list[_Batch] = []
        self._copy_budget_bytes = _MAX_TOTAL_COPY_BYTES
        self.modules: dict[int, types.ModuleType] = {}
        self._accepted_changes: list[Change] = []  # They keep objects alive whose IDs must not be reused.
        self._unshared_objects: list[Sequence[Any]] = []  # Left out of `object_ids`, to save memory.
        self.caches: list[Any] = []
        self.object_ids = set(
            map(id, (vars(builtins), sys.modules, sys.path, sys.stdin, sys.stdout, sys.stderr))
        )

    def add(self, roots: Iterable[object]) -> None:
        """Capture the objects reachable from `roots` that the snapshot does not have yet."""
        # Objects that had one referrer may have gained another since the previous call.
        while self._unshared_objects:
            self.object_ids.update(map(id, self._unshared_objects.pop()))
        pending = deque([list(roots)])
        while pending:
            for cls, objects in self._group_new_objects(pending.popleft()):
                for adapter, owners in self._group_by_adapter(cls, objects).items():
                    for batch in self._create_batches(adapter, owners):
                        self._batches.append(batch)
                        pending.extend(batch.columns)

    def get_functions(self) -> list[types.FunctionType]:
        """Return the job's functions, including those behind a functools cache."""
        functions = [
            owner for batch in self._batches if batch.adapter is adapters.DEFAULTS for owner in batch.owners
        ]
        return functions + list(filter(inspect.isfunction, map(inspect.unwrap, self.caches)))

    def find_changes(self) -> list[Change]:
        return [change for batch in self._batches for change in batch.find_changes()]

    def revert(self, changes: Sequence[Change]) -> bool:
        """Revert `changes`. Return False if any of them is irreversible."""
        failed_changes = [change for change in changes if not change.revert()]
        # A set's iteration order and an unseeded generator's state differ from the captured ones.
        inexact_adapters = (adapters.SET, adapters.RANDOM_GENERATOR)
        self._recapture_batches([change for change in changes if change.adapter in inexact_adapters])
        return not failed_changes

    def accept(self, changes: Sequence[Change]) -> None:
        """Make the current state of the targets of `changes` their saved state."""
        self._accepted_changes += changes
        self.add(
            chain.from_iterable(
                column for batch in self._recapture_batches(changes) for column in batch.columns
            )
        )

    def _recapture_batches(self, changes: Sequence[Change]) -> list[_Batch]:
        target_ids = {id(change.target) for change in changes}
        changed_adapters = {change.adapter for change in changes}
        batches = [
            batch
            for batch in self._batches
            if batch.adapter in changed_adapters and not target_ids.isdisjoint(map(id, batch.owners))
        ]
        for batch in batches:
            batch.recapture(target_ids)
        return batches

    def find_references(self, target_ids: Collection[int]) -> Iterator[Reference]:
        """Yield the saved references to the objects with `target_ids`, those nearest to a module first."""
        for batch in self._batches if target_ids else ():
            if isinstance(batch, _ReferenceBatch):
                yield from batch.find_references(target_ids)

    def _group_new_objects(self, column: list[Any]) -> Iterator[tuple[type, list[Any]]]:
        for cls in filterfalse(_ATOMIC_TYPES.__contains__, dict.fromkeys(map(type, column))):
            for chunk in batched(
                compress(column, map(is_, map(type, column), repeat(cls))), _BATCH_OBJECTS, strict=False
            ):
                if self._is_revertible and len(chunk) == _BATCH_OBJECTS and _are_unshared(chunk):
                    self._unshared_objects.append(chunk)
                    yield cls, list(chunk)
                    continue
                objects = dict(zip(map(id, chunk), chunk, strict=True))
                if new_ids := list(filterfalse(self.object_ids.__contains__, objects)):
                    self.object_ids.update(new_ids)
                    yield cls, list(map(objects.__getitem__, new_ids))

    def _group_by_adapter(self, cls: type, objects: list[Any]) -> dict[Adapter, list[Any]]:
        select_adapters: Callable[[Any], tuple[Adapter, ...]]
        if cls is adapters.CACHE_TYPE:
            self.caches += objects
            return {}
        if issubclass(cls, threading.local) and not self._is_revertible:
            return {}  # The coordinator calls the job's code from several threads.
        if issubclass(cls, type | types.ModuleType | types.FunctionType):
            select_adapters = self._select_definition_adapters
        elif adapters.is_array_type(cls):
            select_adapters = adapters.select_array_adapters
        else:
            is_job_class = self._is_job_module(cls.__module__)
            selected = adapters.select_instance_adapters(cls, is_job_class=is_job_class)
            if not selected and not self._is_revertible and adapters.may_be_mutable(cls):
                selected = (adapters.PICKLED,)
            return dict.fromkeys(selected, objects) | (
                {adapters.INSTANCE_TYPE: objects[:1]} if is_job_class else {}
            )
        groups: dict[Adapter, list[Any]] = {}
        for target in objects:
            for adapter in select_adapters(target):
                groups.setdefault(adapter, []).append(target)
        return groups

    def _select_definition_adapters(self, target: Any) -> tuple[Adapter, ...]:
        if issubclass(type(target), type):
            return (adapters.CLASS, adapters.BASES) if self._is_job_module(target.__module__) else ()
        if type(target) is types.FunctionType:
            if not self._is_job_module(target.__globals__.get("__name__", "builtins")):
                return (adapters.WRAPPER,)
            return adapters.NAMESPACE, adapters.DEFAULTS, adapters.CLOSURE, adapters.DEFINING_MODULE
        # An attribute lookup would load a module of `importlib.util.LazyLoader`.
        name = object.__getattribute__(target, "__dict__").get("__name__")
        if not self._is_job_module(name) or sys.modules[name] is not target:
            return ()
        self.modules[id(target)] = target
        return (adapters.NAMESPACE,)

    def _create_batches(self, adapter: Adapter, owners: list[Any]) -> Iterator[_Batch]:
        if isinstance(adapter, ValueAdapter):
            sizes = list(map(adapter.get_copy_bytes, owners))
            is_reserved = [self._is_revertible and self._reserve_copy(size) for size in sizes]
            for has_copies in set(is_reserved):
                group = list(compress(owners, map(is_, is_reserved, repeat(has_copies))))
                yield _ValueBatch(adapter, group, has_copies=has_copies)
            return
        if adapter is adapters.SLOTS:  # Reading slots by name runs Python code for each object.
            yield _PrecheckedBatch(adapter, owners, functools.partial(_hash_referents, owners))
            return
        is_long = list(map(_MAX_BATCHED_LENGTH.__lt__, map(len, adapter.read_all(owners))))
        if short_owners := list(compress(owners, map(not_, is_long))):
            yield _ReferenceBatch(adapter, short_owners)
        for owner in compress(owners, is_long):
            if adapter in (adapters.DICT, adapters.LIST, adapters.SET):
                yield _PrecheckedBatch(adapter, [owner], functools.partial(compute_table_checksum, owner))
            else:
                yield _ReferenceBatch(adapter, [owner])

    def _reserve_copy(self, size_bytes: int) -> bool:
        if is_reserved := size_bytes <= min(_MAX_ARRAY_COPY_BYTES, self._copy_budget_bytes):
            self._copy_budget_bytes -= size_bytes
        return is_reserved


class Checkpoint:
    """Separates the changes made after its creation from `earlier_changes`."""

    def __init__(self, earlier_changes: Sequence[Change]) -> None:
        self._target_ids = {id(change.target) for change in earlier_changes}
        self._batches = [
            _ValueBatch(change.adapter, [change.target], has_copies=False)
            if isinstance(change.adapter, ValueAdapter)
            else _ReferenceBatch(change.adapter, [change.target])
            for change in earlier_changes
        ]

    def filter_first_changes(self, changes: Iterable[Change]) -> list[Change]:
        """Return those of `changes` whose target was still unchanged at the checkpoint."""
        return [change for change in changes if id(change.target) not in self._target_ids]

    def find_repeated_changes(self) -> list[Change]:
        """Return the later changes to the targets of `earlier_changes`."""
        return [change for batch in self._batches for change in batch.find_changes()]
