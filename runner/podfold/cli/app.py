"""The command registry. A command's module is imported only when it runs, to minimize start-up time."""

from collections.abc import Collection

from cyclopts import App, Group, Parameter

_LOCAL = Group("Local commands", sort_key=0)
_CLUSTER = Group("Cluster commands", sort_key=1)
_OUTPUT = Group("Output commands", sort_key=2)

# Command name -> (function, help group, summary).
COMMANDS = {
    "run": ("run_command:run_job", _LOCAL, "Run a job locally, on all CPU cores."),
    "submit": ("cluster_commands:submit_job", _CLUSTER, "Submit a job to the cluster."),
    "list": ("cluster_commands:list_jobs", _CLUSTER, "List jobs, newest first."),
    "status": (
        "cluster_commands:print_status",
        _CLUSTER,
        "Show a job's progress, or why it is pending or failed.",
    ),
    "wait": ("cluster_commands:wait_for_job", _CLUSTER, "Show a job's progress until it finishes."),
    "logs": ("cluster_commands:print_logs", _CLUSTER, "Print a job's logs."),
    "suspend": (
        "cluster_commands:suspend_job",
        _CLUSTER,
        "Delete a job's pods, and retain its completed steps and reduce tasks.",
    ),
    "resume": ("cluster_commands:resume_job", _CLUSTER, "Resume a suspended job."),
    "rerun": ("cluster_commands:rerun_job", _CLUSTER, "Run a finished job again."),
    "delete": ("cluster_commands:delete_jobs", _CLUSTER, "Delete a job and its pods."),
    "dashboard": ("report_commands:run_dashboard", _CLUSTER, "Monitor jobs in a browser."),
    "cat": ("cat_command:print_output", _OUTPUT, "Print a finished job's output."),
    "report": ("report_commands:write_report", _OUTPUT, "Write an HTML report of a run."),
}

_EXIT_STATUS_HELP = (
    "Exit status: 0 if the job succeeded, 1 if it failed, 2 if it was refused before it started."
)

_EXAMPLES_HELP = """\
For example:

    podfold run wordcount.py -i books/ -o counts
    podfold cat counts
    podfold submit wordcount.py -i s3://books/ -o s3://out/counts --secret s3"""


def build_app(full_help_commands: Collection[str] = ()) -> App:
    """Build the cyclopts application.

    The commands in `full_help_commands` use their docstring as help. The others use the summary in
    COMMANDS, so that they can be listed without an import.
    """
    app = App(
        name="podfold",
        help=f"MapReduce for Python, native to Kubernetes.\n\n{_EXIT_STATUS_HELP}",
        help_epilogue=_EXAMPLES_HELP if COMMANDS.keys().isdisjoint(full_help_commands) else None,
        help_format="plaintext",
        group_commands=Group("Options", sort_key=3),
        default_parameter=Parameter(negative=()),
        suppress_keyboard_interrupt=False,
        result_action="return_int_as_exit_code_else_zero",
    )
    for index, (name, (function_path, group, summary)) in enumerate(COMMANDS.items()):
        help_text = None if name in full_help_commands else summary
        app.command(f"podfold.cli.{function_path}", name=name, group=group, help=help_text, sort_key=index)
    app.register_install_completion_command(help="Install shell completion.")
    return app
