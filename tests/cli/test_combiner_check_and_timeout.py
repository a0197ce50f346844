"""The combiner check and the task timeout, tested through `podfold run`."""

import pytest

from tests.cli_helpers import read_counters, read_output_lines, run_job_file, write_file

pytestmark = pytest.mark.usefixtures("create_input_file")


@pytest.fixture
def create_input_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file("in/words.txt", "a a a\n" * 8)


def test_count_as_combiner_fails_without_retries():
    source = """
        def mapper(offset, line):
            return [(word, 1) for word in line.split()]

        def reducer(word, counts):
            yield word, len(list(counts))

        combiner = reducer
    """
    stderr = run_job_file(source, status=1)
    assert "The combiner changes the reducer's result" in stderr
    assert "attempt" not in stderr


def test_combiner_check_does_not_change_globals_or_counters():
    source = """
        from podfold import task

        rank = 0

        def mapper(offset, line):
            return [(word, offset) for word in line.split()]

        def combiner(word, offsets):
            yield word, max(offsets)

        def reducer(word, offsets):
            global rank
            rank += 1
            task.count("reducer_calls")
            yield word, (rank, max(offsets))
    """
    run_job_file(source)
    assert read_output_lines() == ["a\t[1,42]"]
    assert read_counters()["reducer_calls"] == 1


def test_slow_mapper_fused_with_map_only_step_does_not_time_out():
    source = """
        import time
        from podfold import Step

        def slow_mapper(offset, line):
            if offset == 0:
                yield from [(None, None)] * 140_000  # Fills a pair batch, which starts the second mapper.
            time.sleep(0.7)
            yield offset, 1

        steps = [Step(slow_mapper), Step(lambda key, value: [(key, value)] if value else None)]
    """
    run_job_file(source, "--task-timeout", "3", "--max-attempts", "1", "--split-size", "1Mi")
    assert len(read_output_lines()) == 8
