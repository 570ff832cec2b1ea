"""Checks configs before IREE's tiling passes see them, as those crash on malformed ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen

from layout_passes.anchoring.attention_loops import AttentionLoops, AttentionProduct
from layout_passes.anchoring.config_form import read_config, read_tiling_config
from layout_passes.anchoring.contraction import ContractionDims
from layout_passes.anchoring.loop_nest import LoopNest, as_contraction, body_extras, contraction_types
from layout_passes.base import FunctionPass, walk
from layout_passes.diagnostics import Diagnostic, Mistake, within
from layout_passes.dialect.launch import Launch
from layout_passes.dialect.lowering_config import DERIVED_THREAD_CONFIG, LoweringConfig
from layout_passes.guards import config_fit, config_reductions
from layout_passes.guards.other_pipelines import other_config_problems, other_launch_problems
from layout_passes.ir.kernel import KernelContext
from layout_passes.ir.names import BUFFER_LOAD, BUFFER_STORE, DISPATCH_LOAD, DISPATCH_STORE, SCAN
from layout_passes.ir.walking import element_type

__all__ = ["VerifyConfigs", "check_config"]

_LOADS = (DISPATCH_LOAD, BUFFER_LOAD)
_STORES = (DISPATCH_STORE, BUFFER_STORE)


@dataclass(frozen=True)
class VerifyConfigs(FunctionPass):
    """Check each lowering_config and compilation_info of an untiled kernel against op, launch and target."""

    name = "verify-configs"
    only_reads = True

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        kernel, ops = KernelContext.of(function), walk(function)
        if kernel.launch is not None:
            # The launch comes from a config on an op, so that is where the user will look.
            where = next((op for op in ops if "lowering_config" in op.attributes), function)
            yield from (Diagnostic.at(where.location, problem) for problem in _launch_problems(kernel))
        for op in ops:
            yield from (Diagnostic.at(op.location, problem) for problem in _op_problems(op, kernel))


def check_config(
    nest: LoopNest, attr: ir.Attribute, kernel: KernelContext
) -> tuple[LoweringConfig, list[str]]:
    """Reads the config of an op that gets a layout, and lists all that is wrong with it."""
    config, problems = read_config(attr, nest.rank, nest.dims, len(nest.maps), kernel.planned)
    problems += _fit_problems(config, nest.dims, contraction_types(nest.op) if nest.dims else None, kernel)
    problems += config_fit.workgroup_tile_problems(config, nest.reductions, nest.static_bounds())
    if config.mma_kind and nest.dims:
        problems += config_fit.body_problems(config.mma_kind, body_extras(nest.op))
    return config, problems


def _launch_problems(kernel: KernelContext) -> Iterator[str]:
    if kernel.launch is not None and kernel.has_other_pipeline:
        return other_launch_problems(kernel.launch, kernel.target)
    return config_fit.launch_problems(kernel.launch, kernel.target)


def _op_problems(op: ir.Operation, kernel: KernelContext) -> Iterator[str]:
    attr = op.attributes.get("lowering_config")
    if "compilation_info" in op.attributes:
        info = op.attributes["compilation_info"]
        if not iree_codegen.CompilationInfoAttr.isinstance(info):
            yield Mistake(f"compilation_info is {info}", "write #iree_codegen.compilation_info<...>")
            return
        info = iree_codegen.CompilationInfoAttr(info)
        attr, kernel = info.lowering_config, replace(kernel, launch=Launch.from_attr(info.translation_info))
        yield from _launch_problems(kernel)
    has_layouts = kernel.launch is not None and not kernel.has_other_pipeline
    if has_layouts and (attention := AttentionLoops.of(op)):
        yield from _attention_problems(attention, attr, kernel)
    elif attr is None or str(attr) == DERIVED_THREAD_CONFIG:
        return
    elif has_layouts and (nest := LoopNest.of(op)):
        yield from _nest_problems(as_contraction(nest), attr, kernel)
    else:
        yield from other_config_problems(op, attr, kernel)


def _nest_problems(nest: LoopNest, attr: ir.Attribute, kernel: KernelContext) -> Iterator[str]:
    config, problems = check_config(nest, attr, kernel)
    yield from problems
    if kernel.planned:
        return
    yield from config_reductions.partial_reduction_problems(config, nest.reductions, bool(config.mma_kind))
    yield from _promoted_result_problems(nest, config)
    yield from _spare_subgroup_problems(nest, config, kernel)
    if problems or config.mma_kind:
        return
    if nest.op.name != "linalg.generic" and nest.op.name.startswith("linalg."):
        yield from config_reductions.unmasked_tile_problems(config, nest.op.name, nest.static_bounds())
    if nest.op.name != SCAN:
        yield from _sum_problems(config, sorted(nest.reductions))


def _promoted_result_problems(nest: LoopNest, config: LoweringConfig) -> Iterator[str]:
    if len(nest.maps) - 1 not in (config.promote_operands or ()):
        return
    for loop, (size, bound) in enumerate(zip(config.workgroup or (), nest.static_bounds(), strict=False)):
        if bound and 0 < size < bound and bound % size:
            yield Mistake(
                f"{config_reductions.misfit('workgroup', size, loop, bound)}, but a promoted result needs "
                "whole tiles",
                "choose a size that divides it, or promote only the inputs",
            )


def _spare_subgroup_problems(nest: LoopNest, config: LoweringConfig, kernel: KernelContext) -> Iterator[str]:
    """Spare subgroups repeat the work of others. That is harmless unless one can read what another wrote."""
    if kernel.launch is None or config.subgroup_basis is None:
        return
    used, launched = math.prod(config.subgroup_basis.tile), kernel.launch.subgroup_count or 0
    # All have read the accumulator by the barrier of the first promoted tile.
    read_early = {nest.op.operands[-1]} if config.promote_operands else set()
    if used < launched and _updated_in_place(nest.op.parent) - read_early:
        threads = used * (kernel.launch.subgroup_size or 1)
        yield Mistake(
            f"subgroup_basis {config.subgroup_basis} uses {used} of the launch's {launched} subgroups, and "
            "the kernel updates a tensor in place, so the others would update it again",
            f"raise the counts, or write workgroup_size = [{threads}, 1, 1]",
        )


def _updated_in_place(function: ir.Operation) -> set[ir.Value]:
    """The tensors that a kernel loads from a binding to which it also stores."""
    ops = walk(function)
    written = {op.operands[1] for op in ops if op.name in _STORES}
    return {op.result for op in ops if op.name in _LOADS and op.operands[0] in written}


def _sum_problems(config: LoweringConfig, reductions: Sequence[int]) -> Iterator[str]:
    """For a reduction over the lanes and subgroups of a well-formed config."""
    subgroups, lanes = config.subgroup_basis, config.lane_basis
    assert subgroups is not None and lanes is not None
    yield from config_reductions.lane_sum_problems(lanes, reductions)
    yield from config_reductions.subgroup_sum_problems(
        [subgroups.tile[loop] for loop in reductions], [lanes.tile[loop] for loop in reductions]
    )


def _fit_problems(
    config: LoweringConfig,
    dims: ContractionDims | None,
    types: Sequence[str | None] | None,
    kernel: KernelContext,
) -> Iterator[str]:
    yield from config_fit.unknown_key_problems(config)
    yield from config_fit.basis_problems(config, dims, kernel.launch)
    if config.mma_kind and types:
        yield from config_fit.intrinsic_problems(config.mma_kind, types, kernel)


def _attention_problems(
    attention: AttentionLoops, attr: ir.Attribute | None, kernel: KernelContext
) -> Iterator[str]:
    query_type, key_type, value_type = (element_type(attention.op.operands[i]) for i in range(3))
    types = ((query_type, key_type, None), (value_type, value_type, None))
    values_have_intrinsic = False
    found: list[str] = []
    for product, product_types in zip(attention.products, types, strict=True):
        if product.config is None:
            found.append(
                Mistake(
                    f"this attention has no lowering_config in {product.name}, so that contraction would get "
                    "no layout",
                    f"add decomposition_config = {{{product.name} = {{lowering_config = ...}}}}",
                )
            )
            continue
        config, problems = read_config(product.config, len(product.loops), product.dims, 3, kernel.planned)
        problems += _fit_problems(config, product.dims, product_types, kernel)
        problems = problems or list(_product_sum_problems(attention, product, config))
        found += (within(product.name, problem) for problem in problems)
        values_have_intrinsic = product.name == "pv_attrs" and config.mma_kind is not None
    if attr is not None:
        yield from _attention_tile_problems(attention, attr, values_have_intrinsic)
    yield from found


def _attention_tile_problems(
    attention: AttentionLoops, attr: ir.Attribute, has_intrinsic: bool
) -> Iterator[str]:
    config, problems = read_tiling_config(attr, len(attention.bounds), len(attention.op.operands))
    reductions = attention.head | attention.keys
    yield from problems
    yield from config_fit.unknown_key_problems(config)
    yield from config_fit.workgroup_tile_problems(config, reductions, attention.bounds)
    yield from config_reductions.head_tile_problems(config, attention.head, attention.bounds)
    yield from config_reductions.partial_reduction_problems(config, reductions, has_intrinsic)
    for operand in config.promote_operands or ():
        if attention.input_count <= operand < len(attention.op.operands):
            yield Mistake(
                f"promote_operands names operand {operand}, a result of the attention, which IREE would "
                "then leave unwritten",
                "promote only inputs, such as [0, 1, 2] for the query, key and value",
            )


def _product_sum_problems(
    attention: AttentionLoops, product: AttentionProduct, config: LoweringConfig
) -> Iterator[str]:
    """Besides a product's own sum, there is the softmax, which reduces the scores in the layout of Q·K."""
    keys = [product.loops.index(loop) for loop in sorted(attention.keys) if loop in product.loops]
    if config.mma_kind is None:
        for reductions in dict.fromkeys([product.dims.k, tuple(keys)]):
            yield from _sum_problems(config, reductions)
    elif config.subgroup_basis is not None:
        lanes = config.mma_kind.layout(2).thread_tile[-1]
        yield from config_reductions.subgroup_sum_problems(
            [config.subgroup_basis.tile[i] for i in keys], [lanes]
        )
