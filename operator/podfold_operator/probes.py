"""The operator's HTTP server: the liveness probe, the readiness probe and the metrics endpoint."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from podfold_operator import metrics
from podfold_operator.manager import ControllerManager


@asynccontextmanager
async def serve_probes(manager: ControllerManager, port: int) -> AsyncIterator[None]:
    """Serve /healthz, /readyz and /metrics for `manager` on `port`.

    The server shares the controllers' event loop, so a blocked loop also fails the probes.
    """

    async def handle_probe(_request: web.Request) -> web.Response:
        if stalled_watches := manager.list_stalled_watches():
            raise web.HTTPServiceUnavailable(text=f"The watch on {', '.join(stalled_watches)} has stalled.")
        return web.Response(text="ok")

    async def handle_scrape(_request: web.Request) -> web.Response:
        metrics.update_job_counts(job.status for job in manager.job_informer.objects.values())
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    application = web.Application()
    application.add_routes(
        [
            web.get("/healthz", handle_probe),
            web.get("/readyz", handle_probe),
            web.get("/metrics", handle_scrape),
        ]
    )
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, port=port).start()
        yield
    finally:
        await runner.cleanup()
