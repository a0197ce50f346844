import functools
import random
import threading

import numpy as np
import pytest

from podfold import RefusedError, Step, Sum, task
from podfold.job.serialization import deserialize_steps, serialize_steps
from podfold.job.tracebacks import MAX_MESSAGE_CHARS, format_user_traceback


def test_closures_are_pickled_by_value_and_inputs_are_omitted():
    scale = 3
    (step,) = deserialize_steps(
        serialize_steps([Step(lambda k, v: [(task, v[1:] * scale)], Sum(), inputs="a")])
    )
    assert (step.mapper(0, "ab"), step.reducer, step.inputs) == ([(task, "bbb")], Sum(), None)
    assert step.mapper.__code__.co_filename == __file__


def test_unpicklable_closure_is_refused():
    lock = threading.Lock()
    with pytest.raises(RefusedError, match=r"cannot be sent to the workers.*lock"):
        serialize_steps([Step(lambda k, v: [(k, lock)])])


def test_traceback_includes_the_cause_and_truncates_a_long_message():
    try:
        try:
            int("x")
        except ValueError as cause:
            raise KeyError("k" * 10**6) from cause
    except KeyError as error:
        text = format_user_traceback(error)
    assert "invalid literal" in text
    assert len(text) < 2 * MAX_MESSAGE_CHARS


def call_in_two_tasks(function):
    serialized_steps = serialize_steps([Step(lambda key, value: function())])
    return [deserialize_steps(serialized_steps)[0].mapper(0, 0) for _ in range(2)]


@pytest.mark.parametrize("earlier_draw_count", [0, 1, 5000])
@pytest.mark.parametrize("seed", [None, 0, 2**70, "text"])
@pytest.mark.parametrize("create_generator", [random.Random, np.random.default_rng, np.random.RandomState])
def test_only_a_seeded_generator_keeps_its_state(create_generator, seed, earlier_draw_count):
    generator = create_generator(seed if create_generator is random.Random or not seed else 42)
    for _ in range(earlier_draw_count):
        generator.random()
    first, second = call_in_two_tasks(generator.random)
    assert len({first, second, generator.random()}) == (3 if seed is None else 1)


def test_a_jumped_generator_keeps_its_state():
    generator = np.random.Generator(np.random.PCG64(1).jumped())
    assert call_in_two_tasks(generator.random) == [generator.random()] * 2


@pytest.mark.parametrize(
    ("seed", "function"), [(random.seed, random.random), (np.random.seed, np.random.rand)]
)
def test_a_global_generator_is_copied_only_if_seeded(seed, function):
    seed(1)
    assert call_in_two_tasks(function) == [function()] * 2
    seed()
    assert len(set(call_in_two_tasks(function))) == 2


def test_a_cache_that_is_sent_by_value_outlives_the_attempt():
    @functools.cache
    def load_model():
        return object()

    first, second = call_in_two_tasks(load_model)
    assert first is second


def test_a_recursive_cache_that_is_sent_by_value_and_fills_a_table_runs_again():
    table = []

    @functools.cache
    def fill_table(depth):
        table.append(depth)
        return depth and fill_table(depth - 1)

    assert call_in_two_tasks(lambda: fill_table(1) or table) == [[1, 0], [1, 0]]


def test_class_sent_by_value_is_reset_between_tasks():
    class Mapper:
        def __call__(self, key, value):
            Mapper.call_count = getattr(Mapper, "call_count", 0) + 1
            return Mapper.call_count

    serialized_steps = serialize_steps([Step(Mapper)])
    assert [deserialize_steps(serialized_steps)[0].mapper()(0, 0) for _ in range(2)] == [1, 1]
