"""The cluster commands. Slow modules are imported inside the functions, so that `--help` stays fast."""

import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from podfold.client.options import JobOptions
from podfold.cluster.options import DEFAULT_CLUSTER_OPTIONS, ClusterOptions, PodOptions
from podfold.common.errors import JobError, RefusedError
from podfold.common.formatting import escape_control_characters, print_message
from podfold.schema.spec import JOB_PLURAL

if TYPE_CHECKING:
    from podfold.client.history_reader import LogLine
    from podfold.cluster.client import KubernetesClient
    from podfold.cluster.jobs import ClusterJob

Flag = Annotated[bool, Parameter(show_default=False)]
JsonFlag = Annotated[Flag, Parameter(name="--json", help="Print the output as JSON.")]
DetachFlag = Annotated[Flag, Parameter(alias="-d", help="Print the job name and exit without waiting.")]

_DEFAULT_JOB_OPTIONS = JobOptions()
_DEFAULT_POD_OPTIONS = PodOptions()


def submit_job(
    job: str | None = None,
    /,
    *,
    name: str | None = None,
    detach: DetachFlag = False,
    dry_run: Flag = False,
    job_options: JobOptions = _DEFAULT_JOB_OPTIONS,
    pod_options: PodOptions = _DEFAULT_POD_OPTIONS,
    cluster_options: ClusterOptions = DEFAULT_CLUSTER_OPTIONS,
) -> int:
    """Submit a job to the cluster.

    The code and local side files are uploaded with it. Ctrl-C detaches, and the same command reattaches.

    For example:

        podfold submit wordcount.py -i s3://books -o s3://out/words --secret s3
        podfold submit job.yaml --name tuesday --mapper-pods 20 --detach
        podfold submit sessions/ -i s3://logs -o s3://out/s --dry-run > job.yaml

    Parameters
    ----------
    job
        A .py file, a directory or zip that contains job.py, or a manifest. Flags override a manifest.
    name
        Job name. Default: the manifest's metadata.name, otherwise the file name and a hash of the job.
    dry_run
        Print the manifest without contacting a cluster.
    """
    from podfold.cluster.packaging import build_submission

    submission = build_submission(job, job_options, pod_options, name, cluster_options.namespace)
    for variable in submission.exposed_credentials:
        print_message(
            f"{variable} is readable by every user who can read this job. "
            "Store it in a Secret, and pass that with --secret."
        )
    for kind in dict.fromkeys(submission.ignored_kinds):
        print_message(f"The manifest's {kind} is not submitted. Apply it with kubectl.")
    if dry_run:
        print(submission.format_yaml(), end="")
        return 0

    from podfold.cluster.client import KubernetesClient
    from podfold.cluster.submit import submit_or_attach

    client = KubernetesClient(replace(cluster_options, namespace=submission.metadata.get("namespace")))
    _follow_or_detach(client, submit_or_attach(client, submission), detach=detach)
    return 0


def list_jobs(
    *,
    all_namespaces: Annotated[Flag, Parameter(alias="-A")] = False,
    json_output: JsonFlag = False,
    cluster_options: ClusterOptions = DEFAULT_CLUSTER_OPTIONS,
) -> int:
    """List jobs, newest first.

    For example:

        podfold list -n analytics
        podfold list --json | jq -r '.[] | select(.phase == "Failed").name'

    Parameters
    ----------
    all_namespaces
        List the jobs in all namespaces.
    """
    from podfold.cli.cluster_display import build_job_json, format_job_table
    from podfold.cluster.client import KubernetesClient
    from podfold.cluster.jobs import list_cluster_jobs

    client = KubernetesClient(cluster_options)
    jobs = list_cluster_jobs(client, all_namespaces=all_namespaces)
    if json_output:
        print(json.dumps([build_job_json(job) for job in jobs], indent=2))
    elif jobs:
        print(format_job_table(jobs, datetime.now(UTC), include_namespace=all_namespaces))
    else:
        print_message("There are no jobs" + ("." if all_namespaces else f" in namespace {client.namespace}."))
    return 0


def print_status(
    name: str, /, *, json_output: JsonFlag = False, cluster_options: ClusterOptions = DEFAULT_CLUSTER_OPTIONS
) -> int:
    """Show a job's progress, or why it is pending or failed.

    For example:

        podfold status wordcount
        podfold status wordcount --json | jq .counters

    Parameters
    ----------
    name
        Job name.
    """
    from podfold.cli.cluster_display import build_job_json, format_job_status

    _, job = _connect_and_get_job(name, cluster_options)
    print(
        json.dumps(build_job_json(job), indent=2)
        if json_output
        else format_job_status(job, datetime.now(UTC))
    )
    return 0


def wait_for_job(name: str, /, *, cluster_options: ClusterOptions = DEFAULT_CLUSTER_OPTIONS) -> int:
    """Show a job's progress until it finishes.

    Exit status: 0 if the job succeeded, 1 if it failed, 2 if it was refused before it started.

    For example:

        podfold wait wordcount && podfold cat s3://results/counts

    Parameters
    ----------
    name
        Job name.
    """
    client, job = _connect_and_get_job(name, cluster_options)
    if job.spec.suspend and not job.is_finished:
        print_message(
            f"Job {name} is suspended. Resume it with {cluster_options.format_command('resume', name)}."
        )
    _follow_job(client, job)
    return 0


def print_logs(
    job: str,
    /,
    *,
    task: Annotated[str | None, Parameter(alias="-t")] = None,
    follow: Annotated[Flag, Parameter(alias="-f")] = False,
    cluster_options: ClusterOptions = DEFAULT_CLUSTER_OPTIONS,
) -> int:
    """Print a job's logs.

    Logs are read from the job's pods while they exist, and from its output directory afterwards.

    For example:

        podfold logs wordcount -f
        podfold logs wordcount --task map-3
        podfold logs counts/

    Parameters
    ----------
    job
        The name of a cluster job, or the output directory of a cluster or local run.
    task
        Print only the logs of this task or attempt, such as map-3, step2-reduce or coordinator.
    follow
        Stream the logs until the job finishes.
    """
    if _is_output_directory(job, cluster_options):
        if follow:
            raise RefusedError(f"{job} is a directory, but only a cluster job can be followed. Omit -f.")
        if "/" not in job:
            print_message(
                f"Reading the directory ./{job}. For the cluster job of that name, add -n NAMESPACE."
            )
        lines = _read_directory_logs(job, task)
    else:
        from podfold.cluster.client import KubernetesClient
        from podfold.cluster.logs import read_job_logs

        lines = read_job_logs(KubernetesClient(cluster_options), job, task, follow=follow)
    has_output = False
    for source, text in lines:
        print(escape_control_characters(f"[{source}] {text}"), flush=True)
        has_output = True
    if not has_output:
        print_message(f"No logs match --task {task}." if task else "The job has no logs.")
    return 0


def suspend_job(name: str, /, *, cluster_options: ClusterOptions = DEFAULT_CLUSTER_OPTIONS) -> int:
    """Delete a job's pods, and retain its completed steps and reduce tasks.

    For example:

        podfold suspend wordcount

    Parameters
    ----------
    name
        Job name.
    """
    _patch_suspend_field(name, cluster_options, suspend=True)
    print_message(f"Suspending {name}. Resume it with {cluster_options.format_command('resume', name)}.")
    return 0


def resume_job(name: str, /, *, cluster_options: ClusterOptions = DEFAULT_CLUSTER_OPTIONS) -> int:
    """Resume a suspended job.

    For example:

        podfold resume wordcount && podfold wait wordcount

    Parameters
    ----------
    name
        Job name.
    """
    _patch_suspend_field(name, cluster_options, suspend=False)
    print_message(f"Resuming {name}. Wait for it with {cluster_options.format_command('wait', name)}.")
    return 0


def rerun_job(
    name: str,
    /,
    *,
    overwrite: Flag = False,
    detach: DetachFlag = False,
    cluster_options: ClusterOptions = DEFAULT_CLUSTER_OPTIONS,
) -> int:
    """Run a finished job again.

    The new job has the same name, code and spec. It replaces the job's previous output when it commits.

    For example:

        podfold rerun wordcount

    Parameters
    ----------
    name
        Job name.
    overwrite
        Also replace output that a different job wrote to the output directory.
    """
    from podfold.cluster.submit import resubmit_job

    client, job = _connect_and_get_job(name, cluster_options)
    _follow_or_detach(client, resubmit_job(client, job, overwrite=overwrite), detach=detach)
    return 0


def delete_jobs(
    name: str, /, *more_names: str, cluster_options: ClusterOptions = DEFAULT_CLUSTER_OPTIONS
) -> int:
    """Delete a job and its pods.

    The output directory, including its logs, is retained. If any name does not exist, no job is deleted.

    For example:

        podfold delete wordcount

    Parameters
    ----------
    name
        Job name.
    more_names
        Names of additional jobs to delete.
    """
    from podfold.cluster.jobs import delete_job, get_job

    client, first_job = _connect_and_get_job(name, cluster_options)
    for job in [first_job, *(get_job(client, job_name) for job_name in more_names)]:
        delete_job(client, job)
        print_message(f"Deleted {job.name}.")
    return 0


def _connect_and_get_job(name: str, cluster_options: ClusterOptions) -> tuple[KubernetesClient, ClusterJob]:
    from podfold.cluster.client import KubernetesClient
    from podfold.cluster.jobs import get_job

    client = KubernetesClient(cluster_options)
    return client, get_job(client, name)


def _follow_or_detach(client: KubernetesClient, job: ClusterJob, *, detach: bool) -> None:
    """With `detach`, print the name of `job`, unless it has already failed. Otherwise follow it."""
    if detach and job.phase != "Failed":
        print(job.name)
    else:
        _follow_job(client, job)


def _follow_job(client: KubernetesClient, job: ClusterJob) -> None:
    """Display the progress of `job` until it finishes. Then print its summary, or raise its error."""
    from podfold.cli.cluster_display import build_status_report
    from podfold.cli.progress import ProgressDisplay, print_summary
    from podfold.cluster.watch import detach_on_interrupt, watch_job

    with detach_on_interrupt(client, job), ProgressDisplay() as display:
        for updated_job in watch_job(client, job):
            if updated_job.is_finished:
                break
            display.update(build_status_report(updated_job))
    if updated_job.is_refused:
        raise RefusedError(updated_job.message)
    if updated_job.phase == "Failed":
        logs_command = client.options.format_command("logs", job.name)
        raise JobError(f"Job {job.name} failed: {updated_job.message}\nTo print its logs: {logs_command}")
    duration_seconds = updated_job.compute_duration_seconds(datetime.now(UTC))
    print_summary(build_status_report(updated_job), updated_job.output_path, duration_seconds)


def _patch_suspend_field(name: str, cluster_options: ClusterOptions, *, suspend: bool) -> None:
    client, job = _connect_and_get_job(name, cluster_options)
    if job.is_finished:
        rerun_command = cluster_options.format_command("rerun", name)
        raise RefusedError(f"Job {name} has already {job.phase.lower()}. To run it again: {rerun_command}")
    client.request("PATCH", JOB_PLURAL, name, body={"spec": {"suspend": suspend}})


def _is_output_directory(argument: str, cluster_options: ClusterOptions) -> bool:
    """Return whether `argument` is an output directory rather than a job name.

    A job name cannot contain a slash. An argument without a slash is a directory only if it contains a
    history file and no flag selects a cluster.
    """
    from podfold.schema.history import HISTORY_FILE

    has_cluster_flags = cluster_options != DEFAULT_CLUSTER_OPTIONS
    return "/" in argument or (not has_cluster_flags and Path(argument, HISTORY_FILE).exists())


def _read_directory_logs(directory: str, task_filter: str | None) -> Iterator[LogLine]:
    from podfold.client.history_reader import HistoryReader, is_task_match, split_log_lines

    reader = HistoryReader.open(directory)
    yield from reader.read_log_lines(lambda source: is_task_match(source, task_filter))
    if task_filter is None:
        yield from split_log_lines(reader.history.state, reader.history.message)
