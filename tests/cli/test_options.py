import base64
import re
from pathlib import Path

import pytest
import yaml

from podfold import RefusedError
from podfold.client.options import JobOptions, build_spec
from podfold.local.run import LocalJob

SPEC = {
    "code": {"inline": "x"},
    "input": {"paths": ["in"], "format": "csv"},
    "output": {"path": "s3a://b/out/"},
}
PATHS = {"inputs": ["in"], "output": "out"}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_manifest(*other_objects, **fields):
    job = {"apiVersion": "podfold.dev/v1", "kind": "MapReduceJob", "spec": SPEC | fields}
    Path("job.yaml").write_text(yaml.safe_dump_all([*other_objects, job]))
    return "job.yaml"


def test_flags_override_a_manifest_field_by_field(tmp_path):
    job = write_manifest(params={"a": "1", "b": "2"}, partitions=4, maxAttempts=2)
    spec = build_spec(
        job, JobOptions(inputs=["other"], params=[("b", "x=y")], partitions=7, no_speculation=True)
    )
    assert (spec.input.paths, spec.input.format) == ([f"{tmp_path}/other"], "csv")
    assert (spec.output.path, spec.params) == ("s3://b/out", {"a": "1", "b": "x=y"})
    assert (spec.partitions, spec.max_attempts, spec.speculation) == (7, 2, False)


def test_options_append_to_files_and_requirements(tmp_path):
    job = write_manifest(files=["a.txt"], requirements=["first"])
    spec = build_spec(job, JobOptions(files=["b.txt"], requirements=["second"]))
    assert spec.files == [f"{tmp_path}/a.txt", f"{tmp_path}/b.txt"]
    assert spec.requirements == ["first", "second"]


def test_scripts_in_streaming_commands_become_side_files(tmp_path):
    Path("bin").mkdir()
    for name in ("map.py", "bin/sum.awk", "unused.txt"):
        Path(name).touch()
    spec = build_spec(None, JobOptions(mapper="./map.py|sort", reducer="awk -f bin/sum.awk", **PATHS))
    assert spec.files == [f"{tmp_path}/bin/sum.awk#bin/sum.awk", f"{tmp_path}/map.py"]


def test_variables_are_resolved_from_objects_in_the_manifest_file(monkeypatch):
    monkeypatch.setenv("NODE", "here")
    secret = {"kind": "Secret", "metadata": {"name": "s"}, "data": {"A": base64.b64encode(b"1").decode()}}
    config_map = {"kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"B": "2"}}
    job = write_manifest(
        secret,
        config_map,
        envFrom=[{"secretRef": {"name": "s"}}, {"configMapRef": {"name": "external"}}],
        storage={"secretRef": {"name": "s"}},
        env=[
            {"name": "C", "valueFrom": {"configMapKeyRef": {"name": "c", "key": "B"}}},
            {"name": "D", "valueFrom": {"secretKeyRef": {"name": "external", "key": "D"}}},
            {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        ],
    )
    environment = LocalJob(job, JobOptions(env=[("D", "4")])).environment
    assert environment.variables == {"A": "1", "PODFOLD_STORAGE_A": "1", "C": "2", "D": "4"}
    assert environment.notes == [
        "ConfigMap external is not in the manifest; using this shell's environment instead."
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"partitons": 4}, "unknown field `partitons`. Did you mean `partitions`?"),
        ({"params": {"k": 3}}, "spec.params[...]: Expected `str`, got `int`"),
        ({"input": {"path": "books"}}, "unknown field `path`. Did you mean `paths`?"),
        ({"fileName": "../up.py"}, "spec.fileName"),
        ({"input": "books"}, "`input` must be a mapping"),
        ({"files": "stop.txt"}, "`files` must be a list"),
        ({"code": {"configMap": {"name": "code"}}}, "ConfigMap code, which is not in the manifest"),
        ({"env": [{"name": "N", "value": 1}]}, "Put it in quotes"),
        ({"env": [{"value": "1"}]}, "spec.env or spec.envFrom is malformed"),
        ({"env": [{"name": "N", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}]}, "--env N=VALUE"),
    ],
)
def test_invalid_manifest_field_is_refused(fields, message):
    with pytest.raises(RefusedError, match=re.escape(message)):
        LocalJob(write_manifest(**fields), JobOptions())


@pytest.mark.parametrize(
    ("text", "message"),
    [("a: [", "is not valid YAML"), ("kind: Pod", "found: Pod"), ("kind: MapReduceJob", "needs a `spec`")],
)
def test_invalid_manifest_file_is_refused(text, message):
    Path("job.yaml").write_text(text)
    with pytest.raises(RefusedError, match=message):
        build_spec("job.yaml", JobOptions())


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        (None, PATHS, "No job was specified"),
        ("typo.py", PATHS, "typo.py does not exist"),
        (".", {"output": "out"}, "with -i"),
        (".", {"inputs": ["in"]}, "with -o"),
        (".", PATHS | {"mapper": "cat"}, "cannot be used with --mapper"),
        (".", PATHS | {"params": [("k", "\udcff")]}, "is not valid UTF-8"),
        (".", PATHS | {"inputs": ["caf\udce9"]}, "is not valid UTF-8"),
        (".", PATHS | {"workers": 0}, "--workers is 0"),
        (".", PATHS | {"memory": "512"}, "Specify a unit"),
        (".", PATHS | {"partitions": 10**6}, "<= 100000"),
    ],
)
def test_invalid_options_are_refused(job, options, message):
    with pytest.raises(RefusedError, match=message):
        LocalJob(job, JobOptions(**options))
