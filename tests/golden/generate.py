"""Writes the golden files to the directory in argv[1]. Run it with the code of 0.1.0: see README.md."""

import os
import shutil
import subprocess
import sys
from contextlib import chdir
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from podfold.cli.cluster.display import as_json
from podfold.cli.cluster.jobs import Job as ListedJob
from podfold.engine.hashing import hash_partitions
from podfold.engine.key_columns import forms_of
from podfold.engine.keys import key_form
from podfold.job.spec import JobSpec
from podfold.protocol import control, pod
from podfold.protocol.orders import Peer
from podfold_operator.cluster.keys import job_key
from podfold_operator.pods.manifests import pod_manifest, secret_manifest

from podfold.job.bundle import build_bundle
from podfold_operator import resources
from podfold_operator.config import Config
from podfold_operator.job import read_job
from tests.golden.jobs.partitioned_keys import KEYS
from tests.golden.public_names import collect_public_names, collect_string_literals

SOURCE_DIRECTORY = Path(__file__).parent
WORK_DIRECTORY = Path("/tmp/podfold-golden")
TIMESTAMP = datetime(2027, 1, 1, 12, tzinfo=UTC)

OUTPUT_FLAGS = {
    "text": "--profile",
    "text-gzip": "--compression gzip",
    "text-zstd": "--compression zstd",
    "jsonl": "--output-format jsonl",
    "jsonl-gzip": "--output-format jsonl --compression gzip",
    "jsonl-zstd": "--output-format jsonl --compression zstd",
    "jsonl-rows": "--output-format jsonl -p shape=rows",
    "parquet": "--output-format parquet",
    "parquet-rows": "--output-format parquet -p shape=rows",
    "parquet-tuples": "--output-format parquet -p shape=tuples",
}

# The reasons of conditions and Events, the causes in a metric, and names in the protocols.
STRING_LITERALS = """
    BackoffLimitExceeded Completed ContainerNotCreated CoordinatorReplaced CoordinatorUnreachable
    DeadlineExceeded ImageUnavailable InvalidSchedule JobCreated JobFailed JobNotStarted JobRefused
    JobSuspended NotScheduled PendingTimeout PodFailed PodNotStarted PodRefused PodReplaced QuotaExceeded
    Refused Resumed Started Starting Suspending TurnedDown Unschedulable WorkersUnusable Complete Failed
    FailureTarget Reconciling Stalled Suspended Pending Running Succeeded ended silent unusable deleted
    /sync Podfold-Uid podfold-stamp PODFOLD_INPUT_ PODFOLD_OUTPUT_ PODFOLD_STORAGE_ podfold_job
"""

STORAGE = {"endpoint": "https://s3.example", "secretRef": {"name": "s3"}, "caBundle": "PEM"}
ROLE_SPEC = {
    "resources": {"limits": {"cpu": "2", "memory": "1Gi"}},
    "template": {"metadata": {"labels": {"tier": "batch"}}},
}
SPEC = {
    "code": {"configMap": {"name": "code", "key": "job.py"}},
    "input": {
        "paths": ["s3://in/"],
        "format": "csv",
        "encoding": "cp1252",
        "delimiter": ";",
        "splitSize": "64Mi",
        "maxBadRecords": 1,
        "storage": STORAGE,
    },
    "output": {
        "path": "s3://out/",
        "format": "jsonl",
        "compression": "zstd",
        "overwrite": True,
        "storage": STORAGE,
    },
    "partitions": 3,
    "fileName": "count.py",
    "params": {"day": "2027-01-01"},
    "files": ["s3://side/words.txt#stop_words.txt"],
    "requirements": ["regex"],
    "env": [{"name": "MODE", "value": "fast"}, {"name": "API_TOKEN", "value": "example-token"}],
    "envFrom": [{"configMapRef": {"name": "settings"}}],
    "storage": STORAGE,
    "profile": True,
    "image": "podfold:0.1.0",
    "serviceAccountName": "batch",
    "template": {"spec": {"nodeSelector": {"pool": "batch"}}},
    "coordinator": ROLE_SPEC,
    "mappers": ROLE_SPEC | {"replicas": 4, "scratch": "10Gi"},
    "reducers": ROLE_SPEC | {"replicas": 2, "scratch": 1000000000},
    "maxAttempts": 2,
    "taskTimeoutSeconds": 60,
    "speculation": False,
    "pendingTimeoutSeconds": 30,
    "suspend": True,
    "backoffLimit": 3,
    "activeDeadlineSeconds": 3600,
    "ttlSecondsAfterFinished": 86400,
}


def write_json(path, value):
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")


def run_job(job_file, output_directory, flags, fault=""):
    command = [sys.executable, "-m", "podfold", "run", job_file, "-i", "input.txt", "-o", output_directory]
    environment = os.environ | {"PYTHONPATH": str(SOURCE_DIRECTORY / "faults"), "GOLDEN_FAULT": fault}
    result = subprocess.run([*command, "--workers", "1", *flags.split()], env=environment)
    assert result.returncode == (1 if fault else 0)
    if output_directory != "outputs/text":
        shutil.rmtree(f"{output_directory}/_logs")


def write_runs(target):
    Path("input.txt").write_text("the cat saw the dog\nmalformed\ncat café cat dog\n", encoding="utf-8")
    Path("stop_words.txt").write_text("the\n")
    common_flags = "--file stop_words.txt --partitions 2"
    for name, flags in OUTPUT_FLAGS.items():
        run_job("word_count.py", f"outputs/{name}", f"{common_flags} --max-bad-records 1 {flags}")
    run_job("partitioned_keys.py", "outputs/partitioned-keys", "")
    run_job("typed_pairs.py", "decided", "--output-format parquet", fault="decided")
    run_job("word_count.py", "failed", f"{common_flags} --max-attempts 1", fault="failed")
    for name in ("outputs", "decided", "failed", "input.txt"):
        Path(name).copy_into(target)
    # The journal identifies a local file by its modification time, which git does not store.
    paths = sorted(path for path in Path("decided").rglob("*") if path.suffix in (".pairs", ".pending"))
    write_json(target / "modification_times.json", {str(path): path.stat().st_mtime_ns for path in paths})
    spec = {"code": {"url": "word_count.py"}, "files": ["stop_words.txt"]}
    spec = msgspec.convert(SPEC | spec | {"requirements": []}, JobSpec)
    (target / "bundle.zip").write_bytes(build_bundle(spec, lambda url, *_: Path(url).read_bytes(), None))


def write_keys(target):
    partitions = hash_partitions(forms_of(KEYS), 99_991).tolist()
    encoded_keys = [key_form(key).hex() for key in KEYS]
    write_json(target / "keys.json", {"encoded": encoded_keys, "partition_of_99991": partitions})


def write_resources(target):
    conditions = [resources.Condition("Stalled", "True", "WorkersUnusable", TIMESTAMP, "message")]
    maps, reduces = resources.TaskProgress(4, 4, 1.0), resources.TaskProgress(1, 3, 0.5)
    ledger = resources.Ledger("podfold:0.1.0", 4, 2, {"pod-uid": 1}, 1, 2, TIMESTAMP, ["node1"], TIMESTAMP)
    status = resources.JobStatus(
        *("Running", "message", conditions, 1, "1/2", "4/4", "1/3"),
        resources.Progress(1, 1000, maps, reduces, 2),
        *({"lines": 2, "weight": 0.5}, 1, "job-uid", 2, 1, TIMESTAMP, TIMESTAMP, ledger),
    )
    metadata = {"name": "count", "namespace": "team", "uid": "job-uid", "resourceVersion": "1"}
    metadata |= {"generation": 1, "creationTimestamp": "2027-01-01T12:00:00Z"}
    header = {"apiVersion": "podfold.dev/v1", "metadata": metadata}
    document = header | {"kind": "MapReduceJob", "spec": SPEC, "status": msgspec.to_builtins(status)}
    write_json(target / "mapreducejob.json", document)
    write_json(target / "status-json-flag.json", as_json(ListedJob(document)))

    streaming = {"mapper": "cat", "combiner": "uniq", "reducer": "uniq", "options": {"a": "b"}}
    sources = [{"inline": "pass"}, {"url": "s3://code/job.zip"}, {"module": "job"}, {"streaming": streaming}]
    write_json(
        target / "code-sources.json",
        [msgspec.convert(SPEC | {"code": code}, JobSpec).code for code in sources],
    )
    template = resources.JobTemplate(
        msgspec.convert(SPEC, JobSpec), resources.TemplateMetadata({"a": "b"}, {"c": "d"})
    )
    cron_spec = resources.CronJobSpec("0 3 * * *", template, "Europe/Oslo", "Forbid", 60, True, 5, 2)
    cron_status = resources.CronJobStatus("message", conditions, 1, ["count-1"], *[TIMESTAMP] * 3)
    cron_job = header | {"kind": "CronMapReduceJob", "spec": cron_spec, "status": cron_status}
    write_json(target / "cronmapreducejob.json", cron_job)

    config = Config(
        *("podfold-system", "podfold:0.1.0", "Always", ["team"], {"maxAttempts": 3}, ["batch"]),
        *("operator", "root-key", "leader", 8081, "debug"),
    )
    write_json(target / "operator-config.json", config)
    job = read_job(document, config)
    assert not job.defect, job.defect
    secret = secret_manifest(job, job_key(b"root key", job.metadata.uid))
    write_json(target / "secret.json", secret)
    for role in ("coordinator", "mapper", "reducer"):
        write_json(target / f"pod-{role}.json", pod_manifest(job, role, 3, config))
    constants = {"coordinator_port": pod.COORDINATOR_PORT, "worker_port": pod.WORKER_PORT}
    write_json(target / "pod-constants.json", constants | {"terminated_status": pod.TERMINATED_STATUS})


def write_sync_messages(target):
    peers = tuple(
        Peer(role, f"{role}-uid", "192.0.2.1:7411", role) for role in ("coordinator", "mapper", "reducer")
    )
    losses = (control.Loss("mapper-uid", 1, "ran out of memory"),)
    stops = [None, control.Stop("suspend"), control.Stop("fail", "deadline")]
    requests = [control.Roster(peers, losses, True, stop, 7, 2.5) for stop in stops]
    (target / "sync-requests.msgpack").write_bytes(msgspec.msgpack.encode(requests))
    fields = ("message", 1, 2, control.Tally(4, 4, 1.0), control.Tally(1, 3, 0.5), 1000)
    fields += ({"lines": 2, "weight": 0.5}, ("bad record",), 4, 2, ("mapper-uid",), ("reducer-uid",))
    reports = [control.Report(8, state, *fields) for state in control.State.__value__.__args__]
    (target / "sync-reports.msgpack").write_bytes(msgspec.msgpack.encode(reports))


def main():
    target = Path(sys.argv[1]).absolute()
    (target / "kubernetes").mkdir(parents=True)
    write_keys(target)
    write_resources(target / "kubernetes")
    write_sync_messages(target / "kubernetes")
    literals = sorted(STRING_LITERALS.split())
    assert collect_string_literals().issuperset(literals)
    write_json(target / "public_names.json", collect_public_names() | {"string_literals": literals})
    (SOURCE_DIRECTORY / "jobs").copy(WORK_DIRECTORY)
    try:
        with chdir(WORK_DIRECTORY):
            write_runs(target)
    finally:
        shutil.rmtree(WORK_DIRECTORY)


if __name__ == "__main__":
    main()
