"""The CustomResourceDefinitions, generated from the spec and status structs.

msgspec's JSON Schema generator is not used because Kubernetes forbids `$ref` and typed `anyOf`.
"""

import json
from collections.abc import Iterator
from typing import Any

from msgspec import inspect

from podfold.common.quantity import SIZE_PATTERN
from podfold.schema.manifests import Manifest
from podfold.schema.pod_contract import FILES_DIRECTORY
from podfold.schema.spec import CRON_JOB_KIND, CRON_JOB_PLURAL, GROUP, JOB_KIND, JOB_PLURAL, VERSION, JobSpec
from podfold.schema.status import CronJobSpec, CronJobStatus, JobStatus

type Schema = dict[str, Any]

INT_OR_STRING = "x-kubernetes-int-or-string"
PRESERVE_UNKNOWN_FIELDS = "x-kubernetes-preserve-unknown-fields"
VALIDATIONS = "x-kubernetes-validations"

MUTABLE_FIELDS = (
    "suspend",
    "backoffLimit",
    "activeDeadlineSeconds",
    "ttlSecondsAfterFinished",
    "mappers.replicas",
    "reducers.replicas",
)

# The API server estimates a CEL rule's worst-case cost. A longer list of URLs would exceed its budget.
MAX_URL_COUNT = 5000

_SIZE_FIELDS = ("input.splitSize", "mappers.scratch", "reducers.scratch")
_REMOTE_URL_RULE = "self.contains('://') && !self.startsWith('file:') && !self.startsWith('local:')"


def build_definitions() -> list[Manifest]:
    """Return the CRD manifests of MapReduceJob and CronMapReduceJob."""
    return [_build_job_definition(), _build_cron_job_definition()]


def _build_job_definition() -> Manifest:
    spec_schema = build_schema(JobSpec, describe_defaults=True)
    _add_validation_rules(spec_schema)
    _add_immutability_rules(spec_schema)
    spec_description = f"The job's specification. Only these fields are mutable: {', '.join(MUTABLE_FIELDS)}."
    schema = _build_resource_schema(
        "A MapReduce job. The operator runs it once, and deletes its pods when it finishes.",
        {"description": spec_description} | spec_schema,
        JobStatus,
    )
    columns = [
        _build_printer_column("Phase", ".status.phase"),
        _build_printer_column("Step", ".status.step"),
        _build_printer_column("Maps", ".status.maps"),
        _build_printer_column("Reduces", ".status.reduces"),
    ]
    return _build_definition(JOB_KIND, JOB_PLURAL, "mrjob", schema, columns)


def _build_cron_job_definition() -> Manifest:
    spec_schema = build_schema(CronJobSpec, describe_defaults=True)
    _add_validation_rules(_get_field_schema(spec_schema, "jobTemplate.spec"))
    schema = _build_resource_schema(
        "Creates a MapReduceJob on a cron schedule.",
        {"description": "The schedule and the job template. Changes apply only to jobs created later."}
        | spec_schema,
        CronJobStatus,
    )
    columns = [
        _build_printer_column("Schedule", ".spec.schedule"),
        _build_printer_column("Timezone", ".spec.timeZone"),
        _build_printer_column("Suspend", ".spec.suspend", "boolean"),
        _build_printer_column("Last schedule", ".status.lastScheduleTime", "date"),
        # kubectl prints a `date` column as an age, which is invalid for a future time.
        _build_printer_column("Next schedule", ".status.nextScheduleTime"),
    ]
    return _build_definition(CRON_JOB_KIND, CRON_JOB_PLURAL, "cronmrjob", schema, columns)


def _build_resource_schema(description: str, spec_schema: Schema, status_type: type) -> Schema:
    status_schema = {
        "description": "The state most recently observed by the operator.",
        # Helm and Flux treat a resource without a status as ready. This default marks it as not reconciled.
        "default": {"observedGeneration": -1},
    } | build_schema(status_type, describe_defaults=False)
    return {
        "description": description,
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": spec_schema, "status": status_schema},
    }


def _build_definition(
    kind: str, plural: str, short_name: str, schema: Schema, columns: list[Manifest]
) -> Manifest:
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            *columns,
            _build_printer_column("Age", ".metadata.creationTimestamp", "date"),
            _build_printer_column("Message", ".status.message") | {"priority": 1},
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    names = {"kind": kind, "plural": plural, "singular": kind.lower(), "shortNames": [short_name]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{GROUP}",
            # Deleting a CRD deletes every resource of its kind, so `helm uninstall` must retain it.
            "annotations": {"helm.sh/resource-policy": "keep"},
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": names | {"categories": ["podfold"]},
            "versions": [version],
        },
    }


def _build_printer_column(name: str, json_path: str, column_type: str = "string") -> Manifest:
    return {"name": name, "type": column_type, "jsonPath": json_path}


def build_schema(struct_type: type, *, describe_defaults: bool) -> Schema:
    """Return the OpenAPI schema of `struct_type`. Raise TypeError if a CRD cannot express a field's type.

    `describe_defaults` appends each field's default to its description. Defaults are never emitted as schema
    defaults, because the API server would apply them and mask the operator's `jobDefaults`.
    """
    return _convert_type(inspect.type_info(struct_type), describe_defaults)


def _convert_type(type_info: inspect.Type, describe_defaults: bool) -> Schema:
    match type_info:
        case inspect.Metadata():
            return _convert_type(type_info.type, describe_defaults) | (type_info.extra_json_schema or {})
        case inspect.UnionType():
            members = [member for member in type_info.types if not isinstance(member, inspect.NoneType)]
            return _merge_union_members([_convert_type(member, describe_defaults) for member in members])
        case inspect.StructType():
            fields = type_info.fields
            properties = {field.encode_name: _convert_field(field, describe_defaults) for field in fields}
            required_names = [field.encode_name for field in fields if field.required]
            return _build_typed_schema("object", required=required_names or None, properties=properties)
        case inspect.DictType(value_type=inspect.AnyType()):
            return {"type": "object", PRESERVE_UNKNOWN_FIELDS: True}
        case inspect.DictType():
            value_schema = _convert_type(type_info.value_type, describe_defaults)
            return _build_typed_schema("object", additionalProperties=value_schema)
        case inspect.ListType():
            item_schema = _convert_type(type_info.item_type, describe_defaults)
            return _build_typed_schema(
                "array", minItems=type_info.min_length, maxItems=type_info.max_length, items=item_schema
            )
        case _:
            return _convert_scalar_type(type_info)


def _convert_scalar_type(type_info: inspect.Type) -> Schema:
    match type_info:
        case inspect.StrType(min_length=min_length, max_length=max_length, pattern=pattern):
            return _build_typed_schema("string", minLength=min_length, maxLength=max_length, pattern=pattern)
        case inspect.LiteralType():
            return _build_typed_schema("string", enum=list(type_info.values))
        case inspect.DateTimeType():
            return _build_typed_schema("string", format="date-time")
        case inspect.IntType():
            return _build_typed_schema("integer", format="int64", minimum=type_info.ge, maximum=type_info.le)
        case inspect.FloatType():
            return _build_typed_schema("number")
        case inspect.BoolType():
            return _build_typed_schema("boolean")
        case _:
            raise TypeError(f"A CRD cannot express the type {type_info}.")


def _merge_union_members(member_schemas: list[Schema]) -> Schema:
    match sorted(schema.get("type", "") for schema in member_schemas):
        case [_]:
            return member_schemas[0]
        case ["integer", "string"]:
            return {INT_OR_STRING: True}
        case ["integer", "number"]:
            return _build_typed_schema("number")
        case type_names:
            raise TypeError(f"A CRD cannot express a union of {type_names}.")


def _convert_field(field: inspect.Field, describe_defaults: bool) -> Schema:
    schema = _convert_type(field.type, describe_defaults)
    description = schema.pop("description")
    if describe_defaults and isinstance(field.default, int | str):
        description += f" Default: {json.dumps(field.default).strip('"')}."
    return {"description": description} | schema


def _build_typed_schema(type_name: str, **constraints: object) -> Schema:
    return {"type": type_name} | {key: value for key, value in constraints.items() if value is not None}


def _add_validation_rules(spec_schema: Schema) -> None:
    """Add the CEL rules that validate a job's spec to `spec_schema`."""
    code_schema = _get_field_schema(spec_schema, "code")
    source_names = list(code_schema["properties"])
    _add_rule(
        code_schema,
        f"[{', '.join(f'has(self.{name})' for name in source_names)}].exists_one(present, present)",
        f"must set exactly one of {', '.join(source_names)}",
    )
    _add_rule(
        spec_schema,
        "!has(self.partitions) || self.partitions > 0 || has(self.code.streaming)",
        "0 is valid only for Streaming jobs; a Python job is map-only if it defines no reducer",
        fieldPath=".partitions",
    )
    for path in _SIZE_FIELDS:
        _add_rule(
            _get_field_schema(spec_schema, path),
            f"type(self) == int ? self > 0 : self.matches(r'{SIZE_PATTERN}') && self.matches('[1-9]')",
            "must be a size: bytes, or a number and a unit, such as 64Mi, 2Gi or 500M",
        )
    inputs_schema = _get_field_schema(spec_schema, "input.paths")
    files_schema = _get_field_schema(spec_schema, "files")
    inputs_schema["maxItems"] = files_schema["maxItems"] = MAX_URL_COUNT
    for path in ("code.url", "output.path"):
        _add_url_rule(_get_field_schema(spec_schema, path), _REMOTE_URL_RULE)
    _add_url_rule(inputs_schema["items"], _REMOTE_URL_RULE)
    # `podfold submit` mounts a Streaming job's scripts in FILES_DIRECTORY.
    _add_url_rule(files_schema["items"], f"{_REMOTE_URL_RULE} || self.startsWith('{FILES_DIRECTORY}/')")


def _add_immutability_rules(spec_schema: Schema) -> None:
    """Add a CEL transition rule to `spec_schema` for each field that is not in MUTABLE_FIELDS."""
    # The rules are attached to the spec, because a field's own rule is skipped when it is added or removed.
    for path in _iterate_immutable_paths(spec_schema):
        has_new, has_old = _build_presence_test("self", path), _build_presence_test("oldSelf", path)
        _add_rule(
            spec_schema,
            f"({has_new}) ? ({has_old}) && self.{path} == oldSelf.{path} : !({has_old})",
            "cannot be changed; delete the job and create it again",
            fieldPath=f".{path}",
            reason="FieldValueForbidden",
        )


def _iterate_immutable_paths(parent_schema: Schema, prefix: str = "") -> Iterator[str]:
    for name, schema in parent_schema["properties"].items():
        path = prefix + name
        if any(mutable_path.startswith(f"{path}.") for mutable_path in MUTABLE_FIELDS):
            yield from _iterate_immutable_paths(schema, f"{path}.")
        elif path not in MUTABLE_FIELDS:
            yield path


def _build_presence_test(variable: str, path: str) -> str:
    """Return a CEL expression that is true if `path` and all of its parents are set in `variable`."""
    parent_path = path.rpartition(".")[0]
    expression = f"has({variable}.{path})"
    return f"{_build_presence_test(variable, parent_path)} && {expression}" if parent_path else expression


def _add_url_rule(schema: Schema, rule: str) -> None:
    _add_rule(schema, rule, "must be a URL such as s3://bucket/prefix/, because pods cannot see local paths")


def _get_field_schema(schema: Schema, path: str) -> Schema:
    for name in path.split("."):
        schema = schema["properties"][name]
    return schema


def _add_rule(schema: Schema, rule: str, message: str, **options: str) -> None:
    schema.setdefault(VALIDATIONS, []).append({"rule": rule, "message": message} | options)
