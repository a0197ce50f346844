import pytest

from podfold.common.limits import KIB, MIB
from podfold.report.recommendations import build_recommendations
from podfold.schema.counters import BAD_RECORDS, INPUT_RECORDS, OUTPUT_RECORDS
from podfold.schema.tasks import HotKey, ProfileEntry
from tests.report.history_builders import build_attempt, build_history, build_step

MAP_ATTEMPTS = [build_attempt("map", index, input_bytes=64 * MIB) for index in range(5)]
FAILED_ATTEMPT = build_attempt(state="failed", message="Traceback: ValueError")


def build_reduces(*sizes, seconds=1):
    return [build_attempt("reduce", index, 1, seconds, input_bytes=size) for index, size in enumerate(sizes)]


def build_hot_key_step(key_records, shuffled_records, **fields):
    return build_step(
        shuffled_records=shuffled_records,
        hottest_keys=(HotKey("'a'", 1), HotKey("'the'", key_records)),
        **fields,
    )


def build_profiled_step(*durations):
    return build_step(profile=tuple(ProfileEntry("mapper", "job.py", 3, seconds) for seconds in durations))


@pytest.mark.parametrize(
    ("history", "expected_finding"),
    [
        (build_history(build_hot_key_step(6100, 10_000)), "One key is 61% of the shuffle"),
        (
            build_history(build_step(*MAP_ATTEMPTS, shuffled_records=20_000, key_count=100)),
            "A combiner would reduce the shuffle at least 40-fold",
        ),
        (
            build_history(build_step(*build_reduces(MIB, 9 * MIB, MIB), shuffled_records=5000)),
            "Partition 1 has 9.0 MiB; the mean of the others is 1.0 MiB",
        ),
        (
            build_history(build_step(*MAP_ATTEMPTS, *build_reduces(1, seconds=19), key_count=9)),
            "A single reduce task took 95% of the time",
        ),
        (
            build_history(build_step(*MAP_ATTEMPTS, build_attempt("map", 5, seconds=30))),
            "One map task took 30.0 s; the median is 1.0 s",
        ),
        (
            build_history(
                build_step(*(build_attempt("map", index, input_bytes=KIB) for index in range(600)))
            ),
            "600 map tasks read only about 1.0 KiB each",
        ),
        (build_history(build_profiled_step(1, 3)), "One hotspot takes 75% of the time in your code"),
        (build_history(build_step(FAILED_ATTEMPT, *MAP_ATTEMPTS)), "The job recovered from 1 failed attempt"),
        (
            build_history(build_step(*[FAILED_ATTEMPT] * 4), state="failed"),
            "4 map attempts failed with the same error",
        ),
        (
            build_history(build_step(build_attempt(state="lost", seconds=7))),
            "Lost workers cost 1 attempt and 7.0 s of work",
        ),
        (
            build_history(build_step(build_attempt(seconds=2), build_attempt(start_offset=5, number=2))),
            "Lost workers cost 1 attempt and 2.0 s of work",
        ),
        (build_history(counters={BAD_RECORDS: 1200}), "The job skipped 1,200 bad records"),
        (
            build_history(counters={INPUT_RECORDS: 5, OUTPUT_RECORDS: 0}),
            "The job read 5 records and wrote none",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_problem_triggers_exactly_one_rule(history, expected_finding):
    assert [recommendation.finding for recommendation in build_recommendations(history)] == [expected_finding]


HEALTHY_HISTORIES = {
    "no steps": build_history(),
    "a healthy run": build_history(
        build_step(*MAP_ATTEMPTS, *build_reduces(MIB, MIB), shuffled_records=10_000, key_count=5000)
    ),
    "a frequent key below the threshold": build_history(build_hot_key_step(2000, 10_000)),
    "a hot key in a tiny shuffle": build_history(build_hot_key_step(9, 10)),
    "the step has a combiner": build_history(
        build_step(*MAP_ATTEMPTS, shuffled_records=20_000, key_count=100, combines=True)
    ),
    "keys may repeat only across maps": build_history(
        build_step(*MAP_ATTEMPTS, shuffled_records=5000, key_count=1000)
    ),
    "skewed but tiny partitions": build_history(build_step(*build_reduces(0, 90, 1), shuffled_records=9)),
    "one reduce for one key": build_history(
        build_step(*MAP_ATTEMPTS, *build_reduces(1, seconds=19), key_count=1)
    ),
    "a straggler below SLOW_TASK_SECONDS": build_history(
        build_step(*MAP_ATTEMPTS, build_attempt("map", 5, seconds=5))
    ),
    "a straggler stopped by speculative execution": build_history(
        build_step(*MAP_ATTEMPTS, build_attempt(seconds=60, state="stopped"))
    ),
    "a profile without a hotspot": build_history(build_profiled_step(2, 2, 2)),
    "a profile below MIN_PROFILED_SECONDS": build_history(build_profiled_step(0.2)),
    "failures without a traceback": build_history(
        build_step(*[build_attempt(state="failed")] * 4), state="failed"
    ),
    "one fatal attempt": build_history(build_step(FAILED_ATTEMPT), state="failed"),
    "no output yet": build_history(
        build_step(build_attempt(seconds=None, state="running")), state="running", counters={INPUT_RECORDS: 5}
    ),
}


@pytest.mark.parametrize("name", HEALTHY_HISTORIES)
def test_no_rule_reports_a_false_positive(name):
    assert build_recommendations(HEALTHY_HISTORIES[name]) == []


def test_hot_key_suppresses_the_partition_skew_rule():
    step = build_step(
        *build_reduces(MIB, 9 * MIB), shuffled_records=5000, hottest_keys=(HotKey("None", 4000),)
    )
    assert [recommendation.subject for recommendation in build_recommendations(build_history(step))] == [
        "None"
    ]


@pytest.mark.parametrize(
    ("size", "expected_remedy"), [(900 * MIB, "cannot be split"), (64 * MIB, "--profile")]
)
def test_straggler_remedy_depends_on_input_size(size, expected_remedy):
    [recommendation] = build_recommendations(
        build_history(build_step(*MAP_ATTEMPTS, build_attempt("map", 5, seconds=30, input_bytes=size)))
    )
    assert expected_remedy in recommendation.remedy


def test_step_rule_reports_only_the_longest_step():
    hot_key_fields = {"shuffled_records": 2000, "hottest_keys": (HotKey("1", 1500),)}
    steps = [
        build_step(build_attempt(index=number, seconds=seconds), number=number, **hot_key_fields)
        for number, seconds in enumerate([1, 3, 2], 1)
    ]
    assert [
        recommendation.step_number for recommendation in build_recommendations(build_history(*steps))
    ] == [2]
