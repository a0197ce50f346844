"""How the job's functions use a name, which decides what replaces a changed value that is not sent."""

import dis
import inspect
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from types import CodeType, FunctionType

_TESTS = ("POP_JUMP_IF_NONE", "POP_JUMP_IF_NOT_NONE", "TO_BOOL")


class NameUsage:
    def __init__(self, functions: Iterable[FunctionType]) -> None:
        self._codes = [code for function in functions for code in iterate_codes(function.__code__)]

    @cached_property
    def mentioned_names(self) -> set[str]:
        """The names of globals and attributes, and the string constants, which `getattr` may be given."""
        names = (name for code in self._codes for name in (*code.co_names, *code.co_consts))
        return {name for name in names if isinstance(name, str)}

    @cached_property
    def assigned_attribute_names(self) -> set[str]:
        instructions = (item for code in self._codes for item in dis.get_instructions(code))
        return {item.argval for item in instructions if item.opname == "STORE_ATTR"}

    @cached_property
    def lazily_initialized_names(self) -> set[str]:
        """The names in `if name is None: name = ...` and in `if key not in name: name[key] = ...`."""
        names = set()
        for code in self._codes:
            if code.co_flags & inspect.CO_GENERATOR:
                continue
            instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
            stored_names = {
                item.argval for item in instructions if item.opname in ("STORE_GLOBAL", "STORE_ATTR")
            }
            stores_item = any(item.opname == "STORE_SUBSCR" for item in instructions)
            for load, test in pairwise(instructions):
                if load.opname in ("LOAD_GLOBAL", "LOAD_ATTR") and (
                    (test.opname in _TESTS and load.argval in stored_names)
                    or (test.opname == "CONTAINS_OP" and stores_item)
                ):
                    names.add(load.argval)
        return names


def iterate_codes(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and the code of each function and class that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_codes(constant)
