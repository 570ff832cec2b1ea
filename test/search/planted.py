"""Takes one of the compiler's proofs out again, to show that the search finds what then goes wrong.

Each function runs in the compile's worker process, before any pass.
"""

from functools import partial
from unittest.mock import patch


def _replace(name, stand_in):
    patch(f"layout_passes.{name}", stand_in).start()


def unbounded_integers():
    from layout_passes.formula import linear

    _replace("formula.linear.HalfPlanes._exact", lambda self, line, *_: line)
    _replace("formula.linear.range_of", lambda _: linear.Range(0, 0))


def shared_names():
    _replace("graph.dissolve_regions._misfits", lambda _: ())
    _replace("graph.score_indices.keeps_elements", lambda op, _: op.name == "linalg.generic")
    _replace("formula.kernel_trace._renamed", lambda indices, new: tuple(new.get(i, i) for i in indices))
    _replace("formula.accesses._check_results", lambda _: None)


def any_divisor():
    def shows_maximum(result):
        divisors = (node.args[1] for node in result.nodes() if node.op == "arith.divf")
        return not any(part.op == "row_sum" for divisor in divisors for part in divisor.nodes())

    _replace("tiling.tile_kernel.shows_maximum", shows_maximum)


def finite_mask():
    _replace("formula.bands._largest_size", lambda _: 0)


def unchecked_table():
    from layout_passes.graph.constant_tables import _as_band

    def less_its_last_row(array, element, indices):
        return _as_band(array[:-1] if array.ndim == 2 else array, element, indices)

    _replace("graph.constant_tables._as_band", less_its_last_row)


def forward_strides():
    _replace("threads.global_memory.GlobalTile._behind", lambda _: 0)


FAULTS = {
    fault.__name__: fault
    for fault in (
        unbounded_integers,
        shared_names,
        any_divisor,
        finite_mask,
        unchecked_table,
        forward_strides,
    )
}


def _planting(name, stages):
    FAULTS[name]()
    return stages


def stage_editor(name):
    return partial(_planting, name) if name else None
