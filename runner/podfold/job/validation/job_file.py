"""Lint of a job file: syntax errors, and top-level names that misspell a Step argument."""

import ast
import difflib
import functools
import symtable
from collections.abc import Iterator, Mapping
from types import FunctionType

from podfold.common.errors import RefusedError
from podfold.job.aggregates import Aggregate
from podfold.job.ignored_names import STEP_ARGUMENTS as STEP_ARGUMENTS
from podfold.job.ignored_names import check_module_names, check_no_mrjob_class
from podfold.job.syntax_trees import FunctionNode, is_generator, list_positional_names, list_return_values
from podfold.job.tracebacks import format_user_traceback
from podfold.job.validation.steps import SIGNATURES, check_arguments

_PRIMARY_NAMES = ("mapper", "batch_mapper", "combiner", "reducer", "steps")
_FUNCTION_NAMES = (*_PRIMARY_NAMES, "partitioner", "partition_by", "sort_values")
_ROLE_BY_STEM = {"map": "mapper", "reduc": "reducer", "combin": "combiner"}

_ROLE_BY_VERB = {"map": "mapper", "reduce": "reducer", "combine": "combiner"}

# difflib ratios. A typo is one wrong letter, or two swapped ones, in the shortest of the names.
_TYPO_RATIO = 0.83
_SIMILAR_RATIO = 0.75
_MAX_TYPO_LENGTH_DIFFERENCE = 3


def lint_job_source(source: bytes | str, file_name: str, names: Mapping[str, object] | None = None) -> None:
    """Raise RefusedError if `source` has a syntax error, has a misspelled name or defines no job.

    The file is not executed. `names` is its global namespace, if the caller has already imported it.
    """
    try:
        tree = ast.parse(source, file_name)
        compile(tree, file_name, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise RefusedError(f"The job's code has a syntax error:\n{format_user_traceback(error)}") from None
    if names is None:
        if any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree)):
            return
        symbols = symtable.symtable(ast.unparse(tree), file_name, "exec").get_symbols()
        names = dict.fromkeys(symbol.get_name() for symbol in symbols if symbol.is_local())
    check_module_names(tree, file_name, names)
    if "steps" in names:
        _check_no_top_level_settings(tree, file_name)
        return
    defined_names = {*names, "mapper"} if "batch_mapper" in names else set(names)
    for name, definition in _list_unused_definitions(tree):
        intended_name = _find_intended_name(name, definition, names.get(name))
        if intended_name and intended_name not in defined_names:
            raise RefusedError(
                f"{file_name}, line {definition.lineno}: nothing uses `{name}`. "
                f"Did you mean `{intended_name}`? If not, rename it to `_{name}`."
            )
    if defined_names.isdisjoint(_PRIMARY_NAMES):
        check_no_mrjob_class(tree, file_name)
        raise RefusedError(
            f"{file_name} defines none of `mapper`, `batch_mapper`, `reducer` and `steps`. "
            "Define at least one, such as `def mapper(key, value):`, which yields pairs."
        )


def _check_no_top_level_settings(tree: ast.Module, file_name: str) -> None:
    """Reject an unused top-level setting in a job with `steps`, where it would be silently ignored.

    An unused function is allowed, since it may be left over from an experiment.
    """
    used_names = {node.id for node in _list_name_loads(tree)}
    for name, definition in _iterate_definitions(tree):
        if name in STEP_ARGUMENTS and name not in (*_PRIMARY_NAMES, *used_names):
            raise RefusedError(
                f"{file_name}, line {definition.lineno}: `{name}` has no effect in a job with `steps`. "
                f"Pass it to a step, as in Step(…, {name}={name}), or rename it to `_{name}`."
            )


def _list_name_loads(tree: ast.Module) -> list[ast.Name]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]


def _list_unused_definitions(tree: ast.Module) -> list[tuple[str, ast.stmt | ast.expr]]:
    definitions = list(_iterate_definitions(tree))
    # `combiner = reduce` does not show that `reduce` was named on purpose.
    aliases = [definition for name, definition in definitions if name.startswith("combin")]
    used_names = {node.id for node in _list_name_loads(tree) if node not in aliases}
    return [(name, definition) for name, definition in definitions if name not in used_names]


def _iterate_definitions(tree: ast.Module) -> Iterator[tuple[str, ast.stmt | ast.expr]]:
    """Yield the name and the node of each top-level definition or assignment, excluding imports."""
    for node in tree.body:
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                yield name, node
            case ast.Assign(targets=targets, value=value):
                yield from ((target.id, value) for target in targets if isinstance(target, ast.Name))
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                yield name, value


def _find_intended_name(name: str, definition: ast.stmt | ast.expr, value: object) -> str | None:
    """Return the Step argument that the unused `name` misspells. `value` is None if the file has not run."""
    if name in STEP_ARGUMENTS or name.startswith("_") or name.isupper():
        return None
    name = name.lower()
    match definition:
        case ast.List(elts=[first, *_]) | first if _is_step_call(first):
            return "steps"
        case ast.Constant(value=bool()):
            return _find_misspelled_name(name, ("sort_values", "total_order"))
        case ast.Constant(value=int()):
            return _find_misspelled_name(name.removeprefix("num_"), ("partitions",))
        case ast.Constant(value=str()) | ast.List():
            return _find_misspelled_name(name, ("inputs",))
    is_defined_in_file = isinstance(
        definition, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda
    )
    if not (is_defined_in_file or callable(value) or isinstance(value, Aggregate)):
        return None
    if is_defined_in_file and (role := _ROLE_BY_VERB.get(name, name)) in _FUNCTION_NAMES:
        return role
    # `mapped` and `reducing` are words, so the name alone is no evidence of a mistake.
    misspelled_role = None if name.endswith(("ed", "ing")) else _find_misspelled_name(name, _FUNCTION_NAMES)
    close_roles = difflib.get_close_matches(name, _FUNCTION_NAMES, cutoff=_SIMILAR_RATIO)
    similar_roles = [role for role in close_roles if role[0] == name[0]]
    similar_roles += (role for stem, role in _ROLE_BY_STEM.items() if name.startswith(stem))
    for role in [misspelled_role] if misspelled_role else similar_roles:
        if _can_serve_as_role(role, definition, value, is_typo=bool(misspelled_role)):
            return role
    return None


def _find_misspelled_name(name: str, candidates: tuple[str, ...]) -> str | None:
    matches = difflib.get_close_matches(name, candidates, cutoff=_TYPO_RATIO)
    return next((match for match in matches if len(name) - len(match) <= _MAX_TYPO_LENGTH_DIFFERENCE), None)


def _can_serve_as_role(role: str, definition: ast.stmt | ast.expr, value: object, *, is_typo: bool) -> bool:
    """Return whether the definition could serve as `role`. A name that is no typo needs more evidence."""
    if role == "steps":
        return any(map(_is_step_call, ast.walk(definition)))
    match definition:
        case ast.FunctionDef() | ast.Lambda():
            parameters = list_positional_names(definition)
            required_count = len(parameters) - len(definition.args.defaults)
            has_arity = required_count <= len(SIGNATURES[role]) <= len(parameters)
            if role not in _PRIMARY_NAMES:
                return has_arity and (is_typo or parameters[0] == SIGNATURES[role][0])
            return (has_arity and is_typo) or (bool(parameters) and _produces_pairs(definition))
        case ast.ClassDef(body=body, bases=bases):
            return (is_typo and bool(bases)) or any(getattr(node, "name", "") == "__call__" for node in body)
    if isinstance(value, FunctionType | functools.partial):
        try:
            check_arguments(role, value, SIGNATURES[role])
        except RefusedError:
            return False
        return True
    call_method = getattr(value if isinstance(value, type) else type(value), "__call__", None)  # noqa: B004
    return is_typo or isinstance(value, Aggregate) or isinstance(call_method, FunctionType)


def _produces_pairs(function: FunctionNode) -> bool:
    """Return whether `function` has the parameters of a mapper or reducer, or yields or returns pairs."""
    parameters = list_positional_names(function)
    if len(parameters) == 2 and (is_generator(function) or parameters[0] in ("key", "k", "_", "offset")):
        return True
    pairs = [node.value for node in ast.walk(function) if isinstance(node, ast.Yield)]
    for value in list_return_values(function):
        if isinstance(value, ast.List | ast.ListComp | ast.GeneratorExp):
            pairs += value.elts if isinstance(value, ast.List) else [value.elt]
    return any(isinstance(pair, ast.Tuple) and len(pair.elts) == 2 for pair in pairs)


def _is_step_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in ("Step", "podfold.Step")
