"""What can be told of a problem without ranking any plan: whether and how the matrix cores suit it."""

from __future__ import annotations

from layout_passes.dialect.hardware import Hardware
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.planning.candidates import intrinsics_for
from layout_passes.planning.limits import MOST_DECODE_ROWS
from layout_passes.planning.problem import ROWS, STREAM, Problem

__all__ = ["FEWEST_MMA_ROWS", "is_long_matvec", "is_matrix_product", "may_gain_by_swap", "mma_obstacle"]

# Below this many rows a matrix instruction is mostly padding, and plain lanes keep up with memory.
FEWEST_MMA_ROWS = 4
_SHORTEST_MATVEC = 64
_FEW_TILES = 2048  # Rows, from which on the last tile wastes little.


def mma_obstacle(problem: Problem, hardware: Hardware, forced: Intrinsic | None = None) -> str | None:
    """Why the matrix cores cannot run `problem`, or None if they can."""
    for product in problem.products:
        usable = intrinsics_for(product, hardware)
        if not usable:
            types = ", ".join(dict.fromkeys(intrinsic.lhs_type for intrinsic in hardware.intrinsics))
            wide = " (as unsigned i8 become)" if product.type == "i32" else ""
            return (
                f"{hardware.arch} has no matrix instruction for {product.type} operands{wide}, "
                f"only for {types}"
            )
        # A softmax's weights are scaled clear of this. The size of any others is not known.
        is_unscaled = product.own is None and not problem.softmax
        if hardware.mma_flushes_subnormals and product.type == "f16" and is_unscaled:
            return (
                f"the matrix cores of {hardware.arch} take an f16 below 6e-5 for zero, which would lose "
                "small weights and gradients (bf16 keeps them)"
            )
        if forced is not None and forced not in usable:
            names = ", ".join(intrinsic.name for intrinsic in usable)
            return (
                f"{forced.name} is not among the intrinsics for {product.type} operands on {hardware.arch}"
                f"{' (wgmma is for sm_90a)' if forced.is_async else ''}: "
                f"{names}"
            )
    return None


def is_matrix_product(problem: Problem) -> bool:
    """Whether there is enough of each dimension for matrix instructions to pay. A matvec has not."""
    return all(extent.typical >= FEWEST_MMA_ROWS for _, extent in problem.extents)


def is_long_matvec(problem: Problem) -> bool:
    """Whether it reads so large a matrix that only the speed of that counts."""
    _, *others = sorted(extent.typical for _, extent in problem.extents)
    return min(problem.extent(STREAM).typical, *others) >= _SHORTEST_MATVEC


def may_gain_by_swap(problem: Problem, hardware: Hardware) -> bool:
    if problem.is_chain:
        return False
    rows, columns = (problem.extent(name) for name in (ROWS, problem.columns[0]))
    # A wgmma has 64 rows and any number of columns, and takes only its lhs from registers.
    is_ragged = rows.size is not None and rows.size % 128 != 0 and rows.size < _FEW_TILES
    is_computed = any(not product.other.is_copy for product in problem.products)
    if hardware.async_flops_per_cycle and (is_ragged or is_computed):
        return True
    # `mma.sync` has fewer columns than rows, and stores are widest along the columns.
    has_few_rows = rows.typical < min(columns.typical, MOST_DECODE_ROWS)
    return has_few_rows or any(tile.minor == 0 for tile in problem.results)
