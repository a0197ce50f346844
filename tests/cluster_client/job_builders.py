"""Builders of MapReduceJob objects, as the API server returns them."""

from podfold.cluster.jobs import ClusterJob

MINIMAL_SPEC = {
    "code": {"inline": "mapper = None"},
    "input": {"paths": ["s3://in"]},
    "output": {"path": "s3://out"},
}


def build_job(status=None, **spec_fields):
    metadata = {
        "name": "words",
        "namespace": "team",
        "uid": "u1",
        "creationTimestamp": "2027-01-01T00:00:00Z",
    }
    return ClusterJob(
        {"metadata": metadata, "spec": MINIMAL_SPEC | spec_fields} | ({"status": status} if status else {})
    )
