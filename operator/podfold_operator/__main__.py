"""`python -m podfold_operator`: acquire the leader Lease, then run the controllers until SIGTERM."""

import asyncio
import logging
import signal
import socket
import sys
import warnings

import kopf
from kubernetes.aio.client import ApiClient
from kubernetes.aio.config import load_config as load_credentials

from podfold_operator import metrics
from podfold_operator.config import Config, load_config
from podfold_operator.job.keys import load_root_key
from podfold_operator.job.resource import validate_job_defaults
from podfold_operator.kube.client import KubernetesClient
from podfold_operator.kube.leader_election import LeaderElector
from podfold_operator.kube.watch import run_watches
from podfold_operator.manager import ControllerManager
from podfold_operator.probes import serve_probes

logger = logging.getLogger("podfold_operator")


async def run_operator(config: Config) -> None:
    """Serve the probes, wait for the Lease `config.lease`, and run the controllers while holding it."""
    # The client warns whenever it finds no kubeconfig and falls back to the pod's service account.
    with warnings.catch_warnings(action="ignore"):
        await load_credentials()
    async with ApiClient() as api_client:
        client = KubernetesClient(api_client)
        manager = ControllerManager(client, config, await load_root_key(client, config))
        elector = LeaderElector(client, config.namespace, config.lease, socket.gethostname())
        async with serve_probes(manager, config.port):
            logger.info("Waiting for the Lease %s/%s", config.namespace, config.lease)
            await elector.acquire_lease()
            logger.info("Leading")
            metrics.LEADER.set(1)
            try:
                await run_controllers(manager, elector, config)
            finally:
                await elector.release_lease()


async def run_controllers(manager: ControllerManager, elector: LeaderElector, config: Config) -> None:
    """Run `manager`, its watches and the Lease renewal of `elector` until kopf receives SIGTERM.

    If one of them raises, the others are cancelled, the process exits, and Kubernetes restarts it.
    """
    async with asyncio.TaskGroup() as task_group:
        tasks = [task_group.create_task(elector.run_renewal_loop()), task_group.create_task(manager.run())]

        def cancel_tasks() -> None:
            for task in tasks:
                task.cancel()

        await run_watches(manager.informers, config.namespaces, cancel_tasks)
        cancel_tasks()


def main() -> None:
    # PID 1 of a container has no default SIGTERM handler. kopf installs its own after leader election.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    kopf.configure(log_format=kopf.LogFormat.JSON)
    try:
        config = load_config()
        validate_job_defaults(config)
        logger.setLevel(config.log_level.upper())
        # At INFO, kopf logs every watch event.
        logging.getLogger("kopf").setLevel(logging.WARNING)
        asyncio.run(run_operator(config))
    except Exception:
        logger.exception("Stopping the operator after a fatal error")
        sys.exit(1)


if __name__ == "__main__":
    main()
