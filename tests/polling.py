"""Waiting for a condition, in synchronous and in asynchronous tests."""

import asyncio
import time

# Far longer than any operation takes, so that a loaded machine fails no test.
WAIT_TIMEOUT_SECONDS = 120
POLL_INTERVAL_SECONDS = 0.02


def wait_until(
    predicate,
    description="a condition",
    timeout_seconds=WAIT_TIMEOUT_SECONDS,
    interval_seconds=POLL_INTERVAL_SECONDS,
):
    """Poll `predicate` and return its first truthy result. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        assert time.monotonic() < deadline, (
            f"Timed out after {timeout_seconds} s waiting for {description}; last result: {result!r}"
        )
        time.sleep(interval_seconds)
    return result


async def wait_until_async(predicate, interval_seconds=POLL_INTERVAL_SECONDS):
    """Poll `predicate` on the event loop and return its first truthy result. Raise TimeoutError otherwise."""
    async with asyncio.timeout(WAIT_TIMEOUT_SECONDS):
        while not (result := predicate()):  # noqa: ASYNC110
            await asyncio.sleep(interval_seconds)
    return result
