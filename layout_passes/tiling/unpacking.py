"""Writes the tile of a quantised operand: what is stored passes through shared memory, and the rest follows.

    words  = transfer(load 128x32 of i32)      each holds 8 weights
    scales = repeat(load 128x2 of f16)         one for every 128
    tile   = unpack(words) * scales            128x256 of f16, in the registers that the matrix cores read

Scales and zero points are few, so each lane loads its own.
"""

from __future__ import annotations

from dataclasses import replace

from iree.compiler import ir

from layout_passes.dialect.hardware import bits_of
from layout_passes.dialect.memory_ops import TransferOp
from layout_passes.dialect.packing_ops import RepeatOp, ScaleOp, UnpackOp
from layout_passes.formula.expr import FIELD, Expr, apply
from layout_passes.formula.packing import MX_GROUP, Packed, coarse, coarsened, coarseness
from layout_passes.formula.ranges import Range, keeps_value, range_of
from layout_passes.planning.plan import Transfer
from layout_passes.planning.problem import STREAM, coarse_name
from layout_passes.tiling.tiles import Names, Tiles

__all__ = ["unpacked_tile"]

_UNPACKED = "unpacked"  # A field as a float. Its detail says whether it is signed.
_EXACT = {"f16": Range(-1024, 1024), "bf16": Range(-128, 128)}  # A sum of two such is still a whole float.


def unpacked_tile(
    tiles: Tiles, packed: Packed, names: Names, transfer: Transfer, is_scaled: bool
) -> ir.Value:
    builder, plane = tiles.builder, [tiles.dims[name] for name in names]
    inner, stored_names = _coarser(tiles, names, packed.factors)
    stored = inner.tile(coarsened(packed.load, plane, packed.factors), stored_names, transfer.is_bulk)
    if transfer.is_staged:
        stored = TransferOp.create(builder.point, stored, transfer.operand).result
    if is_scaled and (scales := packed.mx_scales(plane, tiles.dims[STREAM])) is not None:
        factors = tuple(MX_GROUP if name == STREAM else 1 for name in names)
        inner, group_names = _coarser(tiles, names, factors)
        exponents = inner.tile(coarsened(scales, plane, factors), group_names)
        return ScaleOp.create(builder.point, stored, exponents, tiles.shape(names)).result
    formula = packed.formula.rewrite(lambda node: _without_conversion(node, packed, plane))
    for node in formula.nodes(lambda node: node.op == _UNPACKED):
        if node.op == _UNPACKED:
            flip = builder.constant(node.detail << (bits_of(node.args[0].type) - 1), "i32")
            tile = UnpackOp.create(builder.point, stored, flip, tiles.shape(names), builder.type(node.type))
            tiles = tiles.knowing(node, tile.result, names)
        elif node == packed.load:
            tiles = tiles.knowing(node, _repeated(tiles, stored, names), names)
    return _with_groups(tiles, formula, names).tile(formula, names)


def _coarser(tiles: Tiles, names: Names, factors: tuple[int, ...]) -> tuple[Tiles, Names]:
    """`tiles` with coarse dimensions too, and their names."""
    dims, sizes, starts = dict(tiles.dims), dict(tiles.sizes), dict(tiles.starts)
    for name, factor in zip(names, factors, strict=True):
        new = coarse_name(name, factor)
        dims[new], sizes[new] = coarse(dims[name], factor), max(1, sizes[name] // factor)
        # By whole tiles, so that the guards see how the start is aligned.
        start, size = tiles.starts[tiles.dims[name]], tiles.sizes[name]
        if factor > 1:
            starts[dims[new]] = start // size * sizes[new] if size % factor == 0 else start // factor
    return replace(tiles, dims=dims, sizes=sizes, starts=starts), tuple(map(coarse_name, names, factors))


def _repeated(tiles: Tiles, tile: ir.Value, names: Names) -> ir.Value:
    shape = tiles.shape(names)
    return tile if tile.type.shape == shape else RepeatOp.create(tiles.builder.point, tile, shape).result


def _with_groups(tiles: Tiles, formula: Expr, names: Names) -> Tiles:
    """`tiles`, knowing each part of `formula` that is loaded once for a whole group of elements."""

    def factors_of(node: Expr) -> tuple[int, ...]:
        return tuple(_usable(coarseness(node, tiles.dims[name]), tiles.sizes[name]) for name in names)

    def is_group(node: Expr) -> bool:
        parts = list(node.nodes())
        is_loaded = any(part.op == "load" for part in parts) and tiles.known.keys().isdisjoint(parts)
        return is_loaded and max(factors_of(node)) > 1

    outermost = list(formula.nodes(lambda node: node in tiles.known or is_group(node)))
    for node in filter(is_group, outermost):
        factors = factors_of(node)
        inner, inner_names = _coarser(replace(tiles, known={}), names, factors)
        part = coarsened(node, [tiles.dims[name] for name in names], factors)
        tile = _with_groups(inner, part, inner_names).tile(part, inner_names)
        tiles = tiles.knowing(node, _repeated(tiles, tile, names), names)
    return tiles


def _usable(group: int, tile: int) -> int:
    """A group must be whole tiles, or lie within every level of a layout. Else each element is loaded."""
    return group if group % tile == 0 or (tile.bit_count() == 1 and tile % group == 0) else 1


def _without_conversion(node: Expr, packed: Packed, plane: list[Expr]) -> Expr | None:
    """A conversion of a field, or of its difference from a zero point, as one that takes no conversion."""
    if node.op not in ("arith.sitofp", "arith.uitofp") or packed.formula.type not in _EXACT:
        return None
    whole, is_signed = node.args[0], node.op == "arith.sitofp"
    if whole.op != FIELD and not is_signed and range_of(whole).low < 0:
        return None
    joins = {"arith.subi": "arith.subf", "arith.addi": "arith.addf"}
    is_joined = whole.op in joins and keeps_value(whole)
    field, *others = whole.args if is_joined else [whole]
    is_signed |= is_joined
    while field.op in ("arith.extui", "arith.extsi") and (field.op == "arith.extui" or is_signed):
        field, is_signed = field.args[0], field.op == "arith.extsi"
    if not packed.is_in_order(field, plane):
        return None
    # bf16 has too few digits for a byte.
    types = (packed.formula.type, "f16") if bits_of(field.type) < 8 else ("f16",)
    exact = next((t for t in types if all(range_of(each).within(_EXACT[t]) for each in others)), None)
    if exact is None or node.type not in ("f16", "bf16", "f32"):
        return None
    value = Expr(_UNPACKED, exact, [field], int(is_signed))
    for other in others:
        value = apply(joins[whole.op], exact, value, apply("arith.sitofp", exact, other))
    return value.to(node.type)
