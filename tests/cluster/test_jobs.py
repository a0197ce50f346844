"""Every kind of job and every source of code, from S3 to S3."""

import io
import json
import zipfile
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from tests.cluster.jobs import S3_SECRET, WORD_COUNT, Job, build_blocking_word_count, upload_text_files
from tests.cluster.subprocesses import run_command
from tests.cluster.waiting import wait_until


def build_zip(files):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zip_file:
        for name, text in files.items():
            zip_file.writestr(name, text)
    return archive.getvalue()


def test_word_count_by_kubectl_survives_the_loss_of_a_mapper(jobs, kube, bucket):
    expected = upload_text_files(bucket)
    barrier = bucket.create_barrier()
    spec = jobs.build_spec(
        build_blocking_word_count(barrier),
        input={"splitSize": 2000},
        partitions=4,
        mappers={"replicas": 2},
        reducers={"replicas": 2},
    )
    manifest = {
        "apiVersion": "podfold.dev/v1",
        "kind": "MapReduceJob",
        "metadata": {"name": "job"},
        "spec": spec,
    }
    kubectl = ("kubectl", "--namespace", kube.namespace)
    run_command(*kubectl, "apply", "--filename=-", input=yaml.safe_dump(manifest))
    job = Job(kube, "job")

    def list_running_pods(role):
        pods = job.list_pods(role)
        return {pod["metadata"]["name"] for pod in pods if pod["status"]["phase"] == "Running"}

    wait_until(
        lambda: len(list_running_pods("mapper") & barrier.list_arrived_pods()) == 2,
        "two running mappers at the barrier",
    )
    wait_until(lambda: len(list_running_pods("reducer")) == 2, "two reducer pods")
    initial_mappers = list_running_pods("mapper")
    kube.delete("Pod", min(initial_mappers))
    wait_until(lambda: list_running_pods("mapper") - initial_mappers, "a new mapper")
    barrier.release()

    run_command(*kubectl, "wait", "--for=condition=Complete", "--timeout=3m", "mrjob/job")
    assert bucket.read_counts() == expected
    assert len(bucket.read_success_marker()["files"]) == 4
    header, row = (line.split() for line in run_command(*kubectl, "get", "mrjob").stdout.splitlines())
    assert header == ["NAME", "PHASE", "STEP", "MAPS", "REDUCES", "AGE"]
    map_count = job.get_status()["progress"]["maps"]["total"]
    assert row[:-1] == ["job", "Succeeded", "1/1", f"{map_count}/{map_count}", "4/4"]
    wait_until(lambda: not job.list_pods(), "the pods to be removed")


CHAINED_JOB = """
from podfold import Count, Step, Sum, task
from words import split_words

def count_words(offset, line):
    task.count("lines")
    return [(word, 1) for word in split_words(line)]

steps = [
    Step(mapper=count_words, reducer=Sum(), partitions=3),
    Step(mapper=lambda word, count: [(count, word)], reducer=Count()),
]
"""


def test_chained_job_from_a_zip(jobs, bucket):
    counts = upload_text_files(bucket, file_count=2, lines_per_file=50)
    url = bucket.put_object(
        "job.zip", build_zip({"job.py": CHAINED_JOB, "words.py": "split_words = str.split"})
    )
    status = jobs.create({"url": url}, reducers={"replicas": 1}).wait_for_phase("Succeeded")
    assert bucket.read_counts() == Counter(str(count) for count in counts.values())
    assert (status["step"], status["counters"]["lines"]) == ("2/2", 100)
    assert bucket.list_keys("out/_podfold") == []


ITERATIVE_JOB = """
from podfold import Step, Sum, task

def halve_number(name, number):
    task.count("large", int(number // 2 >= int(task.params["limit"])))
    yield name, number // 2

def steps():
    yield Step(mapper=lambda offset, line: [(line.split()[0], int(line.split()[1]))], reducer=Sum())
    while (yield Step(mapper=halve_number)).counters.get("large"):
        pass
"""


def test_iterative_job_from_a_config_map(jobs, kube, bucket):
    bucket.put_object("in/numbers.txt", "a 60\nb 24\na 20\n")
    kube.create("ConfigMap", "code", data={"job.py": ITERATIVE_JOB})
    jobs.create({"configMap": {"name": "code"}}, params={"limit": "10"}).wait_for_phase("Succeeded")
    assert bucket.read_counts() == {"a": 5, "b": 1}


PARQUET_JOB = """
from podfold import Sum

def mapper(row, sale):
    yield sale["shop"], sale["price"]

reducer = Sum()
"""


def test_parquet_job_from_a_url(jobs, bucket):
    sales = pa.table({"shop": [f"shop{row % 3}" for row in range(1000)], "price": range(1000)})
    file = io.BytesIO()
    pq.write_table(sales, file, row_group_size=100)
    bucket.put_object("in/sales.parquet", file.getvalue())
    jobs.create(
        {"url": bucket.put_object("job.py", PARQUET_JOB)}, partitions=5, output={"format": "parquet"}
    ).wait_for_phase("Succeeded")
    parts = [
        pq.read_table(io.BytesIO(bucket.get_object(f"out/part-0000{number}.parquet"))) for number in range(5)
    ]
    result = pa.concat_tables(parts).sort_by("key").to_pylist()  # Empty parts need the schema too.
    assert result == [{"key": f"shop{shop}", "value": sum(range(shop, 1000, 3))} for shop in range(3)]


def test_job_with_a_third_party_package(jobs, bucket):
    wheel = {
        "uppercase.py": "to_upper = str.upper",
        "uppercase-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: uppercase\nVersion: 1.0\n",
        "uppercase-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "uppercase-1.0.dist-info/RECORD": "",
    }
    key = "uppercase-1.0-py3-none-any.whl"
    bucket.put_object(key, build_zip(wheel))
    wheel_url = bucket.s3.generate_presigned_url("get_object", {"Bucket": bucket.name, "Key": key})
    expected = upload_text_files(bucket)
    code = "from uppercase import to_upper\n" + WORD_COUNT.replace("yield word", "yield to_upper(word)")
    jobs.create(
        code, requirements=[f"uppercase @ {wheel_url}"], env=[{"name": "PIP_NO_INDEX", "value": "1"}]
    ).wait_for_phase("Succeeded")
    assert bucket.read_counts() == {word.upper(): count for word, count in expected.items()}


def test_streaming_job_with_a_side_file(jobs, bucket):
    expected = upload_text_files(bucket, file_count=2, lines_per_file=50)
    script = """#!/bin/sh
        exec awk '{ for (i = 1; i <= NF; i++) print $i "\\t1" }
                  END { print "reporter:counter:text,lines," NR > "/dev/stderr" }'
    """
    reducer = """awk '{ sum[$1] += $2 } END { for (word in sum) print word "\\t" sum[word] }'"""
    code = {"streaming": {"mapper": "split.sh", "reducer": reducer}}
    status = jobs.create(code, files=[bucket.put_object("split.sh", script)], partitions=2).wait_for_phase(
        "Succeeded"
    )
    assert bucket.read_counts() == expected
    assert [count for name, count in status["counters"].items() if name.endswith("lines")] == [100]


def test_job_from_a_module_that_the_image_can_import(jobs, kube, bucket):
    expected = upload_text_files(bucket)
    # A mounted directory substitutes for a custom image, which would need a separate build.
    kube.create("ConfigMap", "library", data={"counting.py": WORD_COUNT})
    container = {"name": "podfold", "volumeMounts": [{"name": "library", "mountPath": "/library"}]}
    volume = {"name": "library", "configMap": {"name": "library"}}
    jobs.create(
        {"module": "counting"},
        env=[{"name": "PYTHONPATH", "value": "/library"}],
        template={"spec": {"containers": [container], "volumes": [volume]}},
        partitions=1,
        output={"format": "jsonl"},
    ).wait_for_phase("Succeeded")
    assert {pair["key"]: pair["value"] for pair in map(json.loads, bucket.read_lines())} == expected


def test_input_and_output_use_their_own_credentials_and_pod_specs_omit_literal_ones(jobs, kube, bucket):
    bucket.put_object("in/a.txt", "a\n")
    storage_fields = {"storage": {"secretRef": {"name": S3_SECRET}}}
    code = "import os\ndef mapper(offset, line):\n    yield line, os.environ['AWS_SECRET_ACCESS_KEY'][::-1]"
    invalid_credentials = {"AWS_ACCESS_KEY_ID": "nobody-at-all", "AWS_SECRET_ACCESS_KEY": "not-the-key"}
    env = [{"name": name, "value": value} for name, value in invalid_credentials.items()]
    gated_template = {"spec": {"schedulingGates": [{"name": "example.com/hold"}]}}
    job = jobs.create(
        code,
        input=storage_fields,
        output=storage_fields,
        envFrom=[],
        env=env,
        coordinator={"template": gated_template},
    )
    [coordinator] = wait_until(lambda: job.list_pods("coordinator"), "the coordinator's pod")
    assert "not-the-key" not in json.dumps(job.list_pods())
    kube.patch("Pod", coordinator["metadata"]["name"], spec={"schedulingGates": None})
    job.wait_for_phase("Succeeded")
    assert bucket.read_lines() == ["a\tyek-eht-ton"]
