"""Finds the functools caches whose function uses module state that is about to be reverted."""

import dis
import inspect
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from types import CodeType, FunctionType, ModuleType
from typing import Any

from podfold.job.module_state.adapters import CACHE_TYPE, NAMESPACE, RANDOM_GENERATOR
from podfold.job.module_state.name_usage import iterate_codes
from podfold.job.module_state.snapshot import Change, Snapshot


def find_dependent_caches(caches: Sequence[Any], changes: Sequence[Change], snapshot: Snapshot) -> list[Any]:
    """Return those of `caches` whose function names a changed global, directly or in a function it calls."""
    if not caches or not changes:
        return []
    changed_globals: set[tuple[int, str]] = set()
    pending_ids = set()
    for change in changes:
        if id(change.target) in snapshot.modules and change.adapter is NAMESPACE:
            removed_names, items = change.create_patch()
            changed_globals.update((id(change.target), name) for name in (*removed_names, *items))
        elif change.adapter is not RANDOM_GENERATOR:
            pending_ids.add(id(change.target))
    changed_ids: set[int] = set()
    while pending_ids:
        changed_ids |= pending_ids
        references = list(snapshot.find_references(pending_ids))
        changed_globals.update(
            (id(reference.owner), reference.key)
            for reference in references
            if id(reference.owner) in snapshot.modules
        )
        pending_ids = (
            {id(reference.owner) for reference in references} - changed_ids - snapshot.modules.keys()
        )
    return [cache for cache in caches if not changed_globals.isdisjoint(_find_used_globals(cache, snapshot))]


def _find_used_globals(cache: Any, snapshot: Snapshot) -> set[tuple[int, str]]:
    """Return the ID of the module and the name of each global that `cache` may use."""
    used_globals: set[tuple[int, str]] = set()
    pending = [cache]
    while pending:
        function = inspect.unwrap(pending.pop())
        if not isinstance(function, FunctionType):
            continue
        for module, name in _iterate_globals(function.__code__, sys.modules.get(function.__module__)):
            if id(module) in snapshot.modules and (id(module), name) not in used_globals:
                used_globals.add((id(module), name))
                if type(value := vars(module).get(name)) in (FunctionType, CACHE_TYPE):
                    pending.append(value)
    return used_globals


def _iterate_globals(code: CodeType, module: ModuleType | None) -> Iterator[tuple[Any, str]]:
    """Yield the module and the name of each `name` and each `other_module.name` in `code`."""
    loaded = None
    for instruction in chain.from_iterable(map(dis.get_instructions, iterate_codes(code))):
        owner = module if instruction.opname.endswith("_GLOBAL") else None
        owner = loaded if instruction.opname.endswith("_ATTR") else owner
        loaded = None
        if type(owner) is ModuleType:
            yield owner, instruction.argval
            loaded = vars(owner).get(instruction.argval)
