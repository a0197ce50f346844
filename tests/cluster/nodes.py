"""Node placement and fault injection. `tests/lab/lab` and `tests/kind/kind` have the same subcommands."""

import os

from tests.cluster.subprocesses import run_command
from tests.cluster.waiting import wait_until

# The operator and S3 run on STABLE_NODE. Only FAULTY_NODE is ever disconnected or crashed.
STABLE_NODE, FAULTY_NODE = os.environ.get("PODFOLD_TEST_NODES", "node1 node2").split()


def build_pinned_template(node):
    """Return a pod template that restricts pods to `node`."""
    return {"spec": {"nodeSelector": {"kubernetes.io/hostname": node}}}


def build_affinity_template(node):
    """Return a pod template that prefers `node`, so that replacement pods can run on another node."""
    # The minimum weight, so that the operator's anti-affinity to an unresponsive node takes precedence.
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]}
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": term}]}
    return {"spec": {"affinity": {"nodeAffinity": preferred}}}


class FaultInjectedNode:
    name = FAULTY_NODE

    def __init__(self, kube):
        self._kube = kube
        self._recovery_subcommand = None

    def disconnect(self):
        """Disconnect the node from the network. Its pods keep running."""
        self._run_subcommand("disconnect")
        self._recovery_subcommand = "reconnect"

    def crash(self):
        """Kill the node and all its pods at once."""
        self._run_subcommand("crash")
        self._recovery_subcommand = "restart"

    def restore(self):
        """Reconnect or restart the node, and wait until it is schedulable."""
        if self._recovery_subcommand:
            last_heartbeat_time = self._get_heartbeat_time()
            self._run_subcommand(self._recovery_subcommand)
            self._recovery_subcommand = None
            # Kubernetes may not have detected the fault yet, so only a new heartbeat proves the recovery.
            wait_until(
                lambda: self._get_heartbeat_time() != last_heartbeat_time, f"a heartbeat of {self.name}"
            )
            wait_until(lambda: not self._kube.get("Node", self.name)["spec"].get("taints"), "no taints")

    def _get_heartbeat_time(self):
        return self._kube.select_namespace("kube-node-lease").get("Lease", self.name)["spec"]["renewTime"]

    def _run_subcommand(self, subcommand):
        run_command(os.environ["PODFOLD_TEST_CLUSTER"], subcommand, self.name)
