"""RPC between a job's processes: msgpack over HTTP, on a Unix socket or on TLS with a pre-shared key."""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Self

import aiohttp
import msgspec
from aiohttp import web

from podfold.common.limits import KIB, MAX_BUNDLE_BYTES, MIB
from podfold.schema.worker_protocol import Endpoint

type Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

# Addresses are reused, so each request carries the UID of its target pod.
UID_HEADER = "Podfold-Uid"

# The largest request contains a job's bundle and its spec.
MAX_REQUEST_BYTES = MAX_BUNDLE_BYTES + 16 * MIB

# The largest response lists a worker's map outputs, each with its counters.
MAX_RESPONSE_BYTES = 256 * MIB

# The reason of a RejectedError is one word or one sentence.
MAX_REASON_BYTES = 4 * KIB

# The read buffer of a stream. With a smaller one, pausing the socket reduces throughput.
READ_AHEAD_BYTES = MIB

# Shutdown must not wait for long polls. This is enough only for a response that is already being written.
SHUTDOWN_TIMEOUT_SECONDS = 0.01

# Marks the field of a message that receives the `payload` of a call, which is not copied for each endpoint.
PAYLOAD_PLACEHOLDER = os.urandom(16)
_PAYLOAD_CHUNK_BYTES = MIB
_MSGPACK_BIN32 = b"\xc6"

_PSK_IDENTITY = "podfold"


class UnreachableError(Exception):
    """No valid response: a timeout, a key or UID mismatch, or a malformed or oversized response."""


class UndecodableRequestError(UnreachableError):
    """The server cannot decode the request, for example because it runs another version of podfold."""


class RejectedError(Exception):
    """The server decoded the request, and rejected it for `reason`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def create_server_context(key: bytes) -> ssl.SSLContext:
    """Return a TLS server context for the pre-shared `key`.

    The server has no certificate to fall back on, so a client without `key` fails the handshake.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    context.set_psk_server_callback(lambda _identity: key)
    return context


def create_client_context(key: bytes) -> ssl.SSLContext:
    """Return a TLS client context for the pre-shared `key`.

    It requires verification and trusts no CA, so a server that offers a certificate instead is rejected.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_psk_client_callback(lambda _hint: (_PSK_IDENTITY, key))
    return context


async def read_message[T](request: web.BaseRequest, message_type: type[T]) -> T:
    """Decode the body of `request` as `message_type`, or raise HTTPBadRequest."""
    try:
        return msgspec.msgpack.decode(await request.read(), type=message_type)
    except msgspec.DecodeError as error:
        raise web.HTTPBadRequest from error


def create_handler[T](request_type: type[T], function: Callable[[T], Awaitable[object]]) -> Handler:
    """Return a handler that passes a message of `request_type` to `function`, and encodes the result."""

    async def handle_request(request: web.BaseRequest) -> web.StreamResponse:
        result = await function(await read_message(request, request_type))
        return web.Response(body=msgspec.msgpack.encode(result))

    return handle_request


@asynccontextmanager
async def run_rpc_server(
    endpoint: Endpoint, key: bytes | None, routes: Mapping[str, Handler]
) -> AsyncIterator[None]:
    """Serve `routes` at `endpoint` until the context exits. A TCP address requires the pre-shared `key`.

    The address ":PORT" binds all interfaces.
    """

    async def dispatch_request(request: web.Request) -> web.StreamResponse:
        if request.headers.get(UID_HEADER) != endpoint.uid:
            raise web.HTTPMisdirectedRequest
        try:
            return await routes[request.path](request)
        except RejectedError as error:
            return web.Response(status=HTTPStatus.CONFLICT, body=error.reason.encode()[:MAX_REASON_BYTES])

    application = web.Application(client_max_size=MAX_REQUEST_BYTES)
    application.add_routes(web.post(path, dispatch_request) for path in routes)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=SHUTDOWN_TIMEOUT_SECONDS)
    await runner.setup()
    try:
        if _is_unix_socket(endpoint.address):
            await web.UnixSite(runner, endpoint.address).start()
        else:
            host, port = split_address(endpoint.address)
            context = create_server_context(_require_key(key))
            await web.TCPSite(runner, host or None, port, ssl_context=context).start()
        yield
    finally:
        await runner.cleanup()


class RpcClient:
    """A client for all endpoints of the job with the pre-shared `key`. It reuses connections."""

    def __init__(self, key: bytes | None) -> None:
        self._key = key
        self._sessions: dict[str | None, aiohttp.ClientSession] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        while self._sessions:
            await self._sessions.popitem()[1].close()

    async def call[T](
        self,
        endpoint: Endpoint,
        path: str,
        message: object,
        response_type: type[T],
        *,
        timeout_seconds: float,
        max_bytes: int = MAX_RESPONSE_BYTES,
        payload: bytes | None = None,
    ) -> T:
        """Send `message` to `path` at `endpoint`, and return the response decoded as `response_type`.

        Raise UnreachableError if the call exceeds `timeout_seconds` or the response exceeds `max_bytes`.
        The server receives `payload`, if any, in the field of `message` that is PAYLOAD_PLACEHOLDER.
        """
        try:
            async with (
                asyncio.timeout(timeout_seconds),
                self.stream(endpoint, path, message, payload=payload) as body,
            ):
                return msgspec.msgpack.decode(await _read_body(body, max_bytes), type=response_type)
        except TimeoutError as error:
            raise UnreachableError(f"no response within {timeout_seconds:g} s") from error
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise UnreachableError("the response is malformed") from error

    @asynccontextmanager
    async def stream(
        self,
        endpoint: Endpoint,
        path: str,
        message: object,
        *,
        read_timeout_seconds: float | None = None,
        payload: bytes | None = None,
    ) -> AsyncIterator[aiohttp.StreamReader]:
        """Send `message` to `path` at `endpoint`, and yield the response body as a stream.

        `read_timeout_seconds` limits the connect and each read, not the total. `payload` is as in `call`.
        """
        url = (
            f"http://localhost{path}"
            if _is_unix_socket(endpoint.address)
            else f"https://{endpoint.address}{path}"
        )
        try:
            async with self._get_session(endpoint.address).post(
                url,
                data=_build_body(message, payload),
                headers={UID_HEADER: endpoint.uid},
                timeout=aiohttp.ClientTimeout(connect=read_timeout_seconds, sock_read=read_timeout_seconds),
                allow_redirects=False,
            ) as response:
                if response.status == HTTPStatus.CONFLICT:
                    reason = await _read_body(response.content, MAX_REASON_BYTES)
                    raise RejectedError(reason.decode(errors="replace"))
                if response.status == HTTPStatus.MISDIRECTED_REQUEST:
                    raise UnreachableError("the address belongs to another pod")
                if response.status == HTTPStatus.BAD_REQUEST:
                    raise UndecodableRequestError("the response status is HTTP 400")
                if response.status != HTTPStatus.OK:
                    raise UnreachableError(f"the response status is HTTP {response.status}")
                yield response.content
        except aiohttp.ServerTimeoutError as error:
            raise UnreachableError(f"read timed out after {read_timeout_seconds} s") from error
        except (aiohttp.ClientError, ConnectionError, ssl.SSLError) as error:
            raise UnreachableError(_describe_connection_error(error)) from error
        except asyncio.IncompleteReadError as error:
            raise UnreachableError("the response is truncated") from error

    def _get_session(self, address: str) -> aiohttp.ClientSession:
        """Return the session for `address`. Each Unix socket has its own, and all TCP addresses share one."""
        socket_path = address if _is_unix_socket(address) else None
        if socket_path not in self._sessions:
            # A coordinator has a long poll open to each worker, so the number of connections is unlimited.
            self._sessions[socket_path] = aiohttp.ClientSession(
                connector=aiohttp.UnixConnector(socket_path, limit=0)
                if socket_path
                else aiohttp.TCPConnector(ssl=create_client_context(_require_key(self._key)), limit=0),
                cookie_jar=aiohttp.DummyCookieJar(),
                read_bufsize=READ_AHEAD_BYTES,
                auto_decompress=False,
                trust_env=False,
            )
        return self._sessions[socket_path]


def split_address(address: str) -> tuple[str, int]:
    """Return the host and the port of `address`, without the brackets of an IPv6 host."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _build_body(message: object, payload: bytes | None) -> aiohttp.Payload:
    """Encode `message`, with `payload` substituted for PAYLOAD_PLACEHOLDER."""
    encoded = msgspec.msgpack.encode(message)
    if payload is None:
        return aiohttp.BytesPayload(encoded)
    head, tail = encoded.split(msgspec.msgpack.encode(PAYLOAD_PLACEHOLDER))
    head += _MSGPACK_BIN32 + len(payload).to_bytes(4)
    if len(payload) <= _PAYLOAD_CHUNK_BYTES:
        return aiohttp.BytesPayload(head + payload + tail)

    async def generate_chunks() -> AsyncIterator[bytes]:
        yield head
        for offset in range(0, len(payload), _PAYLOAD_CHUNK_BYTES):
            yield payload[offset : offset + _PAYLOAD_CHUNK_BYTES]
        if tail:
            yield tail

    return aiohttp.AsyncIterablePayload(generate_chunks())


async def _read_body(body: aiohttp.StreamReader, max_bytes: int) -> bytearray:
    data = bytearray()
    async for chunk in body.iter_any():
        data += chunk
        if len(data) > max_bytes:
            raise UnreachableError(f"the response is longer than {max_bytes} bytes")
    return data


def _describe_connection_error(error: Exception) -> str:
    """Return a fixed description of `error`. Its own text may quote untrusted data from the server."""
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "cannot connect"
    return "the connection was lost"


def _is_unix_socket(address: str) -> bool:
    return Path(address).is_absolute()


def _require_key(key: bytes | None) -> bytes:
    if not key:
        raise ValueError("A TCP address requires the job's pre-shared key, but `key` is empty or None.")
    return key
