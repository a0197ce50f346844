import pytest

from podfold import JobError
from podfold.schema.counters import check_counter_limits, sum_counters


@pytest.mark.parametrize("amount", [2**63, float("inf"), float("-inf")])
def test_task_counter_overflow_is_an_error(amount):
    with pytest.raises(JobError, match="'mass' overflows"):
        check_counter_limits({"mass": amount})


def test_counter_sum_overflow_is_an_error():
    with pytest.raises(JobError, match="'mass' overflows"):
        check_counter_limits(sum_counters([{"mass": 1e308}, {"mass": 1e308}]))
