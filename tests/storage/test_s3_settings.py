from podfold.common.limits import GIB, MIB
from podfold.schema.spec import Storage
from podfold.storage.s3.settings import Credentials, S3Settings, resolve_s3_settings
from podfold.storage.s3.upload import get_part_size

ENVIRON = {
    "AWS_REGION": "default-1",
    "INPUT_AWS_ACCESS_KEY_ID": "input",
    "INPUT_AWS_SECRET_ACCESS_KEY": "input-secret\n",
    "INPUT_AWS_ENDPOINT_URL": "https://input",
    "SHARED_AWS_ACCESS_KEY_ID": "shared",
    "SHARED_AWS_SECRET_ACCESS_KEY": "shared-secret",
    "SHARED_AWS_SESSION_TOKEN": "shared-token",
}
SHARED_STORAGE = Storage(endpoint="https://shared", ca_bundle="PEM")


def test_first_layer_has_precedence_and_credentials_are_not_mixed():
    settings = resolve_s3_settings([("INPUT_", Storage()), ("SHARED_", SHARED_STORAGE)], ENVIRON)
    assert settings == S3Settings(
        "https://input", "default-1", "PEM", Credentials("input", "input-secret", None)
    )
    assert "input-secret" not in repr(settings)


def test_layer_without_storage_falls_back_to_the_shared_layer():
    settings = resolve_s3_settings([("INPUT_", None), ("SHARED_", SHARED_STORAGE)], ENVIRON)
    assert (settings.endpoint, settings.credentials.session_token) == ("https://shared", "shared-token")


def test_part_sizes_are_within_s3_limits_and_reach_the_maximum_object_size():
    sizes = list(map(get_part_size, range(1, 10_001)))
    assert 5 * MIB <= min(sizes) <= max(sizes) <= 5 * GIB
    assert sum(sizes) > 5 * 1024 * GIB
