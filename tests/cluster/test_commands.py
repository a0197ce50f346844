"""End-to-end tests of the CLI's cluster commands."""

import json
import signal
import socket

import pytest

from tests.cluster.command_line import CliRunner, read_until
from tests.cluster.jobs import WORD_COUNT, Job, build_blocking_word_count, upload_text_files
from tests.cluster.subprocesses import run_command
from tests.cluster.waiting import wait_until

DIRECTORY_JOB = """
from pathlib import Path
from podfold import Sum, task
from parts.split import split

STOP_WORDS = Path("stop.txt").read_text().split()

def mapper(offset, line):
    task.count("lines")
    return [(word, 1) for word in split(line) if word not in STOP_WORDS]

reducer = Sum()
"""

FAILING_JOB = """
def mapper(offset, line):
    print("about to parse \\x1b[2J")
    yield int(line), 1
"""


@pytest.fixture
def podfold(jobs, tmp_path):
    return CliRunner(jobs, tmp_path)


def list_code_config_maps(kube):
    return kube.list("ConfigMap", "podfold.dev/job-uid")


def test_a_directory_job_from_submit_through_rerun_to_delete(podfold, kube, bucket):
    podfold = podfold.restrict_permissions()
    counts = upload_text_files(bucket)
    del counts["Waterloo"]
    podfold.write_file("project/job.py", DIRECTORY_JOB)
    podfold.write_file("project/parts/split.py", "split = str.split")
    submit = podfold.build_submit_arguments("project", "--file", podfold.write_file("stop.txt", "Waterloo"))

    assert "lines     200" in podfold(*submit).stderr
    assert bucket.read_counts() == counts
    first_run_id = bucket.read_success_marker()["run"]
    assert "has already finished" in podfold(*submit).stderr
    podfold.write_file("stop.txt", "another word")
    assert "already exists with a different spec" in podfold(*submit, status=2).stderr

    assert podfold("list").stdout.splitlines()[1].split()[:2] == ["job", "Succeeded"]
    assert json.loads(podfold("status", "job", "--json").stdout)["counters"]["lines"] == 200
    assert "Did you mean job?" in podfold("status", "jobs", status=2).stderr

    rules = kube.get("Role", "user")["rules"]
    kube.patch("Role", "user", rules=[rules[0], rules[1] | {"verbs": ["get", "list"]}])
    assert "forbidden" in podfold("rerun", "job", status=2).stderr
    assert Job(kube, "job").get_status()["run"] == first_run_id
    kube.patch("Role", "user", rules=rules)

    podfold("rerun", "job")
    assert bucket.read_success_marker()["run"] != first_run_id
    assert bucket.read_counts() == counts

    assert len(list_code_config_maps(kube)) == 1
    podfold("delete", "job")
    assert podfold("list", "--json").stdout == "[]\n"
    wait_until(lambda: not list_code_config_maps(kube), "the job's ConfigMap to be garbage-collected")


def test_a_running_job_is_detached_followed_suspended_and_resumed(podfold, kube, bucket):
    counts = upload_text_files(bucket, file_count=1)
    barrier = bucket.create_barrier("block")
    code = build_blocking_word_count(barrier).replace(
        "    block()\n", "    offset or print('first line')\n    block()\n"
    )
    job = Job(kube, "job")

    with podfold.start(*podfold.build_submit_arguments(podfold.write_file("blocking.py", code))) as submit:
        read_until(submit.stderr, "map 0/1")
        submit.send_signal(signal.SIGINT)
        assert f"podfold wait job -n {kube.namespace}" in submit.stderr.read()
        assert submit.wait() == 130

    barrier.wait_for_pods()
    assert podfold("logs", "job", "--task", "map-0").stdout.endswith("] first line\n")
    assert "has not finished" in podfold("rerun", "job", status=2).stderr
    podfold("suspend", "job")
    job.wait_for_phase("Suspended")
    wait_until(lambda: not job.list_pods(), "the pods to be deleted")

    with podfold.start("logs", "job", "-f") as logs, podfold.start("wait", "job") as wait:
        podfold("resume", "job")
        assert read_until(logs.stdout, "first line").startswith("[step1-map-00000-")
        barrier.release()
        assert (logs.wait(), wait.wait()) == (0, 0)
    assert bucket.read_counts() == counts


def test_a_failed_job_reports_its_error_after_its_pods_are_deleted(podfold, kube, bucket, tmp_path):
    bucket.put_object("in/numbers.txt", "seven\n")
    submit = podfold.build_submit_arguments(
        podfold.write_file("broken.py", FAILING_JOB), "--max-attempts", "1"
    )
    assert "podfold logs job" in podfold(*submit, status=1).stderr
    wait_until(lambda: not Job(kube, "job").list_pods(), "the pods to be deleted")

    assert "ValueError" in podfold("status", "job").stdout
    logs = podfold("logs", "job").stdout
    assert r"about to parse \x1b[2J" in logs
    assert "yield int(line), 1" in logs
    assert 'File "broken.py"' in logs
    assert podfold.drop_aws_credentials()("logs", "job").stdout == logs
    podfold("report", "job", "-o", str(tmp_path / "report.html"))
    assert "yield int(line), 1" in (tmp_path / "report.html").read_text()


def test_a_printed_manifest_works_with_kubectl_and_submit_attaches_to_it(podfold, kube, bucket):
    counts = upload_text_files(bucket, file_count=1)
    script = podfold.write_file("words.sh", "#!/bin/sh\ntr ' ' '\\n'\n")
    submit = podfold.build_submit_arguments("--mapper", f"./{script}", "--reducer", "uniq")
    run_command("kubectl", "apply", "-f", "-", input=podfold(*submit, "--dry-run").stdout)
    assert "Submitted" not in podfold(*submit).stderr
    assert {line.strip() for line in bucket.read_lines()} == counts.keys()


def test_a_job_that_cannot_start_exits_with_status_2(podfold, kube):
    submit = podfold.build_submit_arguments(podfold.write_file("count.py", WORD_COUNT))
    assert "no Secret named absent" in podfold(*submit, "--secret", "absent", status=2).stderr
    assert kube.list("MapReduceJob") == []
    assert "/in" in podfold(*submit, status=2).stderr


def test_user_credentials_are_never_sent_to_an_endpoint_from_the_job_spec(podfold, jobs):
    with socket.create_server(("127.0.0.1", 0)) as endpoint:
        storage = {"endpoint": f"http://127.0.0.1:{endpoint.getsockname()[1]}"}
        jobs.create(suspend=True, storage=storage, envFrom=[]).wait_for_phase("Suspended")
        podfold("logs", "job")
        endpoint.settimeout(0)
        with pytest.raises(BlockingIOError):
            endpoint.accept()
