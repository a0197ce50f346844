"""Running the `podfold` CLI as a subprocess against a test's namespace."""

import json
import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tests.cli_helpers import COMMAND
from tests.cluster.jobs import IMAGE, S3_SECRET, JobFactory
from tests.cluster.waiting import WAIT_TIMEOUT_SECONDS

REQUIRED_PERMISSIONS = [
    ("podfold.dev", "mapreducejobs", "get list watch create patch delete"),
    ("", "configmaps", "get list create patch delete"),
    ("", "pods pods/log", "get list"),
]


@dataclass(frozen=True)
class CliRunner:
    """Runs `podfold` in `directory`. Calling it runs a command to completion and asserts its exit status."""

    jobs: JobFactory
    directory: Path
    environment: dict | None = None

    def drop_aws_credentials(self):
        """Return a runner that has a kubeconfig but no S3 credentials."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        empty_config = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
        return replace(self, environment=inherited | empty_config | {"AWS_EC2_METADATA_DISABLED": "true"})

    def restrict_permissions(self):
        """Return a runner that has only the RBAC permissions that docs/troubleshooting.md requires."""
        kube = self.jobs.kube
        rules = [
            {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}
            for group, resources, verbs in REQUIRED_PERMISSIONS
        ]
        kube.create("Role", "user", rules=rules)
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "user"}
        kube.create(
            "RoleBinding", "user", roleRef=role, subjects=[{"kind": "ServiceAccount", "name": "default"}]
        )
        token_path = kube.build_path("ServiceAccount", "default", "token")
        token = kube.request("POST", token_path, {"spec": {}})["status"]["token"]
        cluster = {
            "server": kube.client.configuration.host,
            "certificate-authority": kube.client.configuration.ssl_ca_cert,
        }
        kubeconfig = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        return replace(
            self,
            environment=os.environ | {"KUBECONFIG": self.write_file("kubeconfig", json.dumps(kubeconfig))},
        )

    def write_file(self, name, text):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).write_text(text)
        return name

    def build_submit_arguments(self, *arguments, name="job"):
        """Return the arguments that submit a job from the bucket's `in/` to `out/` with one worker pod."""
        path_flags = ["-i", self.jobs.bucket.build_url("in/"), "-o", self.jobs.bucket.build_url("out/")]
        pod_flags = ["--secret", S3_SECRET, "--image", IMAGE, "--mapper-pods", "1", "--reducer-pods", "0"]
        return ["submit", *arguments, "--name", name, *path_flags, *pod_flags]

    def __call__(self, *arguments, status=0):
        with self.start(*arguments) as process:
            stdout, stderr = process.communicate(timeout=WAIT_TIMEOUT_SECONDS)
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    @contextmanager
    def start(self, *arguments):
        with subprocess.Popen(
            [*COMMAND, *arguments, "-n", self.jobs.kube.namespace],
            cwd=self.directory,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        ) as process:
            try:
                yield process
            finally:
                process.kill()


def read_until(stream, text):
    """Return the first line of `stream` that contains `text`."""
    previous_lines = []
    for line in stream:
        if text in line:
            return line
        previous_lines.append(line)
    raise AssertionError(f"Expected {text!r} before the end of the stream, got: {''.join(previous_lines)}")
