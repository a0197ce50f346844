"""Checks of the CRDs, the chart and the example manifests that need neither Helm nor a cluster."""

import json
import tomllib

import msgspec
import pytest
import yaml

from podfold.schema.pod_contract import COORDINATOR_PORT, WORKER_PORT
from podfold_operator.crd import build_definitions, build_schema
from scripts.generate import FROM_TYPES, ROOT

# Client-side `kubectl apply` copies the whole object into an annotation.
MAX_ANNOTATION_BYTES = 256 * 1024


def walk_fields(schema):
    for name, field in schema.get("properties", {}).items():
        yield name, field
        yield from walk_fields(field)
        yield from walk_fields(field.get("items", {}))


@pytest.mark.parametrize("path", FROM_TYPES)
def test_generated_file_is_current(path):
    assert (ROOT / path).read_text() == FROM_TYPES[path](), "run `make generate`"


@pytest.mark.parametrize("crd", build_definitions(), ids=lambda crd: crd["metadata"]["name"])
def test_crd_is_small_described_and_leaves_defaults_to_the_operator(crd):
    schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert len(json.dumps(crd)) < MAX_ANNOTATION_BYTES
    assert [name for name, field in walk_fields(schema) if not field.get("description")] == []
    assert [name for name, field in walk_fields(schema) if "default" in field] == ["status"]


@pytest.mark.parametrize("unsupported", [set[int], list[int] | str])
def test_type_that_a_crd_cannot_express_is_refused(unsupported):
    with pytest.raises(TypeError, match="cannot express"):
        build_schema(msgspec.defstruct("Spec", [("field", unsupported)]), describe_defaults=True)


def test_chart_and_examples_have_the_package_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((ROOT / "charts/podfold/Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
    assert f"image: podfold:{version}\n" in (ROOT / "manifests/examples/s3-seed.yaml").read_text()


def test_network_policy_opens_the_ports_that_pods_use():
    template = (ROOT / "charts/podfold/templates/network-policy.yaml").read_text()
    assert f"[{{port: {COORDINATOR_PORT}}}] # The coordinator." in template
    assert f"[{{port: {WORKER_PORT}}}] # Workers." in template
