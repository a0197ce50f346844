"""Collects the public names of the installed podfold. `generate.py` and the tests both call it."""

import ast
import inspect
import re
import subprocess
import sys
import typing
from annotationlib import Format
from pathlib import Path

import yaml
from prometheus_client import REGISTRY

import podfold
import podfold_operator.metrics

REPOSITORY = Path(podfold.__file__).parents[2]


def collect_public_names():
    return {
        "python_api": sorted(list_api_names()),
        "cli": sorted(list_cli_names()),
        "crd_fields": sorted(list_crd_fields()),
        "chart_values": sorted(list_key_paths(load_yaml("charts/podfold/values.yaml")[0])),
        "metrics": sorted(metric.name for metric in REGISTRY.collect() if metric.name.startswith("podfold")),
    }


def collect_string_literals():
    """Return every str constant in the source. Reasons and a few protocol names have no other registry."""
    paths = [path for package in (podfold, podfold_operator) for path in list_source_files(package)]
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def list_source_files(package):
    return Path(package.__file__).parent.rglob("*.py")


def list_api_names():
    members = {name: getattr(podfold, name) for name in podfold.__all__}
    for name, member in (members | {"testing.run": podfold.testing.run}).items():
        yield name
        if inspect.isfunction(member) or member in (podfold.Step, podfold.TopK):
            parameters = inspect.signature(member, annotation_format=Format.STRING).parameters.values()
            for index, parameter in enumerate(parameters):
                yield f"{name}({parameter.name})"
                if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                    yield f"{name}({parameter.name} at {index})"
    for name in ("Result", "StepResult"):
        attributes = [*dir(members[name]), *inspect.get_annotations(members[name], format=Format.STRING)]
        yield from (f"{name}.{attribute}" for attribute in attributes if not attribute.startswith("_"))
    yield from (
        f"task.{name}" for name in ("count", "params", "inputs", "input_path") if hasattr(podfold.task, name)
    )
    [options_type] = typing.get_args(inspect.get_annotations(podfold.run)["options"])
    yield from (f"run({option})" for option in options_type.__optional_keys__)


def list_cli_names():
    for command in re.findall(r"^│ ([a-z]+)  ", get_help(), re.MULTILINE):
        yield command
        # Only the first columns of the tables, since descriptions and examples also mention flags.
        for names in re.findall(r"^│[ *]{1,4}((?:[A-Z-][\w-]* )+)", get_help(command), re.MULTILINE):
            yield from (f"{command} {name}" for name in names.split() if name.startswith("-"))


def get_help(*arguments):
    command = [sys.executable, "-P", "-m", "podfold", *arguments, "--help"]
    environment = {"COLUMNS": "300", "PYTHONUTF8": "1", "PYTHONPATH": str(REPOSITORY / "runner")}
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True, env=environment).stdout


def list_crd_fields():
    for document in load_yaml("manifests/install.yaml"):
        if document["kind"] == "CustomResourceDefinition":
            for version in document["spec"]["versions"]:
                prefix = f"{document['metadata']['name']}/{version['name']}"
                yield from list_schema_fields(version["schema"]["openAPIV3Schema"], prefix)


def list_schema_fields(schema, prefix):
    for name, field_schema in schema.get("items", schema).get("properties", {}).items():
        yield f"{prefix}.{name}"
        yield from list_schema_fields(field_schema, f"{prefix}.{name}")


def list_key_paths(mapping, prefix=""):
    for key, value in mapping.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from list_key_paths(value, f"{prefix}{key}.")


def load_yaml(path):
    return list(filter(None, yaml.safe_load_all((REPOSITORY / path).read_bytes())))
