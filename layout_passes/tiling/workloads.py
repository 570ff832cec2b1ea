"""Undoes IREE's renumbering of a kernel's workload, from which a planned kernel's workgroups are counted.

A kernel's dynamic sizes are its workload, and a `workload.ordinal` op says which of them a value is. The
count of workgroups is computed from the operand at that place of `workgroup_count_from_slice`. Where every
launch passes one size twice, `iree-stream-fold-uniform-operands` drops the repeat. It leaves that op's
operands where they were, but moves the ordinals up, and gives each repeat the ordinal 0:

    operands   batch, rows, batch, rows
    ordinals   0, 1, 2, 3   become   0, 1, 0, 0     so the rows of the result are counted as `batch`

IREE's own kernels step through their tiles by the count that was launched. A planned one would miss some.
"""

from __future__ import annotations

from iree.compiler import ir

from layout_passes.base import functions
from layout_passes.ir.executables import exports_of, variant_of
from layout_passes.ir.names import ORDINAL
from layout_passes.ir.walking import ops_named

_NOTED = "layout_passes.ordinal"
_COUNT = "iree_tensor_ext.dispatch.workgroup_count_from_slice"


def note_ordinals(module: ir.Operation) -> None:
    """After IREE's flow phase, which may still number them anew, and rightly."""
    for op in ops_named(module, ORDINAL):
        op.attributes[_NOTED] = op.attributes["ordinal"]


def restore_ordinals(module: ir.Operation) -> None:
    """After its stream phase. The notes stay where they were needed, for `has_lost_ordinals`."""
    for kernel in functions(module):
        is_renumbered = _is_renumbered(kernel)
        for op in (each for each in ops_named(kernel, ORDINAL) if _NOTED in each.attributes):
            if is_renumbered:
                op.attributes["ordinal"] = op.attributes[_NOTED]
            else:
                del op.attributes[_NOTED]


def has_lost_ordinals(kernel: ir.Operation) -> bool:
    return _is_renumbered(kernel) and any(_NOTED not in op.attributes for op in ops_named(kernel, ORDINAL))


def _is_renumbered(kernel: ir.Operation) -> bool:
    """Repeats do no harm if they come last, and all repeat the first size."""
    variant = variant_of(kernel)
    for export in exports_of(kernel, variant) if variant is not None else ():
        for count in ops_named(export, _COUNT):
            sizes, distinct = list(count.operands), list(dict.fromkeys(count.operands))
            return sizes != distinct + distinct[:1] * (len(sizes) - len(distinct))
    return False
