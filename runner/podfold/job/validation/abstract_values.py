"""The abstract values that `value_passes` infers for expressions. None denotes an unknown value."""

import ast
import enum
import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType

from podfold.job.tracebacks import get_user_file_name


class Kind(enum.Enum):
    VALUES = enum.auto()  # The `values` iterator, or an iterator whose exhaustion exhausts it.
    VALUES_PREFIX = enum.auto()  # An iterator that reads `values`, but may end before it does.
    COLLECTION = enum.auto()  # A built-in collection or a str, with unknown contents.
    INFINITE = enum.auto()  # An iterator that never ends.


@dataclass(frozen=True)
class Constant:
    """A literal, or the value of a global or closure variable."""

    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and other.value is self.value


@dataclass(frozen=True)
class Items:
    """A tuple or list of known length."""

    items: tuple[Value, ...]


@dataclass(frozen=True)
class Imported:
    """A module or one of its members, by name, since its import may not have run yet."""

    qualified_name: str


@dataclass(frozen=True)
class Instance:
    instance_type: type


@dataclass(frozen=True)
class UserFunction:
    """A function of the job, with the arguments that `self` or a partial binds."""

    function: FunctionType
    arguments: tuple[Value, ...] = ()
    keywords: dict[str, Value] = field(default_factory=dict)


type Value = Kind | Constant | Items | Imported | Instance | UserFunction | None


def convert_object(value: object) -> Value:
    match value:
        case FunctionType() if (
            get_user_file_name(value.__code__.co_filename) or value.__code__.co_filename == "<string>"
        ):
            return UserFunction(value)
        case MethodType():
            return _bind_arguments(convert_object(value.__func__), (Instance(type(value.__self__)),), {})
        case functools.partial():
            keywords: dict[str, Value] = dict.fromkeys(value.keywords)
            has_placeholder = any(argument is functools.Placeholder for argument in value.args)
            arguments = tuple(map(convert_object, value.args))
            return (
                None if has_placeholder else _bind_arguments(convert_object(value.func), arguments, keywords)
            )
    return Constant(value)


def get_attribute(owner: Value, name: str) -> Value:
    match owner:
        case Imported(qualified_name):
            return Imported(f"{qualified_name}.{name}")
        case Constant(ModuleType() as module):
            member = convert_object(vars(module).get(name))
            return member if isinstance(member, UserFunction) else Imported(f"{module.__name__}.{name}")
        case Constant(type()):
            return Imported(f"{get_qualified_name(owner)}.{name}")
        case Instance(instance_type):
            method = inspect.getattr_static(instance_type, name, None)
            if isinstance(method, staticmethod):
                return convert_object(method.__func__)
            return _bind_arguments(convert_object(method), (owner,), {})
    return None


def get_qualified_name(callee: Value) -> str:
    """Return a name such as `builtins.sum` or `statistics.mean`, or "" if there is none."""
    match callee:
        case Imported(qualified_name):
            return qualified_name
        case Constant(type() | FunctionType() | BuiltinFunctionType() as function):
            return f"{function.__module__}.{function.__qualname__}".removeprefix("_")
    return ""


def list_imports(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Imported]]:
    """Yield each name that the statement binds, with its value."""
    prefix = f"{'.' * node.level}{node.module}." if isinstance(node, ast.ImportFrom) else ""
    for alias in node.names:
        imported_name = alias.name if alias.asname else alias.name.partition(".")[0]
        yield alias.asname or imported_name, Imported(prefix + imported_name)


def _bind_arguments(callee: Value, arguments: tuple[Value, ...], keywords: dict[str, Value]) -> Value:
    if not isinstance(callee, UserFunction):
        return None
    return UserFunction(callee.function, callee.arguments + arguments, callee.keywords | keywords)
