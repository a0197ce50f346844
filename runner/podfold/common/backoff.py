"""Delays between the retries of an operation."""

from typing import NamedTuple

# Beyond this many retries every delay in use has reached its maximum, and the power would overflow.
_MAX_EXPONENT = 100


class Backoff(NamedTuple):
    """Exponential backoff from `initial_seconds` to `max_seconds`."""

    initial_seconds: float
    max_seconds: float
    factor: float = 2

    def get_delay(self, retry_index: int) -> float:
        """Return the seconds to wait before the retry `retry_index`, which counts from 0."""
        return min(self.initial_seconds * self.factor ** min(retry_index, _MAX_EXPONENT), self.max_seconds)

    def get_delay_after(self, elapsed_seconds: float) -> float:
        """Return the next delay for a caller that tracks only its elapsed retry time."""
        return min(max(self.initial_seconds, elapsed_seconds * (self.factor - 1)), self.max_seconds)
