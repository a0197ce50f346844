"""A fault-injecting HTTP proxy in front of the real S3 server.

    with FaultInjectingProxy(endpoint) as proxy:  # Clients use `proxy.url` as their endpoint.
        rule = proxy.inject_fault(THROTTLE, "PUT", "partNumber", max_hits=3)
        ...
        assert rule.hit_count == 3

The Host header passes through unchanged, so signatures stay valid.
"""

import http.client
import math
import re
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


@dataclass(frozen=True)
class HttpExchange:
    """One proxied request. A fault is a function that takes an exchange, and responds or disconnects."""

    handler: BaseHTTPRequestHandler
    upstream: str
    body: bytes

    def forward_request(self):
        """Send the request upstream and return the response's status, headers and body."""
        with closing(http.client.HTTPConnection(self.upstream, timeout=120)) as connection:
            headers = {name: value for name, value in self.handler.headers.items() if name != "Expect"}
            connection.request(self.handler.command, self.handler.path, self.body, headers)
            response = connection.getresponse()
            return response.status, dict(response.getheaders()), response.read()

    def send_response(self, status, headers, body, *, body_fraction=1.0):
        """Send a response to the client, with only the first `body_fraction` of `body`."""
        is_head = self.handler.command == "HEAD"
        headers = {name: value for name, value in headers.items() if name != "Transfer-Encoding"}
        self.handler.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.handler.send_header(name, value)
        self.handler.end_headers()
        self.handler.wfile.write(b"" if is_head else body[: int(len(body) * body_fraction)])

    def close_connection(self):
        self.handler.close_connection = True


def pass_through(exchange):
    exchange.send_response(*exchange.forward_request())


def create_error_fault(status, code):
    """Return a fault that responds with HTTP `status` and the S3 error `code`."""
    body = f"<Error><Code>{code}</Code><Message>Injected by a test.</Message></Error>".encode()
    return lambda exchange: exchange.send_response(status, {"Content-Type": "application/xml"}, body)


THROTTLE = create_error_fault(503, "SlowDown")
SERVER_ERROR = create_error_fault(500, "InternalError")
EXPIRED_TOKEN = create_error_fault(400, "ExpiredToken")


def truncate_response(exchange):
    """Close the connection halfway through the response body."""
    exchange.send_response(*exchange.forward_request(), body_fraction=0.5)
    exchange.close_connection()


def drop_response(exchange):
    """Forward the request, then close the connection without sending the response."""
    exchange.forward_request()
    exchange.close_connection()


def create_abort_upload_fault(s3):
    """Return a fault that aborts a request's multipart upload with the boto3 client `s3`, then forwards."""

    def abort_upload(exchange):
        url = urlsplit(exchange.handler.path)
        _, bucket, key = unquote(url.path).split("/", 2)
        s3.abort_multipart_upload(Bucket=bucket, Key=key, UploadId=parse_qs(url.query)["uploadId"][0])
        pass_through(exchange)

    return abort_upload


@dataclass
class FaultRule:
    fault: object
    method: str | None
    pattern: str
    max_hits: float
    period: int
    match_count: int = 0
    hit_count: int = 0

    def record_request(self, method, path):
        """Count the request if it matches, and return whether the fault applies to it."""
        if (
            self.hit_count >= self.max_hits
            or self.method not in (None, method)
            or not re.search(self.pattern, path)
        ):
            return False
        self.match_count += 1
        is_due = (self.match_count - 1) % self.period == 0
        self.hit_count += is_due
        return is_due


class FaultInjectingProxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, endpoint, host="127.0.0.1", tls_context=None):
        super().__init__((host, 0), _ProxyHandler)
        self.upstream = urlsplit(endpoint).netloc
        self.url = f"{'https' if tls_context else 'http'}://{host}:{self.server_port}"
        if tls_context:
            self.socket = tls_context.wrap_socket(self.socket, server_side=True)
        self.delay_seconds = 0  # Added to every request.
        self.requests = []  # (method, path) tuples, in order of arrival.
        self._rules = []
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def server_bind(self):
        # The base class does a reverse lookup of its address, which is slow without DNS.
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def inject_fault(self, fault, method=None, pattern="", *, max_hits=math.inf, period=1):
        """Apply `fault` to requests that have `method` and whose path and query match the regex `pattern`.

        It applies to the first of every `period` such requests, at most `max_hits` times. Return the rule.
        """
        rule = FaultRule(fault, method, pattern, max_hits, period)
        with self._lock:
            self._rules.append(rule)
        return rule

    def select_fault(self, method, path):
        with self._lock:
            self.requests.append((method, path))
            return next(
                (rule.fault for rule in self._rules if rule.record_request(method, path)), pass_through
            )


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # Clients are killed in these tests.
            super().handle()

    def relay_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(self.server.delay_seconds)
        self.server.select_fault(self.command, self.path)(HttpExchange(self, self.server.upstream, body))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay_request  # noqa: N815 - the base class's names.

    def log_message(self, *_):
        """Suppress the access log."""
