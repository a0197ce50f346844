"""Running functions on background threads."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor

# The concurrent requests of one caller: enough to hide latency, and too few to cause throttling.
PARALLEL_REQUESTS = 16


def run_in_background[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` on a daemon thread, which does not delay process exit as an executor's would."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def map_parallel[T, R](function: Callable[[T], R], items: Collection[T]) -> list[R]:
    """Apply `function` to `items` on up to PARALLEL_REQUESTS threads. Return the results in order."""
    if len(items) <= 1:
        return list(map(function, items))
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        return list(pool.map(function, items))
