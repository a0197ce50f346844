"""Names that podfold would silently ignore: mrjob's, and upper-case spellings of its own settings."""

import ast
import dataclasses
import re
from collections.abc import Collection, Iterator
from types import FunctionType

from podfold.common.errors import RefusedError
from podfold.job.step import Step
from podfold.job.syntax_trees import find_function_syntax, walk_scope

STEP_ARGUMENTS = tuple(field.name for field in dataclasses.fields(Step))

MRJOB_REMEDY = (
    "Define `mapper`, `combiner` and `reducer` as top-level functions without `self`, "
    "and `steps` as a list of podfold.Step. docs/hadoop.md has the equivalent of each mrjob feature."
)


def _list_hook_remedies(role: str) -> Iterator[tuple[str, str]]:
    class_remedy = f"Make `{role}` a class with a method __call__"
    yield f"{role}_init", f"{class_remedy}, and put this code in its __init__."
    yield (
        f"{role}_final",
        "Yield each key's pairs from `combiner` itself, or use a mapper class with a close() method."
        if role == "combiner"
        else f"{class_remedy}, and put this code in its close() method.",
    )
    yield f"{role}_cmd", f"Run the command with --{role} (spec.code.streaming.{role})."
    yield f"{role}_pre_filter", f"Filter in `{role}`, or use a pipeline in --{role} (spec.code.streaming)."


_HOOK_REMEDIES = {
    **dict(item for role in ("mapper", "combiner", "reducer") for item in _list_hook_remedies(role)),
    "mapper_raw": "Use `mapper` with --input-format file (spec.input.format).",
}
_INPUT_REMEDY = "Use --input-format (spec.input.format), or parse the record in `mapper`."
_OUTPUT_REMEDY = "Use --output-format (spec.output.format)."
_SETTING_REMEDIES = {
    "INPUT_PROTOCOL": _INPUT_REMEDY,
    "HADOOP_INPUT_FORMAT": _INPUT_REMEDY,
    "OUTPUT_PROTOCOL": _OUTPUT_REMEDY,
    "HADOOP_OUTPUT_FORMAT": _OUTPUT_REMEDY,
    "INTERNAL_PROTOCOL": "Delete it: keys and values keep their Python types between tasks.",
    "JOBCONF": "Use `partitions`, `partition_by` and `sort_values`, or -p NAME=VALUE (spec.params).",
    "LIBJARS": "Delete it, and declare Python packages with --requirement (spec.requirements).",
    **dict.fromkeys(("FILES", "DIRS", "ARCHIVES"), "Use --file (spec.files)."),
}
_REMEDIES = {
    **_HOOK_REMEDIES,
    **_SETTING_REMEDIES,
    # mrjob also takes these settings as lower-case methods.
    **{
        name.lower(): remedy for name, remedy in _SETTING_REMEDIES.items() if "_" in name or name == "JOBCONF"
    },
    **dict.fromkeys(
        ("configure_args", "configure_options"), "Read task.params, and set -p NAME=VALUE (spec.params)."
    ),
    **{
        name.upper(): f"Write `{name} = …` at the top level, or Step(…, {name}=…) in a job with `steps`."
        for name in STEP_ARGUMENTS
        if name not in ("inputs", "partitions")  # A script that calls `podfold.run` may import these.
    },
}


def check_module_names(tree: ast.Module, file_name: str, defined_names: Collection[str]) -> None:
    """Raise RefusedError for an ignored name that the module defines and never uses."""
    used_names = _collect_used_names(tree)
    for name, line in _list_module_definitions(tree):
        is_redundant = name.isupper() and name.lower() in STEP_ARGUMENTS and name.lower() in defined_names
        if name in _REMEDIES and name not in used_names and not is_redundant:
            raise RefusedError(
                f"{file_name}, line {line}: podfold does not read `{name}`. {_REMEDIES[name]} "
                f"If the name is intended, rename it to `_{name}`."
            )


def check_class_attributes(role: str, function_class: type) -> None:
    """Raise RefusedError for an ignored attribute of a mapper or reducer class that its code never uses."""
    attributes = {name: value for base in function_class.__mro__[::-1] for name, value in vars(base).items()}
    names = [name for name in _REMEDIES if attributes.get(name) is not None and attributes[name] is not False]
    if not names:
        return
    methods = [value for value in attributes.values() if isinstance(value, FunctionType)]
    trees = {syntax.module_tree for method in methods if (syntax := find_function_syntax(method))}
    used_names = set().union(*map(_collect_used_names, trees))
    for name in names:
        if trees and name not in used_names:
            raise RefusedError(
                f"`{role}` has the attribute {function_class.__name__}.{name}, which podfold does not read. "
                f"{_REMEDIES[name]} If the name is intended, rename it to `_{name}`."
            )


def check_no_mrjob_class(tree: ast.Module, file_name: str) -> None:
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and any(ast.unparse(base).endswith("MRJob") for base in node.bases):
            raise RefusedError(f"{file_name}, line {node.lineno}: `{node.name}` is an MRJob. {MRJOB_REMEDY}")


def find_step_argument_remedy(error_message: str) -> str | None:
    """Return the remedy if `error_message` is the TypeError for a call such as Step(mapper_init=…)."""
    match = re.match(r"Step\.__init__\(\) got an unexpected keyword argument '(\w+)'", error_message)
    return _REMEDIES.get(match[1]) if match else None


def _list_module_definitions(tree: ast.Module) -> Iterator[tuple[str, int]]:
    for node in walk_scope(tree):
        match node:
            case ast.FunctionDef(name=name):
                yield name, node.lineno
            case ast.ImportFrom(names=aliases):
                # An imported constant may configure the module that defines it.
                imported_names = (alias.asname or alias.name for alias in aliases)
                yield from ((name, node.lineno) for name in imported_names if name in _HOOK_REMEDIES)
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                if isinstance(value, ast.Constant) and not value.value:
                    continue  # False and None select the default.
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    names = getattr(target, "elts", [target])
                    yield from ((name.id, node.lineno) for name in names if isinstance(name, ast.Name))


def _collect_used_names(tree: ast.Module) -> set[str]:
    """Return the variables and attributes that `tree` reads, and its strings, which getattr could take."""
    used_names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Load()) | ast.Attribute(attr=name, ctx=ast.Load()):
                used_names.add(name)
            case ast.Constant(value=str(name)):
                used_names.add(name)
    return used_names
