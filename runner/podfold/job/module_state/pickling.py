"""The pickler for a job's functions and the objects that they refer to."""

import dis
import functools
import io
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle

from podfold.job.module_state import random_state
from podfold.job.module_state.adapters import CACHE_TYPE
from podfold.job.module_state.lazy_imports import is_lazy_import, reduce_lazy_import, resolve_lazy_import
from podfold.job.module_state.name_usage import iterate_codes

# The functools caches that were received by value. They outlive the attempt that unpickled them.
_caches_by_id: dict[str, Any] = {}
_cache_ids: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

_initial_attribute_names: WeakKeyDictionary[type, set[str]] = WeakKeyDictionary()


class StepPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> object:
        cls = type(value)
        # cloudpickle would drop the file's name, and tracebacks from closures would show no source.
        if cls is CodeType:
            return _rebuild_code, (self.dispatch_table[CodeType](value)[1], value.co_filename)
        if is_lazy_import(value):
            return reduce_lazy_import(value)
        if cls is CACHE_TYPE and not _is_importable(value):
            cache_id = _cache_ids.setdefault(value, uuid.uuid4().hex)
            return _get_or_create_cache, (cache_id, value.__wrapped__, value.cache_parameters())
        if _is_generator_type(cls) and not random_state.is_seeded(value):
            return random_state.reduce_unseeded_generator(value)
        reduced = super().reducer_override(value)
        match reduced:
            case (create, arguments, state, None, None, set_state) if issubclass(cls, type):
                return create, arguments, (set_state, state), None, None, _reset_class
            case (_, _, (_, {"_cloudpickle_submodules": submodules}), *_) if cls is FunctionType:
                submodules += _find_submodules(value.__code__, value.__globals__)
        return reduced


_is_generator_type: Callable[[type], bool] = functools.lru_cache(random_state.is_generator_type)


def pickle_object(value: object, pickler_type: type[StepPickler] = StepPickler) -> bytes:
    stream = io.BytesIO()
    pickler_type(stream).dump(value)
    return stream.getvalue()


def _rebuild_code(arguments: tuple[Any, ...], filename: str) -> CodeType:
    return CodeType(*arguments).replace(co_filename=filename)


def _find_submodules(code: CodeType, namespace: dict[str, Any]) -> Iterator[ModuleType]:
    """Yield each `package.submodule` that `code` names. cloudpickle misses lazy ones and nested functions."""
    package = None
    for instruction in chain.from_iterable(map(dis.get_instructions, iterate_codes(code))):
        value = None
        with suppress(ImportError):
            if instruction.opname == "LOAD_GLOBAL":
                value = resolve_lazy_import(namespace.get(instruction.argval))
            elif instruction.opname == "LOAD_ATTR" and package is not None:
                value = getattr(package, instruction.argval, None)
                if type(value) is ModuleType:
                    yield value
        package = value if type(value) is ModuleType and "__path__" in vars(value) else None


def _is_importable(function: Any) -> bool:
    module_name = function.__module__
    if module_name == "__main__" or module_name in cloudpickle.list_registry_pickle_by_value():
        return False
    target = sys.modules.get(module_name)
    for name in getattr(function, "__qualname__", "").split("."):
        target = getattr(target, name, None)
    return target is function


def _get_or_create_cache(cache_id: str, function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    """Reuse an earlier attempt's cache, unless the globals and closure of its function have changed."""
    cache = _caches_by_id.get(cache_id)
    if cache is None or not _have_equal_pickles(cache.__wrapped__, function):
        _caches_by_id[cache_id] = functools.lru_cache(**parameters)(function)
        _cache_ids[_caches_by_id[cache_id]] = cache_id
    return _caches_by_id[cache_id]


class _ComparisonPickler(StepPickler):
    def persistent_id(self, value: object) -> bytes | None:
        """Write each string in full, since interning changes which equal strings are one object."""
        return value.encode(errors="surrogatepass") if type(value) is str else None


def _have_equal_pickles(first: object, second: object) -> bool:
    with suppress(Exception):
        return pickle_object(first, _ComparisonPickler) == pickle_object(second, _ComparisonPickler)
    return False


def _reset_class(cls: type, setter_and_state: tuple[Callable[[type, Any], object], Any]) -> None:
    """cloudpickle reuses a class that it has loaded before, with the attributes that a task has added."""
    for name in vars(cls).keys() - _initial_attribute_names.setdefault(cls, set(vars(cls))):
        if not name.startswith("__"):
            type.__delattr__(cls, name)
    set_state, state = setter_and_state
    set_state(cls, state)
