import itertools
import math
import random

import pytest

from weft_attn._base.tape import Tape, recording

PROGRAMS = [
    lambda a, b: max(1, min(264 // (a or 1), -(-b // 4))),
    lambda a, b: (a + 3 * b) % 5 if a in (1, b) else 2.5 * a / 2 - (b & 6 | 1 << 2),
    lambda a, b: math.gcd(a, 4) + b,
    lambda a, b: {0: 7, 1: 8}.get(a, a) + len([None] * b),
    lambda a, b: divmod(a, b + 1)[1] + abs(a - b).bit_length() + float(b),
    lambda a, b: a * b if (a, b) != (b, 2) and isinstance(a, int) else len(f"{a:b}"),
]


def record(program, a, b):
    tape = Tape()
    token = recording.set(tape)
    result = tape.source(program(tape.number("a", a), tape.number("b", b)))
    recording.reset(token)
    namespace = {"MISS": None, **tape.constants}
    exec("\n    ".join(["def replay(a, b):", *tape.checks(), f"return {result}"]), namespace)
    return namespace["replay"]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_replay_misses_or_agrees(program):
    pairs = list(itertools.product(range(9), repeat=2))
    for recorded in random.Random(0).sample(pairs, 30):
        replay = record(program, *recorded)
        assert replay(*recorded) == program(*recorded)
        assert all(replay(*pair) in (None, program(*pair)) for pair in pairs)


def test_arithmetic_and_comparisons_pin_nothing():
    assert record(PROGRAMS[0], 2, 40)(3, 77) == 20


def test_a_number_that_outlives_its_recording_is_an_error():
    kept = []
    record(lambda a, b: kept.append(a), 1, 2)
    with pytest.raises(RuntimeError, match="may keep nothing"):
        kept[0] + 1
