"""Pickles a generator given to `podfold.run` so that `from helper import SETTINGS` remains an alias.

With a plain copy, a change that the generator makes through one name would be invisible through the other.
"""

import copy
import importlib
import io
import pickle
import sys
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from podfold.job.module_state import adapters
from podfold.job.module_state.adapters import Adapter, ReferenceAdapter
from podfold.job.module_state.pickling import StepPickler
from podfold.job.module_state.tracker import ModuleTracker

type _Alias = tuple[str, str, Any]  # A module's name, the name of its global, and a shallow copy of that.

_is_job_module = ModuleTracker().is_job_module


class AliasPickler(StepPickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        unimportable_names = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        self._aliases: dict[int, _Alias] = {}
        self._global_names = {
            id(value): (module_name, name)
            for module_name, module in sys.modules.copy().items()
            if module_name.partition(".")[0] not in unimportable_names and _is_job_module(module_name)
            for name, value in vars(module).items()
            if not name.startswith("__") and _select_writable_adapters(value)
        }

    def persistent_id(self, value: object) -> _Alias | None:
        key = id(value)
        if key in self._global_names and key not in self._aliases:
            shallow_copy = copy.copy(value)
            if shallow_copy is value:  # A singleton, such as an enum member, is pickled by name.
                return None
            self._aliases[key] = (*self._global_names[key], shallow_copy)
        return self._aliases.get(key)


def load_with_aliases(serialized: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(serialized))
    unpickler.persistent_load = _load_alias  # type: ignore[method-assign]
    return unpickler.load()


def _load_alias(alias: _Alias) -> Any:
    """Return the module's own object, after restoring the state that it had in the calling process."""
    module_name, name, source = alias
    namespace = vars(importlib.import_module(module_name))
    target = namespace.get(name)
    if type(target) is type(source) and all(
        _copy_state(adapter, source, target) for adapter in _select_writable_adapters(source)
    ):
        return target
    namespace[name] = source
    return source


def _copy_state(adapter: Adapter, source: Any, target: Any) -> bool:
    assert adapter.read is not None
    assert adapter.write is not None
    if source is target:
        return True
    state = adapter.read(source)
    if isinstance(adapter, ReferenceAdapter) and adapter.is_mapping:
        state = list(dict.keys(adapter.read(target))), dict(dict.items(state))
    return adapter.write(target, state) is not False


def _select_writable_adapters(value: Any) -> list[Adapter]:
    """Return an empty list unless `value` is a container, a numeric array or an instance of a job's class."""
    cls = type(value)
    if issubclass(cls, type | ModuleType | FunctionType):
        return []
    if adapters.is_array_type(cls):
        return [adapters.CONTIGUOUS_ARRAY] if value.flags.writeable else []
    selected = adapters.select_instance_adapters(cls, is_job_class=_is_job_module(cls.__module__))
    return [adapter for adapter in selected if isinstance(adapter, ReferenceAdapter) and adapter.write]
