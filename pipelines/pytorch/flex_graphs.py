"""Takes what FlexAttention's functions capture and hold through PyTorch's export and IREE's FX importer.

The importer reads a call's queries, keys and values, but not its captured arguments. So the queries first
pass through one op for each of those, in the order of `score_mod`'s arguments and then `mask_mod`'s:

    flex_attention(q, k, v, ..., (slopes,), (offset,))
    flex_attention(flex_capture_size(flex_capture(q, slopes), offset), k, v, ..., (slopes,), (offset,))

`legalize-flex-attention` reads that chain back, and removes it.
"""

from __future__ import annotations

from typing import Any

import torch

aten = torch.ops.aten
_CAPTURES = slice(7, 9)  # Among the arguments of a call.

_LIBRARY = torch.library.Library("layout_passes", "FRAGMENT")
for _name, _type in (("flex_capture", "Tensor"), ("flex_capture_size", "SymInt")):
    _LIBRARY.define(f"{_name}(Tensor query, {_type} captured) -> Tensor")
    _LIBRARY.impl(_name, lambda query, _: query.clone(), "CompositeExplicitAutograd")


def flex_calls(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    return list(graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention))


def inline_flex_constants(program: torch.export.ExportedProgram) -> None:
    """Makes ops of the tensors that the functions hold, on which `run_decompositions` fails.

    PyTorch makes such a tensor of the 0 in `table[batch, 0, key]`.
    """
    for module in _graph_modules(program):
        for call in flex_calls(module.graph):
            for name in (call.args[3].target, call.args[4][-1].target):
                _inline_constants(module.get_submodule(name))


def _inline_constants(function: torch.fx.GraphModule) -> None:
    graph = function.graph

    def made(tensor: torch.Tensor) -> torch.fx.Node:
        if tensor.dim():
            return graph.call_function(aten.stack.default, (list(map(made, tensor)),))
        options = {"dtype": tensor.dtype, "device": tensor.device}
        return graph.call_function(aten.full.default, ([], tensor.item()), options)

    for copy in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        (held,) = copy.args
        with graph.inserting_before(copy):
            copy.replace_all_uses_with(made(getattr(function, held.target)))
        graph.erase_node(copy)
        if not held.users:
            graph.erase_node(held)
            delattr(function, held.target)
    function.recompile()


def _graph_modules(program: torch.export.ExportedProgram) -> list[torch.fx.GraphModule]:
    return [each for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]


def has_flex_attention(program: torch.export.ExportedProgram) -> bool:
    return any(flex_calls(module.graph) for module in _graph_modules(program))


def keep_flex_captures(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Changes `program` and returns it. It must be decomposed already."""
    for module in _graph_modules(program):
        if calls := flex_calls(module.graph):
            for call in calls:
                _chain_captures(call)
            module.recompile()
    return program


def _chain_captures(call: torch.fx.Node) -> None:
    query, ops = call.args[0], torch.ops.layout_passes
    with call.graph.inserting_before(call):
        for captured in (each for group in call.args[_CAPTURES] for each in group):
            op = ops.flex_capture if _is_tensor(captured) else ops.flex_capture_size
            link = call.graph.call_function(op.default, (query, captured))
            link.meta = {**call.meta, "val": query.meta["val"], "tensor_meta": None}
            query = link
    call.update_arg(0, query)


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, torch.fx.Node) and torch.is_tensor(argument.meta["val"])


def without_captures(query: torch.fx.Node) -> torch.fx.Node:
    """The queries that a chain starts from."""
    ops = torch.ops.layout_passes
    while query.target in (ops.flex_capture.default, ops.flex_capture_size.default):
        query = query.args[0]
    return query
