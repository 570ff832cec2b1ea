"""Keeps what FlexAttention's functions capture, which IREE's FX importer would leave out.

The importer reads a call's queries, keys and values, but not its captured arguments. So the queries first
pass through one op for each of those, in the order of `score_mod`'s arguments and then `mask_mod`'s:

    flex_attention(q, k, v, ..., (slopes,), (offset,))
    flex_attention(flex_capture_size(flex_capture(q, slopes), offset), k, v, ..., (slopes,), (offset,))

`legalize-flex-attention` reads that chain back, and removes it.
"""

from __future__ import annotations

from typing import Any

import torch

_CAPTURES = slice(7, 9)  # Among the arguments of a call.

_LIBRARY = torch.library.Library("layout_passes", "FRAGMENT")
for _name, _type in (("flex_capture", "Tensor"), ("flex_capture_size", "SymInt")):
    _LIBRARY.define(f"{_name}(Tensor query, {_type} captured) -> Tensor")
    _LIBRARY.impl(_name, lambda query, _: query.clone(), "CompositeExplicitAutograd")


def flex_calls(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    return list(graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention))


def keep_flex_captures(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Changes `program` and returns it. It still computes the same in PyTorch."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule) and (calls := flex_calls(module.graph)):
            for call in calls:
                _chain_captures(call)
            module.recompile()
    return program


def _chain_captures(call: torch.fx.Node) -> None:
    query, ops = call.args[0], torch.ops.layout_passes
    if query.target in (ops.flex_capture.default, ops.flex_capture_size.default):
        return
    with call.graph.inserting_before(call):
        for captured in (each for group in call.args[_CAPTURES] for each in group):
            op = ops.flex_capture if _is_tensor(captured) else ops.flex_capture_size
            link = call.graph.call_function(op.default, (query, captured))
            link.meta = {**call.meta, "val": query.meta["val"], "tensor_meta": None}
            query = link
    call.update_arg(0, query)


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, torch.fx.Node) and torch.is_tensor(argument.meta["val"])
