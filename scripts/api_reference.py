"""Builds the Python API reference from the signatures and docstrings of the public names."""

import inspect
import re
from annotationlib import Format
from collections.abc import Iterator

import podfold
import podfold.testing
from podfold.api import Options

_INTRODUCTION = (
    "Every public name of the package `podfold`. [Writing jobs](writing-jobs.md) explains them with examples."
)


def render_api_reference(notice: str) -> str:
    """Return the Markdown of docs/api.md, which begins with the comment `notice`."""
    members = {name: getattr(podfold, name) for name in podfold.__all__}
    members |= {"testing.run": podfold.testing.run, "testing.Pairs": podfold.testing.Pairs}
    sections = [f"<!-- {notice} -->\n# Python API", _INTRODUCTION]
    for name in sorted(members, key=str.lower):
        sections += _describe_member(name, members[name])
    return "\n\n".join(sections) + "\n"


def _describe_member(name: str, member: object) -> Iterator[str]:
    yield f"## podfold.{name}"
    is_exception = isinstance(member, type) and issubclass(member, Exception)
    if callable(member) and not is_exception and member is not podfold.testing.Pairs:
        yield f"```text\n{_format_signature(name, member)}\n```"
    yield inspect.getdoc(member) or ""
    if member is podfold.run:
        options = inspect.get_annotations(Options, format=Format.STRING)
        yield (
            "`options` are the [flags of `podfold run`](commands.md): "
            + ", ".join(f"`{option}`" for option in options)
            + "."
        )
    if not inspect.isfunction(member) and (rows := list(_describe_methods(member))):
        yield "\n".join(["| Member | Description |", "|---|---|", *rows])


def _describe_methods(member: object) -> Iterator[str]:
    """Yield a table row for each public method and property of the class or instance `member`."""
    for name, attribute in vars(member if isinstance(member, type) else type(member)).items():
        if not name.startswith("_") and (inspect.isfunction(attribute) or isinstance(attribute, property)):
            label = name if isinstance(attribute, property) else _format_signature(name, attribute)
            yield f"| `{label}` | {' '.join((inspect.getdoc(attribute) or '').split())} |"


def _format_signature(name: str, function: object) -> str:
    """Return the parameters and defaults of `function`. Its annotations use private aliases, so omit them."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty) for parameter in signature.parameters.values()
    ]
    text = str(signature.replace(parameters=parameters, return_annotation=inspect.Signature.empty))
    return name + re.sub(r"^\(self(, )?", "(", text)
