"""Isolates the module state of tasks that run in the calling process, for `podfold.testing.run`."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from operator import is_
from typing import Self

from podfold.job.module_state import adapters
from podfold.job.module_state.snapshot import Change, Checkpoint
from podfold.job.module_state.tracker import ModuleTracker

# Each call undoes what the previous run has left in one object.
_pending_reverts: list[Callable[[], object]] = []


class InProcessIsolation:
    """Reverts each task's changes to the job's modules, and repeats them on exit for the caller to inspect.

    The next run first reverts what this one has left, but keeps what the caller has changed since.
    The modules on the call stack, such as the test's own, are never reverted.
    """

    def __init__(self) -> None:
        frames = traceback.walk_stack(inspect.currentframe())
        self._tracker = ModuleTracker(
            excluded_modules={frame.f_globals.get("__name__", "") for frame, _ in frames}
        )
        self._replays: list[Callable[[], object]] = []
        self._is_restorable = True
        self._roots: list[object] = []
        self._first_changes: dict[tuple[int, adapters.Adapter], Change] = {}

    def __enter__(self) -> Self:
        while _pending_reverts:
            _pending_reverts.pop()()
        self._tracker.install()
        return self

    def __exit__(self, *_: object) -> None:
        self._tracker.uninstall()
        self._collect_changes()
        for replay in self._replays:
            replay()
        # A partial revert would reset a flag such as `is_loaded`, but not the database that it describes.
        if self._is_restorable:
            for change in self._first_changes.values():
                _pending_reverts.append(partial(_revert_change, change, Checkpoint([change])))

    def take_snapshot(self, functions: Iterable[object]) -> None:
        """Capture the state that the next tasks start from, including the modules of `functions`."""
        self._collect_changes()
        for function in functions:
            definition = function.func if isinstance(function, partial) else function
            self._roots.append(sys.modules.get(getattr(definition, "__module__", "")))
        self._tracker.take_snapshot(self._roots)
        self._tracker.reset_global_generators(reseed=False)

    def end_task(self) -> None:
        changes = self._collect_changes()
        self._replays += filter(None, map(_create_replay, changes))
        self._is_restorable &= self._tracker.restore(changes)
        self._tracker.reset_global_generators(reseed=False)

    def _collect_changes(self) -> list[Change]:
        changes = self._tracker.snapshot.find_changes() if self._tracker.snapshot else []
        for change in changes:
            self._first_changes.setdefault((id(change.target), change.adapter), change)
        return changes


def _revert_change(change: Change, checkpoint: Checkpoint) -> None:
    """Revert `change`, except for what the caller has changed in its target since `checkpoint`."""
    adapter, later_changes = change.adapter, checkpoint.find_repeated_changes()
    if not later_changes:
        change.revert()
    elif isinstance(adapter, adapters.ReferenceAdapter) and adapter.has_attributes and adapter.write:
        patch = later_changes[0].create_patch()
        change.revert()
        adapter.write(change.target, patch)


def _create_replay(change: Change) -> Callable[[], object] | None:
    """Return a function that repeats `change`. What several tasks add to a list or a set accumulates."""
    if change.adapter.write is None or not change.is_saved or (patch := change.create_patch()) is None:
        return None
    if change.adapter is adapters.LIST and sum(map(is_, patch, change.saved, strict=False)) == len(
        change.saved
    ):
        return partial(list.extend, change.target, patch[len(change.saved) :])
    if change.adapter is adapters.SET and set.issuperset(change.target, change.saved):
        return partial(set.update, change.target, patch)
    return partial(change.adapter.write, change.target, patch)
