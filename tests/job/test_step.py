import pytest

from podfold import Step, task, testing
from podfold.job.tracebacks import format_user_traceback


def test_missing_counter_reads_as_zero():
    def halve_value(key, number):
        if number > 1:
            task.count("changed")
        yield key, max(1, number // 2)

    def steps():
        while (yield Step(halve_value)).counters["changed"]:
            pass

    assert testing.run(steps, [("n", 8)]) == [("n", 1)]


@pytest.mark.parametrize("list_operation", [len, lambda values: values[0]], ids=["len", "index"])
def test_using_values_as_a_list_reports_the_remedy(list_operation):
    with pytest.raises(TypeError) as error_info:
        testing.run(Step(reducer=lambda key, values: [(key, list_operation(values))]), [("n", 8)])
    assert format_user_traceback(error_info.value).endswith("Use list(values).")
