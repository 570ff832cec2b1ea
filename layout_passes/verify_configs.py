"""Checks configs before IREE's tiling passes see them, as those crash on malformed ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, linalg

from layout_passes import config_fit
from layout_passes.base import FunctionPass, walk
from layout_passes.config_form import read_config, read_tiling_config
from layout_passes.contraction import ContractionDims, IndexingMap
from layout_passes.diagnostics import Diagnostic
from layout_passes.dialect.launch import Launch
from layout_passes.dialect.lowering_config import DERIVED_THREAD_CONFIG, LoweringConfig
from layout_passes.kernel import Kernel
from layout_passes.loop_nest import LoopNest, element_type, read_maps, shape

__all__ = ["VerifyConfigs", "check_config"]

_ATTENTION = frozenset({"iree_linalg_ext.attention", "iree_linalg_ext.online_attention"})
# All that an intrinsic does. IREE would drop any other op of the body without a word.
_INTRINSIC_BODY = frozenset(
    {"arith.extf", "arith.extsi", "arith.mulf", "arith.muli", "arith.addf", "arith.addi", "linalg.yield"}
)


@dataclass(frozen=True)
class VerifyConfigs(FunctionPass):
    """Check each lowering_config and compilation_info of an untiled kernel against op, launch and target."""

    name = "verify-configs"
    only_reads = True

    def run_on_function(self, function: ir.Operation) -> Iterator[Diagnostic]:
        kernel, ops = Kernel.of(function), walk(function)
        if kernel.launch is not None and kernel.launch.is_vector_distribute:
            # The launch comes from a config on an op, so that is where the user will look.
            where = next((op for op in ops if "lowering_config" in op.attributes), function)
            for problem in config_fit.launch_problems(kernel.launch, kernel.target):
                yield Diagnostic.at(where.location, problem)
        for op in ops:
            yield from (Diagnostic.at(op.location, problem) for problem in _op_problems(op, kernel))


def check_config(nest: LoopNest, attr: ir.Attribute, kernel: Kernel) -> tuple[LoweringConfig, list[str]]:
    """Reads the config of an op that gets a layout, and lists all that is wrong with it."""
    config, problems = read_config(attr, nest.rank, nest.dims, len(nest.maps), kernel.planned)
    problems += _fit_problems(config, nest.dims, _types(nest.op) if nest.dims else None, kernel)
    problems += config_fit.workgroup_tile_problems(config, nest.reductions, nest.static_bounds())
    if config.mma_kind and nest.dims and len(nest.op.regions):
        body = (inner.operation.name for inner in nest.op.regions[0].blocks[0])
        if extra := sorted(set(body) - _INTRINSIC_BODY):
            problems.append(
                f"the body has {', '.join(extra)}, but the intrinsic {config.mma_kind.name} only widens "
                "signed inputs, multiplies and adds; move the rest to an op of its own, or use a lane_basis"
            )
    return config, problems


def _op_problems(op: ir.Operation, kernel: Kernel) -> Iterator[str]:
    attr = op.attributes.get("lowering_config")
    if "compilation_info" in op.attributes:
        info = op.attributes["compilation_info"]
        if not iree_codegen.CompilationInfoAttr.isinstance(info):
            yield f"compilation_info is {info}; write #iree_codegen.compilation_info<...>"
            return
        info = iree_codegen.CompilationInfoAttr(info)
        attr, kernel = info.lowering_config, replace(kernel, launch=Launch.from_attr(info.translation_info))
        if not kernel.has_other_pipeline:
            yield from config_fit.launch_problems(kernel.launch, kernel.target)
    if kernel.launch is None or kernel.has_other_pipeline:
        return
    if op.name in _ATTENTION:
        yield from _attention_problems(op, attr, kernel)
    elif attr is not None and str(attr) != DERIVED_THREAD_CONFIG and (nest := LoopNest.of(op)):
        yield from check_config(_as_contraction(nest), attr, kernel)[1]


def _as_contraction(nest: LoopNest) -> LoopNest:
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


def _types(op: ir.Operation) -> list[str]:
    return [str(element_type(value)) for value in (op.operands[0], op.operands[1], op.results[0])]


def _fit_problems(
    config: LoweringConfig, dims: ContractionDims | None, types: Sequence[str | None] | None, kernel: Kernel
) -> Iterator[str]:
    yield from config_fit.unknown_key_problems(config)
    yield from config_fit.basis_problems(config, dims, kernel.launch)
    if config.mma_kind and types:
        yield from config_fit.intrinsic_problems(config.mma_kind, types, kernel.launch, kernel.target)


def _attention_problems(op: ir.Operation, attr: ir.Attribute | None, kernel: Kernel) -> Iterator[str]:
    maps = read_maps(op.attributes["indexing_maps"])
    rank = op.attributes["indexing_maps"][0].value.n_dims
    query, key, value, output = *maps[:3], maps[-len(op.results) or -1]
    if attr is not None:
        config, problems = read_tiling_config(attr, rank, len(op.operands))
        sizes = {loop: n for i in range(3) for loop, n in zip(maps[i], shape(op.operands[i]), strict=True)}
        bounds, reductions = [sizes.get(loop) for loop in range(rank)], set(range(rank)).difference(output)
        yield from problems
        yield from config_fit.unknown_key_problems(config)
        yield from config_fit.workgroup_tile_problems(config, reductions, bounds)
    head = set(query) & set(key) - set(value) - set(output)
    scores = [loop for loop in range(rank) if loop in (*query, *key) and loop not in head]
    query_type, key_type, value_type = (str(element_type(op.operands[i])) for i in range(3))
    steps = (
        ("qk_attrs", (query, key, scores), (query_type, key_type, None)),
        ("pv_attrs", (scores, value, output), (value_type, value_type, None)),
    )
    for name, step_maps, types in steps:
        step_attr = _lookup(op.attributes, "decomposition_config", name, "lowering_config")
        if step_attr is None:
            yield (
                f"this attention has no lowering_config in {name}, so that contraction would get no layout; "
                f"add decomposition_config = {{{name} = {{lowering_config = ...}}}}"
            )
            continue
        step_rank, dims = _step_loops(step_maps)
        config, problems = read_config(step_attr, step_rank, dims, 3, kernel.planned)
        problems += _fit_problems(config, dims, types, kernel)
        yield from (f"in {name}: {problem}" for problem in problems)


def _step_loops(maps: Sequence[IndexingMap]) -> tuple[int, ContractionDims]:
    """One of attention's contractions keeps only the loops that it uses, in their order."""
    used = sorted({loop for loops in maps for loop in loops if loop is not None})
    return len(used), ContractionDims.infer(
        [[used.index(i) for i in loops if i is not None] for loops in maps]
    )


def _lookup(attributes: ir.OpAttributeMap, *path: str) -> ir.Attribute | None:
    found = attributes
    for key in path:
        if not isinstance(found, ir.DictAttr | ir.OpAttributeMap) or key not in found:
            return None
        found = found[key]
    return found
