"""The contractions of a kernel: whole, as they are configured, and as tiles, once they are anchored."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir

from layout_passes.anchoring.contraction import ContractionDims, IndexingMap
from layout_passes.anchoring.loop_nest import INNER_TILED, LoopNest, read_maps
from layout_passes.base import walk
from layout_passes.diagnostics import Diagnostic
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.dialect.key_split import KeySplit
from layout_passes.dialect.lowering_config import LoweringConfig, MalformedConfig
from layout_passes.formula.main_op import main_op
from layout_passes.ir.names import ATTENTIONS
from layout_passes.ir.walking import element_type, shape
from layout_passes.pipelines.explaining.model import Contraction, NamedIntrinsic, Sizes

SCORES = "scores = Q·K"
# As IREE writes it in the attributes of scaled and data-tiled instructions, which have no Python bindings.
_NAMED_INTRINSIC = re.compile(r"intrinsic = (?P<name>\w+?_\d+x\d+x(?P<k>\d+)\w*)")


def location_of(op: ir.Operation) -> str | None:
    found = Diagnostic.at(op.location, "")
    return None if found.file is None else f"{found.file}:{found.line}:{found.column}"


def _config(attr: ir.Attribute | None) -> LoweringConfig:
    try:
        return LoweringConfig() if attr is None else LoweringConfig.from_attr(attr)
    except MalformedConfig as malformed:
        return malformed.readable or LoweringConfig()


def _sizes(dims: ContractionDims, bounds: Sequence[int | None]) -> Sizes:
    def product(loops: tuple[int, ...]) -> int | None:
        known = [size for loop in loops if (size := bounds[loop]) is not None]
        return math.prod(known) if len(known) == len(loops) else None

    return Sizes(*map(product, (dims.batch, dims.m, dims.n, dims.k)))


def _types(values: Sequence[ir.Value]) -> tuple[str, ...]:
    return tuple(element_type(value) for value in values)


def whole_contractions(function: ir.Operation) -> tuple[Contraction, ...]:
    """Of a kernel that is configured and not yet tiled."""
    found: list[Contraction] = []
    main = main_op(function)
    for op in walk(function):
        if op.name in ATTENTIONS:
            found += _of_attention(op)
        elif (nest := LoopNest.of(op)) and (nest.dims or (main is not None and op == main)):
            found.append(_of_product(nest))
    return tuple(found)


def _of_product(nest: LoopNest) -> Contraction:
    op, config = nest.op, _config(nest.op.attributes.get("lowering_config"))
    dims, bounds = nest.dims, nest.static_bounds()
    if dims is None:
        # A convolution's windows, or a third input, hide the loops from the rule for three plain maps.
        parallel = [loop for loop in range(nest.rank) if loop not in nest.reductions]
        lhs = {loop for loop in parallel if loop in nest.maps[0] or loop not in nest.maps[1]}
        rhs = {loop for loop in parallel if loop in nest.maps[1]}
        kinds = (lhs & rhs, lhs - rhs, rhs - lhs, nest.reductions)
        dims = ContractionDims(*(tuple(sorted(loops)) for loops in kinds))
    types = _types([op.operands[0], op.operands[1], op.operands[-1]])
    sizes, tile = _sizes(dims, bounds), _tile(dims, bounds, config)
    intrinsic: Intrinsic | NamedIntrinsic | None = config.mma_kind
    if intrinsic is None and (named := _NAMED_INTRINSIC.search(str(op.attributes.get("lowering_config")))):
        intrinsic = NamedIntrinsic(named["name"])
        if tile and tile.k:  # TileAndFuse counts K in instructions.
            tile = replace(tile, k=tile.k * int(named["k"]))
    return Contraction("C = A·B", location_of(op), types, sizes, tile, intrinsic)


def _tile(dims: ContractionDims, bounds: Sequence[int | None], config: LoweringConfig) -> Sizes | None:
    levels = [level for level in (config.workgroup, config.reduction, config.partial_reduction) if level]
    if levels and dims.k and dims.k == tuple(range(len(levels[0]) - 1, len(bounds))):
        # The config of a convolution counts its windows and channels as one last loop.
        bounds, dims = (*bounds[: dims.k[0]], _sizes(dims, bounds).k), replace(dims, k=dims.k[:1])
    if not levels or any(len(level) > len(bounds) for level in levels):
        return None
    tile = [
        next((level[loop] for level in levels if loop < len(level) and level[loop]), bound)
        for loop, bound in enumerate(bounds)
    ]
    if config.mma_kind and config.subgroup and config.reduction and dims.k and (steps := tile[dims.k[-1]]):
        tile[dims.k[-1]] = steps * config.mma_kind.k  # TileAndFuse counts K in instructions.
    return _sizes(dims, tile)


def _of_attention(op: ir.Operation) -> Iterator[Contraction]:
    maps = read_maps(op.attributes["indexing_maps"])
    bounds: list[int | None] = [None] * op.attributes["indexing_maps"][0].value.n_dims
    for operand, loops in zip(op.operands, maps, strict=False):
        for loop, size in zip(loops, shape(operand), strict=False):
            if loop is not None and size is not None:
                bounds[loop] = size
    if KeySplit.of(op):
        bounds[-1] = 1  # The parts share the keys out, and add no work.
    first_result = len(maps) - len(op.results)
    query, key, value, output = *maps[:3], maps[first_result]
    depth = set(query) & set(key) - set(output)
    scores = [loop for loop in dict.fromkeys([*query, *key]) if loop not in depth]
    q, k, v = _types(list(op.operands)[:3])
    for name, types, three in (
        (SCORES, (q, k, "f32"), (query, key, scores)),
        ("output = P·V", (v, v, "f32"), (scores, value, output)),
    ):
        sizes = _sizes(ContractionDims.infer(three), bounds)
        yield Contraction(name, location_of(op), types, sizes, None, None)


@dataclass(frozen=True)
class TiledProduct:
    """A contraction on tiles. `order` lists its operands so that the one with the rows comes first."""

    nest: LoopNest
    dims: ContractionDims
    intrinsic: Intrinsic | None
    order: tuple[int, int, int]

    @classmethod
    def of(cls, op: ir.Operation, planned: bool) -> TiledProduct | None:
        nest = LoopNest.of(op)
        if nest is None or nest.dims is None:
            return None
        intrinsic = _config(op.attributes.get("lowering_config")).mma_kind
        if op.name == INNER_TILED:
            try:
                intrinsic = Intrinsic.from_attr(op.attributes["kind"])
            except ValueError:
                intrinsic = None
        # The planner's loop 0 is always the rows, whichever side of the instruction they are on.
        order = (1, 0, 2) if planned and 0 in nest.dims.n else (0, 1, 2)
        return cls(nest, ContractionDims.infer([nest.maps[i] for i in order]), intrinsic, order)

    def axes(self, operand: int) -> tuple[str, ...]:
        loops: IndexingMap = self.nest.maps[operand]
        return tuple("?" if loop is None else self.dims.name(loop) for loop in loops)

    def described(self, name: str, operands: tuple[str | None, ...]) -> Contraction:
        op, intrinsic = self.nest.op, self.intrinsic
        tile = _sizes(self.dims, self.nest.static_bounds())
        if op.name == INNER_TILED and intrinsic:
            inner = (intrinsic.blocks, intrinsic.m, intrinsic.n, intrinsic.k)
            steps = (tile.batch, tile.m, tile.n, tile.k)
            tile = Sizes(*(count and count * size for count, size in zip(steps, inner, strict=True)))
        transposed = intrinsic is not None and (self.order[0] == 1) != intrinsic.col_major
        types = _types([op.operands[index] for index in self.order])
        return Contraction(name, location_of(op), types, None, tile, intrinsic, transposed, operands)
