"""The proxies that a `lazy import` (Python 3.15) leaves in a module's globals until their first use."""

import gc
import types
from typing import Any

_PROXY_TYPE = getattr(types, "LazyImportType", None)


def is_lazy_import(value: object) -> bool:
    return type(value) is _PROXY_TYPE


def resolve_lazy_import(value: Any) -> Any:
    """Return the object that `value` imports, or `value` itself if it is not a lazy import."""
    return value.resolve() if is_lazy_import(value) else value


def reduce_lazy_import(proxy: Any) -> tuple[Any, ...]:
    """Return a `__reduce__` value. An import that fails here stays lazy, since a task may never use it."""
    try:
        return resolve_lazy_import, (proxy.resolve(),)
    except ImportError:
        name = repr(proxy).split("'")[1]
        module_name, _, attribute = name.rpartition(".")
        if module_name and attribute in gc.get_referents(proxy):
            return _create_lazy_import, (f"from {module_name} import {attribute}", attribute)
        return _create_lazy_import, (f"import {name}", name.partition(".")[0])


def _create_lazy_import(statement: str, bound_name: str) -> Any:
    namespace: dict[str, Any] = {}
    exec(f"lazy {statement}", namespace)
    return namespace[bound_name]
