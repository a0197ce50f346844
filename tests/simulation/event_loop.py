"""A discrete-event loop with simulated time. Blocking code runs in greenlets, which yield only in `sleep`."""

import heapq
import itertools
import random

import greenlet


class SimulatedEventLoop:
    """The clock, the event queue and the random number generator of the simulation of `seed`."""

    def __init__(self, seed, *, trace=False):
        self.rng = random.Random(seed)
        self.now = 0.0
        self._is_tracing = trace
        self._events = []
        self._sequence_numbers = itertools.count()
        self._threads = []

    def get_time(self):
        return self.now

    def log(self, *values):
        if self._is_tracing:
            print(f"{self.now:9.3f}", *values)

    def sample_boolean(self, probability):
        return self.rng.random() < probability

    def call_later(self, delay_seconds, function, *arguments):
        heapq.heappush(
            self._events, (self.now + delay_seconds, next(self._sequence_numbers), function, arguments)
        )

    def call_periodically(self, interval_seconds, function, is_active):
        """Call `function` now and every `interval_seconds`, until `is_active()` is false."""

        def call_and_reschedule():
            if is_active():
                function()
                self.call_later(interval_seconds, call_and_reschedule)

        self.call_later(0, call_and_reschedule)

    def start_thread(self, function, is_process_alive):
        thread = SimulatedThread(self, function, is_process_alive)
        self._threads.append(thread)
        thread.wake()
        return thread

    def run_until(self, predicate, timeout_seconds):
        """Process events, and return whether `predicate()` became true within `timeout_seconds`."""
        deadline = self.now + timeout_seconds
        while not predicate():
            if not self._events or self.now > deadline:
                return False
            self.now, _, function, arguments = heapq.heappop(self._events)
            function(*arguments)
        return True

    def advance_time(self, seconds):
        expired_timers = []
        self.call_later(seconds, expired_timers.append, True)
        self.run_until(lambda: expired_timers, seconds)

    def close(self):
        for thread in self._threads:
            thread.throw()


class SimulatedThread(greenlet.greenlet):
    """A thread of a simulated process. It is never resumed once `is_process_alive()` is false."""

    def __init__(self, loop, function, is_process_alive):
        super().__init__(function)
        self._loop = loop
        self._is_process_alive = is_process_alive
        self._resume_count = 0  # Identifies the current sleep, so that stale wake-ups are ignored.

    def sleep(self, seconds):
        self._loop.call_later(seconds, self._resume, self._resume_count)
        self.parent.switch()

    def wake(self):
        self._loop.call_later(0, self._resume, self._resume_count)

    def _resume(self, resume_count):
        if resume_count == self._resume_count and not self.dead and self._is_process_alive():
            self._resume_count += 1
            self.switch()


def sleep(seconds):
    """Suspend the calling simulated thread for `seconds`."""
    greenlet.getcurrent().sleep(seconds)
