"""Records the state of a job's modules after import, and restores it between attempts."""

import copy
import pickle
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from podfold.job.importer import JOB_MODULE
from podfold.job.module_state import random_state
from podfold.job.module_state.cache_dependencies import find_dependent_caches
from podfold.job.module_state.snapshot import Change, Checkpoint, Snapshot
from podfold.job.tracebacks import get_user_file_name


class ModuleTracker:
    """An import hook that adds each of the job's modules to `snapshot` when its import has finished.

    The job's modules are the package of `entry_module`, and any module outside the standard library and the
    installed packages, except `excluded_modules`.
    """

    def __init__(self, entry_module: str | None = None, excluded_modules: Collection[str] = ()) -> None:
        self.entry_module = entry_module or JOB_MODULE
        self._excluded_modules = excluded_modules
        self._import_depth = 0
        self._cache_misses: dict[int, int] = {}
        self._is_restorable = True
        self._checkpoint = Checkpoint([])
        self._stage_dependent_caches: list[Any] = []
        self.modules: list[ModuleType] = []
        self.snapshot: Snapshot | None = None
        self.seeded_states: dict[str, Any] = {}  # Of the global generators that an import has seeded.

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def uninstall(self) -> None:
        sys.meta_path.remove(self)

    def take_snapshot(self, roots: Iterable[object] = (), *, is_revertible: bool = True) -> None:
        """Make the current state of `roots` and the imported modules the one that `restore` returns to."""
        self.snapshot = Snapshot(self.is_job_module, is_revertible=is_revertible)
        self.snapshot.add([*self.modules, *roots])
        self._find_filled_caches()

    def record_stage_changes(self, *, is_new: bool) -> None:
        """Attribute the current changes to `steps`. `is_new` means that the last attempt had other ones."""
        assert self.snapshot is not None
        changes = self.snapshot.find_changes()
        self._checkpoint = Checkpoint(changes)
        if is_new:
            dependent_caches = find_dependent_caches(self.snapshot.caches, changes, self.snapshot)
            self._clear_caches([*self._stage_dependent_caches, *dependent_caches])
            self._stage_dependent_caches = dependent_caches

    def restore(self, changes: Sequence[Change] | None = None) -> bool:
        """Revert `changes`, by default all. Return False if only a new process can have the initial state."""
        assert self.snapshot is not None
        changes = self.snapshot.find_changes() if changes is None else changes
        if filled_caches := self._find_filled_caches():
            # A cached function that has filled a global must run again after that global is reverted.
            task_changes = [
                *self._checkpoint.filter_first_changes(changes),
                *self._checkpoint.find_repeated_changes(),
            ]
            self._clear_caches(find_dependent_caches(filled_caches, task_changes, self.snapshot))
        return self.snapshot.revert(changes) and self._is_restorable

    def reset_global_generators(self, *, reseed: bool) -> None:
        """Restore those that an import has seeded. With `reseed`, seed the others from the system."""
        for name, generator in random_state.get_global_generators().items():
            if reseed or name in self.seeded_states:
                random_state.set_state(generator, self.seeded_states.get(name))

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader and spec.has_location and self._is_job_source(name, spec.origin):
            # The copy keeps the loader's type, which `importlib.resources` and `inspect` depend on.
            loader: Any = copy.copy(spec.loader)
            loader.exec_module = partial(self._execute_module, spec.loader.exec_module)
            spec.loader = loader
        return spec

    def _is_job_source(self, name: str, file_name: str | None) -> bool:
        if name in self._excluded_modules:
            return False
        is_in_entry_package = name.partition(".")[0] == self.entry_module.partition(".")[0]
        return is_in_entry_package or bool(file_name and get_user_file_name(file_name))

    def is_job_module(self, name: object) -> bool:
        module = sys.modules.get(name) if isinstance(name, str) else None
        if not isinstance(module, ModuleType):
            return False
        return self._is_job_source(str(name), object.__getattribute__(module, "__dict__").get("__file__"))

    def _execute_module(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        with self._track_import():
            execute(module)
            self.modules.append(module)

    @contextmanager
    def _track_import(self) -> Iterator[None]:
        """Update the snapshot after the outermost import, since a module may modify those that it imports."""
        is_outermost = self._import_depth == 0
        snapshot = self.snapshot if is_outermost else None
        checkpoint = snapshot and Checkpoint(snapshot.find_changes())
        generator_states = _serialize_global_generators() if is_outermost else {}
        self._import_depth += 1
        try:
            yield
        finally:
            self._import_depth -= 1
            if is_outermost:
                self._record_seeded_generators(generator_states)
            if snapshot and checkpoint:
                # An import inside a task may register itself in an object that the task has also changed.
                self._is_restorable &= not checkpoint.find_repeated_changes()
                snapshot.accept(checkpoint.filter_first_changes(snapshot.find_changes()))
                snapshot.add(self.modules)

    def _record_seeded_generators(self, earlier_states: dict[str, bytes]) -> None:
        for name, state in _serialize_global_generators().items():
            generator = random_state.get_global_generator(name)
            if state != earlier_states.get(name) and random_state.is_seeded(generator):
                self.seeded_states[name] = random_state.get_state(generator)

    def _clear_caches(self, caches: Iterable[Any]) -> None:
        for cache in caches:
            cache.cache_clear()
            self._cache_misses[id(cache)] = 0

    def _find_filled_caches(self) -> list[Any]:
        """Return the functools caches that have called their function since the previous call."""
        caches = self.snapshot.caches if self.snapshot else []
        previous, self._cache_misses = (
            self._cache_misses,
            {id(cache): cache.cache_info().misses for cache in caches},
        )
        return [cache for cache in caches if self._cache_misses[id(cache)] != previous.get(id(cache), 0)]


def _serialize_global_generators() -> dict[str, bytes]:
    generators = random_state.get_global_generators()
    return {name: pickle.dumps(random_state.get_state(generator)) for name, generator in generators.items()}
