import pytest

from podfold.client.environment import SourceReference, resolve_env

SOURCES = {("Secret", "s"): {"A": "1", "B": "2"}}


def look_up_source(reference):
    return SOURCES.get((reference.kind, reference.name))


def build_secret_entry(key, **fields):
    return {"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": key, **fields}}}


@pytest.mark.parametrize(
    ("env", "expected_value", "unresolved_names"),
    [
        ([], "1", []),
        ([{"name": "A"}], "", []),
        ([build_secret_entry("B")], "2", []),
        ([build_secret_entry("missing", optional=True)], "1", []),
        ([build_secret_entry("missing")], "1", ["A"]),
        ([build_secret_entry("missing"), {"name": "A", "value": "3"}], "3", []),
    ],
)
def test_last_env_entry_overrides_env_from(env, expected_value, unresolved_names):
    resolved = resolve_env(env, [{"secretRef": {"name": "s"}}], look_up_source)
    assert (resolved.variables["A"], resolved.unresolved_names) == (expected_value, unresolved_names)


def test_env_from_applies_the_prefix_and_reports_missing_sources():
    env_from = [
        {"prefix": "X_", "secretRef": {"name": "s"}},
        {"configMapRef": {"name": "c", "optional": True}},
    ]
    resolved = resolve_env([], env_from, look_up_source)
    assert resolved.variables == {"X_A": "1", "X_B": "2"}
    assert resolved.missing_sources == [SourceReference("ConfigMap", "c", is_optional=True)]
