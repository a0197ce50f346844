"""The AST of a function object, for the checks that run before any task."""

import ast
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

type FunctionNode = ast.FunctionDef | ast.Lambda

_SCOPE_TYPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class FunctionSyntax(NamedTuple):
    node: FunctionNode
    module_tree: ast.Module


def find_function_syntax(function: FunctionType) -> FunctionSyntax | None:
    """Return None if `function` has no source, as with `exec` or a script on standard input."""
    try:
        module_tree, nodes_by_line = _parse_module("".join(inspect.findsource(function)[0]))
    except OSError, SyntaxError:
        return None
    code = function.__code__
    nodes = [node for node in nodes_by_line.get(code.co_firstlineno, ()) if _is_source_of(node, code)]
    return FunctionSyntax(nodes[-1], module_tree) if nodes else None


def walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the descendants of `node`, without those of nested functions and classes."""
    pending = list(ast.iter_child_nodes(node))
    for child in pending:
        yield child
        if not isinstance(child, _SCOPE_TYPES):
            pending += ast.iter_child_nodes(child)


def is_generator(node: FunctionNode) -> bool:
    return any(isinstance(child, ast.Yield | ast.YieldFrom) for child in walk_scope(node))


def list_return_values(node: FunctionNode) -> list[ast.expr]:
    if isinstance(node, ast.Lambda):
        return [node.body]
    return [child.value for child in walk_scope(node) if isinstance(child, ast.Return) and child.value]


def list_positional_names(node: FunctionNode) -> list[str]:
    return [parameter.arg for parameter in (*node.args.posonlyargs, *node.args.args)]


@functools.lru_cache(maxsize=8)
def _parse_module(source: str) -> tuple[ast.Module, dict[int, list[FunctionNode]]]:
    """Return the tree, and its functions by `co_firstlineno`, with outer functions before inner ones."""
    module_tree = ast.parse(source)
    nodes_by_line: dict[int, list[FunctionNode]] = {}
    for node in ast.walk(module_tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first_node = [*getattr(node, "decorator_list", ()), node][0]
            nodes_by_line.setdefault(first_node.lineno, []).append(node)
    return module_tree, nodes_by_line


def _is_source_of(node: FunctionNode, code: CodeType) -> bool:
    if list_positional_names(node) != list(code.co_varnames[: code.co_argcount]):
        return False
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name
    # Several lambdas can begin on one line, so compare source positions. Synthetic ones have no width.
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    positions = [(line, column) for line, _, column, end_column in code.co_positions() if end_column]
    return code.co_name == "<lambda>" and bool(positions) and all(start <= item < end for item in positions)
