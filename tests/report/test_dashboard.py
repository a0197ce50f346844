import pytest

from podfold.report.dashboard import is_authorized

LOOPBACK_HEADERS = {"Host": "127.0.0.1:8000"}


@pytest.mark.parametrize(
    ("path", "headers", "expected"),
    [
        ("/token/", LOOPBACK_HEADERS, True),
        ("/token/job", {"Host": "localhost:9000", "Sec-Fetch-Site": "none"}, True),
        (
            "/token/",
            LOOPBACK_HEADERS | {"Origin": "http://127.0.0.1:8000", "Sec-Fetch-Site": "same-origin"},
            True,
        ),
        ("/", LOOPBACK_HEADERS, False),
        ("/toke/", LOOPBACK_HEADERS, False),
        ("/tokén/", LOOPBACK_HEADERS, False),
        ("/other/token/", LOOPBACK_HEADERS, False),
        ("/token/", {}, False),
        ("/token/", {"Host": "site.example:8000"}, False),
        ("/token/", {"Host": "localhost.site.example"}, False),
        ("/token/", LOOPBACK_HEADERS | {"Origin": "http://127.0.0.1:8001"}, False),
        ("/token/", LOOPBACK_HEADERS | {"Origin": "null"}, False),
        ("/token/", LOOPBACK_HEADERS | {"Sec-Fetch-Site": "cross-site"}, False),
        ("/token/", LOOPBACK_HEADERS | {"Sec-Fetch-Site": "same-site"}, False),
    ],
)
def test_only_same_origin_loopback_requests_with_the_token_are_authorized(path, headers, expected):
    assert is_authorized(path, headers, "token") is expected
