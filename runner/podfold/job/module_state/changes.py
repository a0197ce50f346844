"""Sends what a generator `steps` has changed in the job's modules from the coordinator to the tasks.

Both processes import the same modules. So an object that existed after import is identified by its path from
a module, and is modified in place on the worker, which preserves every alias of it.
"""

import importlib
import inspect
import io
import os
import pickle
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from podfold.common.errors import RefusedError
from podfold.common.limits import MIB
from podfold.job.context import task
from podfold.job.module_state import adapters
from podfold.job.module_state.adapters import ADAPTERS, Adapter, ReferenceAdapter, ValueAdapter
from podfold.job.module_state.lazy_imports import resolve_lazy_import
from podfold.job.module_state.name_usage import NameUsage
from podfold.job.module_state.pickling import StepPickler, pickle_object
from podfold.job.module_state.snapshot import Change, Reference, Snapshot
from podfold.job.module_state.tracker import ModuleTracker
from podfold.job.module_state.unavailable_value import UnavailableMarker

# A larger value is not sent if only `steps` references its global, since every task would have to load it.
_MAX_UNREFERENCED_BYTES = MIB // 4
_SIZE_LIMIT_REASON = (
    f"it exceeds {_MAX_UNREFERENCED_BYTES} bytes, and no function other than `steps` mentions its name"
)

# The owners of library settings, besides the names of modules.
_ENVIRONMENT = "<environment>"
_PARAMS = "<params>"

_ADAPTER_NAMES = {adapter: name for name, adapter in ADAPTERS.items()}


class _ObjectPath(NamedTuple):
    module_name: str
    lookups: tuple[tuple[str, Any], ...] = ()  # The name of an adapter, and a key in what it reads.

    def resolve(self) -> Any:
        target: Any = importlib.import_module(self.module_name)
        for adapter_name, key in self.lookups:
            adapter = ADAPTERS[adapter_name]
            assert isinstance(adapter, ReferenceAdapter)
            target = resolve_lazy_import(adapter.read(target)[key])
        return target

    def format_name(self, *keys: Any) -> str:
        names = [key for _, key in self.lookups if isinstance(key, str)]
        return ".".join(map(str, [*names, *keys]))


class _Update(NamedTuple):
    path: _ObjectPath
    adapter_name: str
    patch: Any


class LibrarySettings:
    """The environment, `task.params`, and the attributes of library modules that the job's code assigns.

    These are outside the snapshot, so a worker never reverts them. An entry that has changed once is
    therefore sent with every later stage.
    """

    def __init__(self, snapshot: Snapshot, generator_function: object) -> None:
        # The functions that a script passes to `podfold.run` share globals that belong to no module.
        entry_globals = getattr(generator_function, "__globals__", {})
        functions = filter(inspect.isfunction, [generator_function, *entry_globals.values()])
        self._attribute_names = NameUsage(
            [*snapshot.get_functions(), *(item for item in functions if item.__globals__ is entry_globals)]
        ).assigned_attribute_names
        self._module_names = {
            value.__name__
            for namespace in (entry_globals, *map(vars, snapshot.modules.values()))
            for value in namespace.values()
            # Each process has its own `sys.stdout`.
            if type(value) is ModuleType and id(value) not in snapshot.modules and value is not sys
        } & sys.modules.keys()
        self._initial_values = self._read_values()
        self._changed_keys: set[tuple[str, Any]] = set()

    def _read_values(self) -> dict[tuple[str, Any], Any]:
        return {
            (owner, name): value
            for owner in (_ENVIRONMENT, _PARAMS, *self._module_names)
            for name, value in _get_settings(owner).copy().items()
            if owner in (_ENVIRONMENT, _PARAMS) or name in self._attribute_names
        }

    def serialize_changes(self) -> list[tuple[str, Any, bytes | None]]:
        """Return the owner, the name and the pickled value of each change. None denotes a deletion."""
        values, initial_values = self._read_values(), self._initial_values
        self._changed_keys |= values.keys() ^ initial_values.keys()
        self._changed_keys.update(
            key for key, value in values.items() if initial_values.get(key) is not value
        )
        changes = []
        for key in sorted(self._changed_keys, key=repr):
            with suppress(Exception):  # A library's client cannot be pickled. Each process has its own.
                changes.append((*key, pickle_object(values[key]) if key in values else None))
        return changes


def _get_settings(owner: str) -> Any:
    if owner == _ENVIRONMENT:
        return (
            os.environb
        )  # Unlike `os.environ`, it returns the stored objects, and its reads are not recorded.
    return task.params if owner == _PARAMS else vars(importlib.import_module(owner))


def serialize_module_changes(tracker: ModuleTracker, settings: LibrarySettings | None = None) -> bytes:
    """Return the argument for `apply_module_changes`. It is empty if tasks need no preparation."""
    changes = tracker.snapshot.find_changes() if tracker.snapshot else []
    changed_settings = settings.serialize_changes() if settings else []
    # The entry module may configure its helpers or seed a generator, even if no step refers to it.
    if not (changes or changed_settings or tracker.seeded_states or len(tracker.modules) > 1):
        return b""
    paths, updates = (
        _ChangeSerializer(tracker.snapshot, tracker.entry_module).serialize(changes)
        if tracker.snapshot
        else ([], b"")
    )
    return pickle.dumps((tracker.entry_module, changed_settings, paths, updates))


def apply_module_changes(serialized: bytes) -> None:
    if not serialized:
        return
    entry_module, changed_settings, paths, serialized_updates = pickle.loads(serialized)
    importlib.import_module(entry_module)
    for owner, name, value in changed_settings:
        if value is None:
            _get_settings(owner).pop(name, None)
        else:
            _get_settings(owner)[name] = pickle.loads(value)
    if not serialized_updates:
        return
    # Paths describe the state after import, so all are resolved before the first update.
    updates: list[_Update] = _unpickle_with_references(serialized_updates, [path.resolve() for path in paths])
    for target, update in [(update.path.resolve(), update) for update in updates]:
        write = ADAPTERS[update.adapter_name].write
        if write is None or write(target, update.patch) is False:
            raise RefusedError(
                f"`steps` changed `{update.path.format_name()}` in a way that cannot be repeated on the "
                "workers. Assign a new object to it, instead of changing it in place."
            )


def _unpickle_with_references(serialized: bytes, existing_objects: list[Any]) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(serialized))
    unpickler.persistent_load = existing_objects.__getitem__  # type: ignore[method-assign]
    return unpickler.load()


class _ChangeSerializer:
    def __init__(self, snapshot: Snapshot, entry_module: str) -> None:
        self._snapshot = snapshot
        entry_generator = vars(sys.modules[entry_module]).get("steps")
        self._usage = NameUsage(
            function for function in snapshot.get_functions() if function is not entry_generator
        )
        self._paths = {key: _ObjectPath(module.__name__) for key, module in snapshot.modules.items()}
        self._copied_ids: set[int] = set()  # Objects from the import that are sent by value.

    def serialize(self, changes: list[Change]) -> tuple[list[_ObjectPath], bytes]:
        updates = self._create_updates(changes)
        if self._find_pickling_error(updates):
            updates = [self._replace_unpicklable_values(update) for update in updates]
        while True:
            serialized, existing_objects = self._pickle_with_references(updates)
            if not (ids_without_path := self._find_paths(map(id, existing_objects))):
                return [self._paths[id(target)] for target in existing_objects], serialized
            self._copied_ids |= ids_without_path
            updates = [self._replace_unpicklable_values(update) for update in updates]

    def _create_updates(self, changes: list[Change]) -> list[_Update]:
        ids_without_path = self._find_paths(id(change.target) for change in changes)
        patches: list[tuple[Any, Adapter, Any]] = []
        replaced_ids = set()
        for change in changes:
            patch = change.create_patch()
            if change.adapter is adapters.RANDOM_GENERATOR and patch is None:
                continue
            if change.adapter is adapters.PICKLED and change.adapter.get_fingerprint(change.target) is None:
                continue  # A client that has connected. Each process has its own.
            if (placeholders := self._omit_large_values(change, patch)) is not None:
                patches += placeholders
                continue
            is_unwritable = isinstance(change.adapter, ValueAdapter) and patch is None
            if is_unwritable or id(change.target) in ids_without_path:
                replaced_ids.add(id(change.target))
            else:
                patches.append((change.target, change.adapter, patch))
        patches = [*self._replace_objects(replaced_ids), *patches]
        return [
            _Update(self._paths[id(target)], _ADAPTER_NAMES[adapter], patch)
            for target, adapter, patch in patches
            if id(target) not in self._copied_ids
        ]

    def _omit_large_values(self, change: Change, patch: Any) -> list[tuple[Any, Adapter, Any]] | None:
        """Return patches that put placeholders in large unmentioned globals, or None to send `patch`."""
        if id(change.target) in self._snapshot.modules:
            removed_names, items = patch
            for name, value in items.items():
                if name not in self._usage.mentioned_names and self._is_large(value):
                    items[name] = UnavailableMarker(name, _SIZE_LIMIT_REASON)
            return [(change.target, change.adapter, (removed_names, items))]
        if callable(change.target) or not self._is_large(patch):
            return None
        references = list(self._snapshot.find_references({id(change.target)}))
        if all(
            id(owner) in self._snapshot.modules and key not in self._usage.mentioned_names
            for owner, _, key, *_ in references
        ):
            return [
                (owner, adapter, ([], {key: UnavailableMarker(key, _SIZE_LIMIT_REASON)}))
                for owner, adapter, key, *_ in references
            ]
        return None

    def _is_large(self, value: object) -> bool:
        try:
            _ReferencePickler(_LimitedStream(), self._snapshot.object_ids, self._copied_ids).dump(value)
        except Exception as error:
            return isinstance(error, _SizeLimitError)
        return False

    def _replace_objects(self, target_ids: set[int]) -> list[tuple[Any, Adapter, Any]]:
        """Return patches that assign a copy wherever one of `target_ids` is referenced."""
        patches: list[tuple[Any, Adapter, Any]] = []
        while target_ids := target_ids - self._copied_ids:
            self._copied_ids |= target_ids
            references = list(self._snapshot.find_references(target_ids))
            ids_without_path = self._find_paths(id(reference.owner) for reference in references)
            target_ids, rewritten_owners = set(), {}
            for owner, adapter, key, target, has_stable_key in references:
                if adapter.write is None or id(owner) in ids_without_path:
                    target_ids.add(id(owner))
                elif adapter.is_mapping and has_stable_key:
                    patches.append((owner, adapter, ([], {key: target})))
                elif adapter.is_mapping:
                    target_ids.add(id(owner))
                else:
                    rewritten_owners[id(owner)] = (owner, adapter)
            patches += [
                (owner, adapter, list(adapter.read(owner))) for owner, adapter in rewritten_owners.values()
            ]
        return patches

    def _find_paths(self, target_ids: Iterable[int]) -> set[int]:
        """Add the paths of `target_ids` to `_paths`. Return the IDs of the objects that have none."""
        missing_ids = set(target_ids) - self._paths.keys()
        pending_ids, searched_ids = missing_ids, set[int]()
        references: list[Reference] = []
        while pending_ids:
            searched_ids |= pending_ids
            new_references = [
                reference
                for reference in self._snapshot.find_references(pending_ids)
                if reference.has_stable_key
            ]
            references = new_references + references
            pending_ids = (
                {id(reference.owner) for reference in new_references} - searched_ids - self._paths.keys()
            )
        path_count = 0
        while path_count < (path_count := len(self._paths)):
            for owner, adapter, key, target, _ in references:
                if (path := self._paths.get(id(owner))) and id(target) not in self._paths:
                    lookups = (*path.lookups, (_ADAPTER_NAMES[adapter], key))
                    self._paths[id(target)] = _ObjectPath(path.module_name, lookups)
        return missing_ids - self._paths.keys()

    def _pickle_with_references(self, value: object) -> tuple[bytes, list[Any]]:
        stream = io.BytesIO()
        pickler = _ReferencePickler(stream, self._snapshot.object_ids, self._copied_ids)
        pickler.dump(value)
        return stream.getvalue(), pickler.existing_objects

    def _find_pickling_error(self, value: object) -> str | None:
        try:
            _unpickle_with_references(*self._pickle_with_references(value))
        except Exception as error:
            return str(error) or type(error).__name__
        return None

    def _replace_unpicklable_values(self, update: _Update) -> _Update:
        adapter = ADAPTERS[update.adapter_name]
        if isinstance(adapter, ValueAdapter) or not self._find_pickling_error(update.patch):
            return update

        def replace_value(value: object, *keys: object) -> object:
            reason = self._find_pickling_error(value)
            return value if reason is None else UnavailableMarker(update.path.format_name(*keys), reason)

        if not adapter.is_mapping:
            return update._replace(patch=list(map(replace_value, update.patch)))
        removed_keys, items = update.patch
        items = {replace_value(key): replace_value(value, key) for key, value in items.items()}
        # Like `steps`, each task creates a connection that is initialized on first use.
        holder_name = update.path.lookups[-1][1] if update.path.lookups else None
        items = {
            key: value
            for key, value in items.items()
            if not isinstance(value, UnavailableMarker)
            or (key if adapter.has_attributes else holder_name) not in self._usage.lazily_initialized_names
        }
        return update._replace(patch=(list(map(replace_value, removed_keys)), items))


class _SizeLimitError(Exception):
    pass


class _LimitedStream(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_UNREFERENCED_BYTES:
            raise _SizeLimitError
        return super().write(data)


class _ReferencePickler(StepPickler):
    """Pickles each object that existed after import as its index in `existing_objects`."""

    def __init__(
        self, stream: io.BytesIO, existing_ids: Collection[int], copied_ids: Collection[int]
    ) -> None:
        super().__init__(stream)
        self._existing_ids = existing_ids
        self._copied_ids = copied_ids
        self._indexes: dict[int, int] = {}
        self.existing_objects: list[Any] = []

    def persistent_id(self, value: object) -> int | None:
        key = id(value)
        if key not in self._existing_ids or key in self._copied_ids or (type(value) is tuple and not value):
            return None
        if key not in self._indexes:
            self._indexes[key] = len(self.existing_objects)
            self.existing_objects.append(value)
        return self._indexes[key]
