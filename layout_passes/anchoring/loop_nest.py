"""One view of the ops that are loops over their operands: linalg, scans, `vector.contract`, `inner_tiled`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import linalg

from layout_passes.anchoring.contraction import ContractionDims, IndexingMap
from layout_passes.ir.names import SCAN
from layout_passes.ir.walking import defining_op, element_bits, element_type, is_shaped, shape

__all__ = [
    "INNER_TILED",
    "VECTOR_CONTRACT",
    "LoopNest",
    "as_contraction",
    "body_extras",
    "contraction_types",
    "read_maps",
    "widens_wrapped",
]

INNER_TILED = "iree_codegen.inner_tiled"
VECTOR_CONTRACT = "vector.contract"

_ARG_COMPARE = "iree_linalg_ext.arg_compare"
# All that an intrinsic does. IREE would drop any other op of the body without a word.
_INTRINSIC_BODY = frozenset(
    {"arith.extf", "arith.extsi", "arith.mulf", "arith.muli", "arith.addf", "arith.addi", "linalg.yield"}
)
_INTEGER_EXTENSIONS = ("arith.extsi", "arith.extui")


@dataclass(frozen=True)
class LoopNest:
    """An op with an indexing map for each operand. `dims` is None unless it is a contraction."""

    op: ir.Operation
    maps: tuple[IndexingMap, ...]
    rank: int
    reductions: frozenset[int]
    dims: ContractionDims | None

    @classmethod
    def of(cls, op: ir.Operation) -> LoopNest | None:
        """None for an op of any other kind."""
        name = op.name
        if name in (SCAN, _ARG_COMPARE):
            rank, reduced = len(shape(op.operands[0])), op.attributes["dimension"].value
            whole, rest = tuple(range(rank)), tuple(loop for loop in range(rank) if loop != reduced)
            maps = tuple(whole if len(shape(operand)) == rank else rest for operand in op.operands)
            maps = tuple(m for m, v in zip(maps, op.operands, strict=True) if is_shaped(v))
            return cls(op, maps, rank, frozenset({reduced}), None)
        if name in (INNER_TILED, VECTOR_CONTRACT):
            attr = op.attributes["indexing_maps"]
            is_contraction = len(attr) == 3
        elif name.startswith("linalg.") and (attr := linalg.get_indexing_maps(op)) is not None:
            is_contraction = len(attr) == 3 and linalg.isa_contraction_op(op)
        else:
            return None
        operand_maps = read_maps(attr)
        rank = attr[0].value.n_dims if operand_maps else 0
        if "iterator_types" in op.attributes:
            dialect = "vector" if name == VECTOR_CONTRACT else "linalg"
            reduction = ir.Attribute.parse(f"#{dialect}.iterator_type<reduction>", op.context)
            kinds = enumerate(op.attributes["iterator_types"])
            reductions = frozenset(loop for loop, kind in kinds if kind == reduction)
        else:
            reductions = frozenset(range(rank)).difference(operand_maps[-1])
        dims = ContractionDims.infer(operand_maps) if is_contraction else None
        return cls(op, operand_maps, rank, reductions, dims)

    @property
    def result_maps(self) -> tuple[IndexingMap, ...]:
        return self.maps[len(self.maps) - len(self.op.results) :]

    def indexed_dims(self, loop: int) -> list[tuple[ir.Value, int]]:
        """The (operand, dimension) pairs that a loop runs over."""
        pairs = zip(self.op.operands, self.maps, strict=False)
        return [(operand, loops.index(loop)) for operand, loops in pairs if loop in loops]

    def static_bounds(self) -> tuple[int | None, ...]:
        """Each loop's size in the first operand that it indexes, or None where that is dynamic."""
        uses = map(self.indexed_dims, range(self.rank))
        return tuple(shape(pairs[0][0])[pairs[0][1]] if pairs else None for pairs in uses)

    def loop_name(self, loop: int) -> str:
        return self.dims.name(loop) if self.dims else f"loop {loop}"

    def operand_name(self, operand: int) -> str:
        return ("the lhs", "the rhs", "the accumulator")[operand] if self.dims else f"operand {operand}"


def as_contraction(nest: LoopNest) -> LoopNest:
    """Sees a convolution, or matmuls that share their lhs, as the contraction that tiling will make of it."""
    if nest.dims or not nest.op.name.startswith("linalg.") or not nest.reductions:
        return nest
    results = len(nest.op.results)
    if results > 1 and len(nest.maps) == 2 * results + 1:
        return replace(nest, dims=ContractionDims.infer([nest.maps[0], nest.maps[1], nest.maps[-1]]))
    if linalg.isa_convolution_op(nest.op) and (conv := linalg.infer_convolution_dimensions(nest.op)):
        kinds = (conv.depth, [*conv.batch, *conv.output_image], conv.output_channel, nest.reductions)
        return replace(nest, dims=ContractionDims(*(tuple(sorted(loops)) for loops in kinds)))
    return nest


def contraction_types(op: ir.Operation) -> list[str]:
    """The element types of the lhs, rhs and accumulator."""
    return [element_type(value) for value in (op.operands[0], op.operands[1], op.operands[-1])]


def body_extras(op: ir.Operation) -> list[str]:
    """The ops of a contraction's body that no intrinsic does."""
    body = [inner.operation for region in op.regions for inner in region.blocks[0]]
    wrapping = {f"a product that wraps in {each.operands[0].type}" for each in body if widens_wrapped(each)}
    return sorted({each.name for each in body} - _INTRINSIC_BODY | wrapping)


def widens_wrapped(op: ir.Operation) -> bool:
    """Whether the op extends an integer product that may have wrapped, as one of two i8 in i8 can."""
    product = defining_op(op.operands[0]) if op.name in _INTEGER_EXTENSIONS else None
    if product is None or product.name != "arith.muli":
        return False
    return sum(map(_significant_bits, product.operands)) > element_bits(product.result)


def _significant_bits(value: ir.Value) -> int:
    op = defining_op(value)
    return element_bits(op.operands[0] if op is not None and op.name == "arith.extsi" else value)


def read_maps(attr: ir.ArrayAttr) -> tuple[IndexingMap, ...]:
    """Reads an array of affine maps."""
    return tuple(
        tuple(expr.position if isinstance(expr, ir.AffineDimExpr) else None for expr in entry.value.results)
        for entry in attr
    )
