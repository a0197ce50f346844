"""Projection inference: the record fields that a mapper's bytecode can read.

Building a row's dict costs more than most mappers do, and the cost grows with the number of columns.
"""

import dis
import inspect
from types import FunctionType, MethodType

from podfold.job.step import Function

# With one of these names, a function can access a variable without naming it.
_INTROSPECTION_NAMES = frozenset(
    {"_getframe", "breakpoint", "currentframe", "eval", "exec", "locals", "set_trace", "vars"}
)


def infer_used_fields(mapper: Function | None) -> frozenset[str] | None:
    """Return the names of the fields that `mapper` reads, or None if it may read any field.

    The result is None unless every use of the record is `record["name"]` or `record.get("name", ...)`.
    """
    function, record_index = _resolve_function(mapper)
    if not isinstance(function, FunctionType) or (code := function.__code__).co_argcount <= record_index:
        return None
    record_name = code.co_varnames[record_index]
    if record_name in code.co_cellvars or not _INTROSPECTION_NAMES.isdisjoint(code.co_names):
        return None
    instructions = [
        instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"
    ]
    fields = set()
    for index, instruction in enumerate(instructions):
        if instruction.opcode not in dis.haslocal:
            continue
        # One instruction may load two variables. The last is then on top of the stack.
        *other_names, top_name = (
            instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        )
        if record_name in other_names:
            return None
        if top_name == record_name:
            if (field := _match_field_access(instructions[index:])) is None:
                return None
            fields.add(field)
    return frozenset(fields)


def _resolve_function(mapper: object) -> tuple[object, int]:
    """Return the function that a call of `mapper` runs, and the index of the record among its parameters."""
    if isinstance(mapper, FunctionType):
        return mapper, 1
    if isinstance(mapper, MethodType):
        return mapper.__func__, 2
    mapper_class = mapper if isinstance(mapper, type) else type(mapper)
    # A class with a metaclass or a `__new__` can return an object of any type.
    if mapper_class is mapper and (
        type(mapper_class) is not type or any("__new__" in vars(base) for base in mapper_class.__mro__[:-1])
    ):
        return None, 0
    return inspect.getattr_static(mapper_class, "__call__", None), 2


def _match_field_access(instructions: list[dis.Instruction]) -> str | None:
    """Return the constant name that `instructions` look up in the variable that the first loads, or None."""
    match [(instruction.opname, instruction.argval, instruction.argrepr) for instruction in instructions[:5]]:
        case [(load_opname, *_), *_] if "LOAD_FAST" not in load_opname or load_opname.endswith(
            ("STORE_FAST", "AND_CLEAR")
        ):
            return None
        case [_, ("LOAD_CONST", str(name), _), ("BINARY_OP", _, "[]"), *_]:
            return name
        case [_, ("LOAD_ATTR", "get", _), ("LOAD_CONST", str(name), _), ("CALL", 1, _), *_] | [
            _,
            ("LOAD_ATTR", "get", _),
            ("LOAD_CONST", str(name), _),
            ("LOAD_CONST" | "LOAD_SMALL_INT" | "LOAD_COMMON_CONSTANT", *_),
            ("CALL", 2, _),
        ]:
            return name
    return None
