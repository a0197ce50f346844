"""The options that apply only to cluster commands."""

import shlex
from dataclasses import dataclass
from typing import Annotated

from cyclopts import Group, Parameter

_PODS = Parameter(group=Group("Pods", sort_key=5))


@Parameter(name="*", group=Group("Cluster", sort_key=6))
@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    namespace: Annotated[str | None, Parameter(alias="-n")] = None
    """Kubernetes namespace. Default: the namespace of the context."""
    context: str | None = None
    """Name of the kubeconfig context. Default: the current context."""
    kubeconfig: Annotated[str | None, Parameter(metavar="FILE")] = None
    """Path of the kubeconfig. Default: KUBECONFIG, otherwise ~/.kube/config."""

    def format_command(self, *arguments: str) -> str:
        """Format `podfold ARGUMENTS` for a hint, with the flags that select this cluster and namespace."""
        values_by_flag = {"-n": self.namespace, "--context": self.context, "--kubeconfig": self.kubeconfig}
        flags = [token for flag, value in values_by_flag.items() if value for token in (flag, value)]
        return f"`{shlex.join(['podfold', *arguments, *flags])}`"


DEFAULT_CLUSTER_OPTIONS = ClusterOptions()


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class PodOptions:
    secrets: Annotated[list[str] | None, _PODS, Parameter(name="--secret", metavar="NAME")] = None
    """Secret whose entries become environment variables, such as AWS_*. Repeatable."""
    service_account: Annotated[str | None, _PODS, Parameter(metavar="NAME")] = None
    """Service account of the pods, for workload identity."""
    image: Annotated[str | None, _PODS] = None
    """Container image of the pods. Default: set by the operator."""
    mapper_pods: Annotated[int | None, _PODS] = None
    """Maximum number of mapper pods. Default: --workers, otherwise set by the operator."""
    reducer_pods: Annotated[int | None, _PODS] = None
    """Maximum number of reducer pods. With 0, reduce tasks run on the mapper pods."""
