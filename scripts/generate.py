"""Writes the generated files. Tests check that they are up to date."""

import shutil
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import yaml

from podfold_operator.crd import INT_OR_STRING, PRESERVE_UNKNOWN_FIELDS, Schema, build_definitions
from scripts.api_reference import render_api_reference
from scripts.command_reference import render_command_reference

ROOT = Path(__file__).parents[1]
NOTICE = "Written by `make generate`. Do not edit."
NAMESPACE = "podfold-system"


def render_crd_template() -> str:
    crds = yaml.safe_dump_all(build_definitions(), sort_keys=False, explicit_start=True, width=110)
    return f"{{{{- /* {NOTICE} */}}}}\n{{{{- if .Values.crds.install }}}}\n{crds}{{{{- end }}}}\n"


def render_resource_reference() -> str:
    lines = [f"<!-- {NOTICE} -->", "# Resources", "", "`kubectl explain mapreducejob.spec` shows the same."]
    for crd in build_definitions():
        names, version = crd["spec"]["names"], crd["spec"]["versions"][0]
        schema = version["schema"]["openAPIV3Schema"]
        lines += ["", f"## {names['kind']}", "", schema["description"], ""]
        lines += [
            f"API version `{crd['spec']['group']}/{version['name']}`, short name `{names['shortNames'][0]}`."
        ]
        for section, section_schema in schema["properties"].items():
            lines += ["", f"### {names['kind']} {section}", "", section_schema["description"], ""]
            lines += ["| Field | Type | Description |", "|---|---|---|", *_render_field_rows(section_schema)]
    return "\n".join(lines) + "\n"


def _render_field_rows(parent: Schema, prefix: str = "") -> Iterator[str]:
    """Yield a Markdown table row for each field under `parent`, recursively, with `prefix` on its path."""
    for name, schema in parent.get("properties", {}).items():
        path = prefix + name
        required = " **Required.**" if name in parent.get("required", ()) else ""
        if path == "jobTemplate.spec":
            yield f"| `{path}` | [a job's spec](#mapreducejob-spec) | {schema['description']}{required} |"
            continue
        yield f"| `{path}` | {_format_type_name(schema)} | {schema['description']}{required} |"
        yield from _render_field_rows(schema, f"{path}.")
        yield from _render_field_rows(schema.get("items", {}), f"{path}[].")


def _format_type_name(schema: Schema) -> str:
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    if "items" in schema:
        return f"list of {_format_type_name(schema['items'])}"
    if "additionalProperties" in schema:
        return f"map of {_format_type_name(schema['additionalProperties'])}"
    if INT_OR_STRING in schema:
        return "size"
    if PRESERVE_UNKNOWN_FIELDS in schema:
        return "object, as in a Pod"
    return "time" if schema.get("format") == "date-time" else str(schema["type"])


def render_install_manifest() -> str:
    command = ["helm", "template", "podfold", "charts/podfold", "--namespace", NAMESPACE, "--skip-tests"]
    rendered = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE, "labels": labels}}
    # Serialize the manifests again, so that the file does not depend on the Helm version's formatting.
    manifests = [namespace, *filter(None, yaml.safe_load_all(rendered))]
    return f"# {NOTICE}\n" + yaml.safe_dump_all(manifests, sort_keys=False, explicit_start=True, width=110)


# Output path -> function that renders the file. Only those in FROM_CHART require Helm.
FROM_TYPES = {
    "charts/podfold/templates/crds.yaml": render_crd_template,
    "docs/resources.md": render_resource_reference,
    "docs/api.md": partial(render_api_reference, NOTICE),
    "docs/commands.md": render_command_reference,
}
FROM_CHART = {"manifests/install.yaml": render_install_manifest}


def main() -> None:
    for path, render in FROM_TYPES.items():
        (ROOT / path).write_text(render())
    if not shutil.which("helm"):
        raise SystemExit(f"Install Helm to write {', '.join(FROM_CHART)} as well.")
    for path, render in FROM_CHART.items():
        (ROOT / path).write_text(render())


if __name__ == "__main__":
    main()
