"""The order of a step's instructions, as a pure function."""

import random

import pytest

from layout_passes.threads.instruction_order import Instruction, Pace, in_order

KINDS = ["matrix"] * 3 + ["vector"] * 6 + ["read"] * 3 + ["load", "transfer", "barrier"]


def flattened(gaps):
    return [each for gap in gaps for each in gap]


@pytest.mark.parametrize("seed", range(8))
def test_any_step_keeps_its_instructions_and_their_dependences(seed):
    generator = random.Random(seed)
    for _ in range(40):
        written = []
        for kind in generator.choices(KINDS, k=generator.randrange(80)):
            inputs = generator.sample(written[-12:], min(len(written), generator.randrange(4)))
            written.append(Instruction(kind, generator.choice([4, 16]) * (kind == "vector"), inputs))
        distances = (generator.randrange(1, 9) for _ in range(3))
        order = flattened(in_order(written, Pace(generator.choice([0, 12, 28]), *distances, seed % 2 == 1)))
        place = {each: number for number, each in enumerate(order)}
        assert len(order) == len(written) and set(place) == set(written)
        assert all(place[before] < place[each] for each in written for before in each.after)
        matrix = [each for each in written if each.kind == "matrix"]
        assert sorted(matrix, key=place.get) == matrix


def test_reads_go_ahead_and_vector_work_is_spread():
    first, second = Instruction("read"), Instruction("read")
    powers = [Instruction("vector", 8) for _ in range(6)]
    matrix = [Instruction("matrix", after=inputs) for inputs in ([first], [second], [], powers)]
    written = [first, matrix[0], second, matrix[1], *powers, *matrix[2:]]
    gaps = in_order(written, Pace(room=24, matrix_distance=1, read_distance=1, load_distance=1))
    assert gaps == [
        [first, second, matrix[0]],
        [*powers[:2], matrix[1]],
        [*powers[2:4], matrix[2]],
        [*powers[4:], matrix[3]],
        [],
    ]
