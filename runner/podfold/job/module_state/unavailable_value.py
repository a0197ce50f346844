"""The placeholder for a value that `steps` has changed and that is not sent to the workers."""

from typing import Any, NamedTuple, NoReturn

from podfold.common.errors import RefusedError


class _UnavailableValue:
    """Replaces a value that cannot be sent, so that only a task that uses it fails."""

    def __init__(self, name: str, reason: str) -> None:
        message = (
            f"`steps` changed `{name}`, and a task uses it, but its new value cannot be sent to the workers: "
            f"{reason}. Store a value that can be pickled, or create the object inside the task."
        )
        object.__setattr__(self, "message", message)

    def __getattribute__(self, name: str) -> NoReturn:
        raise RefusedError(object.__getattribute__(self, "message"))


def _refuse_operation(value: _UnavailableValue, *_arguments: object, **_keywords: object) -> NoReturn:
    value.__getattribute__("")


_OPERATORS = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
for _method_name in (
    *("call", "bool", "len", "iter", "next", "contains", "getitem", "setitem", "delitem", "setattr"),
    *("enter", "exit", "repr", "str", "format", "index", "float", "eq", "ne", "lt", "le", "gt", "ge"),
    *(prefix + operator for operator in _OPERATORS for prefix in ("", "r")),
):
    setattr(_UnavailableValue, f"__{_method_name}__", _refuse_operation)


class UnavailableMarker(NamedTuple):
    """Becomes an _UnavailableValue when it is unpickled."""

    name: str
    reason: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _UnavailableValue, (self.name, self.reason)
