"""A quick slice of the search for wrong numbers. docs/search.md says how to run more of it."""

import pytest
from planted import FAULTS
from programs import FIRST_LAYER, FIRST_SPELT_OUT, draw_program
from search import judge

pytestmark = pytest.mark.search

# After a change to what is drawn, `search.py 0:2000 --plant=NAME --first` gives each its new seed.
FOUND_AT = {
    "unbounded_integers": 8,
    "shared_names": 204,
    "any_divisor": 50,
    "finite_mask": 18,
    "unchecked_table": 108,
    "forward_strides": 2,
}


SEEDS = [*range(60), *range(FIRST_SPELT_OUT, FIRST_SPELT_OUT + 20), *range(FIRST_LAYER, FIRST_LAYER + 20)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_is_right_or_refused(seed):
    verdict = judge(seed)
    assert verdict.is_allowed, f"{verdict}; see `python test/search/search.py {seed} --show`"


def test_a_second_try_is_not_confused_with_the_files_of_the_first():
    """IREE fails on one of this program's kernels, after it has written out the others."""
    assert judge(FIRST_SPELT_OUT + 97).kind == "right"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_proof_that_is_taken_out_is_missed(fault):
    assert judge(FOUND_AT[fault], fault).kind == "wrong"
    assert judge(FOUND_AT[fault]).kind == "right"


def test_every_feature_is_drawn():
    drawn = set().union(*(draw_program(seed).features for seed in SEEDS))
    assert drawn >= {
        *("attention", "online attention", "matmul", "several results", "dispatch region"),
        *("spelt out", "near miss"),
        *("long sum", "norm", "i4 weights", "i8 weights", "f8E5M2 weights", "zero points", "MXFP4"),
        *(
            "slice",
            "insert",
            "gather",
            "pad",
            "transpose",
            "broadcast",
            "reshape",
            "cast",
            "unsigned operand",
        ),
        *("computed mask", "constant mask", "score region", "run-time integer", "run-time stride"),
    }
