"""Mends the config that IREE gives an attention with a wide head and no matrix instructions.

It spends nearly all lanes on the head and spreads the keys over up to 8 subgroups. It then has too few lanes
along the keys to add up the subgroups' sums: see `config_reductions.subgroup_sum_problems`.
"""

from __future__ import annotations

from dataclasses import replace

from iree.compiler import ir

from layout_passes.anchoring.attention_loops import AttentionLoops
from layout_passes.dialect.launch import Launch
from layout_passes.dialect.lowering_config import Basis, LoweringConfig
from layout_passes.guards.config_reductions import subgroup_sum_problems


def keep_to_one_subgroup(function: ir.Operation, attention: AttentionLoops) -> None:
    """For IREE's own config, whose subgroups all lie along the keys. Leaves one that works as it is."""
    op, launch, (scores, _) = attention.op, Launch.of(function), attention.products
    if launch is None or scores.config is None:
        return
    config = LoweringConfig.from_attr(scores.config)
    if config.lane_basis is None or config.subgroup_basis is None:
        return
    subgroups = dict(zip(scores.loops, config.subgroup_basis.tile, strict=True))
    lanes = dict(zip(scores.loops, config.lane_basis.tile, strict=True))
    if not any(
        subgroup_sum_problems([subgroups[i] for i in attention.keys], [lanes[i] for i in attention.keys])
    ):
        return
    entries = {entry.name: entry.attr for entry in op.attributes["decomposition_config"]}
    for product in attention.products:
        alone = Basis((1,) * len(product.loops), tuple(range(len(product.loops))))
        mended = replace(LoweringConfig.from_attr(product.config), subgroup_basis=alone)
        entries[product.name] = ir.DictAttr.get({"lowering_config": mended.to_attr()})
    op.attributes["decomposition_config"] = ir.DictAttr.get(entries)
    tiles = LoweringConfig.from_attr(op.attributes["lowering_config"])
    shorter = (size // subgroups.get(loop, 1) for loop, size in enumerate(tiles.partial_reduction or ()))
    op.attributes["lowering_config"] = replace(tiles, partial_reduction=tuple(shorter)).to_attr()
    function.attributes["translation_info"] = launch.with_one_subgroup().to_attr()
