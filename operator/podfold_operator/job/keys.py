"""Per-job TLS keys. They are derived from a root key, so the operator reads no Secret in other namespaces."""

import base64
import hmac
import secrets

from podfold_operator.config import Config
from podfold_operator.kube.client import SECRETS, KubernetesClient

# The digest size of SHA-256. A longer key adds no security.
ROOT_KEY_BYTES = 32


async def load_root_key(client: KubernetesClient, config: Config) -> bytes:
    """Return the root key from the Secret `config.key_secret`, creating that Secret if it does not exist.

    The key persists across upgrades, because running jobs depend on it.
    """
    while (secret := await client.get_object(SECRETS, config.namespace, config.key_secret)) is None:
        manifest = {
            "metadata": {"namespace": config.namespace, "name": config.key_secret},
            "immutable": True,
            "data": {"key": base64.b64encode(secrets.token_bytes(ROOT_KEY_BYTES)).decode()},
        }
        await client.create_object(SECRETS, manifest)
    return base64.b64decode(secret["data"]["key"])


def derive_job_key(root_key: bytes, job_uid: str) -> bytes:
    return hmac.digest(root_key, job_uid.encode(), "sha256")
