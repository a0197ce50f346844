"""Detects a reducer or combiner that iterates over `values` after it has exhausted that iterator.

This is a must-analysis of the function's AST: it reports a pass only if `values` is exhausted on every path
that reaches the pass. A call or construct that it does not model is assumed to read nothing.
"""

import ast
import builtins
import inspect
from annotationlib import Format
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath
from types import FunctionType

from podfold.common.errors import RefusedError
from podfold.job.syntax_trees import (
    FunctionSyntax,
    find_function_syntax,
    is_generator,
    list_positional_names,
    walk_scope,
)
from podfold.job.validation.abstract_values import (
    Constant,
    Instance,
    Items,
    Kind,
    UserFunction,
    Value,
    convert_object,
    get_attribute,
    get_qualified_name,
    list_imports,
)
from podfold.job.validation.library_calls import (
    TYPE_TESTS,
    find_consumed_argument,
    infer_result,
    is_consuming_method,
)

type _Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class _SecondPassError(Exception):
    """The arguments are the locations of the first and the second pass."""


@dataclass(frozen=True)
class _State:
    """What holds on every path to a point in a function."""

    variables: dict[str, Value]
    first_pass: str | None = None  # The location of the pass that has exhausted `values`.
    is_iterating: bool = False  # That pass is an enclosing loop.


def check_single_pass(role: str, function: object) -> None:
    """Raise RefusedError if `function(key, values)` provably makes two passes over `values`."""
    callee = convert_object(function)
    if isinstance(callee, Constant):
        callee = get_attribute(
            Instance(function if isinstance(function, type) else type(function)), "__call__"
        )
    if not isinstance(callee, UserFunction) or not (syntax := find_function_syntax(callee.function)):
        return
    try:
        with suppress(RecursionError):
            engine = _Interpreter(callee.function, syntax, _State({}), ())
            engine.consume(engine.call_user_function(callee, [None, Kind.VALUES], {}), syntax.node.body)
    except _SecondPassError as error:
        name = [*list_positional_names(syntax.node)[len(callee.arguments) + 1 :], "values"][0]
        raise RefusedError(
            f"{error.args[1]}: `{role}` iterates over `{name}` a second time; the first pass is at "
            f"{error.args[0]}. `{name}` is an iterator, so the second pass would miss values. "
            f"Begin the function with `{name} = list({name})`."
        ) from None


def _join_states(states: Sequence[_State]) -> _State:
    variables = {
        name: value
        for name, value in states[0].variables.items()
        if all(state.variables.get(name) == value for state in states[1:])
    }
    is_exhausted = all(state.first_pass for state in states)
    is_iterating = any(state.is_iterating for state in states)
    return _State(variables, states[0].first_pass if is_exhausted else None, is_iterating)


def _list_first_items(iterable: Value) -> Sequence[Value]:
    """Return the first two items of `iterable` if it is known to have that many."""
    match iterable:
        case Items(items) if len(items) > 1:
            return items[:2]
        case Constant(tuple() | list() | range() | dict() | set() as items) if len(items) > 1:
            return [None, None]
    return []


def _get_truth(value: Value) -> bool | None:
    return bool(value.value) if isinstance(value, Constant) and isinstance(value.value, int | None) else None


def _list_jump_types(loop: ast.For) -> set[type[ast.AST]]:
    """Return which of `return`, `break` and `continue` can end an iteration of `loop`."""
    inner_loops = [node for node in walk_scope(loop) if isinstance(node, ast.For | ast.While)]
    inner_nodes = {node for inner in inner_loops for child in inner.body for node in ast.walk(child)}
    nodes = (node for node in walk_scope(loop) if isinstance(node, ast.Return) or node not in inner_nodes)
    return {ast.Return, ast.Break, ast.Continue}.intersection(map(type, nodes))


class _Interpreter(ast.NodeVisitor):
    """Interprets one call of a function. Visiting an expression returns its `Value`."""

    def __init__(
        self, function: FunctionType, syntax: FunctionSyntax, state: _State, callers: tuple[FunctionType, ...]
    ) -> None:
        self._function = function
        self._syntax = syntax
        self._callers = callers
        self._state = state
        self._is_reachable = True
        self._returns: list[tuple[_State, Value]] = []
        # A nested function can rebind these at any time.
        declarations = (node for node in ast.walk(syntax.node) if isinstance(node, ast.Nonlocal | ast.Global))
        self._shared_names = {name for node in declarations for name in node.names}

    def consume(self, iterable: Value, location: ast.expr | list[ast.stmt]) -> None:
        """Record a pass over all of `iterable`, at an expression or at the last statement of a block."""
        if iterable not in (Kind.VALUES, Kind.VALUES_PREFIX):
            return
        node = location[-1] if isinstance(location, list) else location
        description = f"{PurePath(self._function.__code__.co_filename).name}, line {node.lineno}"
        if self._state.first_pass:
            raise _SecondPassError(self._state.first_pass, description)
        if iterable is Kind.VALUES:
            self._state = replace(self._state, first_pass=description)

    def call_user_function(
        self, callee: UserFunction, arguments: Sequence[Value], keywords: dict[str, Value]
    ) -> Value:
        function = callee.function
        if function in self._callers or not (syntax := find_function_syntax(function)):
            return None
        try:
            signature = inspect.signature(function, follow_wrapped=False, annotation_format=Format.STRING)
            bound = signature.bind(*callee.arguments, *arguments, **(callee.keywords | keywords))
        except TypeError:
            return None
        variables = {
            name: Items(value) if isinstance(value, tuple) else None if isinstance(value, dict) else value
            for name, value in bound.arguments.items()
        }
        state = replace(self._state, variables=variables)
        state, result = _Interpreter(function, syntax, state, (*self._callers, function))._run_body()
        if is_generator(syntax.node):  # Its body runs when the caller iterates over it.
            return Kind.VALUES if state.first_pass and not self._state.first_pass else None
        self._state = replace(state, variables=self._state.variables)
        return result

    def _run_body(self) -> tuple[_State, Value]:
        body = self._syntax.node.body
        self._run_block([*body, ast.Return()] if isinstance(body, list) else [ast.Return(body)])
        states, results = zip(*self._returns or [(_State({}), None)], strict=True)
        return _join_states(states), results[0] if results.count(results[0]) == len(results) else None

    def _run_block(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            if self._is_reachable:
                self.visit(node)

    def _run_branches(self, *branches: Iterable[ast.AST] | Callable[[], None]) -> None:
        """Interpret alternatives, of which exactly one runs, and join their states."""
        initial_state = self._state
        if initial_state.is_iterating:  # A loop over `values` may conditionally read the remaining ones.
            initial_state = _State(initial_state.variables)
        final_states = []
        for branch in branches:
            self._state, self._is_reachable = initial_state, True
            branch() if callable(branch) else self._run_block(branch)
            if self._is_reachable:
                final_states.append(self._state)
        self._is_reachable = bool(final_states)
        self._state = _join_states(final_states or [initial_state])

    def _run_conditional(self, test: ast.expr, body: Sequence[ast.AST], orelse: Sequence[ast.AST]) -> None:
        if (truth := _get_truth(self.visit(test))) is None:
            self._run_branches(body, orelse)
        else:
            self._run_block(body if truth else orelse)

    def _run_loop(
        self, iterable: Value, node: ast.For | ast.comprehension, run_body: Callable[[], None]
    ) -> None:
        """Interpret a loop over all of `iterable`, or over an unknown number of items if that is None."""
        self._invalidate_variables(node)
        if items := _list_first_items(iterable):
            for item in items:
                self._assign_target(node.target, item)
                self._run_branches(run_body)
                self._is_reachable = True
        elif iterable is Kind.VALUES:
            self.consume(iterable, node.iter)
            final_state = self._state
            self._state = replace(final_state, is_iterating=True)
            run_body()
            self._state, self._is_reachable = final_state, True
        else:
            self.consume(iterable, node.iter)
            self._run_branches(run_body, [])
        self._invalidate_variables(node)

    def _invalidate_variables(self, node: ast.AST) -> None:
        """Make every variable that `node` binds unknown."""
        names = set()
        for child in (node, *walk_scope(node)):
            match child:
                case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.MatchMapping(rest=str(name)):
                    names.add(name)
                case _ if not isinstance(child, ast.alias):
                    names.add(getattr(child, "name", ""))
        self._set_variables(dict.fromkeys(names))

    def _set_variables(self, variables: dict[str, Value]) -> None:
        self._state = replace(self._state, variables=self._state.variables | variables)

    def _assign_target(self, target: ast.expr, value: Value) -> None:
        match target, value:
            case ast.Name(id=name), _:
                self._set_variables({name: value})
            case ast.Tuple(elts=targets) | ast.List(elts=targets), Items(items) if len(items) == len(targets):
                for item_target, item in zip(targets, items, strict=True):
                    self._assign_target(item_target, item)
            case _:
                if isinstance(target, ast.Tuple | ast.List):
                    self.consume(value, target)
                self._invalidate_variables(target)

    def visit_Return(self, node: ast.Return) -> None:
        result = self.visit(node.value) if node.value else None
        self._returns.append((self._state, result))
        self._is_reachable = False

    def visit_Raise(self, node: ast.Raise | ast.Break | ast.Continue) -> None:
        self._is_reachable = False

    visit_Break = visit_Continue = visit_Raise

    def visit_If(self, node: ast.If) -> None:
        self._run_conditional(node.test, node.body, node.orelse)

    def visit_Match(self, node: ast.Match) -> None:
        self.visit(node.subject)
        for case in node.cases:
            self._invalidate_variables(case.pattern)
        self._run_branches(*(case.body for case in node.cases), [])

    def visit_For(self, node: ast.For) -> None:
        iterable, jump_types = self.visit(node.iter), _list_jump_types(node)
        run_body = partial(self._run_block, node.body)
        if jump_types <= ({ast.Continue} if iterable is Kind.VALUES else set()):
            self._run_loop(iterable, node, run_body)
        else:
            self._run_loop(None, node, run_body)
            if ast.Break not in jump_types:
                self.consume(iterable, node.iter)
        self._run_branches(node.orelse, *([[]] if ast.Break in jump_types else []))

    def visit_While(self, node: ast.While) -> None:
        self._invalidate_variables(node)
        self._run_branches([ast.If(node.test, node.body, [])], [])
        self._run_branches(node.orelse, [])
        self._invalidate_variables(node)

    def visit_Try(self, node: ast.Try | ast.TryStar) -> None:
        def run_handler(body: list[ast.stmt]) -> None:
            # The exception may have interrupted any pass, and an error path may drain `values` on purpose.
            first_pass, self._state = self._state.first_pass, _State(self._state.variables)
            self._invalidate_variables(node)
            self._run_block(body)
            self._state = replace(self._state, first_pass=first_pass)

        handlers = (partial(run_handler, handler.body) for handler in node.handlers)
        self._run_branches([*node.body, *node.orelse], *handlers)
        if node.finalbody:
            run_handler(node.finalbody)

    visit_TryStar = visit_Try

    def visit_With(self, node: ast.With) -> None:
        self._run_block(node.items)
        may_suppress = any("suppress" in ast.unparse(item) for item in node.items)
        self._run_branches(node.body, *([[]] if may_suppress else []))

    def visit_Assert(self, node: ast.Assert) -> None:
        self.visit(node.test)

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self._assign_target(target, value)

    def visit_AnnAssign(self, node: ast.AnnAssign | ast.NamedExpr) -> Value:
        value: Value = self.visit(node.value) if node.value else None
        if node.value:
            self._assign_target(node.target, value)
        return value

    visit_NamedExpr = visit_AnnAssign

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        self._set_variables(dict(list_imports(node)))

    visit_ImportFrom = visit_Import

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        self._set_variables({node.name: None})

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def visit_Lambda(self, node: ast.Lambda) -> None:
        """Skip the body of `node`, which does not run where the lambda is defined."""

    def visit_Constant(self, node: ast.Constant) -> Value:
        return Constant(node.value)

    def visit_Name(self, node: ast.Name) -> Value:
        name, function, code = node.id, self._function, self._function.__code__
        if not isinstance(node.ctx, ast.Load) or name in self._shared_names:
            self._set_variables({name: None})
        if name in self._state.variables or name in (*code.co_varnames, *code.co_cellvars):
            return self._state.variables.get(name)
        if name in code.co_freevars and function.__closure__:
            with suppress(ValueError):  # The cell is empty.
                return convert_object(function.__closure__[code.co_freevars.index(name)].cell_contents)
            return None
        for statement in self._syntax.module_tree.body:
            if getattr(statement, "is_lazy", False) and (value := dict(list_imports(statement)).get(name)):  # type: ignore[arg-type]
                return value
        namespace = function.__globals__ if name in function.__globals__ else vars(builtins)
        return convert_object(namespace[name]) if name in namespace else None

    def visit_Attribute(self, node: ast.Attribute) -> Value:
        return get_attribute(self.visit(node.value), node.attr)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Value:
        truth = _get_truth(self.visit(node.operand))
        return Constant(not truth) if truth is not None and isinstance(node.op, ast.Not) else None

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self._run_conditional(node.test, [node.body], [node.orelse])

    def visit_BoolOp(self, node: ast.BoolOp) -> Value:
        first, *rest = node.values
        remainder = ast.BoolOp(node.op, rest) if len(rest) > 1 else rest[0]
        value: Value = self.visit(first)
        if (truth := _get_truth(value)) is None:
            self._run_branches([remainder], [])
            return None
        return self.visit(remainder) if truth == isinstance(node.op, ast.And) else value

    def visit_Starred(self, node: ast.Starred | ast.YieldFrom) -> Value:
        value: Value = self.visit(node.value)
        self.consume(value, node)
        return value if isinstance(value, Items) else None

    visit_YieldFrom = visit_Starred

    def visit_Tuple(self, node: ast.Tuple | ast.List | ast.Set) -> Value:
        items = tuple(map(self.visit, node.elts))
        has_unknown_length = any(isinstance(element, ast.Starred) for element in node.elts)
        return Kind.COLLECTION if has_unknown_length or isinstance(node, ast.Set) else Items(items)

    visit_List = visit_Set = visit_Tuple

    def visit_ListComp(self, node: _Comprehension) -> Value:
        def run_clauses(index: int, iterable: Value) -> None:
            def run_body() -> None:
                self._run_block(clause.ifs[:1])
                if clause.ifs:
                    self._run_branches(run_inner_clauses, [])
                else:
                    run_inner_clauses()

            def run_inner_clauses() -> None:
                if index + 1 < len(node.generators):
                    run_clauses(index + 1, self.visit(node.generators[index + 1].iter))
                else:
                    self._run_block(
                        child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)
                    )

            clause = node.generators[index]
            self._run_loop(iterable, clause, run_body)

        first_iterable = self.visit(node.generators[0].iter)
        initial_state = self._state
        if isinstance(node, ast.GeneratorExp) and initial_state.first_pass:
            return first_iterable if first_iterable is Kind.VALUES else None
        run_clauses(0, first_iterable)
        if isinstance(node, ast.GeneratorExp):  # It reads nothing until it is consumed.
            is_exhausting, self._state = self._state.first_pass, initial_state
            return Kind.VALUES if is_exhausting else None
        self._state = replace(self._state, variables=initial_state.variables)
        return Kind.COLLECTION

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_Call(self, node: ast.Call) -> Value:
        if isinstance(node.func, ast.Attribute):
            receiver = self.visit(node.func.value)
            callee = get_attribute(receiver, node.func.attr)
            if is_consuming_method(receiver, node.func.attr):
                callee = Constant(list)
        else:
            callee = self.visit(node.func)
        arguments: list[Value] = []
        for argument in node.args:
            value = self.visit(argument)
            if not isinstance(argument, ast.Starred):
                arguments.append(value)
            elif isinstance(value, Items):
                arguments += value.items
            else:
                callee = None
        keywords = {keyword.arg or "": self.visit(keyword.value) for keyword in node.keywords}
        keywords.pop("", None)
        has_values = Kind.VALUES in (*arguments, *keywords.values())
        if isinstance(callee, UserFunction):
            return self.call_user_function(callee, arguments, keywords) if has_values else None
        name = get_qualified_name(callee)
        if has_values and name in TYPE_TESTS:  # The code that follows may be meant for a list.
            self._state = replace(self._state, variables={})
        self.consume(find_consumed_argument(name, arguments, keywords), node)
        return infer_result(name, arguments, keywords)
