"""What a planned kernel needs of its run-time sizes and strides, and the host code that checks it.

A kernel cannot report an error, so the host program tests the arguments of each launch, and fails with the
cause. What ranges settle at compile time costs nothing at run time.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import cf

from layout_passes.dialect.hardware import Hardware, bits_of
from layout_passes.formula.accesses import strided_part
from layout_passes.formula.emit import emit
from layout_passes.formula.expr import Expr, Unsupported, apply, both, compare, constant, select
from layout_passes.formula.kernel_trace import Cut, Shapes
from layout_passes.formula.polynomial import normalized
from layout_passes.formula.ranges import range_of
from layout_passes.formula.structure import Structure
from layout_passes.formula.trace import Tracer
from layout_passes.ir.builder import Builder
from layout_passes.ir.executables import entry_point, host_ops_named, variant_of
from layout_passes.ir.names import ASSUME, ORDINAL
from layout_passes.ir.rewriting import clone_ops
from layout_passes.ir.walking import body_of, defining_op, producers_in, segments
from layout_passes.planning.limits import LONGEST_PLANE, MOST_STEPS, TILE_REACH
from layout_passes.planning.plan import Plan, roles_of
from layout_passes.planning.problem import ROWS, STREAM

__all__ = ["Limit", "check_at_launch", "check_launches_of", "limits_of"]

_ARGUMENT = "launch argument"
_LARGEST_I32 = (1 << 31) - 1


@dataclass(frozen=True)
class Limit:
    """A launch fails with `message` unless `holds`, a formula of the launch's 32-bit arguments."""

    holds: Expr
    message: str


def limits_of(structure: Structure, shapes: Shapes, plan: Plan, hardware: Hardware) -> list[Limit]:
    """Raises Unsupported for a limit that is passed whatever the arguments."""
    limits = [
        Limit(
            compare(size, "eq", other),
            "two of its operands differ in a size that they share; pass them with equal sizes, and expand "
            "one that is meant to broadcast",
        )
        for size, other in shapes.equal_sizes
    ]
    outside = "a slice reaches outside its tensor; check its offsets, sizes and strides"
    limits += [Limit(_is_inside(cut), outside) for cut in shapes.cuts]
    # Along a dimension that a result lacks, every workgroup writes the same. There must be one to do so.
    grid = (structure.dims[ROWS], *structure.batch)
    limits += [
        Limit(compare(each.size, "sgt", 0), "one of its results is empty and another is not; skip this call")
        for each in grid
        if any(each not in store.dims for store in structure.stores) and range_of(each.size).low < 1
    ]
    if _needs_a_first_tile(structure, plan, hardware):
        is_filled = compare(structure.dims[STREAM].size, "sgt", 0)
        limits.append(Limit(is_filled, "the dimension that it sums over is empty; skip this call"))
    for amount, most, message in _amounts(structure, plan, hardware):
        if range_of(amount).low > most:
            raise Unsupported(message)
        if range_of(amount).high > most:
            limits.append(Limit(compare(amount, "sle", most), message))
    tracer = _ArgumentTracer()

    def in_arguments(node: Expr) -> Expr | None:
        return tracer.scalar(node.detail.value) if node.op == "scalar" else None

    # A size that the kernel reads from memory is out of the host's sight. Such strides never make a tile.
    visible = (each for each in limits if not any(node.op == "load" for node in each.holds.nodes()))
    return list(dict.fromkeys(Limit(each.holds.rewrite(in_arguments), each.message) for each in visible))


def _needs_a_first_tile(structure: Structure, plan: Plan, hardware: Hardware) -> bool:
    """Without buffer loads, a lane past a tile's edge reads its first element, even if no step follows."""
    if hardware.buffer_loads or structure.problem.is_chain or plan.schedule is None:
        return False
    is_early = any(task.ahead for task in plan.schedule.tasks)
    by_lanes = any(each.path == "registers" for each in plan.transfers)
    return is_early and by_lanes and range_of(structure.dims[STREAM].size).low < 1


def _is_inside(cut: Cut) -> Expr:
    stride = _at_least(_at_most(cut.stride, 1 << 31), constant(-(1 << 31)))
    last = cut.offset + stride * _at_most(cut.size - 1, 1 << 31)
    # Unsigned, a negative position is past the end too.
    ends_inside = both(compare(cut.offset, "ult", cut.whole), compare(last, "ult", cut.whole))
    return select(compare(cut.size, "eq", 0), constant(1, "i1"), ends_inside)


def _amounts(structure: Structure, plan: Plan, hardware: Hardware) -> Iterator[tuple[Expr, int, str]]:
    """What the kernel keeps in 32 bits, with the most that it may be."""
    tiles = {structure.dims[name]: size for name, size in plan.tiles}
    for load in structure.loads():
        reach = constant(1)
        for each, tile in tiles.items():
            stride, most = strided_part(load, each, tile)
            reach = reach + _magnitude(stride) * (_at_most(_magnitude(each.size), most) - 1)
        yield (
            reach,
            TILE_REACH * 8 // bits_of(load.type),
            "the rows of one tile would lie more than 2 GiB apart; make the tensor contiguous first",
        )

    def count(name: str) -> Expr:
        last = structure.dims[name].size + (plan.tile(name) - 1)
        return _magnitude(apply("arith.divui", "index", last, constant(plan.tile(name))))

    columns = functools.reduce(_at_least, map(count, structure.problem.columns))
    workgroups = _product([count(ROWS), columns, *(each.size for each in structure.batch)])
    most = min(_LARGEST_I32, hardware.most_grid_threads // (plan.all_subgroups * hardware.subgroup_size))
    yield workgroups, most, f"it would take more than {most} workgroups; split the batch over several calls"
    yield (
        count(STREAM),
        MOST_STEPS,
        f"its loop would take more than {MOST_STEPS} steps; split the sum over several calls",
    )
    yield (
        _product([each.size for each in structure.repeats]),
        _LARGEST_I32,
        f"it would repeat its loop more than {_LARGEST_I32} times; split the sum over several calls",
    )
    bulk = (role.tile for role in roles_of(structure.problem, plan) if plan.transfer(role.name).is_bulk)
    for name in dict.fromkeys(name for tile in bulk for name in tile.wide.dims):
        message = (
            f"a tensor would be over {LONGEST_PLANE} long, which TMA cannot take; split it over several calls"
        )
        yield structure.dims[name].size, LONGEST_PLANE, message


def _at_most(amount: Expr, most: int) -> Expr:
    if range_of(amount).low >= most:
        return constant(most)
    return amount if range_of(amount).high <= most else apply("arith.minsi", "index", amount, constant(most))


def _at_least(amount: Expr, least: Expr) -> Expr:
    if range_of(amount).low >= range_of(least).high:
        return amount
    return apply("arith.maxsi", "index", amount, least)


def _magnitude(amount: Expr) -> Expr:
    """Its absolute value, but no more than 2**31. That is past every limit, and two multiply in 64 bits."""
    amount = _at_most(normalized(amount), 1 << 31)
    if range_of(amount).low >= 0:
        return amount
    amount = _at_least(amount, constant(-(1 << 31)))
    return _at_least(_at_least(amount, constant(0) - amount), constant(0))


def _product(factors: Sequence[Expr]) -> Expr:
    product = constant(1)
    for factor in factors:
        product = _at_most(product * _magnitude(factor), 1 << 31)
    return product


class _ArgumentTracer(Tracer):
    """Follows a kernel's scalars back to the arguments of its launch."""

    def outside_scalar(self, value: ir.Value) -> Expr:
        op = defining_op(value)
        if op is not None and op.name in (ORDINAL, ASSUME):
            return self.scalar(op.operands[value.result_number])
        if op is None or op.name != "hal.interface.constant.load":
            raise Unsupported(f"a size or stride comes from {op.name if op else 'an argument'}")
        return Expr(_ARGUMENT, str(value.type), (), op.attributes["ordinal"].value)


def check_at_launch(module: ir.Operation, limits: Mapping[tuple[str, str, str], Sequence[Limit]]) -> None:
    """Makes the host test `limits`, given by executable, variant and kernel name, before each launch."""
    if not any(limits.values()):
        return
    for launch in host_ops_named(module, "stream.cmd.dispatch"):
        for symbol in launch.attributes["entry_points"]:
            if of_kernel := limits.get(key := tuple(symbol.value)):
                with launch.location:
                    _check(launch, key[-1], of_kernel)


def check_launches_of(function: ir.Operation, limits: Sequence[Limit]) -> None:
    """`check_at_launch` for one kernel, which need not be in an executable."""
    if (variant := variant_of(function)) is not None:
        check_at_launch(variant.parent.parent, {entry_point(variant, function): limits})


def _check(launch: ir.Operation, kernel: str, limits: Sequence[Limit]) -> None:
    nest = [launch.parent]
    while nest[0].name != "stream.cmd.execute":
        nest.insert(0, nest[0].parent)
    builder, arguments = Builder.before(nest[0]), segments(launch)[1]
    inner = [op for region in nest for op in producers_in(body_of(region), arguments)]
    outside = clone_ops(inner, builder.point, {})

    def given(node: Expr) -> ir.Value | None:
        return outside.get(arguments[node.detail], arguments[node.detail]) if node.op == _ARGUMENT else None

    for limit in limits:
        builder.make(
            cf.AssertOp, emit(builder, limit.holds, given), f"kernel '{kernel}' cannot run: {limit.message}"
        )
