"""What wgmma and TMA compute, against the layouts and tables of the PTX ISA."""

import itertools

import handwritten_ptx as ptx
import ml_dtypes
import numpy as np
import pytest
from handwritten_ptx import BARRIER, FULL, PROXY_FENCE, WGMMA_COMMIT, WGMMA_FENCE, fault_of, get, put, run

T = 8
"""Elements in 128 bits."""
MODES = {0: 0, 32: 3, 64: 2, 128: 1}
"""A descriptor's code for each swizzle."""


def canonical_layout(major, swizzle, lbo, sbo):
    """The ISA's table of canonical layouts: CuTe's shapes and strides for (rows, k), in elements."""
    w, m, k = swizzle // 16, 32, 2
    if major == "K":
        return (
            (((8, m), (T, k)), ((w * T, sbo), (1, T)))
            if swizzle
            else (((8, m), (T, k)), ((T, sbo), (1, lbo)))
        )
    if swizzle:
        return ((T, w, m), (8, k)), ((1, T, lbo), (w * T, sbo))
    return ((T, 1, m), (8, k)), ((1, T, sbo), (T, lbo))


def cute_offset(index, shape, stride):
    offset = 0
    for size, step in zip(shape, stride, strict=True):
        index, digit = divmod(index, size)
        offset += digit * step
    return offset


def cute_swizzle(address, bits):
    """`Swizzle<bits, 4, 3>`."""
    return address ^ (address & ((1 << bits) - 1) << 7) >> 3


def lay_out(memory, matrix, start, major, swizzle):
    """Writes a matrix of (rows, 16) into `memory`, with gaps, and returns its descriptor."""
    small, large = (1024, 2048) if swizzle else (128, 384)
    lbo, sbo = (large, small) if major == "MN" and swizzle else (small, small if swizzle else large)
    shapes, strides = canonical_layout(major, swizzle, lbo // 2, sbo // 2)
    for place in np.ndindex(matrix.shape):
        offset = sum(map(cute_offset, place, shapes, strides))
        memory[cute_swizzle(start + 2 * offset, {0: 0, 32: 1, 64: 2, 128: 3}[swizzle]) // 2] = matrix[place]
    return start >> 4 | lbo >> 4 << 16 | sbo >> 4 << 32 | MODES[swizzle] << 62


def held_by_threads(matrix):
    """The ISA's figure of a 64-row fragment: by thread, two columns of two rows in each eight columns."""
    return np.array(
        [
            [
                matrix[16 * (t // 32) + t % 32 // 4 + down, across + t % 4 * 2 + n]
                for across in range(0, matrix.shape[1], 8)
                for down in (0, 8)
                for n in (0, 1)
            ]
            for t in range(128)
        ]
    )


@pytest.mark.parametrize("swizzle", MODES)
@pytest.mark.parametrize(
    ("a_major", "b_major", "columns", "element", "accumulates", "sign"),
    [
        ("K", "K", 8, "f16", False, 1),
        ("MN", "K", 72, "bf16", True, -1),
        ("K", "MN", 136, "f16", True, 1),
        ("registers", "MN", 40, "bf16", False, 1),
        ("registers", "K", 256, "f16", True, 1),
    ],
)
def test_wgmma(swizzle, a_major, b_major, columns, element, accumulates, sign):
    generator, format = np.random.default_rng(0), {"f16": np.float16, "bf16": ml_dtypes.bfloat16}[element]
    a, b, c = (generator.integers(-9, 10, shape) for shape in ((64, 16), (columns, 16), (64, columns)))
    memory = np.full(24576, np.nan, format)
    # Within a swizzled row, a K-major tile may start at any 16 of k.
    b_descriptor = lay_out(
        memory, b, 16384 + (32 if b_major == "K" and swizzle > 32 else 0), b_major, swizzle
    )
    a_operand = "a" if a_major == "registers" else lay_out(memory, a, 0, a_major, swizzle)
    flags = [1, sign, *([] if a_major == "registers" else [int(a_major == "MN")]), int(b_major == "MN")]
    steps = [
        get("a", 4),
        get("c", columns // 2, "float"),
        ptx.moving("x", memory.nbytes, 128, to_shared=True),
    ]
    steps += [PROXY_FENCE, BARRIER, WGMMA_FENCE]
    steps += [
        ptx.wgmma("d", columns, a_operand, b_descriptor, accumulates and "c", element, str(flags)[1:-1])
    ]
    steps += [
        WGMMA_COMMIT,
        ptx.wait_for_wgmmas(),
        put("out", [f"%d.{n}" for n in range(columns // 2)], "float"),
    ]
    sums = held_by_threads(c).astype(np.float32)
    result = run("\n".join(steps), 128, x=memory, a=held_by_threads(a).astype(format), c=sums, out=0 * sums)
    assert (result == held_by_threads(sign * a @ b.T + accumulates * c)).all()


# The ISA's tables of swizzling modes: for each line of 128 bytes, which chunk lies in each place.
PATTERNS = {
    0: ["01234567"],
    32: ["01234567", "10325476"],
    64: ["01234567", "10325476", "23016745", "32107654"],
    128: ["01234567", "10325476", "23016745", "32107654", "45670123", "54761032", "67452301", "76543210"],
}
SCRATCH = np.zeros(128, np.uint8)


def as_in_shared_memory(box, swizzle):
    lines = box.view(np.uint8).reshape(-1, 8, 16)
    rows = zip(lines, itertools.cycle(PATTERNS[swizzle]))
    return np.array([line[list(map(int, pattern))] for line, pattern in rows]).ravel()


def covered(shape, corner, box):
    """Each place in a box that is inside a tensor, with its place there. The last axis is contiguous."""
    for inner in np.ndindex(box):
        outer = tuple(np.add(corner, inner))
        if all(0 <= index < size for index, size in zip(outer, shape, strict=True)):
            yield inner, outer


def padded_tensor(swizzle, dtype):
    """Memory, the tensor within it, a box that overhangs it, and the map of the two."""
    size, columns = np.dtype(dtype).itemsize, (swizzle or 48) // np.dtype(dtype).itemsize
    memory = np.random.default_rng(0).integers(1, 100, (3, 14, 256 // size)).astype(dtype)
    tensor, box = memory[:, :11, : columns + 3], (2, 8, columns)
    code, mode = {1: 0, 2: 6, 4: 7}[size], list(PATTERNS).index(swizzle)
    return (
        memory,
        tensor,
        box,
        ptx.tensor_map("x", tensor.shape[::-1], tensor.strides[1::-1], box[::-1], code, mode),
    )


@pytest.mark.parametrize("swizzle", PATTERNS)
@pytest.mark.parametrize(
    ("dtype", "corner"), [(np.uint8, (0, 0, 0)), (np.float16, (2, 5, 8)), (np.float32, (-1, -3, -4))]
)
def test_a_tma_load_fills_with_zeros(swizzle, dtype, corner):
    memory, tensor, box, building = padded_tensor(swizzle, dtype)
    expected = np.zeros(box, dtype)
    for inner, outer in covered(tensor.shape, corner, box):
        expected[inner] = tensor[outer]
    issue = [
        ptx.mbarrier_init(FULL, 1),
        ptx.expect(FULL, expected.nbytes),
        ptx.tensor_load(0, FULL, corner[::-1]),
    ]
    steps = [
        building,
        ptx.in_thread(0, *issue),
        ptx.wait(FULL, 0),
        ptx.moving("out", expected.nbytes, 32, False),
    ]
    result = run("\n".join(steps), x=memory, scratch=SCRATCH, out=np.ones(expected.nbytes, np.uint8))
    assert (result == as_in_shared_memory(expected, swizzle)).all()


@pytest.mark.parametrize("swizzle", PATTERNS)
@pytest.mark.parametrize(("dtype", "corner"), [(np.uint8, (0, 0, 0)), (np.float16, (2, 5, 8))])
def test_a_tma_store_is_clipped(swizzle, dtype, corner):
    memory, tensor, box, building = padded_tensor(swizzle, dtype)
    tile = np.random.default_rng(1).integers(100, 200, box).astype(dtype)
    steps = [building, ptx.moving("tile", tile.nbytes, 32, to_shared=True), PROXY_FENCE]
    steps.append(ptx.in_thread(0, ptx.tensor_store(0, corner[::-1]), ptx.wait_for_stores()))
    result = run("\n".join(steps), tile=as_in_shared_memory(tile, swizzle), scratch=SCRATCH, x=memory)
    for inner, outer in covered(tensor.shape, corner, box):
        tensor[outer] = tile[inner]
    assert (result == memory).all()


LOAD_AS_PTX = (
    "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
    "[$0+128], [$1, {0, 0, $2, 1}], [$3];"
)


def test_dimensions_that_carry_an_offset():
    """The box is at 3 and 1 along the last two, and so starts 3 * 16 + 256 bytes in."""
    memory = np.arange(512, dtype=np.uint16)
    building = ptx.tensor_map("x", (8, 8, 1 << 28, 1 << 25), (64, 16, 256), (8, 8, 1, 1))
    operands = f"{ptx.shared(0)}, ptr %map, i32 3, {ptx.shared(FULL)}"
    load = f'call void asm sideeffect "{LOAD_AS_PTX}", "r,l,r,r"({operands})'
    issue = ptx.in_thread(0, ptx.mbarrier_init(FULL, 1), ptx.expect(FULL, 128), load)
    read = (
        f"%word.at = getelementptr i32, {ptx.shared(128)}, i32 %t\n%r = load i32, ptr addrspace(3) %word.at"
    )
    result = ptx.per_thread("\n".join([building, issue, ptx.wait(FULL, 0), read]), x=memory, scratch=SCRATCH)
    assert (result.view(np.uint16).reshape(8, 8) == memory[152:408].reshape(8, 32)[:, :8]).all()


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"skew": 8}, "descriptor", "its address is 8 bytes past a multiple of 16"),
        ({"skew": -16}, "out-of-bounds", "has a tensor map that starts at"),
        ({"sizes": (64, 0)}, "descriptor", "the size of dimension 1 is zero"),
        ({"strides": (136,)}, "descriptor", "the stride of dimension 1 is 136"),
        ({"strides": (1 << 40,)}, "descriptor", "below 2^40"),
        ({"box": (64, 257)}, "descriptor", "its box is 257 along dimension 1"),
        ({"box": (12, 8)}, "descriptor", "24 bytes, which is no multiple of 16"),
        ({"swizzle": 2}, "descriptor", "128 bytes, more than its swizzle of 64"),
        ({"corner": (0, 0, 0)}, "descriptor", "3 coordinates, but its tensor map has 2 dimensions"),
        ({"corner": (4, 0)}, "misaligned", "starts at byte 8 of a row"),
        ({"corner": (0, -1)}, "out-of-bounds", "may not start at [0, -1]"),
        ({"tile": 64}, "misaligned", "the tile in shared memory is 64 bytes past"),
        ({"tile": 65536 - 512}, "out-of-bounds", "of @lds"),
        ({"sizes": (64, 9), "corner": (0, 1)}, "out-of-bounds", "at offset 1024 of binding 0"),
    ],
)
def test_an_illegal_map_or_box(change, kind, words):
    fields = {"sizes": (64, 8), "strides": (128,), "box": (64, 8), "tile": 0, "corner": (0, 0)} | change
    store = ptx.in_thread(
        3, ptx.tensor_store(fields.pop("tile"), fields.pop("corner")), ptx.wait_for_stores()
    )
    fault = fault_of(f"{ptx.tensor_map('x', **fields)}\n{store}", x=np.zeros(1024, np.uint8), scratch=SCRATCH)
    assert (fault.kind, fault.lane) == (kind, 3) and words in fault.cause
    assert "cp.async.bulk.tensor" in fault.instruction
