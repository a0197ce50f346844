"""Validation of a spec, of a Step and of its functions' signatures, before any task runs."""

import ast
import codecs
import functools
import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any

import msgspec

from podfold.common.errors import RefusedError
from podfold.common.limits import MAX_PARTITIONS
from podfold.common.quantity import parse_size
from podfold.job.aggregates import Aggregate
from podfold.job.context import JobInputs
from podfold.job.ignored_names import check_class_attributes
from podfold.job.step import Step, StepResult
from podfold.job.syntax_trees import find_function_syntax, list_return_values
from podfold.schema.formats import INPUT_FORMATS
from podfold.schema.spec import InputSpec, JobSpec, StreamingCode

SIGNATURES = {
    "mapper": ("key", "value"),
    "batch_mapper": ("batch",),
    "combiner": ("key", "values"),
    "reducer": ("key", "values"),
    "partitioner": ("key", "partitions"),
    "partition_by": ("key",),
    "sort_values": ("value",),
}

_REDUCE_ROLES = ("combiner", "reducer")
_CLASS_ROLES = ("mapper", "batch_mapper", *_REDUCE_ROLES)
_SHUFFLE_ARGUMENTS = ("partitioner", "partition_by", "partitions", "sort_values", "total_order")
_MUTUALLY_EXCLUSIVE_ARGUMENTS = (
    ("mapper", "batch_mapper"),
    ("partitioner", "partition_by"),
    ("total_order", "partitioner"),
    ("total_order", "partition_by"),
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_AGGREGATE_EQUIVALENTS = ((sum, "Sum"), (len, "Count"), (min, "Min"), (max, "Max"), (set, "Distinct"))


def validate_spec(spec: JobSpec) -> None:
    """Raise RefusedError if `spec` violates a constraint that its field types do not express."""
    if sum(source is not None for source in msgspec.structs.astuple(spec.code)) != 1:
        raise RefusedError("spec.code needs exactly one of inline, configMap, url, module and streaming.")
    _check_utf8(msgspec.to_builtins(spec))
    if spec.partitions == 0 and not spec.code.streaming:
        raise RefusedError(
            "0 partitions is for Streaming jobs. A Python job is map-only if it has no reducer, "
            "so remove --partitions (spec.partitions)."
        )
    if spec.code.streaming:
        _check_commands(spec.code.streaming, spec.input)
    if spec.input.split_size is not None:
        parse_size(spec.input.split_size)
    find_codec(spec.input.encoding)


def find_codec(name: str | None) -> codecs.CodecInfo:
    """Return the text codec `name`, by default UTF-8. Raise RefusedError if there is none."""
    try:
        "a".encode(name or "utf-8")  # Unlike a lookup, this rejects non-text codecs.
        return codecs.lookup(name or "utf-8")
    except LookupError, ValueError:
        raise RefusedError(
            f"{name!r} is not an encoding. Set --encoding (spec.input.encoding) to a codec name, "
            "such as cp1252 or utf-16."
        ) from None


def _check_commands(code: StreamingCode, input_spec: InputSpec) -> None:
    for role in ("mapper", *_REDUCE_ROLES):
        # An unset shell variable expands to an empty command, which would drop every line and succeed.
        if (command := getattr(code, role)) is not None and not command.strip():
            raise RefusedError(
                f"The {role} is an empty command. To copy lines unchanged, set --{role} "
                f"(spec.code.streaming.{role}) to `cat`."
            )
    if input_spec.format and not INPUT_FORMATS[input_spec.format].is_text:
        raise RefusedError(
            f"Streaming commands receive raw lines, so they cannot read the format `{input_spec.format}`. "
            "Change --input-format (spec.input.format), or write the job in Python."
        )


def _check_utf8(value: object) -> None:
    """Reject lone surrogates in `value`. A shell argument may contain any bytes, unlike an RPC message."""
    match value:
        case dict() | list() | tuple():
            for element in value.items() if isinstance(value, dict) else value:
                _check_utf8(element)
        case str() if _SURROGATE.search(value):
            raise RefusedError(f"{value!r:.200} is not valid UTF-8 text. Rename it, or encode it as UTF-8.")


def validate_step(step: object) -> None:
    """Raise RefusedError unless `step` is a Step with valid and consistent arguments."""
    if not isinstance(step, Step):
        raise RefusedError(f"{step!r:.80} is not a Step. Write Step(mapper, reducer).")
    for role, arguments in SIGNATURES.items():
        _check_role(role, getattr(step, role), arguments)
    for first_name, second_name in _MUTUALLY_EXCLUSIVE_ARGUMENTS:
        if getattr(step, first_name) and getattr(step, second_name):
            raise RefusedError(f"`{first_name}` and `{second_name}` are mutually exclusive. Remove one.")
    _check_settings(step)
    _check_combiner(step)
    _check_sort_values(step)
    for name in _SHUFFLE_ARGUMENTS:
        if getattr(step, name) and step.reducer is None:
            raise RefusedError(
                f"`{name}` has no effect in a step without a reducer, which has no shuffle. "
                "To shuffle and sort only, add `reducer = podfold.Identity()`."
            )


def get_step_inputs(step: Step) -> Sequence[object]:
    """Return `step.inputs` as a sequence, which is empty if the step has the default input."""
    if step.inputs is None:
        return ()
    return step.inputs if isinstance(step.inputs, list | tuple) else [step.inputs]


def _check_role(role: str, function: object, arguments: Sequence[str]) -> None:
    if function is None or (role == "sort_values" and isinstance(function, bool)):
        return
    if isinstance(function, type) and issubclass(function, Aggregate):
        raise RefusedError(
            f"`{role}` is the class {function.__name__}. Add parentheses: {function.__name__}()."
        )
    if isinstance(function, Aggregate):
        if role not in _REDUCE_ROLES:
            raise RefusedError(f"`{role}` is {function!r}, which is a reducer. Write reducer={function!r}.")
        return
    for built_in, aggregate_name in _AGGREGATE_EQUIVALENTS:
        if function is built_in and role in _REDUCE_ROLES:
            raise RefusedError(f"`{role}` is Python's {built_in.__name__}. Use podfold.{aggregate_name}().")
    _check_function(role, function, arguments, allows_class=role in _CLASS_ROLES)
    check_class_attributes(role, function if isinstance(function, type) else type(function))
    if role in _REDUCE_ROLES:
        from podfold.job.validation.value_passes import check_single_pass

        check_single_pass(role, function)


def _check_settings(step: Step) -> None:
    min_partitions = 0 if step.reducer is None else 1
    partitions = min_partitions if step.partitions is None else step.partitions
    if type(partitions) is not int or not min_partitions <= partitions <= MAX_PARTITIONS:
        raise RefusedError(
            f"`partitions` is {partitions!r:.80}. Expected an int from 1 to {MAX_PARTITIONS:,}."
        )
    if not isinstance(step.total_order, bool):
        raise RefusedError(f"`total_order` is {step.total_order!r:.80}. Expected True or False.")
    inputs = get_step_inputs(step)
    are_valid = all(isinstance(value, str | PathLike | Step | StepResult | JobInputs) for value in inputs)
    if step.inputs is not None and not (inputs and are_valid):
        raise RefusedError(
            f"`inputs` is {step.inputs!r:.80}. "
            "Expected paths, earlier steps or their results, or task.inputs."
        )


def _check_combiner(step: Step) -> None:
    if hasattr(step.combiner, "close"):
        raise RefusedError(
            "`combiner` has a close() method, but a combiner must yield each key's pairs when it is called "
            "with that key. Use a separate function as the combiner, or remove it."
        )
    if _list_named_roles(step.reducer) == ["combiner"] and _list_named_roles(step.combiner) == ["reducer"]:
        raise RefusedError("The combiner and the reducer are swapped. Write Step(mapper, reducer, combiner).")
    if step.combiner is None or step.combiner == step.reducer:
        return
    if step.reducer is None:
        raise RefusedError(
            "There is a `combiner` but no `reducer`. A combiner may run zero or more times, "
            "so the final result requires a reducer: add `reducer = combiner`."
        )
    if isinstance(step.reducer, Aggregate):
        raise RefusedError(f"The reducer {step.reducer!r} determines its own combiner. Remove `combiner`.")
    if isinstance(step.combiner, Aggregate) and not step.combiner.is_valid_combiner:
        raise RefusedError(
            f"{step.combiner!r} can only be the reducer. A combiner may run again on its own output, "
            "which Sum(), Min(), Max(), Distinct() and TopK(n) allow."
        )


def _list_named_roles(function: object) -> list[str]:
    """Return those of `combiner` and `reducer` that occur in the name of `function`."""
    return [role for role in _REDUCE_ROLES if role in getattr(function, "__name__", "").lower()]


def _check_sort_values(step: Step) -> None:
    for function in (step.reducer, step.combiner):
        if step.sort_values and isinstance(function, Aggregate) and not function.allows_sort_values:
            raise RefusedError(f"`sort_values` has no effect with {function!r}. Remove one of them.")


def _check_function(role: str, function: object, arguments: Sequence[str], *, allows_class: bool) -> None:
    """Raise RefusedError if `function` cannot be called as `role(*arguments)`, or would lose pairs.

    With `allows_class`, it may be a class with `__call__` and an optional `close` method.
    """
    if not callable(function):
        raise RefusedError(
            f"`{role}` is {function!r:.80}. It must be a function: def {role}({', '.join(arguments)})."
        )
    if not (allows_class and isinstance(function, type)):
        if allows_class and isinstance(function, functools.partial) and isinstance(function.func, type):
            raise RefusedError(
                f"`{role}` is a partial of a class. Pass an instance: {function.func.__name__}(…)."
            )
        check_arguments(role, function, arguments)
        _check_body(role, function)
        if allows_class and inspect.ismethod(close := getattr(function, "close", None)):
            _check_function(f"{role}.close", close, (), allows_class=False)
        return
    if "__call__" not in dir(function):
        raise RefusedError(
            f"`{role}` is the class {function.__name__}, which needs a method "
            f"__call__(self, {', '.join(arguments)})."
        )
    check_arguments(function.__name__, function, ())
    for name, method_arguments in (("__call__", arguments), ("close", ())):
        if inspect.isfunction(method := inspect.getattr_static(function, name, None)):
            check_arguments(f"{function.__name__}.{name}", method, ("self", *method_arguments))
            _check_body(f"{function.__name__}.{name}", method)


def check_arguments(role: str, function: Callable[..., Any], arguments: Sequence[str]) -> None:
    """Raise RefusedError if the signature of `function` does not accept the positional `arguments`."""
    try:
        signature = inspect.signature(function, follow_wrapped=False, annotation_format=Format.STRING)
    except TypeError, ValueError:
        return  # Some built-in functions have no signature.
    try:
        signature.bind(*arguments)
    except TypeError:
        raise RefusedError(
            f"{_format_location(function)}`{role}` takes ({', '.join(signature.parameters)}), "
            f"but it is called as {role}({', '.join(arguments)})."
        ) from None


def _check_body(role: str, function: Callable[..., Any]) -> None:
    """Raise RefusedError if `function` is async, or is a generator whose return value may contain pairs."""
    body = _unwrap_callable(function)
    if inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body):
        raise RefusedError(
            f"{_format_location(body)}`{role}` is async. "
            "Define it with `def`, and call asyncio.run inside it."
        )
    body = getattr(body, "__func__", body)
    syntax = inspect.isfunction(body) and inspect.isgeneratorfunction(body) and find_function_syntax(body)
    for value in list_return_values(syntax.node) if syntax else ():
        if _may_contain_pairs(value):
            raise RefusedError(
                f"{_format_location(body, value.lineno)}`{role}` is a generator that also returns a value, "
                "which is discarded. Use `yield` or `yield from` for every pair, and only a bare `return`."
            )


def _may_contain_pairs(value: ast.expr) -> bool:
    """Return False for a constant, an empty collection and the result of a `yield`."""
    match value:
        case ast.Constant() | ast.Yield() | ast.YieldFrom() | ast.List([]) | ast.Tuple([]) | ast.Dict([]):
            return False
        case ast.Call(ast.Name("list" | "tuple" | "dict" | "set" | "iter"), arguments):
            return any(map(_may_contain_pairs, arguments))
        case ast.IfExp(_, body, orelse):
            return _may_contain_pairs(body) or _may_contain_pairs(orelse)
    return True


def _unwrap_callable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function that runs when `function`, which may be a partial or an instance, is called."""
    while isinstance(function, functools.partial):
        function = function.func
    return function if inspect.isroutine(function) else type(function).__call__


def _format_location(function: Callable[..., Any], line: int | None = None) -> str:
    """Return the prefix `FILE, line N: ` for an error message, or "" if `function` has no code object."""
    code = getattr(_unwrap_callable(function), "__code__", None)
    return f"{code.co_filename.rpartition('/')[2]}, line {line or code.co_firstlineno}: " if code else ""
