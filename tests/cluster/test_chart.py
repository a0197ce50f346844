"""The manifests that Helm renders from the chart."""

import json

import msgspec
import pytest
import yaml

from podfold_operator.config import Config
from scripts.generate import FROM_CHART
from tests.cluster.release import CHART, NAMESPACE, run_helm
from tests.cluster.subprocesses import ROOT

ALL_OPTIONS = {
    "image": {"repository": "example.org/podfold", "tag": "1.2"},
    "namespaces": ["team-a", "123"],
    "jobDefaults": {"maxAttempts": 2, "params": {"text": "{{ not a template }}: #"}},
    "allowedServiceAccounts": ["team-a/batch"],
    "replicas": 2,
    "podLabels": {"team": "data"},
    "tolerations": [{"key": "system", "operator": "Exists"}],
    "crds": {"install": False},
    "rbac": {"aggregate": False},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "networkPolicy": {"enabled": True},
}


def render_chart(values, **options):
    return run_helm(
        "template", "second", CHART, "--skip-tests", "--values=-", input=json.dumps(values), **options
    )


@pytest.fixture(scope="module")
def manifests():
    return list(filter(None, yaml.safe_load_all(render_chart(ALL_OPTIONS).stdout)))


def filter_by_kind(manifests, kind):
    return [manifest for manifest in manifests if manifest["kind"] == kind]


@pytest.mark.parametrize("path", FROM_CHART)
def test_generated_file_is_current(path):
    assert (ROOT / path).read_text() == FROM_CHART[path](), "run `make generate`"


def test_chart_passes_helm_lint():
    assert "0 chart(s) failed" in run_helm("lint", "--strict", CHART).stdout


def test_values_are_rendered_into_the_operator_config(manifests):
    [config_map] = filter_by_kind(manifests, "ConfigMap")
    settings = yaml.safe_load(config_map["data"]["config.yaml"])
    config = msgspec.convert(settings | {"namespace": NAMESPACE}, Config)
    assert config.image == "example.org/podfold:1.2"
    assert config.namespaces == ALL_OPTIONS["namespaces"]
    assert config.job_defaults == ALL_OPTIONS["jobDefaults"]
    assert config.allowed_service_accounts == ALL_OPTIONS["allowedServiceAccounts"]
    assert config.service_account == filter_by_kind(manifests, "ServiceAccount")[0]["metadata"]["name"]


@pytest.mark.parametrize("kind", ["Role", "NetworkPolicy"])
def test_listed_namespaces_need_no_cluster_scoped_object(manifests, kind):
    assert all("namespace" in manifest["metadata"] for manifest in manifests)
    namespaces = {manifest["metadata"]["namespace"] for manifest in filter_by_kind(manifests, kind)}
    assert namespaces == {NAMESPACE, *ALL_OPTIONS["namespaces"]}


def test_service_monitor_selects_the_operator_port(manifests):
    [monitor], [service] = filter_by_kind(manifests, "ServiceMonitor"), filter_by_kind(manifests, "Service")
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]


@pytest.mark.parametrize("kind", ["Deployment", "NetworkPolicy"])
def test_api_server_accepts_the_optional_objects(manifests, operator, kind):
    for manifest in filter_by_kind(manifests, kind):
        body = manifest | {"metadata": {"name": "dry-run"}}
        accepted = operator.request(
            "POST", operator.build_path(kind), body, dryRun="All", fieldValidation="Strict"
        )
        assert accepted["kind"] == kind


def test_values_schema_reports_every_invalid_value():
    result = render_chart({"namespace": ["team-a"], "replicas": "two"}, check=False)
    assert result.returncode != 0
    assert "'namespace' not allowed" in result.stderr
    assert "/replicas" in result.stderr
