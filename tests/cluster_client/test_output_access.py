import pytest

from podfold.cluster.output_access import open_job_history, resolve_job_s3_settings
from podfold.common.errors import RefusedError
from podfold.storage.s3.settings import Credentials
from tests.cluster_client.job_builders import build_job

SOURCES = {
    ("Secret", "s3"): {
        "AWS_ACCESS_KEY_ID": "id",
        "AWS_SECRET_ACCESS_KEY": "key",
        "AWS_ENDPOINT_URL": "http://a",
    },
    ("Secret", "other"): {"AWS_ACCESS_KEY_ID": "id2", "AWS_SECRET_ACCESS_KEY": "key2"},
    ("Secret", "incomplete"): {"AWS_ACCESS_KEY_ID": "id"},
    ("ConfigMap", "endpoint"): {"AWS_ENDPOINT_URL": "http://b"},
}
S3_SECRET_REF = {"secretRef": {"name": "s3"}}


def resolve_settings(**spec):
    return resolve_job_s3_settings(
        build_job(**spec).spec, lambda reference: SOURCES[reference.kind, reference.name]
    )


def build_secret_key_entry(name):
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": "other", "key": name}}}


@pytest.mark.parametrize(
    ("spec", "endpoint", "keys"),
    [
        ({"envFrom": [S3_SECRET_REF]}, "http://a", ("id", "key")),
        ({"envFrom": [S3_SECRET_REF, {"configMapRef": {"name": "endpoint"}}]}, "http://b", ("id", "key")),
        (
            {"envFrom": [S3_SECRET_REF], "env": [{"name": "AWS_ENDPOINT_URL", "value": "http://c"}]},
            "http://c",
            ("id", "key"),
        ),
        (
            {
                "env": [
                    build_secret_key_entry("AWS_ACCESS_KEY_ID"),
                    build_secret_key_entry("AWS_SECRET_ACCESS_KEY"),
                ]
            },
            None,
            ("id2", "key2"),
        ),
        (
            {
                "storage": S3_SECRET_REF,
                "output": {"path": "s3://out", "storage": {"secretRef": {"name": "other"}}},
            },
            "http://a",
            ("id2", "key2"),
        ),
    ],
)
def test_settings_match_those_of_the_job_pods(spec, endpoint, keys):
    settings = resolve_settings(**spec)
    assert (settings.endpoint, settings.credentials) == (endpoint, Credentials(*keys, None))


@pytest.mark.parametrize(
    "env_from", [[], [{"secretRef": {"name": "incomplete"}}], [S3_SECRET_REF | {"prefix": "OTHER_"}]]
)
def test_job_endpoint_requires_the_job_credentials(env_from):
    with pytest.raises(RefusedError, match="AWS_SECRET_ACCESS_KEY"):
        resolve_settings(storage={"endpoint": "http://chosen.invalid"}, envFrom=env_from)


@pytest.mark.parametrize("path", ["sftp://host.invalid/out", "https://host.invalid/out", "/home/me"])
def test_non_s3_output_url_is_not_opened(path):
    with pytest.raises(RefusedError, match="only S3"):
        open_job_history(None, build_job(output={"path": path}))
