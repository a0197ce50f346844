"""Distinguishes explicitly seeded random generators from those seeded by the operating system.

A seeded generator starts every attempt from the same state. An unseeded one must differ between tasks.
Generators do not record how they were seeded, so this is derived from their state.
"""

import importlib
import random
import sys
from collections.abc import Sequence
from typing import Any

# The module and the attribute that contain the generator behind `random.random` and `numpy.random.rand`.
_GLOBAL_GENERATORS = {"random": "_inst", "numpy.random.mtrand": "_rand"}

# numpy seeds with 128 bits from the operating system. The first 32 are all zero once in 2**32 times.
_ENTROPY_BIT_LENGTHS = range(97, 129)

# Parameters of the Mersenne Twister (MT19937).
_BLOCK_WORDS = 624
_SHIFT_WORDS = 397
_TWIST_MATRIX = 0x9908B0DF
_UPPER_BIT = 0x80000000

# A seed is recognized up to this many blocks of output later, which is 1.2 million calls of `random()`.
_MAX_REWOUND_BLOCKS = 4096
_MAX_SEED_WORDS = 128


def is_generator_type(cls: type) -> bool:
    """Return whether `cls` contains random state. A numpy `Generator` delegates to its `bit_generator`."""
    numpy_random = sys.modules.get("numpy.random")
    numpy_types = (numpy_random.BitGenerator, numpy_random.RandomState) if numpy_random else ()
    return issubclass(cls, (random.Random, *numpy_types)) and not issubclass(cls, random.SystemRandom)


def get_global_generators() -> dict[str, Any]:
    """Return the global generators of the modules that are imported, by module name."""
    return {name: get_global_generator(name) for name in _GLOBAL_GENERATORS if name in sys.modules}


def get_global_generator(module_name: str) -> Any:
    return getattr(importlib.import_module(module_name), _GLOBAL_GENERATORS[module_name])


def get_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.state


def set_state(generator: Any, state: Any) -> None:
    """Set the state of `generator`. A `state` of None seeds it from the operating system."""
    if isinstance(generator, random.Random):
        if state is None:
            generator.seed()
        else:
            generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state or type(generator._bit_generator)().state)
    elif state is None:
        type(generator).__init__(generator)
    else:
        generator.state = state


def get_seeded_state(generator: Any) -> Any:
    """Return the state of `generator`, or None if it is unseeded."""
    return get_state(generator) if is_seeded(generator) else None


def is_seeded(generator: Any) -> bool:
    if isinstance(generator, random.Random):
        return _has_short_seed(random.Random.getstate(generator)[1][:_BLOCK_WORDS])
    bit_generator = getattr(generator, "_bit_generator", generator)
    if bit_generator.seed_seq is None and "key" in (state := bit_generator.state["state"]):
        return _has_short_seed(state["key"])  # The legacy `seed` method was called, possibly with None.
    entropy = getattr(bit_generator.seed_seq, "entropy", None)
    if not isinstance(entropy, int) or entropy.bit_length() not in _ENTROPY_BIT_LENGTHS:
        return True
    # `jumped()` and assignments to `state` keep an unrelated `seed_seq`. PCG's increment reveals that.
    initial_state = type(bit_generator)(bit_generator.seed_seq).state["state"]
    return bool(initial_state.get("inc") != bit_generator.state["state"].get("inc"))


def reduce_unseeded_generator(generator: Any) -> tuple[Any, ...]:
    """Return a `__reduce__` value that omits the state of `generator`."""
    for module_name, global_generator in get_global_generators().items():
        if generator is global_generator:
            return get_global_generator, (module_name,)
    return type(generator), ()


def _has_short_seed(block: Sequence[int]) -> bool:
    """Return whether the Mersenne Twister state `block` descends from an explicit seed.

    Seeding repeats the seed's words to fill a block, and then mixes the block twice. The operating system
    supplies a full block. So after both passes are inverted, only an explicit seed is periodic. numpy
    expands an integer seed with a recurrence instead, which holds between consecutive words.
    """
    import numpy as np

    is_initial_block = block[0] == _UPPER_BIT
    blocks = _rewind_blocks(block, 0 if is_initial_block else _MAX_REWOUND_BLOCKS)[:, : _MAX_SEED_WORDS + 6]
    constants = [19650218]
    for index in range(1, blocks.shape[1]):
        constants.append((1812433253 * (constants[-1] ^ constants[-1] >> 30) + index) % 2**32)

    def mix_words(words: Any, multiplier: int) -> Any:
        return (words ^ words >> 30) * np.uint32(multiplier)

    indexes = np.arange(3, blocks.shape[1], dtype=np.uint32)
    first_pass = (blocks[:, 3:] + indexes) ^ mix_words(blocks[:, 2:-1], 1566083941)
    seed = first_pass[:, 1:] - (np.array(constants[4:], np.uint32) ^ mix_words(first_pass[:, :-1], 1664525))
    is_periodic = ((seed[:, 1:-1] == seed[:, :1]) & (seed[:, 2:] == seed[:, 1:2])).any()
    follows_recurrence = (
        (blocks[:, 3:5] == mix_words(blocks[:, 2:4], 1812433253) + indexes[:2]).all(axis=1).any()
    )
    return bool(is_periodic or follows_recurrence)


def _rewind_blocks(block: Sequence[int], block_count: int) -> Any:
    """Return an array with the `block_count` states that precede `block`, and `block`, as its rows."""
    import numpy as np

    words = np.empty((block_count + 1) * _BLOCK_WORDS, np.uint32)
    words[-_BLOCK_WORDS:] = block
    for end in range(block_count * _BLOCK_WORDS, 0, 1 - _SHIFT_WORDS):
        start = max(end + 1 - _SHIFT_WORDS, 0)
        twisted = words[start + _BLOCK_WORDS - 1 : end + _BLOCK_WORDS]
        twisted = twisted ^ words[start + _SHIFT_WORDS - 1 : end + _SHIFT_WORDS]
        low_bits = twisted >> 31
        joined = (twisted ^ low_bits * np.uint32(_TWIST_MATRIX)) << 1 | low_bits
        words[start:end] = joined[1:] & _UPPER_BIT | joined[:-1] & (_UPPER_BIT - 1)
    return words.reshape(-1, _BLOCK_WORDS)
