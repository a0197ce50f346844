"""The report of a cluster job. Separate from `page`, which must not import the Kubernetes client."""

from podfold.cluster.client import KubernetesClient
from podfold.cluster.jobs import get_job
from podfold.cluster.output_access import open_job_history
from podfold.common.errors import JobError
from podfold.report.page import render_report
from podfold.report.templating import render_template


def render_job_page(client: KubernetesClient, job_name: str, job_list_url: str | None = None) -> str:
    """Render the report of the job `job_name`, or only its status if the history is unavailable.

    A job whose pods never started has no history. If `job_list_url` is set, the page links to it.
    """
    job = get_job(client, job_name)
    try:
        return render_report(open_job_history(client, job), job_list_url)
    except JobError as error:
        error_message = str(error) if job.status.progress else "No task has started."
        return render_template("error.html", job=job, error_message=error_message, job_list_url=job_list_url)
