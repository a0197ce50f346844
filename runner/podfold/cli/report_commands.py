"""The `report` and `dashboard` commands."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from podfold.cluster.options import DEFAULT_CLUSTER_OPTIONS, ClusterOptions
from podfold.common.errors import KubernetesApiError, RefusedError
from podfold.common.formatting import print_message


def write_report(
    directory: str,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")] = Path("podfold-report.html"),
    cluster_options: ClusterOptions = DEFAULT_CLUSTER_OPTIONS,
) -> int:
    """Write an HTML report of a run.

    The report contains the timeline, counters, errors, logs and recommendations of a running, failed or
    successful job. It is a single file that loads no external resources.

    For example:

        podfold report out/ -o report.html
        podfold report s3://results/wordcount/ -o report.html
        podfold report wordcount -n analytics

    Parameters
    ----------
    directory
        The job's output directory, or the name of a cluster job.
    output
        Path of the HTML file.
    """
    if "/" in directory or (cluster_options == DEFAULT_CLUSTER_OPTIONS and Path(directory).is_dir()):
        html = _render_directory_report(directory)
    else:
        html = _render_cluster_job_report(directory, cluster_options)
    try:
        output.write_text(html, encoding="utf-8")
    except OSError as error:
        raise RefusedError(f"Cannot write {output}: {error.strerror}. Pass another path with -o.") from error
    print_message(f"Wrote {output}")
    return 0


def _render_directory_report(directory: str) -> str:
    from podfold.client.history_reader import HistoryReader
    from podfold.report.page import render_report

    return render_report(HistoryReader.open(directory))


def _render_cluster_job_report(job_name: str, cluster_options: ClusterOptions) -> str:
    from podfold.cluster.client import KubernetesClient
    from podfold.report.job_page import render_job_page

    try:
        return render_job_page(KubernetesClient(cluster_options), job_name)
    except (RefusedError, KubernetesApiError) as error:
        raise RefusedError(
            f"{job_name} is not a local directory, so it was interpreted as a job name. {error}"
        ) from None


def run_dashboard(
    *,
    port: Annotated[int, Parameter(show_default=False, validator=validators.Number(gte=0, lt=2**16))] = 0,
    cluster_options: ClusterOptions = DEFAULT_CLUSTER_OPTIONS,
) -> int:
    """Monitor jobs in a browser.

    Prints the URL of a page that lists the jobs of a namespace and links to their reports. The server
    listens only on the loopback interface, and requires the access token in that URL.

    For example:

        podfold dashboard -n analytics

    Parameters
    ----------
    port
        Port to listen on at 127.0.0.1. Default: any free port.
    """
    from podfold.cluster.client import KubernetesClient
    from podfold.report.dashboard import serve_dashboard

    serve_dashboard(KubernetesClient(cluster_options), port)
    return 0
