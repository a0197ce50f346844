"""The dashboard's HTTP server, and the authorization of its requests."""

import asyncio
import secrets
import socket
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from podfold.cluster.client import KubernetesClient
from podfold.cluster.jobs import list_cluster_jobs
from podfold.common.errors import JobError, RefusedError
from podfold.common.formatting import print_message
from podfold.report.job_page import render_job_page
from podfold.report.templating import render_template

LOOPBACK_ADDRESS = "127.0.0.1"

# Prevents DNS rebinding: a site whose host name resolves to loopback could otherwise read the responses.
_ALLOWED_HOSTS = (LOOPBACK_ADDRESS, "localhost")

_JOB_LIST_URL = "./"

RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def serve_dashboard(client: KubernetesClient, port: int) -> None:
    """Serve the dashboard on the loopback `port` until Ctrl-C. Port 0 selects a free port."""
    list_cluster_jobs(client)  # Reports an unreadable cluster in the terminal, before the server starts.
    try:
        listener = socket.create_server((LOOPBACK_ADDRESS, port))
    except OSError as error:
        raise RefusedError(f"Cannot listen on port {port}: {error.strerror}. Change --port.") from None
    # The token denies access to other local users. It is in the path because a browser would send a
    # cookie to every port of the host.
    token = secrets.token_urlsafe(16)
    print_message(f"Serving the dashboard for namespace {client.namespace}. Press Ctrl-C to stop.")
    print(f"http://{LOOPBACK_ADDRESS}:{listener.getsockname()[1]}/{token}/", flush=True)
    application = _create_application(client, token)
    web.run_app(application, sock=listener, print=None, access_log=None, shutdown_timeout=0.1)


def is_authorized(path: str, headers: Mapping[str, str], token: str) -> bool:
    """Return whether `path` starts with `token`, and `headers` show a same-origin request to loopback."""
    host = headers.get("Host", "")
    request_token = path.removeprefix("/").partition("/")[0]
    return (
        # The port is not checked, because an SSH tunnel may use a different one.
        host.partition(":")[0] in _ALLOWED_HOSTS
        and headers.get("Origin", f"http://{host}") == f"http://{host}"
        and headers.get("Sec-Fetch-Site", "none") in {"none", "same-origin"}
        and request_token.isascii()
        and secrets.compare_digest(request_token, token)
    )


def _create_application(client: KubernetesClient, token: str) -> web.Application:
    @web.middleware
    async def authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not is_authorized(request.path, request.headers, token):
            raise web.HTTPForbidden(text="Open the complete URL that `podfold dashboard` printed.")
        return await handler(request)

    async def handle_job_list(_request: web.Request) -> web.Response:
        return await _build_response(lambda: _render_job_list(client))

    async def handle_job_page(request: web.Request) -> web.Response:
        return await _build_response(
            lambda: render_job_page(client, request.match_info["name"], _JOB_LIST_URL)
        )

    application = web.Application(middlewares=[authorize_request])
    application.router.add_get(f"/{token}/", handle_job_list)
    application.router.add_get(f"/{token}/{{name}}", handle_job_page)
    return application


async def _build_response(render_page: Callable[[], str]) -> web.Response:
    """Call the blocking `render_page` in a thread. If it raises JobError, respond with an error page."""
    try:
        status, html = HTTPStatus.OK, await asyncio.to_thread(render_page)
    except JobError as error:
        status = HTTPStatus.BAD_GATEWAY
        html = render_template("error.html", job=None, error_message=str(error), job_list_url=_JOB_LIST_URL)
    return web.Response(status=status, text=html, content_type="text/html", headers=RESPONSE_HEADERS)


def _render_job_list(client: KubernetesClient) -> str:
    jobs = list_cluster_jobs(client)
    return render_template("jobs.html", namespace=client.namespace, jobs=jobs, now=datetime.now(UTC))
