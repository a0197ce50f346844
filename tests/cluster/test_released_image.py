"""Compatibility of the current operator with job images that contain podfold 0.1.0."""

import pytest

from podfold.schema.pod_template import build_container_template
from tests.cluster.jobs import upload_text_files

RELEASED_IMAGE = "podfold:0.1.0"
RELEASED_MAPPERS = {"replicas": 1, "template": build_container_template({"image": RELEASED_IMAGE})}


@pytest.mark.parametrize(
    "fields",
    [{"image": RELEASED_IMAGE, "reducers": {"replicas": 1}}, {"image": None, "mappers": RELEASED_MAPPERS}],
    ids=["every role", "only the mappers"],
)
def test_a_job_with_the_released_image_succeeds(jobs, bucket, fields):
    counts = upload_text_files(bucket)
    status = jobs.create(**fields).wait_for_phase("Succeeded")
    assert (bucket.read_counts(), status["counters"]["podfold.input_records"]) == (counts, 200)


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"image": RELEASED_IMAGE, "input": {"quoting": "none"}}, "does not support spec.input.quoting"),
        ({"mappers": RELEASED_MAPPERS}, "incompatible versions"),
    ],
    ids=["unknown field", "two versions"],
)
def test_a_spec_that_the_image_does_not_support_is_refused(jobs, bucket, fields, expected_text):
    upload_text_files(bucket)
    status = jobs.create(**fields).wait_for_phase("Failed")
    assert {condition["reason"] for condition in status["conditions"]} == {"Refused"}
    assert expected_text in status["message"]
    assert RELEASED_IMAGE in status["message"]
    assert bucket.list_keys("out/part-") == []
