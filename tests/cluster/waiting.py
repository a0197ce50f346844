"""Polling with the timeout and interval that suit a cluster."""

from functools import partial

from tests import polling
from tests.cluster.kube import ApiError

# Many times the duration of any operation on an idle cluster, so that a loaded machine fails no test.
WAIT_TIMEOUT_SECONDS = 180
POLL_INTERVAL_SECONDS = 0.25

wait_until = partial(
    polling.wait_until, timeout_seconds=WAIT_TIMEOUT_SECONDS, interval_seconds=POLL_INTERVAL_SECONDS
)


def retry_request(send_request, error_text):
    """Call `send_request` until it no longer raises an ApiError that contains `error_text`.

    The API server's caches lag behind its writes, so it can reject a reference to a new object.
    """

    def is_accepted():
        try:
            send_request()
        except ApiError as error:
            if error_text not in str(error):
                raise
            return False
        return True

    wait_until(is_accepted, f"the API server to stop returning {error_text!r}")
