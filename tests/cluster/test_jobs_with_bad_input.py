"""Bad input fails a job with one clear `status.message`, and leaves no partial output."""

from tests.cluster.jobs import upload_text_files


def wait_for_failure(job):
    """Wait for `job` to fail. Return its status message and the reason of its `Failed` condition."""
    status = job.wait_for_phase("Failed")
    [condition] = [condition for condition in status["conditions"] if condition["type"] == "Failed"]
    assert condition["status"] == "True"
    return status["message"], condition["reason"]


def list_output_keys(bucket):
    return [key for key in bucket.list_keys("out/") if not key.startswith("out/_logs/")]


def test_missing_input(jobs, bucket):
    message, reason = wait_for_failure(jobs.create(input={"paths": [bucket.build_url("nothing")]}))
    assert bucket.build_url("nothing") in message
    assert "Traceback" not in message
    assert reason == "Refused"
    assert list_output_keys(bucket) == []


def test_output_directory_that_is_not_empty(jobs, bucket):
    upload_text_files(bucket)
    bucket.put_object("out/part-00000", "earlier\t1\n")
    message, reason = wait_for_failure(jobs.create())
    assert bucket.build_url("out") in message
    assert "overwrite" in message
    assert reason == "Refused"
    assert bucket.list_keys("out/") == ["out/part-00000"]
    assert bucket.read_counts() == {"earlier": 1}


def test_wrong_credentials(jobs, kube, bucket):
    upload_text_files(bucket)
    kube.patch("Secret", "s3", stringData={"AWS_SECRET_ACCESS_KEY": "not-the-right-one"})
    message, reason = wait_for_failure(jobs.create())
    assert bucket.name in message
    assert "AWS_SECRET_ACCESS_KEY" in message
    assert "not-the-right-one" not in message
    assert reason == "Refused"
    assert bucket.list_keys("out/") == []


def test_syntax_error(jobs, bucket):
    upload_text_files(bucket)
    message, reason = wait_for_failure(jobs.create("\ndef mapper(offset, line)\n    yield line, 1\n"))
    assert "line 2" in message
    assert "expected ':'" in message
    assert reason == "Refused"
    assert list_output_keys(bucket) == []


def test_exception_in_the_mapper(jobs, bucket):
    bucket.put_object("in/numbers.txt", "1\n2\nthree\n")
    message, _ = wait_for_failure(jobs.create("def mapper(offset, line):\n    yield offset, int(line)\n"))
    assert f"byte 4 of {bucket.build_url('in/numbers.txt')}, on the record 'three'" in message
    assert "line 2, in mapper" in message
    assert "ValueError: invalid literal for int() with base 10: 'three'" in message
    assert "site-packages" not in message
    assert list_output_keys(bucket) == []
