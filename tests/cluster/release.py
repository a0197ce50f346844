"""The Helm release that the tests share."""

import json
import re
import sys

from tests.cluster.jobs import IMAGE
from tests.cluster.nodes import STABLE_NODE, build_pinned_template
from tests.cluster.subprocesses import run_command

NAMESPACE = "podfold-system"
CHART = "charts/podfold"


def run_helm(*arguments, **options):
    return run_command("helm", "--namespace", NAMESPACE, *arguments, **options)


def read_test_manifest(path):
    """Return the manifest at `path`, with the released image replaced by the image under test."""
    return re.sub(r"\bpodfold:\d+\.\d+\.\d+", IMAGE, path.read_text())


def install_release(*arguments, **values):
    """Install or upgrade the release with Helm `arguments` and chart `values`, by default the test setup."""
    repository, _, tag = IMAGE.rpartition(":")
    defaults = {"image": {"repository": repository, "tag": tag}} | build_pinned_template(STABLE_NODE)["spec"]
    flags = ["--install", "--create-namespace", "--force-conflicts", "--wait", "--values=-"]
    run_helm("upgrade", "podfold", CHART, *flags, *arguments, input=json.dumps(defaults | values))


if __name__ == "__main__":
    install_release(*sys.argv[1:])
