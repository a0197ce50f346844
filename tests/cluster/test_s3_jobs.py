"""End-to-end local jobs on the real S3 server, behind a fault-injecting proxy."""

import pytest

from tests.cli_helpers import WORD_COUNT, run_cli, write_file
from tests.cluster.fault_proxy import (
    EXPIRED_TOKEN,
    SERVER_ERROR,
    THROTTLE,
    create_abort_upload_fault,
    drop_response,
    truncate_response,
)
from tests.cluster.jobs import upload_text_files


@pytest.fixture
def run_job(bucket, proxy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_job(source, *flags, status=0):
        common_flags = [
            "-i",
            bucket.build_url("in"),
            "-o",
            bucket.build_url("out"),
            "--workers",
            "2",
            "--partitions",
            "2",
        ]
        return run_cli("run", write_file("job.py", source), *common_flags, *flags, status=status).stderr

    return run_job


def list_pending_uploads(bucket):
    keys = ["out/part-00000", "out/part-00001"]  # MinIO lists uploads only by exact key.
    return [
        upload
        for key in keys
        for upload in bucket.s3.list_multipart_uploads(Bucket=bucket.name, Prefix=key).get("Uploads", [])
    ]


def test_output_is_exact_with_all_faults_combined(run_job, bucket, proxy, s3):
    expected = upload_text_files(bucket)
    rules = [
        proxy.inject_fault(truncate_response, "GET", "/in/", max_hits=2),
        proxy.inject_fault(THROTTLE, "GET", "/in/", max_hits=1),
        proxy.inject_fault(EXPIRED_TOKEN, "GET", "/in/", max_hits=1),
        proxy.inject_fault(drop_response, "POST", r"part-00000\?uploads", max_hits=1),
        proxy.inject_fault(create_abort_upload_fault(s3), "PUT", r"part-00000\?", max_hits=1),
        proxy.inject_fault(create_abort_upload_fault(s3), "GET", r"part-00001\?.*uploadId", max_hits=1),
        proxy.inject_fault(drop_response, "POST", "uploadId", max_hits=1),
        proxy.inject_fault(drop_response, "PUT", "_podfold", max_hits=1),
        proxy.inject_fault(SERVER_ERROR, period=7),
    ]
    run_job(WORD_COUNT)
    assert all(rule.hit_count for rule in rules)
    assert bucket.read_counts() == expected
    assert bucket.read_success_marker()["counters"]["podfold.map_output_records"] == expected.total()
    assert list_pending_uploads(bucket) == bucket.list_keys("out/_podfold") == []


def test_modified_input_fails_the_job_with_its_url(run_job, bucket, proxy):
    url = bucket.put_object("in/a.txt", b"one\n")

    def modify_input_and_forward(exchange):
        bucket.put_object("in/a.txt", b"two\n")
        exchange.send_response(*exchange.forward_request())

    proxy.inject_fault(modify_input_and_forward, "GET", "/in/a.txt", max_hits=1)
    assert f"{url} was changed" in run_job(WORD_COUNT, status=1)
    assert bucket.list_keys("out/part") == bucket.list_keys("out/_SUCCESS") == []


def test_permanently_expired_credentials_fail_the_job_with_the_cause(run_job, bucket, proxy):
    bucket.put_object("in/a.txt", b"one\n")

    def expire_credentials(exchange):
        proxy.inject_fault(EXPIRED_TOKEN)
        EXPIRED_TOKEN(exchange)

    proxy.inject_fault(expire_credentials, "GET", "/in/a.txt", max_hits=1)
    assert "the credentials have expired" in run_job(WORD_COUNT, status=1)
    assert bucket.list_keys("out/part") == bucket.list_keys("out/_SUCCESS") == []
