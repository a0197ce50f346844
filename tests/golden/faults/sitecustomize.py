"""Patches every process of a run of `generate.py`. GOLDEN_FAULT selects the fault to inject."""

import os
import socket
import time

from podfold.coordinator.output.tenure import Tenure

from podfold import JobError
from podfold.coordinator.output import commit

socket.gethostname = lambda: "golden-host"
original_commit = Tenure.commit


def commit_after_losing_part(self, *arguments):
    """Renew the lease, and delete one pending part once, so that the journal gets a revocation."""
    self.renew(time.time())
    stage = self.journal.stages[-1]
    if stage.plan.final and not self.journal.revoked:
        self.folder.store.abort(stage.pending_files()[0])
    return original_commit(self, *arguments)


def fail_publish(*_):
    raise JobError("Injected failure")


match os.environ.get("GOLDEN_FAULT"):
    case "decided":
        Tenure.commit = commit_after_losing_part
        commit.publish = fail_publish
    case "failed":
        Tenure.leave = lambda _: None
