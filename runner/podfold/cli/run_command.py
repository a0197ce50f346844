"""The `run` command."""

import time
from typing import Annotated

from cyclopts import Group, Parameter

from podfold.client.options import JobOptions
from podfold.common.formatting import print_message

_DEFAULT_JOB_OPTIONS = JobOptions()


def run_job(
    job: str | None = None,
    /,
    *,
    job_options: JobOptions = _DEFAULT_JOB_OPTIONS,
    quiet: Annotated[
        bool, Parameter(alias="-q", show_default=False, group=Group("Logging", sort_key=9))
    ] = False,
) -> int:
    """Run a job locally, on all CPU cores.

    After Ctrl-C, the same command resumes from the last completed step.

    For example:

        podfold run wordcount.py -i books/ -o counts
        podfold run sessions/ -i 's3://logs/2027-*' -o out -p gap=30
        podfold run --mapper 'cut -f1' --reducer 'uniq -c' -i data.tsv -o out
        podfold run manifest.yaml -o out

    Parameters
    ----------
    job
        A .py file, a directory or zip that contains job.py, or a manifest. Flags override a manifest.
    quiet
        Print only errors.
    """
    from podfold.cli.progress import ProgressDisplay, print_summary
    from podfold.local.run import LocalJob

    start_time = time.monotonic()
    local_job = LocalJob(job, job_options)
    try:
        if quiet:
            local_job.run(lambda _: None, lambda _: None)
            return 0
        for note in local_job.environment.notes:
            print_message(note)
        with ProgressDisplay() as display:
            report = local_job.run(display.update, print_message)
    except KeyboardInterrupt:
        print_message("Interrupted. Run the same command to resume from the last completed step.")
        raise
    print_summary(report, local_job.spec.output.path, time.monotonic() - start_time)
    return 0
