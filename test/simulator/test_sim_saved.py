"""Saved programs that are damaged, and those of an earlier release."""

import numpy as np
import pytest

from layout_passes.pipelines import RunError, Runnable
from layout_passes.pipelines.commands.run import main

DOUBLE = """func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %twice = arith.addf %x, %x : tensor<8xf32>
  return %twice : tensor<8xf32>
}"""


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "double.zip"
    Runnable.from_string(DOUBLE, target="gfx942").save(path)
    assert Runnable.load(path).run([np.ones(8, "f4")])[0].tolist() == [2] * 8
    return path.read_bytes()


def flipped(data, place, bits):
    return data[:place] + bytes([data[place] ^ bits]) + data[place + 1 :]


def damaged(data):
    """Every byte of the headers at both ends, and a sample of the rest."""
    for place in [*range(60), *range(60, len(data) - 300, 97), *range(len(data) - 300, len(data))]:
        yield from (flipped(data, place, 1 << place % 8), data[:place])


def test_any_damage_is_refused(whole, tmp_path):
    for data in damaged(whole):
        (tmp_path / "damaged.zip").write_bytes(data)
        with pytest.raises(RunError, match="is damaged"):
            Runnable.load(tmp_path / "damaged.zip")


def test_the_command_names_a_damaged_file(whole, tmp_path, capsys):
    path = tmp_path / "damaged.zip"
    for data in (whole[:2], whole[:1000], flipped(whole, 0, 1), flipped(whole, len(whole) - 86, 1)):
        path.write_bytes(data)
        assert main([str(path)]) == 1
        assert capsys.readouterr().err.startswith(f"{path}: error: '{path}' is damaged")


@pytest.mark.shared
def test_a_program_of_the_last_release_runs_and_is_checked(shared, tmp_path):
    released = shared / "released" / "da3c2a4" / "runnable.zip"
    program = Runnable.load(released)
    inputs = program.random_inputs()
    assert [comparison.ok for comparison in program.check(inputs, program.run(inputs))] == [True]
    # It has no checksum, so damage to a date may pass. No damage may change the program.
    for data in damaged(released.read_bytes()):
        (tmp_path / "damaged.zip").write_bytes(data)
        try:
            assert Runnable.load(tmp_path / "damaged.zip").vmfb == program.vmfb
        except RunError as error:
            assert "is damaged" in str(error)
