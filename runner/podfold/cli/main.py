"""The entry point of the `podfold` command, which converts exceptions to messages and exit statuses."""

import gc
import os
import signal
import sys

from podfold.common.errors import JobError, KubernetesApiError, RefusedError
from podfold.common.formatting import print_message
from podfold.local import launcher

EXIT_FAILED = 1
EXIT_REFUSED = 2
EXIT_INTERRUPTED = 128 + signal.SIGINT
EXIT_BROKEN_PIPE = 128 + signal.SIGPIPE


def main() -> int:
    """Run the command in `sys.argv`, and return its exit status."""
    arguments = sys.argv[1:]
    if arguments[:1] == ["run"] and {"-h", "--help"}.isdisjoint(arguments):
        launcher.prestart_supervisor()
    try:
        return _dispatch_command(arguments)
    except JobError as error:
        print_message(f"podfold: {error}")
        return EXIT_REFUSED if isinstance(error, RefusedError | KubernetesApiError) else EXIT_FAILED
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # The interpreter flushes standard output again at exit, which would raise a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    finally:
        launcher.close_unused_supervisors()
        gc.freeze()  # Prevents the garbage collection at exit from traversing every imported library.


def _dispatch_command(arguments: list[str]) -> int:
    from cyclopts import CycloptsError, UnusedCliTokensError

    from podfold.cli.app import build_app

    try:
        exit_status: int = build_app(arguments[:1])(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        if isinstance(error, UnusedCliTokensError) and not {"-i", "--input"}.isdisjoint(arguments):
            # The shell probably expanded an unquoted glob.
            hint = "Put a glob in quotes, and pass each path with a separate -i."
        else:
            command = " ".join(["podfold", *(error.command_chain or ())])
            hint = f"See `{command} --help`."
        raise RefusedError(f"{error}\n{hint}") from None
    sys.stdout.flush()
    return exit_status
