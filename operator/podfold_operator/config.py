"""The operator's configuration, which the Helm chart renders into one YAML file."""

import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from podfold.schema.spec import SpecStruct

CONFIG_VARIABLE = "PODFOLD_CONFIG"
NAMESPACE_VARIABLE = "PODFOLD_NAMESPACE"


class Config(SpecStruct):
    namespace: str  # The operator's namespace, which contains its Lease and its root key Secret.
    image: str  # The default image of job pods.
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    namespaces: list[str] = []  # The namespaces to watch. Empty means all.
    job_defaults: dict[str, Any] = {}  # A partial job spec. Each job's spec is merged over it.
    allowed_service_accounts: list[str] = []  # NAME or NAMESPACE/NAME. Empty allows any.
    service_account: str = "podfold"  # The operator's service account, which jobs must not use.
    key_secret: str = "podfold-key"  # The Secret with the root key, from which job keys are derived.
    lease: str = "podfold"  # The name of the leader election Lease.
    port: int = 8080  # Serves the probes and the metrics.
    log_level: Literal["debug", "info", "warning"] = "info"


def load_config() -> Config:
    """Read the file at $PODFOLD_CONFIG, and set `namespace` from $PODFOLD_NAMESPACE."""
    settings = msgspec.yaml.decode(Path(os.environ[CONFIG_VARIABLE]).read_bytes(), type=dict[str, Any])
    return msgspec.convert(settings | {"namespace": os.environ[NAMESPACE_VARIABLE]}, Config)
