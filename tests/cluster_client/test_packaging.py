import io
import random
import re
import zipfile
from pathlib import Path

import pytest
import yaml

from podfold.cli.cluster_commands import submit_job
from podfold.client.manifest import ManifestFile
from podfold.client.options import JobOptions
from podfold.cluster.options import PodOptions
from podfold.cluster.packaging import MAX_UNCOMPRESSED_BYTES, build_submission
from podfold.common.errors import RefusedError
from podfold.common.limits import MIB
from podfold.job.bundle import build_bundle
from podfold.schema.pod_contract import FILES_DIRECTORY

JOB_SOURCE = "import only_in_the_pods\n\ndef mapper(key, line):\n    yield 'é $(HOME)', 1\n"
PATHS = {"inputs": ["s3://books/"], "output": "s3://results/out/"}


@pytest.fixture(autouse=True)
def create_job_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files({"Word_Count.py": JOB_SOURCE})


def write_files(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def package_job(job="Word_Count.py", name=None, namespace=None, pod_options=None, **job_options):
    return build_submission(
        job, JobOptions(**PATHS | job_options), PodOptions(**pod_options or {}), name, namespace
    )


def read_working_directory(submission):
    """Mount the ConfigMap of `submission`, bundle it as a coordinator does, and return the files."""
    config_map, _job = yaml.safe_load_all(submission.format_yaml())
    entries = ManifestFile({}, {}, [config_map]).get_data("ConfigMap", config_map["metadata"]["name"])
    write_files({f"mounted/{key}": data for key, data in entries.items()})
    with zipfile.ZipFile(io.BytesIO(build_bundle(submission.spec, None, "mounted"))) as bundle:
        return {name.removeprefix(".podfold/"): bundle.read(name) for name in bundle.namelist()}


def test_single_file_is_inlined_in_a_minimal_manifest():
    pod_options = {"secrets": ["s3"], "mapper_pods": 3, "reducer_pods": 0}
    assert package_job(name="words", namespace="team", pod_options=pod_options).format_yaml() == (
        "apiVersion: podfold.dev/v1\nkind: MapReduceJob\n"
        "metadata:\n  name: words\n  namespace: team\n"
        "spec:\n  code:\n    inline: |\n      import only_in_the_pods\n\n"
        "      def mapper(key, line):\n          yield 'é $(HOME)', 1\n"
        "  input:\n    paths:\n    - s3://books\n  output:\n    path: s3://results/out\n"
        "  fileName: Word_Count.py\n  envFrom:\n  - secretRef:\n      name: s3\n"
        "  mappers:\n    replicas: 3\n  reducers:\n    replicas: 0\n"
    )


@pytest.mark.parametrize(
    "files",
    [
        {"helper.py": b"X = 1  \r\n", "model.bin": bytes(range(256))},
        {"package/deep.py": b"", "a name.txt": b"x"},
        {"large.txt": b"word\n" * MIB},
    ],
    ids=["flat", "nested", "compressible"],
)
def test_directory_contents_are_preserved(files):
    files = files | {"job.py": JOB_SOURCE.encode()}
    write_files({f"project/{name}": data for name, data in files.items()})
    assert read_working_directory(package_job("project")) == files


def test_local_side_files_are_stored_as_text_and_remote_ones_are_referenced():
    write_files({"stop.txt": "the\n"})
    submission = package_job(files=["stop.txt#words.txt", "s3://models/large.bin"])
    assert submission.config_maps[0]["data"] == {"Word_Count.py": JOB_SOURCE, "words.txt": "the\n"}
    assert submission.spec.files == ["s3://models/large.bin"]


@pytest.mark.parametrize(
    "source",
    [b"# coding: latin-1\nmapper = '\xe9'.join\n", JOB_SOURCE.encode() + b"#" * MAX_UNCOMPRESSED_BYTES],
    ids=["latin-1", "long"],
)
def test_non_utf8_or_large_file_is_stored_in_a_config_map(source):
    write_files({"special.py": source})
    assert read_working_directory(package_job("special.py")) == {"special.py": source}


def test_streaming_scripts_are_mounted_in_the_coordinator():
    write_files({"map.sh": "#!/bin/sh\ncat\n"})
    submission = package_job(None, mapper="./map.sh")
    [config_map] = submission.config_maps
    assert config_map["data"] == {"map.sh": "#!/bin/sh\ncat\n"}
    assert submission.spec.files == [f"{FILES_DIRECTORY}/map.sh"]
    assert submission.spec.coordinator.template["spec"]["volumes"][0]["configMap"] == config_map["metadata"]


@pytest.mark.parametrize(
    "job_options", [{}, {"files": ["stop.txt"]}, {"job": None, "mapper": "cat stop.txt -"}]
)
def test_dry_run_manifest_round_trips(job_options):
    write_files({"stop.txt": "the\n"})
    manifest_yaml = package_job(**job_options).format_yaml()
    write_files({"job.yaml": manifest_yaml})
    Path("stop.txt").unlink()
    assert package_job("job.yaml", inputs=None, output=None).format_yaml() == manifest_yaml


def test_generated_name_changes_if_and_only_if_the_job_changes():
    write_files({"stop.txt": "the\n"})
    original_name = package_job(files=["stop.txt"]).name
    assert re.fullmatch(r"word-count-[0-9a-f]{8}", original_name)
    assert package_job(files=["./stop.txt"]).name == original_name
    write_files({"stop.txt": "a\n"})
    assert package_job(files=["stop.txt"]).name != original_name


def test_workers_and_memory_set_replicas_and_resources():
    spec = package_job(workers=5, memory="2Gi").spec
    assert spec.mappers.replicas == 5
    assert spec.reducers.resources == {"requests": {"memory": "2Gi"}, "limits": {"memory": "2Gi"}}


@pytest.mark.parametrize(
    ("job_options", "message"),
    [
        ({"job": "syntax.py"}, r"(?s)syntax\.py.*line 1.*SyntaxError"),
        ({"job": "misnamed.py"}, "Did you mean `mapper`"),
        ({"inputs": ["books"]}, "books is a local path"),
        ({"output": "out"}, "out is a local path"),
        ({"files": ["missing.txt"]}, r"Cannot read .*missing\.txt"),
        ({"files": ["incompressible.bin"]}, "ConfigMap limit of 1.0 MiB.*--file s3://"),
        ({"name": "Word_Count"}, "Invalid job name"),
        ({"name": "a" * 254}, "Invalid job name"),
        ({"memory": "lots"}, "not a size"),
        ({"memory": "40Mi"}, "too small for a pod to start"),
        ({"pod_options": {"mapper_pods": -1}}, r"mappers\.replicas"),
    ],
)
def test_invalid_job_is_refused_without_a_cluster(job_options, message):
    incompressible = random.Random(0).randbytes(MIB + 1)
    write_files(
        {
            "syntax.py": "def mapper(:\n",
            "misnamed.py": "def map(key, value): ...\n",
            "incompressible.bin": incompressible,
        }
    )
    with pytest.raises(RefusedError, match=message):
        package_job(**job_options)


def test_explicit_default_is_retained_to_override_job_defaults():
    manifest = package_job().job_manifest
    manifest["spec"] |= {"speculation": True, "output": {"path": "s3://out", "overwrite": False}}
    write_files({"job.yaml": yaml.dump(manifest)})
    spec = package_job("job.yaml", output_format="text", max_attempts=4).job_manifest["spec"]
    assert spec["output"] == {"path": "s3://results/out", "format": "text", "overwrite": False}
    assert (spec["speculation"], spec["maxAttempts"], "backoffLimit" in spec) == (True, 4, False)


def test_plaintext_credential_warning_omits_the_value(capsys):
    options = JobOptions(
        **PATHS, env=[("AWS_REGION", "eu-west-1"), ("AWS_SECRET_ACCESS_KEY", "example-secret")]
    )
    assert submit_job("Word_Count.py", job_options=options, dry_run=True) == 0
    [warning] = capsys.readouterr().err.splitlines()
    assert ("AWS_SECRET_ACCESS_KEY" in warning, "example-secret" in warning) == (True, False)


def test_ignored_objects_are_reported(capsys):
    write_files({"job.yaml": yaml.dump_all([{"kind": "CronMapReduceJob"}, package_job().job_manifest])})
    assert submit_job("job.yaml", dry_run=True) == 0
    assert "CronMapReduceJob is not submitted" in capsys.readouterr().err
