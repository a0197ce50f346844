"""The S3 store against the real server, behind a fault-injecting proxy."""

import random
import ssl
import subprocess
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from podfold.common.concurrency import map_parallel
from podfold.common.errors import JobError, RefusedError, RetryableError
from podfold.common.limits import MIB
from podfold.schema.spec import Code, InputSpec, JobSpec, OutputSpec, SecretRef, Storage
from podfold.storage.listing import find_files
from podfold.storage.registry import StoreRegistry
from podfold.storage.s3 import client as s3_client
from podfold.storage.s3 import upload as s3_upload
from tests.cluster import fault_proxy
from tests.cluster.fault_proxy import (
    EXPIRED_TOKEN,
    SERVER_ERROR,
    THROTTLE,
    FaultInjectingProxy,
    drop_response,
    truncate_response,
)
from tests.cluster.waiting import wait_until
from tests.formats.read_helpers import read_pairs
from tests.storage.contract import StoreContract, write_pending_file


@pytest.fixture
def directory(bucket):
    return bucket.build_url("directory")


@pytest.fixture
def store(proxy, directory):
    return StoreRegistry().get_store(directory)


class TestS3Store(StoreContract):
    pass


def find_keys(bucket, *paths):
    return [file.url.removeprefix(bucket.build_url()) for file in find_files(StoreRegistry(), paths)]


def test_directories_and_globs(bucket, proxy):
    for key in ("logs/a.txt", "logs/b/c.txt", "logs/_d", "logs-old/e.txt", "[x].txt"):
        bucket.put_object(key, b"x")
    for marker in ("logs/empty/", "logs/b_$folder$"):
        bucket.put_object(marker, b"")
    assert find_keys(bucket, bucket.build_url("logs").replace("s3:", "s3a:")) == [
        "logs/a.txt",
        "logs/b/c.txt",
    ]
    assert find_keys(bucket, bucket.build_url("l*/*.txt"), bucket.build_url("[x].txt")) == [
        "logs-old/e.txt",
        "logs/a.txt",
        "[x].txt",
    ]
    assert len(find_keys(bucket, bucket.build_url())) == 4


def test_a_listing_is_paginated(bucket, store, directory):
    urls = [f"{directory}/{index}" for index in range(5)]
    map_parallel(lambda url: store.put(url, b""), urls)
    client = store._connection.send_request("list", directory, lambda client: client)
    client.meta.events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=2)
    )
    assert [file.url for file in store.walk(directory)] == urls


def test_throttling_and_server_errors_are_retried(proxy, store, directory):
    rules = [
        proxy.inject_fault(SERVER_ERROR, "PUT", max_hits=4),
        proxy.inject_fault(THROTTLE, "GET", max_hits=1),
    ]
    store.put(f"{directory}/a", b"x")
    assert store.get(f"{directory}/a") == b"x"
    assert [rule.hit_count for rule in rules] == [4, 1]


def test_a_truncated_read_resumes_at_its_offset(proxy, store, directory):
    content = random.Random(1).randbytes(3 * MIB)
    store.put(f"{directory}/a", content)
    file = store.stat(f"{directory}/a")
    proxy.inject_fault(truncate_response, "GET", max_hits=3)
    assert store.read(file, 5, file.size) == content[5:]
    proxy.inject_fault(truncate_response, "GET", max_hits=1)
    assert store.get(file.url) == content
    proxy.inject_fault(truncate_response, "GET")
    with pytest.raises(RetryableError, match="the response body was interrupted"):
        store.read(file, 0, 1)


def test_a_write_succeeds_if_its_response_is_lost(proxy, store, directory):
    file = write_pending_file(store, f"{directory}/part", b"x")
    rules = [proxy.inject_fault(drop_response, method, max_hits=1) for method in ("PUT", "POST")]
    store.put(f"{directory}/lease", b"holder")
    assert store.get(f"{directory}/lease") == b"holder"
    assert store.complete(file) == store.stat(file.url)
    assert [rule.hit_count for rule in rules] == [1, 1]


def test_an_upload_that_was_created_twice_leaves_no_orphan_upload(proxy, s3, bucket, store, directory):
    def list_uploads():
        return s3.list_multipart_uploads(Bucket=bucket.name, Prefix="directory/part").get("Uploads", [])

    proxy.inject_fault(drop_response, "POST", max_hits=1)
    file = write_pending_file(store, f"{directory}/part", b"x")
    assert len(list_uploads()) == 2
    store.complete(file)
    assert list_uploads() == []


def test_an_error_in_a_200_response_is_retried(proxy, store, directory):
    file = write_pending_file(store, f"{directory}/part", b"x")
    proxy.inject_fault(fault_proxy.create_error_fault(200, "InternalError"), "POST", max_hits=1)
    store.complete(file)
    assert store.get(file.url) == b"x"


def test_a_store_without_bulk_deletes(proxy, store, directory):
    urls = [f"{directory}/{name}" for name in "ab"]
    for url in urls:
        store.put(url, b"")
    proxy.inject_fault(fault_proxy.create_error_fault(400, "MissingContentMD5"), "POST", "delete")
    store.delete(urls)
    assert list(store.walk(directory)) == []


def test_parts_are_uploaded_before_the_writer_finishes(proxy, store, directory, monkeypatch):
    monkeypatch.setattr(s3_upload, "_FIRST_PART_BYTES", 5 * MIB)
    content = random.Random(1).randbytes(10 * MIB + 1)
    proxy.inject_fault(SERVER_ERROR, "PUT", "partNumber=1", max_hits=1)
    writer = store.begin_write(f"{directory}/part", "")
    writer.write(content[:99])
    writer.write(content[99:])
    wait_until(lambda: sum(method == "PUT" for method, _ in proxy.requests) == 3, "two parts and a retry")
    file = writer.finish()
    assert len(file.parts) == 3
    assert store.read(store.complete(file), 0, file.size) == content


def test_an_aborted_upload_raises_a_retryable_error(proxy, s3, store, directory):
    proxy.inject_fault(fault_proxy.create_abort_upload_fault(s3), "PUT", "uploadId", max_hits=1)
    with pytest.raises(RetryableError, match="NoSuchUpload"):
        write_pending_file(store, f"{directory}/part", b"x")


def test_expired_credentials_are_refreshed(s3_variables, proxy, directory, monkeypatch, tmp_path):
    def save_secret(secret):
        key_id = s3_variables["AWS_ACCESS_KEY_ID"]
        (tmp_path / "keys").write_text(
            f"[default]\naws_access_key_id={key_id}\naws_secret_access_key={secret}"
        )

    def expire_and_renew(exchange):
        save_secret(s3_variables["AWS_SECRET_ACCESS_KEY"])
        EXPIRED_TOKEN(exchange)

    monkeypatch.setattr(s3_client, "_MAX_CREDENTIAL_RELOADS", 1)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    save_secret("stale")
    store = StoreRegistry().get_store(directory)
    proxy.inject_fault(expire_and_renew, max_hits=1)
    store.put(f"{directory}/a", b"x")
    assert store.get(f"{directory}/a") == b"x"
    proxy.inject_fault(EXPIRED_TOKEN)
    with pytest.raises(JobError, match=f"Cannot read {directory}/a: the credentials have expired"):
        store.stat(f"{directory}/a")


@pytest.mark.parametrize(
    ("variable", "value", "expected_text"),
    [
        ("AWS_SECRET_ACCESS_KEY", "sensitive-value", "does not accept the credentials"),
        ("AWS_ACCESS_KEY_ID", "sensitive-value\n", "does not accept the credentials"),
        ("AWS_ENDPOINT_URL", "no scheme", "to a URL such as https://"),
    ],
)
def test_an_invalid_setting_is_reported_without_its_credential(
    proxy, directory, monkeypatch, variable, value, expected_text
):
    monkeypatch.setenv(variable, value)
    with pytest.raises(RefusedError, match=expected_text) as exc_info:
        find_files(StoreRegistry(), [directory])
    assert "sensitive" not in str(exc_info.value)


def test_a_missing_bucket_is_reported(proxy):
    with pytest.raises(RefusedError, match="no such bucket"):
        find_files(StoreRegistry(), ["s3://absent-bucket/logs"])


def test_the_instance_role_is_used_only_if_enabled(proxy, directory, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", proxy.url)  # The proxy mocks the service.
    proxy.inject_fault(fault_proxy.create_error_fault(404, "NotFound"))
    for is_enabled in (False, True):
        with pytest.raises(RefusedError, match="there are no credentials"):
            find_files(StoreRegistry(), [directory])
        assert bool(proxy.requests) == is_enabled
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")


def test_input_and_output_may_have_their_own_store_and_certificate(
    s3_variables, bucket, monkeypatch, tmp_path
):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    openssl_command = (
        "openssl req -x509 -nodes -newkey ed25519 -subj /CN=s3 -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*openssl_command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(f"PODFOLD_OUTPUT_{name}", s3_variables[name])
        monkeypatch.setenv(name, "wrong")

    with FaultInjectingProxy(s3_variables["AWS_ENDPOINT_URL"], tls_context=context) as proxy:
        storage = Storage(proxy.url, SecretRef("s3"), certificate.read_text())
        stores = StoreRegistry(
            JobSpec(
                Code(inline=""),
                InputSpec([bucket.build_url("in")]),
                OutputSpec(bucket.build_url("out/"), storage=storage),
            )
        )
        store = stores.get_store(bucket.build_url("out/part"))
        store.complete(write_pending_file(store, bucket.build_url("out/part"), b"x"))
        assert bucket.get_object("out/part") == b"x"
        with pytest.raises(RefusedError, match="does not accept the credentials"):
            find_files(stores, [bucket.build_url("out-sibling")])


def test_parquet_is_read_with_one_request_per_row_group(proxy, bucket):
    rng = random.Random(1)
    rows = [{"n": index, "blob": rng.randbytes(50_000)} for index in range(100)]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink, row_group_size=25)
    assert read_pairs(bucket.put_object("a.parquet", sink.getvalue().to_pybytes()), split_size="8Mi") == list(
        enumerate(rows)
    )
    assert Counter(method for method, _ in proxy.requests) == {"HEAD": 1, "GET": 1 + 4}
