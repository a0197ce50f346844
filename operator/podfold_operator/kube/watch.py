"""Watches that feed the informers. This is the operator's only use of kopf.

kopf's other handler types would add finalizers and annotations to users' objects.
"""

from collections.abc import Callable, Sequence
from typing import Any

import kopf

from podfold_operator.kube.client import PAGE_SIZE, REQUEST_TIMEOUT_SECONDS
from podfold_operator.kube.informer import Informer

CONNECT_TIMEOUT_SECONDS = 10

# The API server closes each watch after this time, so a half-open connection is eventually replaced.
WATCH_TIMEOUT_SECONDS = 300

# kopf runs a task for each object until it has been idle this long, and awaits all of them on shutdown.
WORKER_IDLE_TIMEOUT_SECONDS = 0.5


async def run_watches(
    informers: Sequence[Informer[Any]], namespaces: Sequence[str], on_shutdown: Callable[[], None]
) -> None:
    """Feed `informers` from `namespaces` (empty means all) until SIGTERM or SIGINT.

    Raise if a watch fails permanently. `on_shutdown` must cancel the caller's other tasks; otherwise kopf
    waits 5 s for them.
    """
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)

    @kopf.on.cleanup(registry=registry)
    async def handle_cleanup(**_: Any) -> None:
        on_shutdown()

    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.queueing.idle_timeout = WORKER_IDLE_TIMEOUT_SECONDS
    settings.networking.connect_timeout = CONNECT_TIMEOUT_SECONDS
    settings.networking.request_timeout = REQUEST_TIMEOUT_SECONDS
    settings.watching.chunk_size = PAGE_SIZE
    settings.watching.server_timeout = WATCH_TIMEOUT_SECONDS
    settings.watching.client_timeout = WATCH_TIMEOUT_SECONDS + CONNECT_TIMEOUT_SECONDS
    for informer in informers:
        _register_informer(informer, registry, settings)
    await kopf.operator(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
    )


def _register_informer(
    informer: Informer[Any], registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings
) -> None:
    api_version, plural, label_selector = informer.resource
    group, _, version = api_version.rpartition("/")
    if label_selector:
        settings.watching.label_selectors[group, version, plural] = label_selector

    @kopf.on.event(group, version, plural, id=plural, registry=registry)
    async def handle_event(event: kopf.RawEvent, **_: Any) -> None:
        informer.handle_watch_event(dict(event["object"]), is_deleted=event["type"] == "DELETED")
