"""Random shapes and layouts, read through the sizes and strides that a program would be given."""

import numpy as np
import pytest
from attention_cases import laid_out
from support.reference import attend

from layout_passes.dialect.hardware import HARDWARE
from layout_passes.pipelines.attention.problem import describe
from layout_passes.pipelines.attention.settings import Settings
from layout_passes.pipelines.runtime.arrays import host_memory, library_of

LAYOUTS = ("dense", "transposed", "sliced", "misaligned", "stepped")


def random_call(rng):
    rows, keys, depth, columns = rng.choice([1, 2, 5, 8], 4).tolist()
    leading = rng.choice([1, 2, 3, 6], rng.integers(4)).tolist()
    grouped = bool(leading and rng.integers(2))

    def broadcast(sizes, fewest=0):
        kept = sizes[rng.integers(len(sizes) - fewest + 1) :]
        return [size if rng.random() < 0.7 else 1 for size in kept]

    def array(shape):
        made = laid_out(rng.choice(LAYOUTS), shape, lambda size: rng.standard_normal(size).astype("f4"))
        return made[..., ::-1, :] if rng.random() < 0.1 else made

    outer = [broadcast(leading, grouped) for _ in range(3)]
    if grouped:
        outer[0][-1] = leading[-1]
        for sizes in outer[1:]:
            sizes[-1] = int(rng.choice([n for n in (1, 2, 3, 6) if leading[-1] % n == 0]))
    matrices = [(rows, depth), (keys, depth), (keys, columns)]
    arrays = [array((*sizes, *matrix)) for sizes, matrix in zip(outer, matrices, strict=True)]
    if rng.integers(2):
        scores = attend(*arrays, enable_gqa=grouped).lse.shape
        arrays.append(rng.random(broadcast([*scores, keys])) < 0.8)
    return arrays, grouped


def as_the_program_reads(problem, views):
    """Each input, with every loop that indexes it as a dimension."""
    variant = problem.variant
    integers = iter(problem.on(variant, HARDWARE["gfx942"]).integers(variant))
    sizes = {loop: size or next(integers) for loop, size in variant.sizes.items()}
    for _ in variant.numbers:
        next(integers)
    for access, view in zip(variant.inputs, views, strict=True):
        loops = variant.loops_of(access.name)
        indices = dict(zip(loops, np.indices([sizes[loop] for loop in loops]), strict=True))
        indices["head"] //= access.repeat
        offset = next(integers) + indices[loops[-1]] * bool(access.run)
        for loop in variant.strided_loops(access):
            stride = next(integers)
            assert stride % max(access.run, 1) == 0
            offset = offset + indices[loop] * stride
        yield host_memory(view).view(view.data.dtype)[offset]


@pytest.mark.parametrize("seed", range(4))
def test_the_loops_and_strides_mean_what_broadcasting_does(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        arrays, grouped = random_call(rng)
        named = dict(zip(("query", "key", "value", "attn_mask"), map(np.asarray, arrays), strict=False))
        views = [library_of(array).view(name, array) for name, array in named.items()]
        settings = Settings(enable_gqa=grouped)
        problem = describe(
            "forward", {name: view.layout for name, view in zip(named, views, strict=True)}, settings
        )
        query, key, value, *mask = as_the_program_reads(problem, views)
        mask = [each if problem.variant.mask.has_rows else each[..., None, :] for each in mask]
        as_read = attend(query, key[..., None, :, :], value[..., None, :, :], *mask)
        as_given = attend(*named.values(), enable_gqa=grouped)
        output, wanted = as_read.output, as_given.output
        assert problem.results[0].shape == wanted.shape
        np.testing.assert_allclose(output.reshape(wanted.shape), wanted, atol=1e-12)
        results = describe("backward", problem.for_backward(), settings).results
        for result, raw, exact in zip(
            results, as_read.gradients(output), as_given.gradients(wanted), strict=True
        ):
            summed = raw.reshape(result.written).sum(result.summed).reshape(result.shape)
            np.testing.assert_allclose(summed, exact, atol=1e-9)
