"""RPC over TLS with a pre-shared key and over Unix sockets, against servers that the tests start."""

import asyncio
import ssl
import tempfile
import tracemalloc

import aiohttp
import pytest
import trustme
from aiohttp import web
from msgspec.structs import replace

from podfold import rpc
from podfold.rpc import RejectedError, RpcClient, UnreachableError, create_handler, run_rpc_server
from podfold.schema.worker_protocol import Endpoint

KEY = bytes(range(32))


@pytest.fixture
def create_endpoint(reserve_port):
    return lambda: Endpoint("server", "uid-1", f"127.0.0.1:{reserve_port()}", "mapper")


@pytest.fixture
def received_messages():
    return []


@pytest.fixture
def routes(received_messages):
    async def double_text(text):
        received_messages.append(text)
        return text * 2

    async def reject_request(text):
        raise RejectedError(text)

    async def block_forever(_text):
        await asyncio.Event().wait()

    async def redirect_request(_request):
        raise web.HTTPTemporaryRedirect("/double")

    functions = {"/double": double_text, "/reject": reject_request, "/hang": block_forever}
    return {path: create_handler(str, function) for path, function in functions.items()} | {
        "/redirect": redirect_request
    }


@pytest.fixture
async def endpoint(create_endpoint, routes):
    async with run_rpc_server(endpoint := create_endpoint(), KEY, routes):
        yield endpoint


async def send_request(
    endpoint, path="/double", message="ab", response_type=str, key=KEY, timeout_seconds=60, **options
):
    async with RpcClient(key) as client:
        return await client.call(
            endpoint, path, message, response_type, timeout_seconds=timeout_seconds, **options
        )


async def test_call_over_tls(endpoint):
    assert await send_request(endpoint) == "abab"


async def test_call_over_a_unix_socket(routes):
    with tempfile.TemporaryDirectory() as directory:
        async with run_rpc_server(
            endpoint := Endpoint("server", "uid-1", f"{directory}/socket", "mapper"), None, routes
        ):
            assert await send_request(endpoint, key=None) == "abab"


async def test_large_messages(endpoint):
    assert await send_request(endpoint, message="x" * 3_000_000) == "x" * 6_000_000


async def test_rejection_carries_its_reason(endpoint):
    with pytest.raises(RejectedError) as raised:
        await send_request(endpoint, "/reject", "stale-epoch")
    assert raised.value.reason == "stale-epoch"


async def test_wrong_key_is_rejected(endpoint, received_messages):
    with pytest.raises(UnreachableError):
        await send_request(endpoint, key=bytes(32))
    assert received_messages == []


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_no_key_is_rejected(endpoint, received_messages, scheme):
    url, headers = f"{scheme}://{endpoint.address}/double", {rpc.UID_HEADER: endpoint.uid}
    async with aiohttp.ClientSession() as session:
        with pytest.raises(aiohttp.ClientError):
            await session.post(url, data=b"\xa2ab", headers=headers, ssl=False)
    assert received_messages == []


async def test_call_for_another_pod_is_rejected(endpoint, received_messages):
    with pytest.raises(UnreachableError, match="another pod"):
        await send_request(replace(endpoint, uid="uid-2"))
    assert received_messages == []


async def test_server_with_a_certificate_is_rejected(
    create_endpoint, routes, received_messages, monkeypatch, tmp_path
):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(certificate := tmp_path / "authority.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    monkeypatch.setattr(rpc, "create_server_context", lambda _key: context)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    async with run_rpc_server(endpoint := create_endpoint(), KEY, routes):
        with pytest.raises(UnreachableError, match="handshake"):
            await send_request(endpoint)
    assert received_messages == []


async def test_network_is_never_used_without_a_key(endpoint, create_endpoint, routes):
    with pytest.raises(ValueError, match="key"):
        await send_request(endpoint, key=None)
    with pytest.raises(ValueError, match="key"):
        await run_rpc_server(create_endpoint(), b"", routes).__aenter__()


async def test_proxy_variables_are_ignored(endpoint, create_endpoint, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://{create_endpoint().address}")
    monkeypatch.setenv("no_proxy", "")
    assert await send_request(endpoint) == "abab"


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"path": "/hang", "timeout_seconds": 0.05}, "no response"),
        ({"path": "/missing"}, "HTTP 404"),
        ({"path": "/redirect"}, "HTTP 307"),
        ({"message": 7}, "HTTP 400"),
        ({"response_type": int}, "malformed"),
        ({"message": "x" * 100, "max_bytes": 100}, "longer than 100 bytes"),
    ],
)
async def test_invalid_response_raises_unreachable_error(endpoint, options, expected_text):
    with pytest.raises(UnreachableError, match=expected_text):
        await send_request(endpoint, **options)


async def test_oversized_request_is_rejected(create_endpoint, routes, received_messages, monkeypatch):
    monkeypatch.setattr(rpc, "MAX_REQUEST_BYTES", 100)
    async with run_rpc_server(endpoint := create_endpoint(), KEY, routes):
        with pytest.raises(UnreachableError, match="HTTP 413"):
            await send_request(endpoint, message="x" * 200)
    assert received_messages == []


async def test_closed_port_raises_unreachable_error(create_endpoint):
    with pytest.raises(UnreachableError, match="cannot connect"):
        await send_request(create_endpoint())


@pytest.mark.parametrize("size", [0, 10, 3 * 2**20 + 1])
async def test_a_payload_replaces_its_placeholder(create_endpoint, size):
    async def echo_message(message):
        return message

    endpoint, payload, message_type = create_endpoint(), b"x" * size, tuple[int, bytes, str]
    async with (
        run_rpc_server(endpoint, KEY, {"/echo": create_handler(message_type, echo_message)}),
        RpcClient(KEY) as client,
    ):
        message = (1, rpc.PAYLOAD_PLACEHOLDER, "end")
        response = await client.call(
            endpoint, "/echo", message, message_type, timeout_seconds=120, payload=payload
        )
    assert response == (1, payload, "end")


async def test_a_payload_is_not_copied_for_each_call(create_endpoint):
    async def discard_body(request):
        while await request.content.readany():
            pass
        return web.Response(body=b"\x01")

    endpoint, payload = create_endpoint(), bytes(64 * 2**20)
    async with run_rpc_server(endpoint, KEY, {"/discard": discard_body}), RpcClient(KEY) as client:
        tracemalloc.start()
        try:
            message = rpc.PAYLOAD_PLACEHOLDER
            calls = [
                client.call(endpoint, "/discard", message, int, timeout_seconds=120, payload=payload)
                for _ in range(4)
            ]
            assert await asyncio.gather(*calls) == [1] * 4
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak_bytes < len(payload)
